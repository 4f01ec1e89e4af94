"""What `goodput --json` prints, and the text is drawn from."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from rackward.analysis.goodput.account import Goodput
from rackward.analysis.goodput.checkpoints import CheckpointAdvice, FaultRate, advise, fault_rate
from rackward.analysis.goodput.figures import CLASSES, Class, JobGoodput, Pace, Total, goodput_of, sum_of
from rackward.events.groups import grouped
from rackward.events.jobs import job_name
from rackward.events.times import format_time

Grouping = Literal["user", "account", "pool"]


class JobDocument(Struct, frozen=True, kw_only=True):
    id: str
    nodes: int
    pool: str
    user: str
    account: str
    started_at: str
    ended_at: str | None
    goodput: float | None
    measured: bool
    seconds: dict[str, float]
    assumed_seconds: dict[str, float]
    faults: int
    stalls: int
    hangs: int
    checkpoints: CheckpointAdvice | None
    placements: list[Pace]


class GroupDocument(Struct, frozen=True, kw_only=True):
    jobs: int
    goodput: float | None  # of the measured jobs
    node_seconds: dict[str, float]
    unmeasured_goodput: float | None
    unmeasured_node_seconds: dict[str, float]


class Document(Struct, frozen=True, kw_only=True):
    seq: int
    at: str
    jobs: dict[str, JobDocument]  # by name. An earlier job of the same name is under its id.
    total: GroupDocument
    groups: dict[str, GroupDocument]
    fault_rate: FaultRate


def document(goodput: Goodput, seq: int, now: float, by: Grouping | None, listed_only: bool) -> Document:
    """With `listed_only`, the sums are of the jobs that are listed, and otherwise of all."""
    jobs, totals = goodput.jobs(now), goodput.totals(now)
    rate = fault_rate(sum_of(totals.values()))
    sums = [(getattr(owner, by or "pool"), total) for owner, total in totals.items()]
    if listed_only:
        sums = [(getattr(job, by or "pool"), _alone(job)) for job in jobs]
    latest = {job_name(job.id): job.id for job in jobs}
    names = {job: name for name, job in latest.items()}
    return Document(
        seq=seq,
        at=format_time(now),
        jobs={names.get(job.id, job.id): _job(job, rate) for job in jobs},
        total=_group(sum_of(total for _, total in sums)),
        groups={name: _group(sum_of(own)) for name, own in sorted(grouped(sums).items()) if by},
        fault_rate=rate,
    )


def _alone(job: JobGoodput) -> Total:
    total = Total()
    total.add_job(job)
    return total


def _rounded(seconds: Mapping[Class, float]) -> dict[str, float]:
    return {name: max(round(seconds.get(name, 0.0), 6), 0.0) for name in CLASSES}


def share_of(seconds: Mapping[Class, float]) -> float | None:
    share = goodput_of(seconds)
    return None if share is None else max(round(share, 6), 0.0)


def _job(job: JobGoodput, rate: FaultRate) -> JobDocument:
    return JobDocument(
        id=job.id,
        nodes=job.nodes,
        pool=job.pool,
        user=job.user,
        account=job.account,
        started_at=format_time(job.started_at),
        ended_at=None if job.ended_at is None else format_time(job.ended_at),
        goodput=share_of(job.seconds),
        measured=job.measured,
        seconds=_rounded(job.seconds),
        assumed_seconds=_rounded(job.assumed),
        faults=job.faults,
        stalls=job.stalls,
        hangs=job.hangs,
        checkpoints=advise(job, rate),
        placements=job.paces,
    )


def _group(total: Total) -> GroupDocument:
    return GroupDocument(
        jobs=total.jobs,
        goodput=share_of(total.measured),
        node_seconds=_rounded(total.measured),
        unmeasured_goodput=share_of(total.unmeasured),
        unmeasured_node_seconds=_rounded(total.unmeasured),
    )
