"""Undoes all that Rackward has set on Slurm for one pool. It finds that by its marks, and needs no log."""

from collections.abc import Sequence

from msgspec.structs import replace

from rackward.adapters.slurm.commands import run
from rackward.adapters.slurm.fences import delete_reservation, give_back
from rackward.adapters.slurm.job_steps import outlast_requeue, update_job
from rackward.adapters.slurm.marks import drained_by, released_pools, with_release, write_mark
from rackward.adapters.slurm.reading import SlurmJob
from rackward.adapters.slurm.reports import Survey, saved_and_left


def is_released(survey: Survey, pool: str) -> bool:
    return any(pool in released_pools(node.comment) for node in survey.nodes.values())


async def set_marker(survey: Survey, pool: str, released: bool) -> None:
    """The marker is a node's comment, which outlives a restart of slurmctld and reserves nothing."""
    marked = [node for node in survey.nodes.values() if pool in released_pools(node.comment)]
    first = [min(survey.nodes.values(), key=lambda node: node.name)]
    for node in ([] if marked else first) if released else marked:
        comment = with_release(node.comment, pool, released)
        await run("scontrol", "update", f"NodeName={node.name}", f"Comment={comment}")


async def undo(survey: Survey, pool: str, unplaced: Sequence[SlurmJob]) -> bool:
    """Whether there was anything to undo. `unplaced` are held, waiting for Rackward to place them."""
    for job in unplaced:
        await run("scontrol", "release", job.name)
    reservations = [found.name for found in survey.reservations.values() if found.pool == pool]
    for name in reservations:
        await delete_reservation(name, survey)
    nodes = [
        n for n in survey.nodes.values() if drained_by(n.reason) == pool and n.states & {"drain", "down"}
    ]
    for node in nodes:
        await give_back(node)
    busy = False
    begun = [job for job in survey.jobs.values() if job.mark.pool == pool and job.step]
    if any(job.phase == "pending" for job in begun):
        await outlast_requeue()
    for job in begun:
        if saved_and_left(job):
            await run("scontrol", "requeue", job.name)
        elif job.phase == "pending":
            if job.step == "held" and job.held:
                await run("scontrol", "release", job.name)
            mark = write_mark(job.admin_comment, replace(job.mark, step=""), "")
            await update_job(job, "StartTime=now", f"AdminComment={mark}")
        else:
            continue
        busy = True
    return busy or bool(reservations or nodes or unplaced)
