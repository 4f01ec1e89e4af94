"""A node's risk: the count of its own faults, each of which fades with time."""

from rackward.state.records import Fault, Node

HALF_LIFE = 14 * 86_400.0


def own_faults(node: Node) -> list[Fault]:
    return [fault for fault in node.faults if not fault.shared]


def risk(node: Node, now: float) -> float:
    """All risks fade at one rate, so the order of nodes changes only with a fault."""
    return float(sum(2 ** ((fault.at - now) / HALF_LIFE) for fault in own_faults(node)))
