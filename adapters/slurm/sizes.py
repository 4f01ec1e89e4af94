"""A job's size in Slurm: what its owner asked for, and how to change that while the job is pending.

Slurm keeps only the present request, so the owner's goes into the AdminComment with the first change.
"""

from msgspec.structs import replace

from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.marks import SizeMark, read_size, with_size


def asked_for(job: SlurmJob) -> SizeMark:
    """A size that Rackward did not give a pending job is its owner's new wish."""
    mark = read_size(job.admin_comment)
    if mark and (job.phase != "pending" or job.size in (mark.nodes, *mark.given)):
        return mark
    return SizeMark(job.size, max(job.size, job.max_size), job.tasks, job.cpus)


def is_resized(job: SlurmJob) -> bool:
    return read_size(job.admin_comment) is not None


def next_changes(job: SlurmJob, nodes: int | None) -> list[str]:
    """The next update on the way to this many nodes, or with None to the owner's request. Then read again."""
    if nodes is None and not is_resized(job):
        return []
    asked = asked_for(job)
    least, most = (asked.nodes, asked.most) if nodes is None else (nodes, nodes)
    # With a range, the owner has left it to Slurm to fit the tasks to the nodes.
    scales = asked.nodes == asked.most and asked.tasks % asked.nodes == 0
    tasks, cpus = (count * least // asked.nodes for count in (asked.tasks, asked.cpus))
    if (job.size, max(job.size, job.max_size)) != (least, most):
        changes = [f"NumNodes={least}-{most}", *([f"NumCPUs={cpus}"] if scales else [])]
        # Without --ntasks, Slurm adjusts the count itself. To set it would give the script SLURM_NTASKS.
        changes += [f"NumTasks={tasks}"] if scales and tasks != least else []
        mark = replace(asked, given=(job.size, least))  # the update fails if the job has just started
        return [*changes, f"AdminComment={with_size(job.admin_comment, mark)}"]
    if not is_resized(job):
        return []
    if scales and job.tasks != tasks:
        return [f"NumTasks={tasks}", f"NumCPUs={cpus}"]
    restored = (least, most) == (asked.nodes, asked.most)
    return [f"AdminComment={with_size(job.admin_comment, None)}"] if restored else []
