"""The test of a rack's nodes together, after its maintenance."""

from collections.abc import Iterator

from rackward.controllers.health.proving.due import Due, idle_nodes, inconclusive_in_a_row, retry_at
from rackward.controllers.health.proving.halving import next_step
from rackward.controllers.health.proving.results import BROKEN_AFTER
from rackward.events import decisions as d
from rackward.events.reasons import because
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Cluster
from rackward.state.records import Node, Rack


def search(cluster: Cluster, rack: Rack, members: list[Node], now: float, outcome: Outcome) -> Iterator[Due]:
    """Yields the rack's next test, or else adds what its tests have shown to `outcome`."""
    own, pool = rack.test, cluster.pools[rack.pool]
    assert own is not None
    names, cause = tuple(sorted(node.name for node in members)), own.ref
    awaited = [node for node in map(cluster.nodes.__getitem__, rack.nodes) if node.awaits_rack_test]
    booting = any(node.signals and not node.pinned for node in awaited)
    starts = max(own.not_before, retry_at(own.tests), booting * (own.since + pool.policy.boot_grace))
    if any(node.test for node in awaited) or not outcome.due(starts, now):
        return
    if inconclusive_in_a_row(own.tests) >= BROKEN_AFTER and _never_runs_elsewhere(cluster, rack):
        why = because("rack_test_never_runs", rack=rack.name, detail=own.tests[-1].detail)
        outcome.add(d.RackTested(rack.name, names, False, broken=True, cause=cause, reason=why))
        return
    # What a node did before its last fault says nothing of it now.
    tests = [t for t in own.tests if all((cluster.nodes[n].failed_at or 0.0) < t.at for n in t.nodes)]
    passed = {test.nodes: test.result == "passed" for test in tests if test.result != "inconclusive"}
    what, nodes = next_step(names, [node.name for node in idle_nodes(cluster, rack.name)], passed)
    failures = [test for test in tests if test.result == "failed" and set(nodes) <= set(test.nodes)]
    detail = failures[-1].detail if failures else ""
    if what == "test":
        yield Due(
            nodes, "rack", cause, because("rack_halved" if failures else "maintenance_over", rack=rack.name)
        )
    elif what == "blame":
        why = because("fails_with_others", rack=rack.name, detail=detail)
        outcome.add(d.NodeFailed(nodes[0], "failed", by_test=True, cause=cause, reason=why))
    elif what == "passed":
        why = because("rack_passed" if passed else "no_partner", rack=rack.name)
        outcome.add(d.RackTested(rack.name, nodes, True, cause=cause, reason=why))
    elif any(passed.values()):
        why = because("rack_split", rack=rack.name, detail=detail)
        outcome.add(d.RackTested(rack.name, nodes, False, cause=cause, reason=why))
    else:
        control = pool.testing.pair if pool.testing.pair and pool.testing.pair.at >= tests[0].at else None
        if control is None and (pair := _idle_pair(cluster, rack)):
            yield Due(pair, "control", cause, because("test_in_doubt"))
            return
        broken = control is not None and control.result == "failed"
        why = because("rack_test_broken" if broken else "rack_fails", rack=rack.name, detail=detail)
        outcome.add(d.RackTested(rack.name, nodes, False, broken, cause=cause, reason=why))


def _idle_pair(cluster: Cluster, rack: Rack) -> tuple[str, ...]:
    """Two nodes in service, of another rack."""
    others = sorted(name for _, racks in cluster.rooms[rack.pool].by_shape.with_free(2) for name in racks)
    idle = (idle_nodes(cluster, name)[:2] for name in others if name != rack.name)
    return next((tuple(node.name for node in nodes) for nodes in idle if len(nodes) == 2), ())


def _never_runs_elsewhere(cluster: Cluster, rack: Rack) -> bool:
    others = (cluster.racks.get(cluster.nodes[name].rack) for name in cluster.to_test)
    searches = (other.test for other in others if other and other is not rack and other.pool == rack.pool)
    return any(each and inconclusive_in_a_row(each.tests) for each in searches)
