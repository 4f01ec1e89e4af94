"""Undoes all that Rackward has set on Slurm for one pool. It finds that by its marks, and needs no log."""

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress

from rackward.adapters.base.protocol import Mark, RefusedError
from rackward.adapters.slurm import marks
from rackward.adapters.slurm.act.fences import delete_reservation, drain, give_back, is_drained_by_rackward
from rackward.adapters.slurm.act.job_writes import leave_to_slurm, restore_dependencies, update_job
from rackward.adapters.slurm.act.output import Output
from rackward.adapters.slurm.act.requeue import requeue
from rackward.adapters.slurm.api.commands import run
from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.observe.comment import requeues_itself
from rackward.adapters.slurm.observe.dependents import Dependents
from rackward.adapters.slurm.observe.observed import Observed
from rackward.adapters.slurm.observe.reports import saved_and_left, told_to_save
from rackward.adapters.slurm.sizes import asked_for, is_resized, next_changes
from rackward.adapters.slurm.start_times import as_date, wait_after_requeue
from rackward.files.hostlist import compress
from rackward.state.cluster import Cluster
from rackward.state.views import stays_out


def is_released(observed: Observed, pool: str) -> bool:
    return any(pool in marks.released_pools(node.comment) for node in observed.nodes.values())


async def set_marker(observed: Observed, pool: str, released: bool) -> None:
    """The marker is a node's comment, which outlives a restart of slurmctld and reserves nothing."""
    marked = [node for node in observed.nodes.values() if pool in marks.released_pools(node.comment)]
    first = [min(observed.nodes.values(), key=lambda node: node.name)]
    for node in ([] if marked else first) if released else marked:
        comment = marks.with_release(node.comment, pool, released)
        await run("scontrol", "update", f"NodeName={node.name}", f"Comment={comment}")


def marks_on(observed: Observed) -> Iterator[Mark]:
    for found in observed.reservations.values():
        if found.pool:
            yield Mark(found.pool, f"reservation {found.name}, on {compress(sorted(found.nodes))}")
    for node in filter(is_drained_by_rackward, observed.nodes.values()):
        yield Mark(marks.drained_by(node.reason), f"the drain of {node.name}: {node.reason}", stays=True)
    for job in observed.jobs.values():
        if _is_kept_back(job):
            yield Mark(job.mark.pool, f"job {job.name} waits for Rackward, and will be left to Slurm")
        elif saved_and_left(job) or _is_saving(job):
            yield Mark(
                job.mark.pool, f"job {job.name} was signalled to checkpoint, and is requeued if it exits"
            )
        if job.nodes and is_resized(job) and job.size < (asked := asked_for(job).nodes):
            text = f"job {job.name} runs on {job.size} of its {asked} nodes, and Slurm cannot add any to it"
            yield Mark(job.mark.pool, text, stays=True, is_job=True)
        if (pool := marks.notified_by(job.admin_comment)) and not job.exited:
            yield Mark(pool, f"the notice in the AdminComment of job {job.name}")


def _is_kept_back(job: SlurmJob) -> bool:
    requeued_itself = (
        job.mark.step in ("stopping", "signalled") and job.mark.step_restarts + 1 == job.restarts
    )
    return job.phase == "pending" and (bool(job.step) or requeued_itself or is_resized(job))


def _is_saving(job: SlurmJob) -> bool:
    """Whether it may yet exit on Rackward's signal, and so need a requeue."""
    in_time = job.phase == "running" and time.time() < job.mark.after and not requeues_itself(job.comment)
    return told_to_save(job) and (in_time or job.phase == "completing")


async def undo_nodes(observed: Observed, cluster: Cluster, pool: str, return_nodes: bool) -> bool:
    """Whether there was anything to do. A drain stays, unless the log is at hand and no longer backs it."""
    busy = False
    if not return_nodes and pool in cluster.pools and cluster.pools[pool].release == "asked":
        for known in cluster.nodes.values():  # a verdict may have come after the last fence
            if known.rack and cluster.pool_at(known).name == pool and stays_out(cluster, known):
                busy |= await drain(known, observed, pool)
    for node in observed.nodes.values():
        if is_drained_by_rackward(node) and marks.drained_by(node.reason) == pool:
            judged = cluster.nodes.get(node.name) if cluster.ready else None
            if return_nodes or (judged is not None and not stays_out(cluster, judged)):
                await give_back(node)
                busy = True
    return busy


async def undo_reservations(observed: Observed, pool: str, keep_for_jobs: bool = False) -> bool:
    """Whether there was anything to do. With `keep_for_jobs`, a job that is to restart keeps its nodes."""
    restarting = (job for job in observed.jobs.values() if job.restarts or job.step) if keep_for_jobs else ()
    kept = {marks.job_reservation(pool, job.name) for job in restarting}
    names = [name for name, found in observed.reservations.items() if found.pool == pool and name not in kept]
    for name in names:
        await delete_reservation(name, observed)
    return bool(names)


def is_about_to_start(job: SlurmJob, observed: Observed, pool: str) -> bool:
    """Whether it needs only Slurm's next pass to restart on the nodes that are reserved for it."""
    own = observed.reservations.get(marks.job_reservation(pool, job.name))
    if own is None or not job.restarts or job.held or job.dependency or len(own.nodes) < job.size:
        return False
    return job.phase in ("pending", "completing") and job.begins_at <= time.time() + 1


async def undo_jobs(
    observed: Observed,
    pool: str,
    pool_of: Callable[[SlurmJob], str],
    read: Callable[[str], Awaitable[Mapping[str, SlurmJob]]],
) -> bool:
    """Whether there was anything to do. `read` reads one job again, to keep its owner's latest changes."""
    dependents = Dependents()
    dependents.see(observed.jobs)
    jobs = [job for job in observed.jobs.values() if pool in (job.mark.pool, pool_of(job))]
    outputs = {job.name: Output() for job in jobs if _is_kept_back(job)}
    if any(observed.jobs[name].restarts for name in outputs):
        await wait_after_requeue()
    busy = bool(outputs)
    for job in jobs:
        await restore_dependencies(job, dependents)
        if saved_and_left(job):
            await requeue(job, observed.config, job.mark, "", Output())
            busy = True
        elif job.name in outputs:
            await outputs[job.name].keep(job, job.restarts, observed.config, "")
            if (fresh := (await read(job.name)).get(job.name)) and _is_kept_back(fresh):
                if changes := next_changes(fresh, None):
                    await update_job(fresh, *changes)
                    continue
                own = observed.reservations.get(marks.job_reservation(pool, job.name))
                if own is not None and own.active and not fresh.reservation:
                    await update_job(fresh, f"Reservation={own.name}")  # or waiting jobs would get them first
                await leave_to_slurm(fresh, observed.config, outputs[job.name], notice=False)
    for job in () if busy else observed.jobs.values():
        if marks.notified_by(job.admin_comment) == pool and not job.exited:
            with suppress(RefusedError):  # it may have ended since
                await update_job(job, f"AdminComment={marks.with_notice(job.admin_comment, pool, '')}")
    if not busy and (saving := next(filter(_is_saving, jobs), None)):
        raise RefusedError(
            f"the spares are free, but job {saving.name} has been told to save, and must be requeued if it "
            f"exits. It has until {as_date(saving.mark.after)} UTC"
        )
    return busy
