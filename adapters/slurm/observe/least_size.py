"""What `min-nodes` in a job's comment comes to, and why Slurm could not run a job at another size."""

from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.observe.comment import read_comment
from rackward.adapters.slurm.observe.standbys import Lineup, ranks_in, shape_of
from rackward.adapters.slurm.sizes import asked_for
from rackward.state.records import Job

_UNEVEN = "its tasks do not divide evenly among its nodes; use --ntasks-per-node"


def stated_least(job: SlurmJob) -> int:
    return opt_in.spec.get("min_nodes", 0) if (opt_in := read_comment(job.comment)) else 0


def sizes_of(job: SlurmJob, lineup: Lineup | None) -> tuple[int, int | None, int | None]:
    """The `nodes`, `min_nodes` and `full_nodes` of its spec. One that runs may have shrunk already."""
    asked = asked_for(job)
    nodes = len(lineup.ranks) if lineup else ranks_in(job, job.size if job.nodes else asked.nodes)
    full = max(nodes, ranks_in(job, asked.nodes), lineup.full if lineup else 0)
    least = stated_least(job) or (lineup.least if lineup else 0)
    if not 0 < least <= max(full, ranks_in(job, asked.most)):
        return nodes, None, None
    return nodes, min(least, nodes), full if full > nodes else None


def why_fixed(job: SlurmJob, known: Job | None, no_requeue: str) -> str:
    """Empty also for a job with no least size."""
    opt_in, had_least = read_comment(job.comment), known is not None and known.spec.min_nodes
    if not (stated_least(job) or had_least):
        return ""
    if opt_in is None or not (stated_least(job) or shape_of(job)):
        return "its owner has removed min-nodes from its --comment"
    if no_requeue or job.unsplit:
        return no_requeue or "it is still part of its array"
    if job.gpus_a_job:
        return "it asks for --gpus in all; use --gpus-per-node"
    if not (size := opt_in.spec.get("slice") or job.segment):
        return "its comment has no slice="
    if job.segment and not shape_of(job) and size % job.segment:
        return f"its slice is not a multiple of its segment of {job.segment}"
    if job.nodes and known is not None:  # with --no-kill it may have lost nodes, and kept its count of tasks
        return _UNEVEN if known.terms.fixed_size == _UNEVEN else ""
    asked = asked_for(job)
    return _UNEVEN if asked.nodes == asked.most and asked.tasks % asked.nodes else ""
