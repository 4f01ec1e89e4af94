"""The metrics that name a job or a node, for a site that has set `names_in_metrics`.

Each has a limit on its series. The choice depends on the log alone, so all processes make the same one.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from rackward.analysis.goodput.account import Goodput
from rackward.analysis.text import plain
from rackward.analysis.trust import is_stuck
from rackward.runtime.telemetry.readings import Sample
from rackward.state.cluster import Cluster
from rackward.state.records import Job, Node
from rackward.state.views import job_state

MAX_JOBS = 50  # for each kind of trouble
MAX_GOODPUTS = 20
MAX_NODES = 200  # for each reason to be out
MAX_NAME = 100  # characters of a job's name. Its id is whole, since that tells the series apart.
LONG_WAIT = 3600.0

NAMED = {
    "job.degraded": "1 while the job lacks a node or a rank.",
    "job.stalled": "1 while the job is silent for longer than is usual for it.",
    "job.missing_nodes": "The nodes that a shrunken job lacks of its full size.",
    "job.waiting_seconds": "How long the job has been in the queue, once that is an hour.",
    "job.goodput": "The share of a large, watched job's time that went into progress that was kept.",
    "node.failed": "1 while the node is failed.",
    "node.quarantined": "1 while the node is kept out since it keeps failing.",
    "node.stuck": "1 while the node is proving, and no test has been able to judge it.",
    "pool.unnamed": "Jobs or nodes that the limit on a metric's series leaves out.",
}

_Item = TypeVar("_Item", Job, Node)


def read_named(cluster: Cluster, goodput: Goodput, now: float) -> Iterator[Sample]:
    yield from _jobs(cluster, goodput, now)
    yield from _nodes(cluster)


def _jobs(cluster: Cluster, goodput: Goodput, now: float) -> Iterator[Sample]:
    degraded, stalled, shrunken, waiting = [], [], [], []
    for job in cluster.jobs.values():
        if job.phase == "ended":
            continue
        state = job_state(job)
        if state == "degraded":
            degraded.append(job)
        elif state == "stalled":
            stalled.append(job)
        elif state == "queued" and _waits_for_nodes(job) and now - job.queued_at >= LONG_WAIT:
            waiting.append(job)
        if job.phase == "placed" and job.spec.nodes < job.spec.asked:
            shrunken.append(job)
    accounts = {each.job.id: each for each in goodput.accounts() if each.measured and each.ended_at is None}
    watched = [each.job for each in accounts.values()]

    def largest(job: Job) -> tuple[float, int]:
        return -job.full_size, job.order

    def longest(job: Job) -> tuple[float, int]:
        return job.queued_at, job.order

    yield from _named(cluster, "job.degraded", degraded, MAX_JOBS, largest)
    yield from _named(cluster, "job.stalled", stalled, MAX_JOBS, largest)
    yield from _named(
        cluster, "job.missing_nodes", shrunken, MAX_JOBS, largest, lambda job: job.spec.asked - job.spec.nodes
    )
    yield from _named(
        cluster, "job.waiting_seconds", waiting, MAX_JOBS, longest, lambda job: now - job.queued_at
    )
    yield from _named(
        cluster,
        "job.goodput",
        watched,
        MAX_GOODPUTS,
        largest,
        lambda job: accounts[job.id].figures(now).goodput,
    )


def _waits_for_nodes(job: Job) -> bool:
    """A job that its scheduler keeps back, as for a hold or a dependency, is in no trouble."""
    return job.phase == "queued" and job.terms.blocked_by in ("", "resources")


def _nodes(cluster: Cluster) -> Iterator[Sample]:
    hit = (cluster.racks[rack] for rack, (_, _, failed) in cluster.rack_counts.items() if failed)
    failed = [node for rack in hit for name in rack.nodes if (node := cluster.nodes[name]).health == "failed"]
    signalled = [node for name in cluster.signalled if (node := cluster.nodes[name]).rack]

    def longest(node: Node) -> tuple[float, str]:
        return node.out_since, node.name

    for metric, nodes in (
        ("node.failed", failed),
        ("node.quarantined", [node for node in signalled if node.quarantined]),
        ("node.stuck", [node for node in signalled if is_stuck(cluster, node)]),
    ):
        yield from _named(cluster, metric, nodes, MAX_NODES, longest)


def _named(
    cluster: Cluster,
    metric: str,
    items: list[_Item],
    limit: int,
    order: Callable[[_Item], tuple[float, int | str]],
    value: Callable[[_Item], float | None] = lambda item: 1,
) -> Iterator[Sample]:
    """The first `limit` of `items`, and for each pool the number of the rest."""
    unnamed = Counter(_pool(cluster, item) for item in items)
    for item in heapq.nsmallest(limit, items, key=order):
        pool = _pool(cluster, item)
        unnamed[pool] -= 1
        if (measured := value(item)) is not None:
            yield metric, {"pool": pool} | _labels(item), measured
    for pool in cluster.pools:
        yield "pool.unnamed", {"pool": pool, "metric": metric.replace(".", "_")}, unnamed[pool]


def _pool(cluster: Cluster, item: Job | Node) -> str:
    return (cluster.pool_of(item) if isinstance(item, Job) else cluster.pool_at(item)).name


def _labels(item: Job | Node) -> dict[str, str]:
    """Not `job` or `node`, which Prometheus and its usual configs give to the process that is scraped."""
    if isinstance(item, Job):
        return {"job_id": item.id, "job_name": plain(item.name)[:MAX_NAME]}
    return {"rack": item.rack, "node_name": item.name}
