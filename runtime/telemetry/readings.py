"""The metrics that are read off the state, and what each is called."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rackward.analysis.measures.gauges import healthy_nodes, is_fragmented, rack_gauges, stranded_nodes
from rackward.analysis.trust import is_stuck, why_test_is_broken
from rackward.state.cluster import Cluster
from rackward.state.views import job_state, split_slices

MAX_RACKS = 1500  # with series of their own; the SDK lumps together what is over 2,000
MAX_SLICE = 36

Sample = tuple[str, dict[str, str], float]
Series = list[tuple[dict[str, str], float]]  # of one metric

GAUGES = {
    "pool.nodes": "Nodes in the pool.",
    "pool.down_nodes": "Failed nodes.",
    "pool.proving_nodes": "Nodes that take no work until the site's test has passed.",
    "pool.stuck_nodes": "Proving nodes whose test keeps proving nothing, or whose rack's test is stuck.",
    "pool.quarantined_nodes": "Nodes that are kept out since they keep failing.",
    "pool.tests_running": "Tests that are ordered and have not ended.",
    "pool.test_breaker_tripped": "1 while the test of a node or of a rack is taken for broken, and skipped.",
    "pool.occupancy": "Allocated nodes over those that have not failed.",
    "pool.fragmentation": "Stranded nodes over those that have not failed.",
    "pool.split_slices": "Slices that lie in several racks now.",
    "pool.breaker_tripped": "1 while the breaker doubts a burst of verdicts.",
    "pool.paused": "1 while the pool is paused or released.",
    "pool.enforcing": "1 in enforce mode.",
    "pool.goodput": "The share of the time of live, watched jobs that went into progress that was kept.",
    "jobs": "Jobs that have not ended, by state.",
    "rack.allocated_nodes": "Nodes that a job has, or its share of one.",
    "rack.down_nodes": "Failed nodes.",
    "rack.stranded_nodes": "Nodes that are idle while a job waits that the pool has enough idle nodes for.",
    "rack.spares": "Spares, in each rack that has a protected slice.",
    "incidents": "Racks with an open incident.",
    "queue.oldest_seconds": "The longest wait so far of a job that has not started.",
    "backend.up": "1 while the backend answers.",
    "facts.age_seconds": "Time since the last fact about the fleet. Only changes are facts.",
    "log.sequence": "The last commit that this process has folded.",
    "nats.connected": "1 while this process reaches NATS.",
    "notifications.waiting": "What this process has yet to tell an endpoint.",
    "part.running": "1 for each controller, and the backend, that this process was started with.",
}
# By their keys in the ledger's totals, so they count the whole log and outlive a restart.
_TOTALS = {
    "swaps": ("swaps", "Ranks that got another node of their rack."),
    "shrinks": ("shrinks", "Times that a job went on with fewer slices."),
    "growths": ("growths", "Times that a shrunken job got slices back."),
    "slice_moves": ("slice_moves", "Slices that a repair moved to another rack."),
    "reclaims": ("reclaims", "Borrowers that were stopped for a spare."),
    "defrag_moves": ("defrag_moves", "Jobs that were moved to clear a rack."),
    "submitted": ("jobs.submitted", "Jobs that were submitted."),
    "skipped": ("facts.skipped", "Malformed commits that were skipped."),
}
COUNTERS = dict(_TOTALS.values()) | {
    "jobs.ended": "Jobs that have ended, by outcome.",
    "notifications.failures": "Tries to send a notification that have failed.",
    "pool.tests": "Tests that have ended, by result.",
    "pool.stalls": "Times that a watched job was silent for longer than is usual for it.",
    "pool.hangs": "Stalls that were taken for hangs.",
    "pool.measured_node_seconds": "All the time of watched jobs, up to their last reported steps.",
    "pool.lost_node_seconds": "The part of that time which did not go into progress that was kept, by cause.",
    "advice": "What enforce mode would have done, by action.",
    "split_slices": "Slices that were placed across racks.",
    "controller.decisions": "Commits that the controller wrote.",
    "controller.conflicts": "Commits that lost to another's, and were decided again.",
}
_STATES = ("queued", "starting", "running", "stalled", "suspended", "degraded", "moving")
_OUTCOMES = ("finished", "failed", "cancelled", "rejected")
_ACTIONS = ("swap", "reclaim", "move", "degrade", "requeue", "drain", "defrag", "restart")


def slice_label(size: int) -> str:
    return str(size) if size <= MAX_SLICE else "larger"


def read_state(cluster: Cluster) -> Iterator[Sample]:
    """All that changes only with a commit."""
    yield from _fleet(cluster)
    yield from _trust(cluster)
    yield from _jobs(cluster)
    totals = cluster.ledger.totals
    for key, (name, _) in _TOTALS.items():
        yield name, {}, totals.get(key, 0)
    for outcome in _OUTCOMES:
        yield "jobs.ended", {"outcome": outcome}, totals.get(outcome, 0)
    for action in _ACTIONS:
        yield "advice", {"action": action}, totals.get(f"advised_{action}", 0)
    yield "incidents", {}, len(cluster.incidents)
    yield "backend.up", {}, int(cluster.ready)
    yield "log.sequence", {}, cluster.seq


def _fleet(cluster: Cluster) -> Iterator[Sample]:
    fragmented = {pool: is_fragmented(cluster, pool) for pool in cluster.pools}
    allocated: defaultdict[str, float] = defaultdict(float)
    for number, (rack, (name, _, _)) in enumerate(sorted(cluster.rack_counts.items())):
        gauges, labels = rack_gauges(cluster, rack), {"pool": name, "rack": rack}
        allocated[name] += gauges.allocated
        if number < MAX_RACKS:
            yield "rack.allocated_nodes", labels, gauges.allocated
            yield "rack.down_nodes", labels, gauges.down
            yield "rack.stranded_nodes", labels, gauges.idle if fragmented[name] else 0
            room = cluster.rooms[name].by_rack[rack]
            # None is no shortage where nothing is protected, or where they have rightly given way.
            if room.protected and (room.spanned or room.headroom >= 0):
                yield "rack.spares", labels, gauges.spares
    for name, pool in cluster.pools.items():
        labels, healthy = {"pool": name}, healthy_nodes(cluster, name) or 1
        yield "pool.nodes", labels, cluster.size[name]
        yield "pool.down_nodes", labels, cluster.failed[name]
        yield "pool.occupancy", labels, allocated[name] / healthy
        yield "pool.fragmentation", labels, stranded_nodes(cluster, name) / healthy
        yield "pool.breaker_tripped", labels, int(bool(pool.breaker))
        yield "pool.paused", labels, int(pool.paused or bool(pool.release))
        yield "pool.enforcing", labels, int(pool.mode == "enforce")


def _trust(cluster: Cluster) -> Iterator[Sample]:
    counts: Counter[tuple[str, str]] = Counter()
    for node in map(cluster.nodes.__getitem__, cluster.signalled):
        if node.rack:
            pool = cluster.pool_at(node).name
            counts[pool, "proving_nodes"] += node.health == "proving"
            counts[pool, "stuck_nodes"] += is_stuck(cluster, node)
            counts[pool, "quarantined_nodes"] += node.quarantined
    for test in cluster.ledger.tests.values():
        counts[cluster.pool_at(cluster.nodes[test.nodes[0]]).name, "tests_running"] += 1
    for pool, own in cluster.pools.items():
        for name in ("proving_nodes", "stuck_nodes", "quarantined_nodes", "tests_running"):
            yield f"pool.{name}", {"pool": pool}, counts[pool, name]
        yield "pool.test_breaker_tripped", {"pool": pool}, int(bool(why_test_is_broken(own)))


def _jobs(cluster: Cluster) -> Iterator[Sample]:
    states: Counter[tuple[str, str]] = Counter()
    splits: Counter[str] = Counter()
    for job in cluster.jobs.values():
        if job.phase != "ended":
            pool = cluster.pool_of(job).name
            states[pool, job_state(job)] += 1
            splits[pool] += len(split_slices(cluster, job))
    for pool in cluster.pools:
        yield "pool.split_slices", {"pool": pool}, splits[pool]
        for state in _STATES:
            yield "jobs", {"pool": pool, "state": state}, states[pool, state]
