"""Which nodes are tested next, within `max_at_once`."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import NamedTuple

from rackward.controllers.health.proving.halving import next_step
from rackward.controllers.health.proving.results import BROKEN_AFTER, call_off, end_a_test, trip
from rackward.events import decisions as d
from rackward.events.facts import ValidationRequested
from rackward.events.groups import grouped
from rackward.events.reasons import Reason, because
from rackward.events.settings import ValidationSettings
from rackward.events.times import rough_duration
from rackward.events.validation import Occasion
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Changes, Cluster
from rackward.state.fences import kept_spares
from rackward.state.records import Node, Pool, Rack, Tested
from rackward.state.risk import risk
from rackward.state.validation import RETRY_AT_MOST, awaits_rack_test, is_testable

_FIRST_RETRY = 60.0


class Due(NamedTuple):
    nodes: tuple[str, ...]
    occasion: Occasion
    cause: str
    reason: Reason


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
        if any(test.occasion == "control" for test in running) and not pool.testing.breaker:
            return
        decided = len(outcome.groups)
        due = (
            [*_control(cluster, pool, now, outcome)] if all(t.occasion != "control" for t in running) else []
        )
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
            idle = _idle_nodes(cluster, name) if every and (room.protected or room.reserved) else []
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
    if node.health in ("failed", "draining"):
        return because("return_first", node=name, health=node.health)
    return None if is_testable(cluster, node) else because("in_doubt", node=name, detail=node.reason)


def _idle_nodes(cluster: Cluster, rack: str) -> list[Node]:
    """Those that are in service, and have no test."""
    free = cluster.rooms[cluster.racks[rack].pool].by_rack[rack].free
    return [node for node in map(cluster.nodes.__getitem__, free) if not (node.test or node.test_asked)]


def _control(cluster: Cluster, pool: Pool, now: float, outcome: Outcome) -> Iterator[Due]:
    """The test is tried on the idle node that is likeliest to pass it, before it fails any more."""
    testing = pool.testing
    if not (testing.breaker or len(testing.failed) >= BROKEN_AFTER - 1):
        return
    if testing.control_at and not outcome.due(testing.control_at + RETRY_AT_MOST, now):
        return
    hit = {cluster.nodes[name].rack for name in testing.failed}
    rooms = cluster.rooms[pool.name].by_shape.with_free(1)
    idle = (node for _, racks in rooms for rack in racks for node in _idle_nodes(cluster, rack))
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
            if members := together.pop(node.rack, None):
                yield from _search(cluster, cluster.racks[node.rack], members, now, outcome)
        elif not node.test and outcome.due(_retry_at(node.tests), now):
            yield Due((node.name,), "proving", node.verdict_ref, because("is_proving"))


def _retry_at(tests: Sequence[Tested]) -> float:
    count = sum(1 for _ in takewhile(lambda test: test.result == "inconclusive", reversed(tests)))
    return tests[-1].at + min(_FIRST_RETRY * 2.0 ** min(count - 1, 10), RETRY_AT_MOST) if count else 0.0


def _search(cluster: Cluster, rack: Rack, members: list[Node], now: float, outcome: Outcome) -> Iterator[Due]:
    """Yields the rack's next test, or else adds what its tests have shown to `outcome`."""
    search, pool = rack.test, cluster.pools[rack.pool]
    assert search is not None
    awaited = [node for node in map(cluster.nodes.__getitem__, rack.nodes) if node.awaits_rack_test]
    booting = any(node.signals and not node.pinned for node in awaited)
    starts = max(
        search.not_before, _retry_at(search.tests), booting * (search.since + pool.policy.boot_grace)
    )
    if any(node.test for node in awaited) or not outcome.due(starts, now):
        return
    # What a node did before its last fault says nothing of it now.
    tests = [t for t in search.tests if all((cluster.nodes[n].failed_at or 0.0) < t.at for n in t.nodes)]
    passed = {test.nodes: test.result == "passed" for test in tests if test.result != "inconclusive"}
    partners = [node.name for node in _idle_nodes(cluster, rack.name)]
    what, nodes = next_step(tuple(sorted(node.name for node in members)), partners, passed)
    failures = [test for test in tests if test.result == "failed" and set(nodes) <= set(test.nodes)]
    detail, cause = failures[-1].detail if failures else "", search.ref
    if what == "test":
        yield Due(
            nodes, "rack", cause, because("rack_halved" if failures else "maintenance_over", rack=rack.name)
        )
    elif what == "blame":
        why = because("fails_with_others", rack=rack.name, detail=detail)
        outcome.add(d.NodeFailed(nodes[0], "failed", by_test=True, cause=cause, reason=why))
    elif what == "passed":
        why = because("rack_passed" if passed else "no_partner", rack=rack.name, count=len(nodes))
        outcome.add(d.RackTested(rack.name, nodes, True, cause=cause, reason=why))
    elif not any(passed.values()) and _another_is_stuck(cluster, rack):
        outcome.add(*trip(cluster, pool, (), cause, because("rack_test_broken", detail=detail)))
    else:
        why = because("rack_split" if any(passed.values()) else "rack_fails", rack=rack.name, detail=detail)
        outcome.add(d.RackTested(rack.name, nodes, False, cause=cause, reason=why))


def _another_is_stuck(cluster: Cluster, rack: Rack) -> bool:
    others = (cluster.racks.get(cluster.nodes[name].rack) for name in cluster.to_test)
    return any(o and o is not rack and o.pool == rack.pool and o.test and o.test.stuck for o in others)
