"""Gives each gang a job id. Names and even uids are reused, but a job id never is."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from itertools import chain, count

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.events.jobs import JobSpec, job_id


def first_id(name: str, uid: str, size: int) -> str:
    """A gang that its owner scales is a new job."""
    return job_id(name, f"{size}.{uid[:13]}")


def is_of(job: str, uid: str) -> bool:
    return f".{uid[:13]}" in job


def identify(gang: Gang, open_ids: Iterable[str], is_spent: Callable[[str], bool]) -> str:
    """`open_ids` are those of jobs of the gang's name that have not left their nodes for good."""
    # A gang of plain pods has the uid of whichever is oldest now.
    base = first_id(gang.name, "" if gang.recurs and not gang.has_workload else gang.meta.uid, gang.asked)
    if first := sum(role.first for role in gang.roles):  # its pods have other ranks than before
        base = base.replace("#", f"#{first}+", 1)
    continued = gang.meta.annotations.get(names.CONTINUES)
    for job in open_ids:
        if job == continued or job.startswith(base):
            return job
    # A leader with no GPUs may be all that a group has until it is placed.
    pods = [pod for _, pod in gang.pods] or (gang.followers if gang.recurs else [])
    if pods and (gang.recurs or (is_spent(base) and not gang.ending and any(gang.live))):
        newest = max((pod.metadata.created, pod.metadata.uid) for pod in pods)
        first_try = f"{base}.{newest[1][:13]}"
        # A gang that is scaled up and down again has the same newest pod each time.
        tries = chain([first_try], (f"{first_try}.{number}" for number in count(2)))
        return next(job for job in tries if not (is_spent(job) and not gang.ending and any(gang.live)))
    return base


def after_rejection(job: str, rejected: JobSpec, asked: JobSpec) -> str:
    """A rejected gang whose owner has changed what it asks for is another job, and is judged afresh."""
    before, now = ((s.slice, s.workload_class, s.spread, s.pool, *s.roles) for s in (rejected, asked))
    return job if before == now else f"{job}.{sha256(repr(now).encode()).hexdigest()[:6]}"
