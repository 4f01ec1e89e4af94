"""Plays a script of jobs and faults into the log, each at its time, and after a restart from where it was."""

import asyncio

from rackward.adapters.emulated.script import PLAYER, Script
from rackward.events.facts import JobSubmitted, ScriptPlayed
from rackward.runtime.log import Log
from rackward.state.records import Played

SOURCE = "files"


async def play(log: Log, script: Script) -> None:
    bell = asyncio.Event()
    with log.clock.working():
        played = log.cluster.ledger.scripts.get(script.name) or Played(0, log.now())
        steps, origin = played.steps, played.origin
        while steps < len(script):
            if facts := script.due(steps, log.now() - origin):
                steps += len(facts)
                # If a kill comes between two commits of this, the jobs' ids keep them from running twice.
                await log.report(SOURCE, [*facts, ScriptPlayed(script.name, steps, origin)], PLAYER)
            else:
                await log.wait(bell, origin + script.times[steps])


def _steps_played(log: Log, script: Script) -> int:
    played = log.cluster.ledger.scripts.get(script.name)
    return played.steps if played else 0


def jobs_left(log: Log, script: Script) -> int:
    """How many of the script's jobs have not ended."""
    suffix = f"#{script.name}"
    live = sum(job.phase != "ended" and job.id.endswith(suffix) for job in log.cluster.jobs.values())
    return live + sum(isinstance(fact, JobSubmitted) for fact in script.facts[_steps_played(log, script) :])


def is_done(log: Log, script: Script) -> bool:
    """Whether every job of the script has ended, or all is played and no job is on its way to an end."""
    cluster = log.cluster
    if not log.clock.at_rest or cluster.unsettled or cluster.inbox:
        return False
    if script.jobs and not jobs_left(log, script):
        return True
    if _steps_played(log, script) < len(script):
        return False
    if cluster.plans or cluster.watched or cluster.submitted or cluster.incidents:
        return False
    timed = (job for job in cluster.jobs.values() if job.spec.duration is not None)
    return not any(job.phase == "placed" or job.seen for job in timed)
