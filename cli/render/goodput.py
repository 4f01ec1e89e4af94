"""Goodput as text: by job, by cause, by owner, and of one job."""

from collections.abc import Iterator, Mapping

from rackward.analysis.goodput.checkpoints import FEWEST_FAULTS, CheckpointAdvice, FaultRate, loses_no_work
from rackward.analysis.goodput.document import Document, GroupDocument, JobDocument
from rackward.analysis.goodput.figures import CLASSES, MEANINGS
from rackward.analysis.text import called, counted, plain
from rackward.cli.render.screen import paint
from rackward.cli.render.table import aligned, table
from rackward.events.times import rough_duration

_MOST_JOBS = 40
_UNMEASURED = (
    "~ is assumed, since no steps were seen: such a job counts as productive whenever it runs, but for "
    "restart_time after a restart.\n"
    "To measure a job under `launch`, give --progress a pattern that matches its steps. "
    "Any other job opts in with `progress`."
)


def _percent(share: float | None, measured: bool = True) -> str:
    return "-" if share is None else f"{'' if measured else '~'}{share:.1%}"


def _share(seconds: Mapping[str, float], name: str) -> float | None:
    return seconds[name] / total if (total := sum(seconds.values())) else None


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.{1 if seconds >= 3600 or not seconds else 3}f}"


def _largest_loss(seconds: Mapping[str, float]) -> str:
    name = max(CLASSES[1:], key=seconds.__getitem__)
    return f"{name} {_percent(_share(seconds, name))}" if seconds[name] else "-"


def _step_time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def _summary(total: GroupDocument) -> Iterator[str]:
    measured, others = sum(total.node_seconds.values()), sum(total.unmeasured_node_seconds.values())
    yield ""
    if measured:
        yield f"Goodput is {_percent(total.goodput)} of the {_hours(measured)} node-hours of measured jobs."
    if others:
        yield f"It is {_percent(total.unmeasured_goodput, False)} of {_hours(others)} unmeasured node-hours."
        yield _UNMEASURED


def by_job(found: Document) -> Iterator[str]:
    def lost(job: JobDocument) -> float:
        return job.nodes * (sum(job.seconds.values()) - job.seconds["productive"])

    worst = sorted(found.jobs.items(), key=lambda each: -lost(each[1]))[:_MOST_JOBS]
    rows = [("JOB", "NODES", "TIME", "GOODPUT", "LARGEST LOSS", "FAULTS", "STEP", "RACKS", "SPLIT")]
    for name, job in worst:
        pace = max(job.placements, key=lambda each: each.seconds, default=None)
        step, racks, split = (
            (_step_time(pace.step_time), str(pace.racks or "-"), str(pace.split_slices)) if pace else "---"
        )
        time, share = rough_duration(sum(job.seconds.values())), _percent(job.goodput, job.measured)
        loss = _largest_loss(job.seconds)
        rows.append((plain(name), str(job.nodes), time, share, loss, str(job.faults), step, racks, split))
    yield from table(rows, figures=True)
    if len(worst) < found.total.jobs:
        yield f"Of {found.total.jobs:,} jobs, these {len(worst)} of the latest lost the most node-hours."
    yield from _summary(found.total)


def by_cause(found: Document) -> Iterator[str]:
    measured, others = found.total.node_seconds, found.total.unmeasured_node_seconds
    rows = [("CAUSE", "NODE-HOURS", "SHARE", "UNMEASURED", "UNMEASURED SHARE")]
    for name in CLASSES:
        shares = _percent(_share(measured, name)), _percent(_share(others, name), False)
        rows.append((name, _hours(measured[name]), shares[0], _hours(others[name]), shares[1]))
    yield from table(rows, figures=True)
    yield from _summary(found.total)


def by_group(found: Document, by: str) -> Iterator[str]:
    rows = [(by.upper(), "JOBS", "NODE-HOURS", "GOODPUT", "LARGEST LOSS", "UNMEASURED", "UNMEASURED GOODPUT")]
    for name, group in found.groups.items():
        own = group.node_seconds
        measured = (_hours(sum(own.values())), _percent(group.goodput), _largest_loss(own))
        others = (
            _hours(sum(group.unmeasured_node_seconds.values())),
            _percent(group.unmeasured_goodput, False),
        )
        rows.append((plain(name) or "(none)", f"{group.jobs:,}", *measured, *others))
    yield from table(rows, figures=True)
    yield from _summary(found.total)


def one_job(found: Document) -> Iterator[str]:
    """The latest job of that name."""
    *earlier, job = found.jobs.values()
    share, time = _percent(job.goodput, job.measured), rough_duration(sum(job.seconds.values()))
    so_far = "" if job.ended_at else " so far"
    yield paint(
        f"{plain(called(job.id))}: goodput {share} in {time}{so_far} on {counted(job.nodes, 'node')}",
        None,
        bold=True,
    )
    rows = []
    for name in CLASSES:
        own, assumed = job.seconds[name], job.assumed_seconds[name]
        note = f" ({rough_duration(assumed)} assumed)" if assumed >= 1 else ""
        rows.append(
            (f"  {name}", rough_duration(own), _percent(_share(job.seconds, name)), MEANINGS[name] + note)
        )
    yield from aligned(rows, (1, 2))
    yield ""
    yield f"{counted(job.faults, 'fault')}, {counted(job.stalls, 'stall')} and {counted(job.hangs, 'hang')}."
    if not job.measured:
        yield _UNMEASURED
    elif not loses_no_work(job.faults, job.seconds["redone"]):
        yield _advice(job.checkpoints, found.fault_rate)
    if job.placements:
        paces = [
            (
                str(each.racks or "-"),
                str(each.split_slices),
                rough_duration(each.seconds),
                _step_time(each.step_time),
            )
            for each in job.placements
        ]
        yield from ("", *table([("RACKS", "SPLIT SLICES", "TIME", "STEP"), *paces], figures=True))
    if earlier:
        yield from ("", f"--json also has {counted(len(earlier), 'earlier job')} of this name.")


def _advice(advice: CheckpointAdvice | None, rate: FaultRate) -> str:
    if advice is None:
        return "No save has been timed, so no checkpoint interval is advised."
    every = f" every {rough_duration(advice.every_seconds)}" if advice.every_seconds else ""
    now = f"It takes {_step_time(advice.save_seconds)} to save{every}."
    history = f"{counted(rate.faults, 'fault')} in {_hours(rate.node_hours * 3600)} node-hours"
    if advice.advised_seconds is None or advice.between_faults_seconds is None:
        return f"{now} To advise an interval takes {FEWEST_FAULTS} faults, and the log has {history}."
    instead = f", against {_percent(advice.loss_now)} now" if advice.loss_now is not None else ""
    return (
        f"{now} At the fleet's {history}, it can expect one every "
        f"{rough_duration(advice.between_faults_seconds)}.\n"
        f"Save about every {rough_duration(advice.advised_seconds)}: saves and redone work would take "
        f"{_percent(advice.loss_advised)} of its time{instead}."
    )
