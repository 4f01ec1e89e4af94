"""Who may be stopped, how often, and at what cost."""

from typing import Literal

from rackward.placement.checkpoints import unsaved_work
from rackward.state.cluster import Cluster
from rackward.state.fold.plans import HOUR
from rackward.state.records import Job, Pool
from rackward.state.views import checkpoint_time

# Why a job may not be stopped. Empty if it may.
Bar = Literal[
    "",
    "foreign",
    "not_restart_safe",
    "interactive",
    "protected",
    "stop_failed",
    "busy",
    "shares_node",
    # By a reclaim
    "not_borrower",
    "nodes_unusable",
    # By a defrag
    "higher_priority",
    "higher_host_priority",
    "ends_soon",
    "move_cooldown",
    "daily_moves",
    "service_budget",
]


def stop_cost(cluster: Cluster, job: Job) -> float:
    """Node-seconds in which the whole job makes no progress, or does its work again."""
    seconds = checkpoint_time(cluster, job) + cluster.pool_of(job).policy.restart_time
    return job.size * (seconds + unsaved_work(job, cluster.time))


def stops_left(pool: Pool, now: float) -> int:
    return pool.policy.max_stops_per_hour - sum(at + HOUR > now for at in pool.stops)


def next_stop_allowed(pool: Pool, now: float) -> float | None:
    """When the pool's hourly allowance next grows."""
    return next((at + HOUR for at in pool.stops if at + HOUR > now), None)


def lasting_bar(job: Job, pool: Pool) -> Bar:
    """What the job's owner, its scheduler or the administrator has against any stop."""
    if not job.spec.managed:
        return "foreign"
    if not job.spec.restart_safe:
        return "not_restart_safe"
    if job.spec.interactive and not pool.policy.move_interactive:
        return "interactive"
    return "" if job.terms.allows_stop else "protected"


def bar_to_stop(job: Job, pool: Pool, now: float) -> Bar:
    if bar := lasting_bar(job, pool):
        return bar
    if now < job.stop_history.exempt_until:
        return "stop_failed"
    return "" if job.phase == "placed" and job.exit is None and not job.observed.elsewhere else "busy"


def with_detail(job: Job, bar: Bar) -> tuple[str, str]:
    """The bar as it is recorded, with what Slurm or Kubernetes gave as the reason."""
    return bar, job.terms.protection if bar == "protected" else ""


def may_interrupt(job: Job, pool: Pool, now: float) -> bool:
    """Whether the job is running undisturbed, and may be stopped now."""
    return running_whole(job) and not bar_to_stop(job, pool, now)


def shrinks_unstopped(job: Job, pool: Pool) -> bool:
    """Whether it has not agreed to be stopped, but has a least size and carries on without a slice."""
    unasked = lasting_bar(job, pool) == "not_restart_safe" and job.terms.allows_stop
    return unasked and job.resizable and job.terms.carries_on and not job.spec.interactive


def slices_to_spare(job: Job) -> int:
    return (job.spec.nodes - job.least) // job.slice if job.resizable else 0


def running_whole(job: Job) -> bool:
    return job.settled and bool(job.observed.nodes) and not (job.lost or job.plans) and job.stop is None


def limit_ends(job: Job, now: float) -> float | None:
    """When its time limit ends its run: the limit as the host has it now, or else as declared."""
    if job.terms.ends_at is None and job.spec.time_limit is not None:
        return (job.run.started_at if job.observed.nodes else now) + job.spec.time_limit
    return job.terms.ends_at


def ends_by(job: Job, at: float, now: float) -> bool:
    ends_at = limit_ends(job, now)
    return ends_at is not None and now <= ends_at <= at
