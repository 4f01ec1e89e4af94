"""The lists of `now`. Their cost goes with the live jobs, and not with the length of the log."""

from collections import Counter
from heapq import nsmallest
from urllib.parse import unquote

from msgspec.structs import asdict

from rackward.analysis.attention import Item, attention
from rackward.analysis.explain.deadlines import deadline_of
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.analysis.measures.quality import quality_of, warnings_of
from rackward.analysis.pools import pools_in_use, why_not_acting
from rackward.analysis.text import as_sentence, host_list
from rackward.console.documents import JobRow, Need, PoolRow, Some
from rackward.console.views.parts import first, size_of
from rackward.state.cluster import Cluster
from rackward.state.records import Job, Pool
from rackward.state.views import job_state, nodes_of

MAX_ROWS = 50


def needs(cluster: Cluster, now: float) -> tuple[Some[Need], int]:
    """With how many of them are acute."""
    found = [_need(cluster, item) for item in attention(cluster, now, at_once=True)]
    found.sort(key=lambda need: need.mended)
    return first(found, MAX_ROWS), sum(not need.mended for need in found)


def _need(cluster: Cluster, item: Item) -> Need:
    fields, deadline, mended = asdict(item), None, False
    if item.kind in ("job_degraded", "job_hung"):
        job = cluster.jobs[unquote(item.link.removeprefix("#/job/"))]
        if item.kind == "job_degraded":
            deadline = deadline_of(cluster, job)
        elif mended := _has_run_since(job, item.since):
            fields["title"] = item.title.removesuffix("has hung") + "had hung"
    return Need(**fields, deadline=as_sentence(deadline.text) if deadline else "", mended=mended)


def _has_run_since(job: Job, hung_at: float) -> bool:
    hang = job.training.hang
    if hang is None or hang.at != hung_at:  # it is a stall that nothing has ended
        return False
    return job_state(job) == "running" or (job.training.step or 0) > (hang.step or 0)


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
            name=pool.name,
            mode=pool.mode,
            racks=racks[pool.name],
            nodes=cluster.size[pool.name],
            note=_note(cluster, pool),
            warnings=list(warnings_of(quality_of(cluster, pool))),
        )
        for pool in pools
    ]


def _note(cluster: Cluster, pool: Pool) -> str:
    clauses = why_not_acting(cluster, pool), pool.why_paused and f"it was paused because {pool.why_paused}"
    return " ".join(as_sentence(clause) for clause in clauses if clause)
