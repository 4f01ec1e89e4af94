"""Requeues a Slurm job, and restarts it on the nodes that Rackward has chosen.

It goes one action at a time, each from a fresh reading of Slurm, so Rackward may die after any of them.
No job is held or pinned, since neither would lapse. A stopped job has its start time put off, and a job is
steered by attaching it to the reservation of its nodes: Slurm tries those first.
"""

import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from rackward.adapters.base.protocol import JobIntent, RefusedError, Runtime
from rackward.adapters.slurm import marks
from rackward.adapters.slurm.act.fences import is_drained_by_rackward
from rackward.adapters.slurm.act.job_writes import update_job
from rackward.adapters.slurm.act.output import Output
from rackward.adapters.slurm.api.commands import run, run_together
from rackward.adapters.slurm.api.config import SlurmConfig
from rackward.adapters.slurm.api.scontrol import SlurmJob, SlurmNode, phase_behind
from rackward.adapters.slurm.observe.comment import may_exit_on_signal
from rackward.adapters.slurm.observe.dependents import Dependents
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.observe.reports import saved_and_left, start_revision, told_to_save
from rackward.adapters.slurm.observe.shares import left_of, share_of
from rackward.adapters.slurm.observe.standbys import nodes_for, shape_of
from rackward.adapters.slurm.sizes import asked_for, next_changes
from rackward.adapters.slurm.start_times import as_date, defer, give_back, owners_start, wait_after_requeue
from rackward.events.decisions import PlanStarted
from rackward.files.hostlist import compress

# again: read back and go on. soon: Slurm is at work. later: nothing is due yet. moot: it has ended.
Next = Literal["done", "again", "soon", "later", "moot"]
_STARTS_SOON = 30.0


async def requeue(job: SlurmJob, config: SlurmConfig, mark: marks.JobMark, why: str, output: Output) -> None:
    """Slurm then keeps the job back for its usual delay. Its output is safe even if Rackward dies now."""
    mark = replace(mark, step="requeued", step_restarts=job.restarts + 1, until=0, after=0)
    comment = marks.write_mark(job.admin_comment, mark, why)
    changes, comment = await output.keep(job, job.restarts + 1, config, comment)
    # With Incomplete, Slurm leaves a job that has finished or been cancelled since it was read.
    only_if = ["Incomplete"] if job.phase == "running" else []
    await run_together(
        ("scontrol", "requeue", *only_if, job.name),
        ("scontrol", "update", f"JobId={job.name}", *changes, f"AdminComment={comment}"),
    )


def require_lease(runtime: Runtime) -> None:
    if not runtime.in_charge():
        raise RefusedError("this Rackward process is stopping, or has lost its lease")


class JobReconciler:
    """For one call of the backend."""

    _job: SlurmJob
    _observed: Observed

    def __init__(
        self,
        intent: JobIntent,
        runtime: Runtime,
        lapse: float,
        read_dependents: Callable[[], Awaitable[Dependents]],
    ) -> None:
        self._intent, self._runtime, self._lapse = intent, runtime, lapse
        self._read_dependents = read_dependents
        self._output = Output()
        self._waited_for = 0  # the restart whose requeue has been outlasted

    async def take(self, job: SlurmJob, observed: Observed) -> Next:
        intent, self._job, self._observed = self._intent, job, observed
        require_lease(self._runtime)
        if intent.generation <= job.generation:
            if job.phase == "running" and job.step == "sent" and marks.reserved_by(job.reservation):
                with suppress(RefusedError):  # it may have ended; if not, it leaves when the reservation goes
                    await update_job(job, "Reservation=")
            return "done" if job.phase != "completing" else "soon"
        if job.exited:
            return await self._when_exited()
        if intent.want == "end":
            if job.phase == "completing" and await phase_behind(job) != "pending":
                return "soon"
            self._job = replace(job, admin_comment=self._last_comment())
            await self._mark(done=False)
            require_lease(self._runtime)
            await run("scancel", job.name)
            return "again"
        if job.phase == "completing":
            return await self._when_completing()
        return await (self._when_running() if job.phase == "running" else self._when_pending())

    def _last_comment(self) -> str:
        """For a job that is about to be cancelled. Nothing corrects its comment after that."""
        job, known = self._job, self._runtime.cluster.jobs.get(self._intent.job)
        comment = job.admin_comment
        if known is None or known.outcome != "rejected":
            comment = marks.with_notice(comment, "", "")
        if job.phase != "running":  # the run that was to write that file never starts
            comment = marks.with_output(comment, "")
        hang = known.training.hang if known and known.outcome == "failed" else None
        if hang and hang.event.kept_in:
            return marks.with_note(comment, f"the evidence of its last hang is in {hang.event.kept_in}")
        if hang and hang.missing:
            return marks.with_note(comment, f"no evidence could be collected: {hang.missing}")
        return comment

    def _started_since(self) -> bool:
        """Whether Slurm has begun this run of the job by itself, after the intent was decided."""
        return self._intent.basis < start_revision(self._job)

    async def _when_exited(self) -> Next:
        intent, job = self._intent, self._job
        if intent.want == "end" or not job.requeues:
            return "moot"
        if saved_and_left(job):
            return await self._requeue()
        if job.phase == "failed" and intent.restarted > job.generation and await self._may_revive():
            return await self._requeue("requeued, since it crashed with a fault on one of its nodes")
        return "moot"

    async def _when_completing(self) -> Next:
        # A job that has crashed on a dead peer is cleared so slowly that its exit would be reported too
        # late to count as part of the fault. It is repaired now, as it would be then.
        if self._failed() and await phase_behind(self._job) == "failed" and await self._may_revive():
            await self._requeue()
        await self._set_failed_nodes_down()
        return "soon"

    async def _may_revive(self) -> bool:
        job = self._job
        return (
            job.requeues
            and not self._started_since()
            and not (await self._read_dependents()).released_by(job)
        )

    async def _requeue(self, why: str = "") -> Next:
        intent, job, config = self._intent, self._job, self._observed.config
        await self._output.keep(job, job.restarts + 1, config, "")  # so that nothing is read after the check
        mark = marks.JobMark(intent.pool, job.generation, "requeued", intent.generation, job.restarts + 1)
        require_lease(self._runtime)
        if job.phase == "running" and not told_to_save(job):
            # So that a release finds the job even if the write after the requeue fails.
            await update_job(job, f"AdminComment={marks.write_mark(job.admin_comment, mark, '')}")
            require_lease(self._runtime)
        await requeue(job, config, mark, why or self._why(), self._output)
        return "again"

    def _failed(self) -> dict[str, str]:
        """The nodes with a failed verdict that the job may still be on, and why."""
        cluster = self._runtime.cluster
        known = cluster.jobs.get(self._intent.job)
        nodes = [cluster.nodes[name] for name in (known.occupied if known else ())]
        if shape_of(self._job):  # a node that its launcher has swapped off is still in its allocation
            racks = {node.rack for node in nodes} & cluster.racks.keys()
            nodes += [cluster.nodes[name] for rack in racks for name in cluster.racks[rack].nodes]
        return {n.name: n.reason for n in nodes if n.health == "failed" and n.name in self._observed.nodes}

    async def _set_failed_nodes_down(self) -> None:
        """A job stays COMPLETING on a dead node until that node is set DOWN."""
        for name, reason in self._failed().items():
            node = self._observed.nodes[name]
            # Down kills all that runs there, and would hide another's reason for a drain.
            in_use = node.states & {"allocated", "mixed"} and not self._all_await_requeue(node)
            theirs = node.reason and not marks.drained_by(node.reason)
            if "completing" in node.states and not (in_use or theirs or "down" in node.states):
                require_lease(self._runtime)
                why = marks.drain_reason(self._intent.pool, "failed", reason)
                await run("scontrol", "update", f"NodeName={name}", "State=DOWN", f"Reason={why}")

    def _all_await_requeue(self, node: SlurmNode) -> bool:
        """Whether the failed node runs only jobs that share it, and whose repair comes after this one's."""
        cluster = self._runtime.cluster
        jobs = [cluster.jobs[job] for job in cluster.nodes[node.name].occupants]
        repaired = (job.spec.managed and job.spec.gpus and job.terms.repair == "requeue" for job in jobs)
        return all(repaired) and 0 < node.gpus_used <= sum(job.spec.gpus or 0 for job in jobs)

    async def _when_running(self) -> Next:
        intent, job, now = self._intent, self._job, self._runtime.now()
        # The ranks of a job with standbys are its launcher's to place.
        in_place = intent.want == "run" and (shape_of(job) or set(job.nodes) == set(intent.nodes))
        if in_place and told_to_save(job):
            # The signal cannot be taken back, and a late exit on it must not be the job's end.
            why = "it was signalled to checkpoint for a move that was then cancelled"
            await self._mark(done=True, step="signalled", until=job.mark.until, after=job.mark.after, why=why)
            return "again"
        if in_place or self._started_since():
            await self._mark(done=True, why="")
            return "again"
        if not job.requeues:
            raise RefusedError(f"job {job.name} cannot be requeued (--no-requeue, or not a batch job)")
        if job.suspended:
            raise RefusedError(f"job {job.name} is suspended, and a requeue would set it running")
        if not told_to_save(job) and any(map(self._is_coming_back, self._nodes_to_grow_on())):
            return "soon"
        if intent.want == "stop" and not told_to_save(job):
            self._refuse_closed_nodes(self._nodes_after_stop())
        if intent.want == "stop" and not intent.force and (now < intent.due or intent.spec.confirms):
            return await self._ask_to_save(math.ceil(max(intent.due, now)))
        if intent.want == "run" and None not in intent.nodes:
            self._refuse_closed_nodes(intent.nodes)
            self._refuse_busy_nodes()
        return await self._requeue()

    async def _ask_to_save(self, due: int) -> Next:
        intent, job, signal = self._intent, self._job, self._intent.spec.signal
        told = job.step in ("stopping", "signalled") and job.mark.step_generation > job.generation
        if may_exit_on_signal(job.comment) and (waiting := (await self._read_dependents()).of(job)):
            # They came after the decision. An exit would let them start, and a requeue does not.
            known = self._runtime.cluster.jobs.get(intent.job)
            if told or (known is not None and known.borrower):
                return await self._requeue()
            raise RefusedError(
                f"job {waiting[0].name} depends on job {job.name}, which may exit on its signal"
            )
        until = math.ceil(due + self._lapse)
        if not told:
            # First, or an exit on the signal would be its end.
            await self._mark(done=False, step="stopping", until=until, after=due)
            return "again"
        if job.step == "stopping" and signal:
            require_lease(self._runtime)
            await run("scancel", f"--signal={signal}", "--full", job.name)
            with suppress(RefusedError):  # it may have exited already
                await self._mark(done=False, step="signalled", until=until, after=due)
        return "soon" if signal else "later"

    async def _when_pending(self) -> Next:
        intent, job, config = self._intent, self._job, self._observed.config
        # First of all, since Slurm may have requeued it, and starts it by itself if the rest is refused.
        changes, comment = await self._output.keep(job, job.restarts, config, job.admin_comment)
        if changes:
            await update_job(job, *changes, f"AdminComment={comment}")
            return "again"
        detach = ["Reservation="] if marks.reserved_by(job.reservation) else []
        queues = intent.want == "queue" and not intent.spec.placed_by_rackward
        if queues or (shape_of(job) and intent.want != "stop"):
            shrunk = intent.spec.full_nodes is not None and self._is_as_asked()
            if await self._resize(nodes_for(job, intent.spec.nodes) if shrunk else None):
                return "again"
            kept = self._observed.reservations.get(marks.job_reservation(intent.pool, job.name))
            attach = [f"Reservation={kept.name}"] if intent.nodes and kept and kept.active else []
            if await self._waited_after_requeue():
                await self._mark(*(attach or detach), *give_back(job, config), done=True)
        elif intent.want != "run" or None in intent.nodes:
            changes, until, after = defer(job, config, self._lapse)
            step: marks.Step = "waiting" if intent.want == "queue" else "parked"
            await self._mark(*detach, *changes, done=True, step=step, until=until, after=after)
        else:
            return await self._send()
        return "again"

    def _is_as_asked(self) -> bool:
        """Whether the size that the log has as its owner's still is."""
        asked = asked_for(self._job)
        return asked.nodes <= nodes_for(self._job, self._intent.spec.asked) <= asked.most

    async def _resize(self, nodes: int | None) -> bool:
        """Whether it had a step to take towards this size, or with None its owner's."""
        job = self._job
        # If the job started just then, Slurm would take nodes from under its script.
        may_start = job.begins_at < time.time() + _STARTS_SOON and not (job.held or job.dependency)
        if nodes is not None and nodes < job.size and may_start:
            changes, until, after = defer(job, self._observed.config, self._lapse)
            if changes and job.step != "parked":
                await self._mark(*changes, done=False, step="parked", until=until, after=after)
                return True
        if changes := next_changes(job, nodes):
            if not job.mark.pool:  # so that a release finds it
                await self._mark(done=False)
            else:
                await update_job(job, *changes)
        return bool(changes)

    async def _waited_after_requeue(self) -> bool:
        """Whether this reading was taken long enough after the requeue. If not, the next one will be."""
        if self._waited_for == self._job.restarts:
            return True
        await wait_after_requeue()
        self._waited_for = self._job.restarts
        return False

    async def _send(self) -> Next:
        intent, job, config = self._intent, self._job, self._observed.config
        which = f"job {job.name}"
        if job.held:
            raise RefusedError(f"{which} is held ({job.reason}); `scontrol release {job.name}` lifts that")
        if at := owners_start(job, config):
            raise RefusedError(f"{which} has a start time that Rackward did not set, {as_date(at)} UTC")
        if job.dependency:
            raise RefusedError(f"{which} waits for its dependency {job.dependency[:100]}")
        if not self._is_as_asked():
            raise RefusedError(f"{which} now asks for {asked_for(job).nodes} nodes")
        if await self._resize(len(intent.nodes)):
            return "again"
        self._refuse_closed_nodes(intent.nodes)
        reservation = self._observed.reservations.get(marks.job_reservation(intent.pool, job.name))
        if reservation is None or not reservation.nodes.issuperset(intent.nodes):
            raise RefusedError("the reservation of its nodes is not in place yet")
        sent = job.step == "sent" and job.mark.step_generation == intent.generation
        if not sent:  # nodes are read after jobs, so once it is sent, the job itself may be what uses them
            self._refuse_busy_nodes()
        # Until all its nodes are clear, Slurm would start it on others.
        nodes = sorted(filter(None, intent.nodes))
        if any("completing" in self._observed.nodes[name].states or self._is_busy(name) for name in nodes):
            return "soon"
        left = reservation.nodes.difference(nodes)
        if any(self._observed.rack_of.get(name) in self._runtime.cluster.windows for name in left):
            return "soon"  # they stay guarded until their rack's fence puts them back in its window
        if left:
            # The fence of a rack that it has left may come later, and Slurm would choose among them all.
            await run("scontrol", "update", f"ReservationName={reservation.name}", f"Nodes={compress(nodes)}")
            return "again"
        if sent and job.reservation == reservation.name:
            return "soon"
        if sent or await self._waited_after_requeue():
            await self._mark(
                f"Reservation={reservation.name}", *give_back(job, config), done=False, step="sent"
            )
        return "again"

    def _refuse_closed_nodes(self, nodes: Iterable[str | None]) -> None:
        """Slurm starts no job on these, not even the one that runs there now."""
        observed, closed = self._observed, {}
        reserved = {name: r.name for r in observed.in_the_way_of(self._job, self._lapse) for name in r.nodes}
        for name in filter(None, nodes):
            node = observed.nodes.get(name)
            if node is None or node.states & {"down", "drain", "fail", "reboot_requested"}:
                closed[name] = "is out of service in Slurm"
            elif name in reserved:
                closed[name] = f"is in the reservation {reserved[name]}"
            elif name in self._job.excluded:
                closed[name] = "is excluded by the job"
        if closed:
            raise RefusedError(", ".join(f"{name} {why}" for name, why in list(closed.items())[:4]), closed)

    def _stopped_for(self) -> list[PlanStarted]:
        cluster = self._runtime.cluster
        known = cluster.jobs.get(self._intent.job)
        return [cluster.plans[name].started for name in (known.stop.plans if known and known.stop else ())]

    def _nodes_to_grow_on(self) -> list[str]:
        """Empty unless growing is all that the running job is to be stopped for."""
        intent, has, plans = self._intent, set(self._job.nodes), self._stopped_for()
        if intent.want == "run" and has.issubset(intent.nodes):
            return [name for name in intent.nodes if name and name not in has]
        if intent.want == "stop" and all(plan.purpose == "grow" for plan in plans):
            return [name for plan in plans for move in plan.moves for name in move.nodes]
        return []

    def _is_coming_back(self, name: str) -> bool:
        """A node that has just been returned must first be resumed, and then answer slurmctld."""
        node = self._observed.nodes.get(name)
        return node is not None and ("not_responding" in node.states or is_drained_by_rackward(node))

    def _nodes_after_stop(self) -> list[str | None]:
        """Where the job is to run once it has grown, or made room for another. Empty for any other stop."""
        nodes, plans = list(self._intent.nodes), self._stopped_for()
        moves = [move for plan in plans for move in plan.moves if move.job == self._intent.job]
        for move in moves:
            nodes[move.rank : move.rank + len(move.nodes)] = move.nodes
        return nodes if moves and all(plan.purpose in ("defrag", "grow") for plan in plans) else []

    def _refuse_busy_nodes(self) -> None:
        new = (name for name in self._intent.nodes if name and name not in self._job.nodes)
        if busy := [name for name in new if self._is_busy(name)]:
            raise RefusedError(f"another job runs on {compress(sorted(busy))}", busy)

    def _is_busy(self, name: str) -> bool:
        """Whether others leave the job too little of the node."""
        node = self._observed.nodes[name]
        if not node.states & {"allocated", "mixed"}:
            return False
        share = share_of(self._job, node)
        # What a job that is completing gives up is not to be seen yet.
        return share is None or not ("completing" in node.states or left_of(node).holds(share))

    def _why(self) -> str:
        """What has happened to the job, in words that stay true. What it waits for is told in a notice."""
        intent, cluster = self._intent, self._runtime.cluster
        known = cluster.jobs.get(intent.job)
        if intent.want == "end" and known and known.outcome == "failed":
            return f"cancelled by Rackward: {intent.reason}"
        if intent.want != "run" or known is None:
            return intent.reason
        # If Slurm has requeued it by itself, it may be off the node, and repaired, before this is asked.
        had = dict.fromkeys([*known.occupied, *known.placement.taken_off])
        if failed := [name for name in had if cluster.nodes[name].health == "failed"]:
            return f"requeued because {', '.join(failed[:4])} failed"
        if self._job.nodes and len(intent.nodes) > len(self._job.nodes):
            return f"requeued to grow to {len(intent.nodes)} nodes"
        if self._job.phase == "running" and (left := [n for n in self._job.nodes if n not in intent.nodes]):
            return f"requeued to take it off {', '.join(left[:4])}"
        if self._job.phase != "running" and known.placement.taken_off:  # they may be back already
            return f"requeued after it lost {', '.join(dict.fromkeys(known.placement.taken_off))}"
        return ""

    async def _mark(
        self,
        *changes: str,
        done: bool,
        step: marks.Step | Literal[""] = "",
        until: int = 0,
        after: int = 0,
        why: str | None = None,
    ) -> None:
        intent, job = self._intent, self._job
        generation = intent.generation if done else job.generation
        mark = marks.JobMark(intent.pool, generation, step, intent.generation, job.restarts, until, after)
        comment = marks.write_mark(job.admin_comment, mark, self._why() if why is None else why)
        if step == "sent":  # it no longer waits
            comment = marks.with_notice(comment, "", "")
        await update_job(job, *changes, f"AdminComment={comment}")
