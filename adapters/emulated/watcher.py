"""What a real watcher would say of an emulated job. A step is one second of the job's work."""

from math import ceil

from rackward.adapters.emulated.memos import checkpoint_interval_of, keeps_state
from rackward.adapters.emulated.physics import Physics
from rackward.adapters.emulated.workload import Hang, Workload
from rackward.events.facts import JobStalled, ProgressSeen
from rackward.events.progress import Culprit, Evidence, Passed, StepAt, hang_reason

_LEAST_GAP = 60.0  # between reports of checkpoints, in steps
_JUST_BEFORE = 0.001  # a step that ends as the job is interrupted must not seem to come after that


def steps_until(job: Workload, now: float) -> ProgressSeen | None:
    """The steps and the checkpoint that the log does not have yet."""
    since = job.since
    if since is None or (last := _step(job.done_at(now))) <= max(job.told_step or 0, _step(job.done)):
        return None

    least = 0.0 if now == job.complete_at else _JUST_BEFORE

    def at(step: int) -> StepAt:
        return StepAt(step, round(max(now - since - (step - job.done) / job.rate, least), 6))

    saved, is_first = _step(job.saved_at(now)), job.told_step is None
    has_saved = saved > max(job.told_step or 0, _step(job.done))
    job.told_step = last
    return ProgressSeen(
        job.id,
        at(last),
        first=at(_step(job.done) + 1) if is_first else None,
        step_time=round(1 / job.rate, 6),
        saved=at(saved) if has_saved else None,
        # Nobody is to plan by checkpoints that are not reported as they come.
        save_every=round(checkpoint_interval_of(job.spec) / job.rate, 6) if job.spec.progress else 0.0,
    )


def saved_on_stop(job: Workload, now: float) -> ProgressSeen | None:
    """The checkpoint that it has written since it was told to stop."""
    if not job.told_step:
        return None
    took = round(now - job.stalled_at, 6)
    return ProgressSeen(job.id, StepAt(job.told_step, took), saved=StepAt(job.told_step, 0.0), saving=took)


def next_report(job: Workload) -> float | None:
    """When a job that makes steps has made its first, or its next checkpoint."""
    interval = checkpoint_interval_of(job.spec)
    if job.since is None or not (job.spec.progress and job.spec.managed and interval):
        return None
    if job.told_step is None:
        work = _step(job.done) + 1.0
    else:
        soonest = job.told_step + (1 if interval >= _LEAST_GAP else _LEAST_GAP)
        work = ceil(ceil(soonest / interval) * interval)
    return job.since + (work - job.done) / job.rate


def stall_reports(job: Workload, hang: Hang, physics: Physics) -> list[tuple[float, JobStalled]]:
    """What is said of a hang, by time. The last is said again for as long as it lasts."""
    own = job.spec.hang_after
    limit = physics.hang_limit if own is None else own
    seen = min(physics.stall_time, limit)
    shows = hang.shows or physics.hang_evidence
    culprit = None
    if shows != "none" and hang.node in job.nodes:
        hard = shows == "hard"
        culprit = Culprit(job.nodes.index(hang.node), hang.node, "stopped" if hard else "behind", hard)
    passed: Passed = "learned" if own is None else "hang_after"
    reports = [JobStalled(job.id, seen)]
    if seen < limit:
        reports.append(JobStalled(job.id, seen, evidence=Evidence(culprit)))
    reports.append(JobStalled(job.id, limit, passed=passed, evidence=Evidence(culprit)))
    return [(hang.since + report.ago, report) for report in reports]


def launcher_mends(job: Workload, report: JobStalled) -> bool:
    """A job that keeps its state runs under `launch`, which restarts the culprit of a hang and no other."""
    named = report.evidence is not None and report.evidence.culprit is not None
    if not (named and keeps_state(job.spec) and job.terms.repair == "rank") or job.saving:
        return False
    return hang_reason(report.passed, report.evidence, job.spec.restart_safe, job.saved > 0) is not None


def _step(work: float) -> int:
    return int(work + 1e-6)
