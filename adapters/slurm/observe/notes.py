"""What an owner is told of a comment that does not have the effect that they would expect."""

import re
from difflib import get_close_matches

from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.observe.comment import is_launched, read_comment
from rackward.adapters.slurm.observe.least_size import stated_least
from rackward.adapters.slurm.observe.standbys import ranks_in, shape_of
from rackward.adapters.slurm.sizes import asked_for
from rackward.events.jobs import JobSpec


def note_for(job: SlurmJob, spec: JobSpec, why_left_alone: str, why_fixed: str) -> str:
    """`spec` is the one in force, which is from when Rackward first saw the job."""
    opt_in = read_comment(job.comment)
    if opt_in is None:
        return ""
    if why_left_alone:
        return f"{why_left_alone}: Rackward does not watch, repair or move it"
    told = []
    if opt_in.ignored:
        told.append(f"Rackward ignores these unknown or invalid words: {', '.join(opt_in.ignored[:8])}")
    if text := _of_size(job, spec, why_fixed):
        told.append(text)
    if shape_of(job) or is_launched(job.comment, job.restarts):  # its launcher watches it
        return "; ".join(told)
    if "progress" not in opt_in.spec:
        told += ["its output is not watched for hangs"] if any(map(_is_about_hangs, opt_in.ignored)) else []
    elif not spec.progress:
        told.append(
            "its output is not watched for hangs, since progress and hang-after count only at submission"
        )
    elif opt_in.spec.get("hang_after") != spec.hang_after:
        told.append("the change to hang-after has no effect, since it counts only at submission")
    return "; ".join(told)


def _is_about_hangs(word: str) -> bool:
    """Whether the ignored word looks like a request to be watched."""
    return bool(get_close_matches(re.split("[= ]", word.lower())[0], ("progress", "hang-after", "hang")))


def _of_size(job: SlurmJob, spec: JobSpec, why_fixed: str) -> str:
    least, most = stated_least(job), max(spec.asked, ranks_in(job, asked_for(job).most))
    if least > most:
        without = " besides its standbys" if shape_of(job) else ""
        return f"Rackward ignores min-nodes: {least} is more than the job's {most} nodes{without}"
    if least and not spec.min_nodes:
        return "min-nodes has no effect, since it counts only at submission"
    return why_fixed and f"Rackward cannot requeue it at another size: {why_fixed}"
