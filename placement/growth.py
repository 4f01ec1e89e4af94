"""When it pays for a shrunken job to grow, and whether it can do so without losing work."""

from rackward.events.settings import Policy
from rackward.events.sizes import pays_after
from rackward.placement.checkpoints import loses_work, next_save
from rackward.placement.stop_limits import limit_ends
from rackward.state.records import Job


def grows_from(job: Job, added: int, policy: Policy, now: float) -> float | None:
    """When it may grow by `added` nodes. None if its time limit would end before they had paid."""
    cost = policy.resize_time if job.terms.carries_on else policy.restart_time
    wait, ends = pays_after(job.spec.nodes, added, cost), limit_ends(job, now)
    due = max(job.resized_at + wait, job.stop_history.exempt_until, job.retry.avoid_until)
    return None if ends is not None and ends < max(due, now) + wait else due


def loses_no_work(job: Job, now: float) -> bool:
    """Whether it carries on, will soon save by itself, or has consented to a stop that lets it save."""
    if job.terms.carries_on:
        return True
    if not (job.terms.allows_stop or (job.terms.launcher and job.terms.requeues)):
        return False
    if loses_work(job):
        return next_save(job, now) is not None
    return job.spec.restart_safe or bool(job.spec.signal or job.spec.confirms)
