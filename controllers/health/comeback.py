"""How a node comes back once nothing is wrong with it: at once, through a test, or after a quarantine."""

from collections.abc import Iterator

from rackward.events import decisions as d
from rackward.events.facts import VerdictRequested
from rackward.events.reasons import Reason, because
from rackward.events.times import rough_duration
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Cluster
from rackward.state.doubt import failed_in_burst
from rackward.state.quarantine import faults_for_quarantine, quarantine_ends
from rackward.state.records import Node, Pool
from rackward.state.validation import is_held_to_test, owes_test, proves_nodes


class Comeback:
    """It serves one round of verdicts, and counts its own quarantines against the cap."""

    def __init__(self, cluster: Cluster, now: float, outcome: Outcome) -> None:
        self._cluster, self._now, self._outcome = cluster, now, outcome
        self._kept_out: list[Node] | None = None

    def review(
        self, node: Node, verdict: d.AnyVerdict, asked: VerdictRequested | None = None
    ) -> d.AnyVerdict:
        """The verdict in place of one that the node's signals, or an operator, would give it."""
        if isinstance(verdict, d.NodeFailed | d.NodeDrained):
            return verdict
        cluster, pool, cause = self._cluster, self._cluster.pool_at(node), verdict.cause
        # A job that is still there, as after a drain that was called off, must be able to restart on it.
        if not node.job and (asked is None or asked.repaired) and (why := self._why_kept_out(node, pool)):
            return d.NodeQuarantined(node.name, cause=cause, reason=why)
        if isinstance(verdict, d.NodeSuspected):
            return verdict
        false_alarm = node.occupants and failed_in_burst(cluster, node)
        tests = is_held_to_test(cluster, node) and not (node.job or false_alarm or (asked and asked.untested))
        why = because("quarantine_over") if node.quarantined and asked is None else verdict.reason
        if tests and owes_test(cluster, node):
            return d.ProvingStarted(node.name, cause=cause, reason=because("to_prove", why=why.text))
        if isinstance(verdict, d.NodeSilenced):
            return verdict
        if node.health == "proving" and asked is None:
            if tests:
                return d.NodeProved(node.name, cause=cause, reason=because("test_passed"))
            why = because("job_on_it" if node.job else "not_tested", pool=pool.name)
        return d.NodeReturned(node.name, cause=cause, reason=why)

    def _why_kept_out(self, node: Node, pool: Pool) -> Reason | None:
        policy, times = pool.policy, faults_for_quarantine(node, pool.policy)
        if not times or self._outcome.due(quarantine_ends(node, policy), self._now):
            return None
        if not (node.quarantined or self._take_place(node, pool)):
            return None
        span, lasts = rough_duration(times[-1] - times[0]), rough_duration(policy.quarantine_for)
        return because("quarantine", count=len(times), span=span, lasts=lasts)

    def _take_place(self, node: Node, pool: Pool) -> bool:
        """Whether the pool can do without the node, and its rack would still take the largest slice."""
        cluster, policy = self._cluster, pool.policy
        if self._kept_out is None:
            self._kept_out = [each for name in cluster.signalled if (each := cluster.nodes[name]).quarantined]
        out = {each.name for each in self._kept_out if each.rack and cluster.pool_at(each) is pool}
        size = cluster.size[pool.name]
        if not node.rack or len(out) >= max(int(policy.max_quarantined * size), size >= policy.rack_size):
            return False
        names = cluster.racks[node.rack].nodes
        others = (cluster.nodes[name] for name in names if name != node.name and name not in out)
        left = sum(other.health not in ("failed", "draining") for other in others)
        if left < min(policy.max_slice, len(names) - policy.spares):
            return False
        self._kept_out.append(node)
        return True


def after_maintenance(cluster: Cluster, rack: str, cause: str) -> Iterator[d.ProvingStarted]:
    """These go in the commit that ends the window, so that no job gets the nodes in between."""
    own = cluster.racks.get(rack)
    if own and own.in_maintenance and proves_nodes(cluster, cluster.pools[own.pool]):
        why = because("to_prove", why=because("maintenance_over", rack=rack).text)
        for node in map(cluster.nodes.__getitem__, own.nodes):
            if node.health in ("healthy", "unknown") and not node.job:
                yield d.ProvingStarted(node.name, cause=cause, reason=why)
