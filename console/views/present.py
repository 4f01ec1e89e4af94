"""The lists of `now`. Their cost goes with the live jobs, and not with the length of the log."""

from collections import Counter
from heapq import nsmallest

from rackward.analysis.attention import Item, attention
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.analysis.pools import pools_in_use, why_not_acting
from rackward.analysis.text import host_list
from rackward.console.documents import JobRow, PoolRow, Some
from rackward.console.views.parts import first, size_of
from rackward.state.cluster import Cluster
from rackward.state.records import Job
from rackward.state.views import job_state, nodes_of

MAX_ROWS = 50


def needs(cluster: Cluster, now: float) -> Some[Item]:
    return first(attention(cluster, now), MAX_ROWS)


def queue_and_running(cluster: Cluster) -> tuple[Some[JobRow], Some[JobRow]]:
    waiting = Waiting(cluster)
    queued: list[Job] = []
    placed: list[Job] = []
    for job in cluster.jobs.values():
        if job.phase != "ended":
            (queued if job_state(job) == "queued" else placed).append(job)

    def some(jobs: list[Job], of: list[Job]) -> Some[JobRow]:
        return Some([_row(cluster, job, waiting) for job in jobs], len(of) - len(jobs))

    return (
        some(nsmallest(MAX_ROWS, queued, key=lambda job: job.place_in_queue), queued),
        some(nsmallest(MAX_ROWS, placed, key=_worst_first), placed),
    )


def _worst_first(job: Job) -> tuple[bool, int, int]:
    return job_state(job) in ("running", "starting"), -job.spec.nodes, job.order


def _row(cluster: Cluster, job: Job, waiting: Waiting) -> JobRow:
    racks = {cluster.nodes[name].rack for name in nodes_of(job) if name} - {""}
    return JobRow(
        id=job.id,
        name=job.name,
        state=job_state(job),
        pool=job.pool or job.spec.pool,
        nodes=job.spec.nodes,
        size=size_of(job),
        submitted_at=job.submitted_at,
        racks=host_list(sorted(racks)),
        reason=waiting.reason(job),
        step=job.training.step,
    )


def pool_rows(cluster: Cluster) -> list[PoolRow]:
    racks = Counter(rack.pool for rack in cluster.racks.values())
    pools = map(cluster.pools.__getitem__, pools_in_use(cluster, sorted(cluster.pools)))
    return [
        PoolRow(
            pool.name, pool.mode, racks[pool.name], cluster.size[pool.name], why_not_acting(cluster, pool)
        )
        for pool in pools
    ]
