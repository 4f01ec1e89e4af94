"""What a Slurm user expects of a day, whatever runs beside Slurm. It uses none of Rackward's code."""

import math
from collections.abc import Iterator

from everyday.frame import Finding
from everyday.slurm.record import Record, Row, Sample, Span, Stint
from everyday.slurm.site import CHECKPOINT_TIME, DEADLINE, FAULT_WINDOW, POLL, SPARES, START_TIMEOUT

Findings = Iterator[Finding]


def check(record: Record) -> list[Finding]:
    """The first finding of each check about each job or node."""
    found: dict[tuple[str, str], Finding] = {}
    for one in (outcomes, repairs, output, owners_word, dependencies, closed_nodes, stops, loans, status):
        for finding in one(record):
            found.setdefault((finding.check, finding.subject), finding)
    return [*found.values(), *(Finding("refused", "", text) for text in record.refusals)]


def summarise(record: Record) -> str:
    again = [stint for stint in record.stints if record.after(stint) and not _by_owner(record, stint)]
    repaired = sum(bool(_faults(record, stint)) for stint in again)
    return (
        f"{len(record.jobs)} jobs, {len(record.said('faulty'))} faults, {repaired} restarts after a fault, "
        f"{len(again) - repaired} stops for another job, {record.clock(record.samples[-1].at)}"
    )


# Why a run ended


def _last_moment(record: Record, stint: Stint) -> float:
    """When it ended. One that had no time to say so ended before Slurm showed that."""
    if stint.how:
        return stint.ended
    samples = record.between(stint.began, math.inf)
    gone = (
        s.at for s in samples if not s.rows[stint.task].nodes or s.rows[stint.task].restarts > stint.number
    )
    return next(gone, math.inf)


def _during(record: Record, stint: Stint, spans: list[Span]) -> list[Span]:
    end = _last_moment(record, stint)
    return [span for span in spans if span.asked <= end and stint.allocated <= span.until]


def _faults(record: Record, stint: Stint) -> list[Span]:
    """The faults of its nodes that can have ended it. The verdict on a crash may come after it."""
    spans = [span for span in record.said("faulty") if span.nodes & stint.nodes]
    if stint.how == "crashed":
        return [span for span in spans if stint.allocated <= span.until]
    return _during(record, stint, spans)


def _by_owner(record: Record, stint: Stint) -> bool:
    return bool(_during(record, stint, record.said("requeued", "cancelled", job=stint.job)))


def _requeued_by_slurm(record: Record, stint: Stint) -> bool:
    """At its owner's word, or since its node was set down under it."""
    down = [span for span in record.said("down") if span.nodes & stint.nodes and span.since > stint.allocated]
    return _by_owner(record, stint) or bool(_during(record, stint, down))


def _name(record: Record, task: str) -> str:
    return f"{task} (job {record.samples[-1].rows[task].id})"


# The checks


def outcomes(record: Record) -> Findings:
    """Once nobody holds anything back, every job finishes, unless it failed or was cancelled."""
    last = record.samples[-1]
    for task, row in last.rows.items():
        stints, job = record.stints_of(task), record.jobs[row.job]
        how = stints[-1].how if stints else ""
        if not row.ended:
            if not _waits_in_vain(record, row):
                yield Finding("stuck", task, f"{_name(record, task)} ends the day {row.state} ({row.reason})")
            continue
        unlucky = stints and job.has("no_requeue") and _faults(record, stints[-1])
        if (
            how not in ("done", "bug", "crashed")
            and not unlucky
            and not record.said("cancelled", job=row.job)
        ):
            yield Finding("lost", task, f"{_name(record, task)} is {row.state} with its work undone")
    for node in sorted(last.out):
        yield Finding("stuck", node, f"{node} ends the day out of service, with nothing wrong")


def _waits_in_vain(record: Record, row: Row) -> bool:
    """For a job that has failed by itself or was cancelled, or for one that is stuck too."""
    kind, parent = record.jobs[row.job].dependency
    if not row.reason.startswith("Dependency") or not parent:
        return False
    failed = any(stint.job == parent and stint.how in ("crashed", "bug") for stint in record.stints)
    rows = [other for other in record.samples[-1].rows.values() if other.job == parent]
    if kind == "afterok" and (failed or any(other.state != "COMPLETED" for other in rows)):
        return True
    return not all(other.ended for other in rows)


def _hides(first: Stint, second: Stint) -> bool:
    """A limit in the docs: one job crashes, and the next on its nodes too, before a poll sees it there."""
    follows = first.job != second.job and 0 <= second.began - first.ended < 2 * POLL
    brief = second.ended - second.began < POLL
    return first.how == "crashed" and follows and brief and not first.nodes.isdisjoint(second.nodes)


def repairs(record: Record) -> Findings:
    """A job that a GPU fault crashes runs again, in whichever order crash and verdict came."""
    parents = {job.dependency[1] for job in record.jobs.values()}
    for stint in record.stints:
        job = record.jobs[stint.job]
        if stint.how != "crashed" or not job.looked_after or job.has("no_requeue") or job.name in parents:
            continue
        if record.samples[-1].rows[stint.task].restarts > stint.number or record.said(
            "cancelled", job=job.name
        ):
            continue
        if any(_hides(other, stint) for other in record.stints):
            continue
        for fault in _faults(record, stint):
            start, end = min(stint.ended, fault.asked), max(stint.ended, fault.since)
            away = any(
                span.asked < end + START_TIMEOUT and start < span.until for span in record.said("absent")
            )
            if not away and fault.heard < stint.ended + FAULT_WINDOW:
                when = f"at {record.clock(stint.ended)} on {min(fault.nodes)}"
                yield Finding(
                    "unrepaired", stint.task, f"{_name(record, stint.task)} crashed {when}, for good"
                )


def output(record: Record) -> Findings:
    """What each run wrote is still there, in a file that its owner asked for or was told of."""
    for stint in record.stints:
        job, name = record.jobs[stint.job], _name(record, stint.task)
        told = " ".join({s.rows[stint.task].admin_comment for s in record.samples if stint.task in s.rows})
        for stream in ("output", "errors"):
            line = f"{stream} of run {stint.number} of {stint.task}."
            files = [file for file, text in job.output.items() if line in text]
            if not files and (job.details.get("output") == "append" or not _requeued_by_slurm(record, stint)):
                yield Finding("output", stint.task, f"the {stream} of run {stint.number} of {name} is gone")
            elif files and not any(file in job.asked_for or file in told for file in files):
                yield Finding("output", stint.task, f"nobody told the owner of {name} about {files[0]}")


def owners_word(record: Record) -> Findings:
    """No job starts while held, before its time, once cancelled or ended, or past its array's limit."""
    words = {
        "held": "while it was held",
        "begin": "before its begin time",
        "cancelled": "after it was cancelled",
    }
    for stint in record.stints:
        started = f"{_name(record, stint.task)} started at {record.clock(stint.began)}"
        for span in record.said(*words, job=stint.job):
            if span.covers_start(stint):
                yield Finding(span.kind, stint.task, f"{started}, {words[span.kind]}")
        if stint.how in ("done", "bug") and record.after(stint) and not _by_owner(record, stint):
            # A requeue can cross with the job's end, and a failure just before a verdict looks like its work.
            rows = [sample.rows[stint.task] for sample in record.between(stint.ended, math.inf)]
            seen = sum(row.ended and row.restarts == stint.number for row in rows) > 2
            near = [fault for fault in record.said("faulty") if fault.nodes & stint.nodes]
            if seen and not (stint.how == "bug" and any(f.asked < stint.ended + FAULT_WINDOW for f in near)):
                yield Finding(
                    "twice", stint.task, f"{_name(record, stint.task)} ran again after it had ended"
                )
    for job in record.jobs.values():
        limit = int(job.details.get("array", "").partition("%")[2] or 0)
        for sample in record.samples if limit else ():
            if sum(row.job == job.name and row.state == "RUNNING" for row in sample.rows.values()) > limit:
                yield Finding(
                    "throttle", job.name, f"over {limit} of {job.name} ran at {record.clock(sample.at)}"
                )


def dependencies(record: Record) -> Findings:
    """A dependent waits until the other job has run for the last time, and for `afterok` is done."""
    for stint in record.stints:
        kind, parent = record.jobs[stint.job].dependency
        before = [other for other in record.stints if other.job == parent]
        again = [
            other
            for other in before
            if (following := record.after(other)) and following.began > stint.began
            if not record.said("requeued", job=parent) or not _by_owner(record, other)
        ]
        unfinished = {other.task for other in before} - {
            other.task for other in before if other.how == "done" and other.ended < stint.began
        }
        if again or (kind == "afterok" and unfinished):
            started = f"{_name(record, stint.task)} started at {record.clock(stint.began)}"
            yield Finding("dependency", stint.task, f"{started}, before {parent} had really ended ({kind})")


def closed_nodes(record: Record) -> Findings:
    """Nothing starts on a node that is faulty, drained or the site's. The first two stay out of service."""
    for span in record.said("faulty", "drained", "reserved"):
        for stint in record.stints:
            if (on := span.nodes & stint.nodes) and span.covers_start(stint):
                started = f"{_name(record, stint.task)} started at {record.clock(stint.began)}"
                yield Finding(span.kind, stint.task, f"{started} on {min(on)}, which was {span.kind}")
        for sample in record.between(span.since, span.until) if span.kind != "reserved" else ():
            for node in span.nodes - sample.out:
                text = f"{node} was in service at {record.clock(sample.at)}, although it was {span.kind}"
                yield Finding(span.kind, node, text)


def stops(record: Record) -> Findings:
    """A job on sound nodes is stopped only if it consents, and only for a job that Slurm ranks no lower."""
    for stint in record.stints:
        stopped = stint.signalled < math.inf or stint.how in ("killed", "")
        at = min(stint.signalled, _last_moment(record, stint))
        if not stopped or at == math.inf or _faults(record, stint) or _by_owner(record, stint):
            continue
        text = f"{_name(record, stint.task)} was stopped at {record.clock(at)}"
        # The choice was made a little earlier: any order of things in that time will do.
        moments = record.between(at - CHECKPOINT_TIME - 6, at + 1)
        if not record.jobs[stint.job].consents:
            yield Finding("consent", stint.task, f"{text}, which its owner never allowed")
        elif any(span.since < at - 3 and at < span.until for span in record.said("suspended", job=stint.job)):
            yield Finding("consent", stint.task, f"{text}, while an operator had it suspended")
        elif moments and not any(_yields(record, sample, stint) for sample in moments):
            yield Finding("priority", stint.task, f"{text}, when no job of its priority or higher waited")


def _yields(record: Record, sample: Sample, stint: Stint) -> bool:
    """Whether a job waited that it should give way to. One that could borrow gives way to any repair."""
    own = sample.rows.get(stint.task)
    for task, row in sample.rows.items():
        if own is None or task == stint.task or not record.jobs[row.job].looked_after:
            continue
        latest = [other for other in record.stints_of(task) if other.began < sample.at][-1:]
        hit = any(fault.asked < sample.at for other in latest for fault in _faults(record, other))
        if hit and len(stint.nodes) <= SPARES:
            return True
        kept_back = any(
            span.since < sample.began and sample.at < span.until
            for span in record.said("held", "begin", "cancelled", job=row.job)
        )
        waits = hit or (row.state == "PENDING" and not row.reason.startswith("Dependency"))
        if (
            waits
            and not kept_back
            and _priority(record, sample, task) >= _priority(record, sample, stint.task)
        ):
            return True
    return False


def _priority(record: Record, sample: Sample, task: str) -> int:
    """Slurm shows 0 for a held job, so that has the priority that it next has, or else last had."""
    later, earlier = record.between(sample.began, math.inf), record.between(0, sample.at)[::-1]
    shown = (one.rows[task].priority for one in later + earlier if task in one.rows)
    return next(filter(None, shown), 0)


def loans(record: Record) -> Findings:
    """A job that cannot be stopped does not get in through the reservation of another job's spares."""
    for stint in record.stints:
        if stint.reservation.endswith(".spares") and not record.jobs[stint.job].consents:
            before = record.between(0, stint.allocated)[-1:]
            if on := {n for s in before for n in s.reservations.get(stint.reservation, ())} & stint.nodes:
                text = (
                    f"{_name(record, stint.task)} was lent the spare {min(on)}, and cannot be made to leave"
                )
                yield Finding("loan", stint.task, text)


def status(record: Record) -> Findings:
    """While Rackward runs, `status` says what Slurm says, or is behind for less than its deadline."""
    since: dict[str, float] = {}
    for sample in record.samples:
        now = disagreements(record, sample)
        since = {subject: since.get(subject, sample.at) for subject in now}
        for subject, text in now.items():
            if sample.began - since[subject] > DEADLINE:
                yield Finding(
                    "status", subject, f"from {record.clock(since[subject])}, for {DEADLINE} s, {text}"
                )


def disagreements(record: Record, sample: Sample) -> dict[str, str]:
    if sample.status is None:
        return {}
    found, jobs = {}, sample.status["jobs"]
    for task, row in sample.rows.items():
        said, state = jobs.get(row.id), "absent"
        if said is not None:
            state = said["state"] + (" elsewhere" if row.nodes and set(said["nodes"]) != row.nodes else "")
        # An array's waiting tasks are one record in Slurm, so a single entry will do for them.
        listed = any(name.partition("_")[0] == row.id.partition("_")[0] for name in jobs)
        optional = row.ended or not record.jobs[row.job].looked_after or (listed and not row.nodes)
        if state not in _TRUE.get("ended" if row.ended else row.state, [state]) and (said or not optional):
            found[task] = f"status has {task} (job {row.id}) {state}, and Slurm {row.state}"
    for node, said in sample.status["nodes"].items():
        if said["health"] == ("healthy" if node in sample.out else "failed"):
            found[node] = f"status has {node} {said['health']}, and Slurm has not"
    return found


_TRUE = {
    "RUNNING": ["running"],
    "SUSPENDED": ["suspended"],
    "PENDING": ["queued", "starting", "degraded", "moving"],
    "ended": ["finished", "cancelled"],
}
