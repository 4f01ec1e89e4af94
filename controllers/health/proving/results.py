"""What follows from a test's end: a node's verdict, or the finding that the test itself is broken."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from rackward.controllers.health.verdicts import by_signals
from rackward.events import decisions as d
from rackward.events.reasons import Reason, because
from rackward.events.times import rough_duration
from rackward.events.validation import Result
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Cluster
from rackward.state.records import Node, Pool, Validation
from rackward.state.validation import BY_TEST, awaits_rack_test, is_wanted

# The runner ends a test at its timeout, and gets this long to say so.
_REPORT_GRACE = 60.0
# Failures in a row, on different nodes, that show a broken test if one of those nodes was in service.
BROKEN_AFTER = 3


def end_a_test(cluster: Cluster, now: float, outcome: Outcome) -> None:
    """One at a time, since each result bears on what the next one means."""
    for test in cluster.ledger.tests.values():
        if decisions := [*_ending(cluster, test, now, outcome)]:
            outcome.add(*decisions)
            return


def _ending(cluster: Cluster, test: Validation, now: float, outcome: Outcome) -> Iterator[d.Decision]:
    pool, settings = cluster.pool_at(cluster.nodes[test.nodes[0]]), cluster.settings.validation
    result: Result
    if test.report is not None:
        result, why = test.report.result, because(f"test_{test.report.result}", detail=test.report.detail)
    elif settings is None or not is_wanted(cluster, test):
        taken = any(node.tenant or node.plan for node in map(cluster.nodes.__getitem__, test.nodes))
        yield call_off(test, because("test_gives_way" if taken else "test_unwanted"))
        return
    elif outcome.due(test.at + (limit := pool.policy.start_timeout + settings.timeout) + _REPORT_GRACE, now):
        result, why = "inconclusive", because("test_overdue", timeout=rough_duration(limit))
    else:
        return
    yield d.ValidationEnded(test.id, test.nodes, result, cause=test.ref, reason=why)
    node = cluster.nodes[test.nodes[0]]
    if len(test.nodes) > 1:
        return  # the search of the rack goes on from here
    if result == "inconclusive":
        count = len({*pool.testing.inconclusive, node.name})
        if count > pool.policy.rack_size and not pool.testing.breaker:
            why = because(
                "test_never_runs", count=count, detail=test.report.detail if test.report else why.text
            )
            yield from _trip(cluster, pool, (), test.ref, why)
    elif result == "passed":
        if pool.testing.breaker:
            yield d.ValidationBreakerReset(
                pool.name, cause=test.ref, reason=because("test_works", node=node.name)
            )
        if node.health in ("healthy", "proving") and not (node.signals or awaits_rack_test(cluster, node)):
            yield d.NodeProved(node.name, cause=test.ref, reason=why)
    elif not pool.testing.breaker:
        yield from _failure(cluster, pool, node, test, why)


def call_off(test: Validation, why: Reason) -> d.ValidationEnded:
    return d.ValidationEnded(test.id, test.nodes, cause=test.ref, reason=why)


def _failure(cluster: Cluster, pool: Pool, node: Node, test: Validation, why: Reason) -> Iterator[d.Decision]:
    failed = {**pool.testing.failed, node.name: not node.unproved}
    # Nodes that were out may well all be bad, so they alone show nothing until much of the pool is at stake.
    much = min(cluster.size[pool.name] // 2, 2 * pool.policy.rack_size + 1)
    if len(failed) >= max(BROKEN_AFTER, 0 if any(failed.values()) else much):
        why = because("test_broken", count=len(failed), detail=why.data.get("detail", ""))
        excused = [name for name in failed if not cluster.nodes[name].condemned]
        yield from _trip(cluster, pool, excused, test.ref, why)
    elif node.rack and not node.job:  # else the host has started a job there since, which is not stopped
        yield d.NodeFailed(node.name, "failed", by_test=True, cause=test.ref, reason=why)
    elif node.rack:
        yield d.NodeDrained(node.name, "draining", True, cause=test.ref, reason=why)


def _trip(
    cluster: Cluster, pool: Pool, failed: Iterable[str], cause: str, why: Reason
) -> Iterator[d.Decision]:
    yield d.ValidationBreakerTripped(pool.name, tuple(failed), cause=cause, reason=why)
    for node in map(cluster.nodes.__getitem__, failed):
        if node.pinned == "failed" and node.failed_by == BY_TEST:
            verdict = by_signals(replace(node, checked=True), "", pool.policy, cluster.time, Outcome())
            yield verdict if node.signals else replace(verdict, cause=cause, reason=because("test_void"))
