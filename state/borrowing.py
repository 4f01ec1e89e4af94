"""For whom spares are kept, and who may borrow them. Rackward lends only what it can take back."""

from rackward.events.jobs import JobSpec, Terms
from rackward.events.settings import Policy
from rackward.state.records import Job


def small_job(policy: Policy) -> int:
    """The most nodes that one job may borrow. With a reserve and no spares, as many as by default."""
    return policy.spares or (Policy().spares if policy.reserve_racks else 0)


def lend_up_to(policy: Policy) -> int:
    """The largest borrower, in nodes."""
    return small_job(policy) if policy.lend_spares and policy.max_stops_per_hour else 0


def may_borrow(spec: JobSpec, terms: Terms, most: int) -> bool:
    """Whether it may have spares that are lent to jobs of at most `most` nodes."""
    return (
        spec.managed
        and spec.restart_safe
        and not spec.interactive
        and terms.allows_stop
        and spec.asked <= most
    )


def largest_slice(policy: Policy) -> int:
    """That fits a rack beside its spares. One that is too small to be protected may fill the rack."""
    return max(policy.rack_size - policy.spares, min(policy.protect_from - 1, policy.rack_size))


def is_protected(slice: int, policy: Policy) -> bool:
    """Whether spares are kept for a slice of this size. A job with such a slice never borrows."""
    return slice >= policy.protect_from


def may_reclaim(job: Job, policy: Policy) -> bool:
    """Whether lent nodes and the reserve serve its repairs. They do even if no spares fit beside it."""
    return job.protected or (job.no_spares and job.spec.managed and is_protected(job.slice, policy))
