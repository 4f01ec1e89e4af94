"""The page of a job."""

from collections.abc import Iterator
from itertools import pairwise

from rackward.analysis.explain.outlook import of_job
from rackward.analysis.goodput.document import share_of
from rackward.analysis.incidents.post_mortem import Tariff
from rackward.analysis.text import host_list
from rackward.console.documents import Command, IncidentRow, JobPage, Named, Place, Some, Stint
from rackward.console.job_records import JobRecord
from rackward.console.survey import Survey
from rackward.console.views.parts import command, size_of, time_classes
from rackward.state.cluster import Cluster
from rackward.state.views import job_state

MAX_STINTS = 300
MAX_NAMESAKES = 10


def job_page(
    survey: Survey,
    cluster: Cluster,
    record: JobRecord,
    incidents: list[IncidentRow],
    tariff: Tariff,
    now: float,
) -> JobPage:
    job, labels = record.job, record.job.spec.labels
    outlook = of_job(cluster, job, now)
    figures = survey.goodput.figures(job.id, now) or record.goodput
    named = survey.jobs.by_name[job.name]
    others = [each.job for each in named[: -MAX_NAMESAKES - 2 : -1] if each is not record][:MAX_NAMESAKES]
    return JobPage(
        id=job.id,
        name=job.name,
        state=job_state(job),
        summary=outlook.summary,
        would_change=outlook.would_change,
        kind=job.spec.kind,
        pool=job.pool or job.spec.pool,
        user=labels.get("user", ""),
        account=labels.get("account") or labels.get("namespace", ""),
        size=size_of(job),
        submitted_at=job.submitted_at,
        started_at=figures.started_at if figures else None,
        ended_at=record.ended_at,
        stints=_stints(record),
        steps=record.steps.points if record.steps else [],
        checkpoints=record.checkpoints.points if record.checkpoints else [],
        unseen=job.training.unseen,
        goodput=share_of(figures.seconds) if figures else None,
        measured=bool(figures and figures.measured),
        classes=time_classes(figures.seconds, figures.size, tariff) if figures else [],
        incidents=incidents,
        history=Some(record.history, record.happenings - len(record.history)),
        namesakes=Some([Named(each.id, each.name) for each in others], len(named) - 1 - len(others)),
        commands=list(_commands(cluster, record, bool(figures), bool(incidents))),
    )


def _stints(record: JobRecord) -> Some[Stint]:
    turns = record.turns
    spans = [(turn, following.at) for turn, following in pairwise(turns[-MAX_STINTS - 1 :])]
    goes_on = record.ended_at is None or bool(turns[-1].places)
    shown = [*spans, *[(turns[-1], None)] * goes_on][-MAX_STINTS:]
    places = {
        own: Place(*own, host_list(own[1])) for own in {own for turn, _ in shown for own in turn.places}
    }
    rows = [
        Stint(turn.seq, turn.at, until, turn.state, tuple(places[own] for own in turn.places))
        for turn, until in shown
    ]
    return Some(rows, len(turns) - (not goes_on) - len(rows))


def _commands(cluster: Cluster, record: JobRecord, has_run: bool, was_hit: bool) -> Iterator[Command]:
    job = record.job
    yield command("Ask why it is as it is", "explain --kind job", job.id)
    if has_run:
        yield command("See where its time went", "goodput", job.id)
    if was_hit:
        yield command("List the incidents that hit it", "incidents", job.id)
    stuck = job_state(job) in ("degraded", "stalled")
    if stuck and job.spec.kind == "placed" and cluster.find(job.name) is job:
        yield command("Cancel it, if it should not wait for a repair", "cancel", job.name)
