"""Lets waiting jobs into the reservations that are meant for them, and takes running jobs out again."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from rackward.adapters.protocol import RefusedError
from rackward.adapters.slurm.commands import run
from rackward.adapters.slurm.fences import spares_reservation
from rackward.adapters.slurm.job_steps import job_reservation, update_job
from rackward.adapters.slurm.marks import reserved_by, window_of
from rackward.adapters.slurm.reading import SlurmJob
from rackward.adapters.slurm.reports import NO_BLOCK, Survey

# Reasons for which a job would start if it had the nodes.
_WAITS_FOR_NODES = ("None", "Priority", "Resources", "Reservation", "Nodes required", "ReqNodeNotAvail")
_IDLE = {"idle", "reserved", "planned", "cloud", "dynamic_norm", "dynamic_future"}


async def attach_jobs(
    pool: str, survey: Survey, borrows: Callable[[SlurmJob], bool], has_hold: Callable[[SlurmJob], bool]
) -> None:
    for job, name in _changes(pool, survey, borrows, has_hold):
        with suppress(RefusedError):  # the job may have moved on, and the next reading shows how
            if name and job.user not in survey.reservations[name].users:
                await run("scontrol", "update", f"ReservationName={name}", f"Users+={job.user}")
            await update_job(job, f"Reservation={name}")


def _changes(
    pool: str, survey: Survey, borrows: Callable[[SlurmJob], bool], has_hold: Callable[[SlurmJob], bool]
) -> Iterator[tuple[SlurmJob, str]]:
    active = {name: found for name, found in survey.reservations.items() if found.active}
    spares = spares_reservation(pool)
    lendable = [survey.nodes.get(name) for name in active[spares].nodes] if spares in active else []
    idle = [node for node in lendable if node and node.states <= _IDLE]
    for job in survey.jobs.values():
        if job.phase not in ("pending", "running") or (
            job.reservation and reserved_by(job.reservation) != pool
        ):
            continue
        if window_of(job.reservation):
            continue  # an administrator's own work in the rack
        wanted = ""
        if job.step == "sent" or (job.phase == "pending" and job.step == "parked"):
            continue  # its intent sees to it, and so does the end of its reservation
        if job.phase == "pending" and job.reason.startswith(_WAITS_FOR_NODES + NO_BLOCK):
            # An attached job goes before the whole queue, so no more are attached than the spares can take.
            usable = [node for node in idle if not node.partitions.isdisjoint(job.partition.split(","))]
            if job_reservation(pool, job.name) in active and has_hold(job):
                wanted = job_reservation(pool, job.name)
            elif job.size <= len(usable) and borrows(job):
                wanted, idle = spares, [node for node in idle if node not in usable[: job.size]]
        if wanted != job.reservation:
            yield job, wanted
