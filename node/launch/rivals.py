"""Other launched jobs that have the name or the nodes which this launcher wants."""

from collections.abc import Callable, Collection
from contextlib import suppress

from rackward.adapters.base.waiting import wait_at_most
from rackward.analysis.text import listed
from rackward.events import facts as f
from rackward.events.errors import RackwardError, shown
from rackward.files.hostlist import compress
from rackward.node.launch import supervisor
from rackward.node.launch.output import tell
from rackward.node.launch.run_key import differences, is_this_users, lease_in
from rackward.node.launch.server import SOURCE, beat_for
from rackward.node.launch.survey import survey
from rackward.node.launch.tenure import Tenure
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import who
from rackward.state.records import Job

_PATIENCE = 10.0

Reach = Callable[[str], list[str]]


def open_launch(job: Job | None) -> f.RanksLaunched | None:
    launch = job.observed.launch if job and job.phase != "ended" and not job.observed.outcome else None
    return launch if launch and launch.state in ("running", "stopped") else None


async def refuse_namesake(log: Log, job: Job, tenure: Tenure) -> None:
    """It raises if a launcher that this one cannot follow may have ranks. A dead one's job is ended."""
    launch, keeper = open_launch(job), tenure.keeper
    if launch is None or launch.command == keeper.key:
        return
    if (doubt := await _may_run(log, job, launch.command, keeper.lease, tenure.reach)) is not None:
        what = listed(differences(launch.command, keeper.key))
        raise RackwardError(
            f"the job {shown(job.name)} was launched with another {what}. A backup needs the same.{doubt}"
        )
    if job.spec.external:
        end = f.JobExited(job.id, 0, job.observed.revision + 1, "failed")
        with suppress(RackwardError):  # the server ends it too, though later
            await wait_at_most(_PATIENCE, log.report(SOURCE, [end], who()))


async def refuse_neighbours(log: Log, own: str, nodes: Collection[str], reach: Reach) -> None:
    """It raises if another launched job has ranks on these nodes, and warns if that cannot be told."""
    for job in list(log.cluster.jobs.values()):
        if job.id == own or (launch := open_launch(job)) is None:
            continue
        if not (shared := sorted({*nodes}.intersection(job.observed.nodes))):
            continue
        has = f"the job {shown(job.name)} has ranks on {compress(shared)[:200]}"
        if (lease := lease_in(launch.command)) is None:  # it may have been killed, to be started again here
            ago = max(log.now() - job.observed.launch_at, 0)
            tell(f"{has}, as its launcher reported {ago:.0f} s ago; if it still runs, both jobs share them")
        elif (doubt := await _may_run(log, job, launch.command, lease, reach)) is not None:
            raise RackwardError(
                f"{has}. To be its backup, give its name. To run beside it, give --no-server.{doubt}"
            )


async def _may_run(log: Log, job: Job, key: str, lease: float, reach: Reach) -> str | None:
    """None if its ranks are surely gone, and else what to add to a refusal. Its key overrides `lease`."""
    other = Tenure(key, lease := lease_in(key) or lease, reach)
    ranks = {*filter(None, job.observed.nodes)}
    # Another user's steps are in folders that this one cannot read.
    answers = await survey(other, ranks, _PATIENCE, lambda _: False) if is_this_users(key) else {}
    standings = {answer.standing for answer in answers.values()}
    if "led" in standings:
        return ""
    if "alone" in standings:
        return f" Its launcher is gone, and its ranks end within {supervisor.dead_after(lease):.0f} s."
    silent_at = job.observed.launch_at + beat_for(lease) + other.keeper.quiet
    if not answers or answers.keys() != ranks:
        silent_at += supervisor.dead_after(lease)
    elif "done" in standings:  # a launcher that lived would still hold that step
        return None
    left = silent_at - log.now()
    return f" If its launcher is dead, try again in {max(left, 1):.0f} s." if left > 0 else None
