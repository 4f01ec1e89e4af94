"""Lets waiting jobs into the reservations that are meant for them, and takes running jobs out again."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.slurm.act.fences import Reservations
from rackward.adapters.slurm.act.job_writes import update_job
from rackward.adapters.slurm.act.loans import Loan
from rackward.adapters.slurm.api.commands import run
from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.marks import job_reservation, reserved_by, window_of
from rackward.adapters.slurm.observe.dependents import by_arrival
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.observe.terms import NO_BLOCK

# Reasons for which a job would start if it had the nodes.
_WAITS_FOR_NODES = ("None", "Priority", "Resources", "Reservation", "Nodes required", "ReqNodeNotAvail")


class Attachments:
    """What is to change in one pool. Spares move to the loan only while a borrower waits for them."""

    def __init__(
        self,
        pool: str,
        observed: Observed,
        lapse: float,
        borrows: Callable[[SlurmJob], bool],
        has_hold: Callable[[SlurmJob], bool],
    ) -> None:
        self._observed, self._ours = observed, Reservations(pool, observed, lapse)
        active = {name: found.nodes for name, found in observed.reservations.items() if found.active}
        self._spares = active.get(self._ours.spares, frozenset()) | active.get(self._ours.loan, frozenset())
        loan = Loan(observed, self._spares, lapse, borrows)
        self._loan, self._jobs = loan.nodes, list[tuple[SlurmJob, str]]()
        for job in sorted(observed.jobs.values(), key=lambda job: (-job.priority, *by_arrival(job))):
            if not _is_attachable(job, pool):
                continue
            wanted = ""
            if job.phase == "pending" and job.reason.startswith(_WAITS_FOR_NODES + NO_BLOCK):
                if job_reservation(pool, job.name) in active and has_hold(job):
                    wanted = job_reservation(pool, job.name)
                elif loan.has_room and borrows(job):
                    # Any write clears the reason, until Slurm has tried the job again.
                    tried = job.reservation == self._ours.loan and job.reason != "None"
                    wanted = self._ours.loan if loan.promise(job, tried) else ""
            if wanted != job.reservation:
                self._jobs.append((job, wanted))

    @property
    def due(self) -> bool:
        return bool(self._jobs) or self._loan != self._ours.nodes(self._ours.loan)

    async def apply(self, reread: Callable[[str], AbstractAsyncContextManager[SlurmJob | None]]) -> None:
        ours, lent = self._ours, self._ours.nodes(self._ours.loan)
        users = {
            name: set(found.users) for name, found in self._observed.reservations.items() if found.active
        }
        if self._loan != lent:
            # A node enters one before it leaves the other, so that no rival gets in between.
            if (lent & self._spares) - self._loan:
                await ours.set(ours.spares, self._spares)
            await ours.set(ours.loan, self._loan)
            if self._spares - self._loan != ours.nodes(ours.spares):
                await ours.set(ours.spares, self._spares - self._loan)
        for job, name in self._jobs:
            with suppress(RefusedError):  # the job may have moved on, and the next reading shows how
                if name and job.user not in users.setdefault(name, {"root"}):
                    await run("scontrol", "update", f"ReservationName={name}", f"Users+={job.user}")
                    users[name].add(job.user)
                # A repair may have sent it to its nodes since, and without them it would start anywhere.
                async with reread(job.name) as fresh:
                    if fresh and (fresh.mark, fresh.reservation) == (job.mark, job.reservation):
                        await update_job(job, f"Reservation={name}")


def _is_attachable(job: SlurmJob, pool: str) -> bool:
    if job.phase not in ("pending", "running") or (job.reservation and reserved_by(job.reservation) != pool):
        return False
    if window_of(job.reservation):
        return False  # an administrator's own work in the rack
    # requeue.py attaches these, and the end of a reservation detaches them.
    return not (job.step == "sent" or (job.phase == "pending" and job.step == "parked"))
