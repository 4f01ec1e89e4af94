"""What a stop would cost a job in work since its last checkpoint, and whether to wait for the next."""

from collections.abc import Sequence

from rackward.placement.outcome import Outcome
from rackward.state.records import Job

_LATE = 0.1  # of the time between saves: one that is later than this is no longer waited for
_LEAST_LATE = 10.0
_LOOK_EVERY = 2.0


def loses_work(job: Job) -> bool:
    """Whether it is known to save only by itself. A job with a signal saves when it is stopped."""
    watched = bool(job.spec.progress or job.terms.launcher or job.observed.launch)
    running = watched and job.training.step is not None and job.training.step_at >= job.run.started_at
    return running and not (job.spec.signal or job.spec.confirms or job.lost or job.stop)


def unsaved_work(job: Job, now: float) -> float:
    """In seconds. 0 where nothing is known."""
    return max(now - max(job.training.saved_at, job.run.started_at), 0.0) if loses_work(job) else 0.0


def next_save(job: Job, now: float) -> float | None:
    training = job.training
    if not (loses_work(job) and training.save_every) or training.stall or training.unseen:
        return None
    due = training.saved_at + training.save_every
    in_this_run = training.saved_at >= job.run.started_at
    in_time = now <= due + max(_LATE * training.save_every, _LEAST_LATE)
    return max(due, now + _LOOK_EVERY) if in_this_run and in_time else None


def awaits_checkpoint(jobs: Sequence[Job], idle: float, most: float, now: float, outcome: Outcome) -> bool:
    """Whether to stop `jobs` at a save that is due within `most`, although `idle` nodes wait for it."""
    saves = {job.id: at for job in jobs if (at := next_save(job, now)) is not None}

    def loss(at: float) -> float:
        def unsaved(job: Job) -> float:
            saved = saves.get(job.id)
            if saved is None or at < saved:
                return unsaved_work(job, at)
            return (at - saved) % job.training.save_every

        return idle * (at - now) + sum(job.size * unsaved(job) for job in jobs)

    best = min([now, *sorted(at for at in saves.values() if at <= now + most)], key=loss)
    return not outcome.due(best, now)
