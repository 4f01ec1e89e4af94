"""Takes a Slurm job one step toward its intent. Each follows from a fresh reading, so any can be the last.

No job is held or pinned, since neither would lapse. A stopped job has its start time put off, and a job is
steered by attaching it to the reservation of its nodes: Slurm tries those first.
"""

import asyncio
import math
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from rackward.adapters.protocol import JobIntent, RefusedError
from rackward.adapters.slurm.commands import run
from rackward.adapters.slurm.marks import (
    JobMark,
    Step,
    drain_reason,
    drained_by,
    reservation_name,
    reserved_by,
    write_mark,
)
from rackward.adapters.slurm.reading import SlurmJob, phase_behind
from rackward.adapters.slurm.reports import Survey, saved_and_left, start_revision
from rackward.adapters.slurm.standbys import shape_of
from rackward.files.hostlist import compress

# again: read back and go on. soon: Slurm is at work. later: nothing is due yet. moot: echo the generation.
Next = Literal["done", "again", "soon", "later", "moot"]


def job_reservation(pool: str, job: str) -> str:
    return reservation_name(pool, f"job-{job}")


async def update_job(job: SlurmJob, *changes: str) -> None:
    await run("scontrol", "update", f"JobId={job.name}", *changes)


def start_after(seconds: float) -> str:
    return f"StartTime=now+{max(round(seconds), 1)}"


async def outlast_requeue() -> None:
    """To be awaited before a requeued job is given `StartTime=now`.

    slurmd refuses a credential made in the second in which it revoked the last, and the job then fails for
    good with "Job credential revoked" (seen on 24.11). The rest of the wait is for Slurm's coarse clock.
    """
    await asyncio.sleep(1.25)


class JobSteps:
    def __init__(
        self,
        intent: JobIntent,
        job: SlurmJob,
        survey: Survey,
        failed: dict[str, str],
        lapse: float,
        closing: Collection[str],
    ) -> None:
        """`failed` has the nodes with a failed verdict, and why. `closing` has the racks with a window."""
        self._closing = closing
        self._intent, self._job, self._survey, self._failed, self._lapse = intent, job, survey, failed, lapse

    async def take(self, now: float) -> Next:
        intent, job = self._intent, self._job
        if intent.generation <= job.generation:
            if job.phase == "running" and job.step == "sent" and reserved_by(job.reservation):
                await update_job(job, "Reservation=")
            return "done" if job.phase != "completing" else "soon"
        if job.exited:
            return await self._when_exited()
        if intent.want == "end":
            if job.phase == "completing" and await phase_behind(job) != "pending":
                return "soon"
            await self._mark(done=False)
            await run("scancel", job.name)
            return "again"
        if job.phase == "completing":
            return await self._when_completing()
        return await (self._when_running(now) if job.phase == "running" else self._when_pending())

    def _started_since(self) -> bool:
        """Whether Slurm has begun this run of the job by itself, after the intent was decided."""
        return self._intent.basis < start_revision(self._job)

    async def _when_exited(self) -> Next:
        intent, job = self._intent, self._job
        crashed = job.phase == "failed" and intent.restarted > job.generation and not self._started_since()
        if intent.want == "end" or not (crashed or saved_and_left(job)):
            return "moot"
        await run("scontrol", "requeue", job.name)
        return "again"

    async def _when_completing(self) -> Next:
        # A job that has crashed on a dead peer is cleared so slowly that its exit would be reported too
        # late to count as part of the fault. It is repaired now, as it would be then.
        if (
            self._intent.spec.restart_safe
            and not self._started_since()
            and self._left_failed()
            and await phase_behind(self._job) == "failed"
        ):
            await run("scontrol", "requeue", self._job.name)
        await self._give_up_failed_nodes()
        return "soon"

    def _left_failed(self) -> list[str]:
        return [name for name in self._failed if name in self._survey.nodes]

    async def _give_up_failed_nodes(self) -> None:
        """Slurm waits for a dead node to clear the job until that node is down."""
        for name in self._left_failed():
            node = self._survey.nodes[name]
            # Down kills all that runs there, and would hide another's reason for a drain.
            in_use = node.states & {"allocated", "mixed", "down"} or (
                node.reason and not drained_by(node.reason)
            )
            if "completing" in node.states and not in_use:
                why = drain_reason(self._intent.pool, "failed", self._failed[name])
                await run("scontrol", "update", f"NodeName={name}", "State=DOWN", f"Reason={why}")

    async def _when_running(self, now: float) -> Next:
        intent, job = self._intent, self._job
        # The ranks of a job with standbys are its launcher's to place.
        in_place = intent.want == "run" and (shape_of(job) or set(job.nodes) == set(intent.nodes))
        if in_place or self._started_since():
            await self._mark(done=True)
            return "again"
        if not job.requeues:
            raise RefusedError(f"job {job.name} cannot be requeued (--no-requeue, or not a batch job)")
        if intent.want == "stop" and not intent.force and (now < intent.due or intent.spec.confirms):
            return await self._ask_to_save(math.ceil(max(intent.due, now) + self._lapse))
        if intent.want == "run" and None not in intent.nodes and (obstacle := self._obstacle()):
            raise RefusedError(obstacle)
        await self._mark(done=False, step="requeued")
        await run("scontrol", "requeue", job.name)  # Slurm itself then keeps it back for two minutes
        return "again"

    async def _ask_to_save(self, until: int) -> Next:
        job, signal = self._job, self._intent.spec.signal
        if job.step not in ("stopping", "signalled"):
            # First, or an exit on the signal would be its end.
            await self._mark(done=False, step="stopping", until=until)
            return "again"
        if job.step == "stopping" and signal:
            await run("scancel", f"--signal={signal}", "--full", job.name)
            with suppress(RefusedError):  # it may have exited already
                await self._mark(done=False, step="signalled", until=until)
        return "soon" if signal else "later"

    async def _when_pending(self) -> Next:
        intent, job = self._intent, self._job
        detach = ["Reservation="] if reserved_by(job.reservation) else []
        placed = intent.spec.kind == "placed"
        if (intent.want == "queue" and not placed) or shape_of(job):
            if job.restarts:
                await outlast_requeue()
            await self._mark(*detach, *(["StartTime=now"] if job.restarts else []), done=True)
        elif intent.want == "queue":  # only hold-and-pin holds a job
            if job.step != "held":
                await self._mark(*detach, done=False, step="held")
            await run("scontrol", "uhold", job.name)
            await self._mark("StartTime=now", done=True, step="held")
        elif intent.want != "run" or None in intent.nodes:
            await self._mark(*detach, start_after(self._lapse), done=True, step="parked")
        else:
            return await self._send()
        return "again"

    async def _send(self) -> Next:
        intent, job = self._intent, self._job
        if job.held and intent.spec.kind != "placed":
            raise RefusedError(f"job {job.name} is held ({job.reason}), and not by Rackward")
        reservation = self._survey.reservations.get(job_reservation(intent.pool, job.name))
        if reservation is None or not reservation.nodes.issuperset(intent.nodes):
            raise RefusedError("its nodes are not reserved for it yet")
        if job.size != len(intent.nodes):
            raise RefusedError(f"job {job.name} now asks for {job.size} nodes")
        sent = job.step == "sent" and job.mark.step_generation == intent.generation
        if obstacle := self._obstacle():
            if sent and obstacle.endswith("in use"):
                return "soon"  # nodes are read after jobs, so this can be the job itself, just started
            raise RefusedError(obstacle)
        # Until all its nodes are clear, Slurm would start it on others.
        if any("completing" in self._survey.nodes[name].states for name in intent.nodes if name):
            return "soon"
        left = reservation.nodes.difference(intent.nodes)
        if any(self._survey.rack_of.get(name) in self._closing for name in left):
            return "soon"  # they stay guarded until their rack's fence puts them back in its window
        if left:
            # The fence of a rack that it has left may come later, and Slurm would choose among them all.
            nodes = compress(sorted(filter(None, intent.nodes)))
            await run("scontrol", "update", f"ReservationName={reservation.name}", f"Nodes={nodes}")
            return "again"
        if not sent or job.reservation != reservation.name:
            if job.restarts and not sent:
                await outlast_requeue()
            await self._mark(f"Reservation={reservation.name}", "StartTime=now", done=False, step="sent")
            return "again"
        if job.held:
            await run("scontrol", "release", job.name)
            return "again"
        return "soon"

    def _obstacle(self) -> str:
        for name in filter(None, self._intent.nodes):
            node = self._survey.nodes.get(name)
            if name in self._job.nodes:
                continue
            if node is None or node.states & {"down", "drain", "fail"} or name in self._job.excluded:
                return f"{name} cannot be used"
            if node.states & {"allocated", "mixed"}:
                return f"{name} is in use"
        return ""

    async def _mark(self, *changes: str, done: bool, step: Step | Literal[""] = "", until: int = 0) -> None:
        intent, job = self._intent, self._job
        generation = intent.generation if done else job.generation
        restarts = job.restarts + (step == "requeued")  # written first, about the run that follows
        mark = JobMark(intent.pool, generation, step, intent.generation, restarts, until)
        await update_job(job, *changes, f"AdminComment={write_mark(job.admin_comment, mark, intent.reason)}")
