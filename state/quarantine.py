"""Which faults call for a node's quarantine, and until when."""

from rackward.events.settings import Policy
from rackward.state.records import Node
from rackward.state.risk import own_faults

WINDOW = 28 * 86_400.0
# Faults closer together are one trouble that took some days to mend.
SPREAD = 7 * 86_400.0


def faults_for_quarantine(node: Node, policy: Policy) -> list[float]:
    """Their times, or none if they are too few, or the node has been let back since the last."""
    faults = own_faults(node)
    if node.pardoned or not (node.faulted and faults and policy.prefer_reliable and policy.max_quarantined):
        return []
    times = [fault.at for fault in faults if fault.at > faults[-1].at - WINDOW]
    return times if len(times) >= policy.quarantine_faults and times[-1] - times[0] >= SPREAD else []


def quarantine_ends(node: Node, policy: Policy) -> float:
    return max((fault.at for fault in own_faults(node)), default=node.out_since) + policy.quarantine_for
