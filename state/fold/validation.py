"""Folds the orders and results of the site's test."""

from typing import assert_never

from rackward.events import decisions as d
from rackward.events.facts import ValidationFinished
from rackward.state.cluster import Cluster
from rackward.state.fold.intent import edit_node
from rackward.state.fold.risk import excuse
from rackward.state.records import Node, Rack, RackTest, Tested, Testing, Validation
from rackward.state.validation import BY_TEST, RETRY_AT_MOST, is_wanted, proves_nodes

KEPT_TESTS = 8  # of a node
_KEPT_RACK_TESTS = 1000


def fold_validation(cluster: Cluster, event: d.ValidationDecision, ref: str) -> None:
    match event:
        case d.ValidationQueued():
            edit_node(cluster, event.node).test_asked = ref
        case d.ValidationOrdered():
            cluster.ledger.tests[event.test] = Validation(
                event.test, event.nodes, event.occasion, cluster.time, ref
            )
            for name in event.nodes:
                edit_node(cluster, name).test = event.test
        case d.ValidationEnded():
            _end(cluster, cluster.ledger.tests.pop(event.test), event)
        case d.RackTested():
            rack = cluster.racks[event.rack]
            if rack.test is not None:
                stuck, until = (
                    ("", 0.0)
                    if event.passed or event.broken
                    else (event.reason.text, cluster.time + RETRY_AT_MOST)
                )
                rack.test = RackTest(rack.test.since, ref, [], stuck, until)
            if event.broken:
                testing = cluster.pools[rack.pool].testing
                if not (testing.breaker or testing.rack_broken):
                    testing.broken_at = cluster.time
                testing.rack_broken = event.reason.text
            for name in event.nodes:
                node = edit_node(cluster, name)
                if event.passed or event.broken:
                    leave_rack_test(cluster, node)
        case d.ValidationBreakerTripped():
            cluster.pools[event.pool].testing = Testing(
                breaker=ref, why=event.reason.text, control_at=cluster.time, broken_at=cluster.time
            )
            for node in map(cluster.nodes.__getitem__, event.nodes):
                if node.failed_by == BY_TEST and node.faults and node.faults[-1].ref == node.verdict_ref:
                    excuse(cluster, node, "test")
            cluster.changes.everything = True
        case d.ValidationBreakerReset():
            cluster.pools[event.pool].testing = Testing()
            cluster.changes.everything = True
        case _:
            assert_never(event)


def report_test(cluster: Cluster, fact: ValidationFinished, ref: str) -> None:
    """A test that was to give way may have been killed for it, so its end says nothing."""
    test = cluster.ledger.tests.get(fact.test)
    if test is not None and test.report is None and is_wanted(cluster, test):
        test.report, test.ref = fact, ref
        for name in test.nodes:
            edit_node(cluster, name).test_failed = fact.result == "failed" and len(test.nodes) == 1


def _end(cluster: Cluster, test: Validation, event: d.ValidationEnded) -> None:
    nodes, report = [edit_node(cluster, name) for name in test.nodes], test.report
    first, pool = nodes[0], cluster.pool_at(nodes[0])
    cluster.changes.pools.add(pool.name)
    for node in nodes:
        node.test, node.test_failed = "", False
    if test.occasion != "rack" and (event.result or test.occasion == "asked"):
        first.test_asked = ""
    if event.result is None:
        return
    detail, bandwidth = (report.detail, report.bandwidth) if report else (event.reason.text, 0.0)
    tested = Tested(cluster.time, test.occasion, test.nodes, event.result, detail, bandwidth)
    for node in nodes:
        node.tests = (*node.tests[1 - KEPT_TESTS :], tested)
    testing = pool.testing
    if len(nodes) > 1:
        testing.rack_broken = "" if event.result == "passed" else testing.rack_broken
        if test.occasion == "control":
            testing.pair = tested
        elif first.rack and (search := cluster.racks[first.rack].test):
            search.tests = [*search.tests[1 - _KEPT_RACK_TESTS :], tested]
        return
    testing.inconclusive = testing.inconclusive | {first.name: None} if event.result == "inconclusive" else {}
    if test.occasion == "control":
        testing.control_at = cluster.time
    if event.result == "passed":
        for name in testing.failed:
            cluster.nodes[name].condemned = cluster.nodes[name].unproved
        first.unproved, first.condemned, testing.failed, testing.control_at = False, False, {}, 0.0
    elif event.result == "failed" and not testing.breaker:
        testing.failed[first.name] = not first.unproved


def void_proof(cluster: Cluster, node: Node) -> None:
    """The node has gone out of service, so no test until now proves it."""
    node.unproved, node.test_asked = True, ""
    test = cluster.ledger.tests.get(node.test)
    if test is not None and (test.report is None or test.report.result != "failed"):
        test.report, test.void = None, True


def end_maintenance(cluster: Cluster, rack: Rack, ref: str) -> None:
    settings = cluster.settings.validation
    if settings is not None and proves_nodes(cluster, cluster.pools[rack.pool]):
        idle = [node for node in map(cluster.nodes.__getitem__, rack.nodes) if not node.job]
        for node in idle:
            node.unproved, node.awaits_rack_test = True, settings.tests_racks
        rack.test = RackTest(cluster.time, ref) if idle and settings.tests_racks else None


def leave_rack_test(cluster: Cluster, node: Node) -> None:
    if node.awaits_rack_test:
        node.awaits_rack_test, rack = False, cluster.racks[node.rack]
        if not any(cluster.nodes[name].awaits_rack_test for name in rack.nodes):
            rack.test = None
