"""Which nodes are tested next, within `max_at_once`."""

from collections.abc import Iterator
from itertools import chain, islice

from rackward.controllers.health.proving.due import Due, idle_nodes, retry_at
from rackward.controllers.health.proving.racks import search
from rackward.controllers.health.proving.results import BROKEN_AFTER, call_off, end_a_test
from rackward.events import decisions as d
from rackward.events.facts import ValidationRequested
from rackward.events.groups import grouped
from rackward.events.reasons import Reason, because
from rackward.events.settings import ValidationSettings
from rackward.events.times import rough_duration
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Changes, Cluster
from rackward.state.fences import kept_spares
from rackward.state.records import Pool
from rackward.state.risk import risk
from rackward.state.validation import RETRY_AT_MOST, awaits_rack_test, is_testable, tests_since_out


class Prover:
    def __init__(self) -> None:
        self._racks: set[str] = set()  # that have changed since their spares were last found to need no test

    def decide(self, cluster: Cluster, changes: Changes, now: float, outcome: Outcome) -> None:
        _answer_requests(cluster, outcome)
        if not outcome.groups:
            end_a_test(cluster, now, outcome)
        settings = cluster.settings.validation
        if outcome.groups or settings is None:
            return
        self._racks.update(cluster.racks if changes.everything else changes.racks)
        for pool in cluster.pools.values() if cluster.ready else ():
            if pool.acts and changes.has_pool(pool.name):
                self._order(cluster, pool, settings, now, outcome)

    def _order(
        self, cluster: Cluster, pool: Pool, settings: ValidationSettings, now: float, outcome: Outcome
    ) -> None:
        tests = cluster.ledger.tests.values()
        running = [test for test in tests if cluster.pool_at(cluster.nodes[test.nodes[0]]) is pool]
        trying = any(test.occasion == "control" for test in running)
        if trying and not pool.testing.breaker:
            return
        decided = len(outcome.groups)
        due = [] if trying else [*_control(cluster, pool, now, outcome)]
        due = due or [*_waiting(cluster, pool, now, outcome)]
        if len(outcome.groups) > decided:
            return
        free = max(settings.max_at_once - len(running), 0)
        if len(due) > free and (spare := next((t for t in running if t.occasion == "spare"), None)):
            outcome.add(call_off(spare, because("test_can_wait")))
            return
        in_doubt = pool.testing.breaker or any(each.occasion == "control" for each in due)
        spares = () if in_doubt else self._spares(cluster, pool, settings.spares_every, now, outcome)
        taken: set[str] = set()
        for each in islice(chain(due, spares), free):
            if taken.isdisjoint(each.nodes):
                taken.update(each.nodes)
                name = f"{cluster.seq}-{len(outcome.groups)}"
                outcome.add(
                    d.ValidationOrdered(name, each.nodes, each.occasion, cause=each.cause, reason=each.reason)
                )

    def _spares(
        self, cluster: Cluster, pool: Pool, every: float, now: float, outcome: Outcome
    ) -> Iterator[Due]:
        self._racks &= cluster.racks.keys()
        for name in sorted(rack for rack in self._racks if cluster.racks[rack].pool == pool.name):
            room, since = cluster.rooms[pool.name].by_rack[name], cluster.ledger.validating_since
            idle = idle_nodes(cluster, name) if every and (room.protected or room.reserved) else []
            stale = [n.name for n in idle if outcome.due((n.tests[-1].at if n.tests else since) + every, now)]
            spares = sorted(kept_spares(cluster, name).intersection(stale)) if stale else []
            if not spares:
                self._racks.remove(name)
            why = because("spare_untested", every=rough_duration(every))
            yield from (Due((spare,), "spare", cluster.ledger.policy_ref, why) for spare in spares)


def _answer_requests(cluster: Cluster, outcome: Outcome) -> None:
    for ref, asked in cluster.inbox.items():
        if not isinstance(request := asked.request, ValidationRequested):
            continue
        node = cluster.nodes.get(request.node)
        if request.node in cluster.unracked or (node is None and cluster.ledger.source is None):
            return
        if why := _why_not(cluster, request.node):
            outcome.add(d.RequestDeclined(cause=ref, reason=why))
        else:
            why = because("operator", who=asked.by, note=request.note)
            outcome.add(d.ValidationQueued(request.node, cause=ref, reason=why))


def _why_not(cluster: Cluster, name: str) -> Reason | None:
    node = cluster.nodes.get(name)
    if node is None or not node.rack:
        return because("unknown_node", node=name)
    if cluster.settings.validation is None:
        return because("no_test")
    if not (pool := cluster.pool_at(node)).acts:
        return because("tests_not_run", pool=pool.name)
    if job := cluster.jobs.get(node.tenant or node.planned_for):
        return because("not_idle", node=name, job=job.name)
    if cluster.racks[node.rack].out_of_service:
        return because(
            "rack_incident" if cluster.racks[node.rack].incident else "maintenance", rack=node.rack
        )
    if node.health in ("failed", "draining") and all(signal.latched for signal in node.signals.values()):
        return because("return_first", node=name, health=node.health)
    return None if is_testable(cluster, node) else because("in_doubt", node=name, detail=node.reason)


def _control(cluster: Cluster, pool: Pool, now: float, outcome: Outcome) -> Iterator[Due]:
    """The test is tried on the idle node that is likeliest to pass it, before it fails any more."""
    testing = pool.testing
    if not (testing.breaker or len(testing.failed) >= BROKEN_AFTER - 1):
        return
    if testing.control_at and not outcome.due(testing.control_at + RETRY_AT_MOST, now):
        return
    hit = {cluster.nodes[name].rack for name in testing.failed}
    rooms = cluster.rooms[pool.name].by_shape.with_free(1)
    idle = (node for _, racks in rooms for rack in racks for node in idle_nodes(cluster, rack))
    if node := min(idle, key=lambda n: (n.rack in hit, risk(n, now), n.name), default=None):
        why = because("test_in_doubt")
        yield Due((node.name,), "control", testing.breaker or cluster.ledger.policy_ref, why)


def _waiting(cluster: Cluster, pool: Pool, now: float, outcome: Outcome) -> Iterator[Due]:
    """First the nodes of racks in which a job waits for one, and then those that have been out longest."""
    nodes = [node for node in map(cluster.nodes.__getitem__, cluster.to_test) if is_testable(cluster, node)]
    needed = {loss.rack for job in cluster.broken for loss in cluster.jobs[job].lost.values()}
    nodes = [node for node in nodes if cluster.pool_at(node) is pool]
    nodes.sort(key=lambda node: (node.rack not in needed, not node.test_asked, node.out_since, node.name))
    together = grouped((node.rack, node) for node in nodes if awaits_rack_test(cluster, node))
    for node in nodes:
        if node.test_asked and not node.test:
            yield Due((node.name,), "asked", node.test_asked, because("test_asked"))
        elif awaits_rack_test(cluster, node):
            if (members := together.pop(node.rack, None)) and not pool.testing.breaker:
                yield from search(cluster, cluster.racks[node.rack], members, now, outcome)
        elif not (node.test or pool.testing.breaker) and outcome.due(retry_at(tests_since_out(node)), now):
            yield Due((node.name,), "proving", node.verdict_ref, because("is_proving"))
