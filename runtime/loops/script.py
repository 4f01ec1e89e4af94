"""Plays a script of jobs and faults into the log, each at its time, and after a restart from where it was."""

import asyncio
from contextlib import aclosing

from rackward.adapters.emulated.memos import Played, duration_of, has_played_others, played
from rackward.adapters.emulated.played_steps import PlayedSteps, shift
from rackward.adapters.emulated.script import PLAYER, Script
from rackward.events.commit import decode
from rackward.events.facts import JobSubmitted
from rackward.events.reasons import PLAYERS
from rackward.runtime.log.follower import Log

SOURCE = "files"


async def carry_over(log: Log, script: Script) -> int:
    """Counts as played the steps that other files have played, and returns how many it has found.

    The state forgets old jobs, so the log itself is read.
    """
    if not len(script) or not has_played_others(log.cluster, script.name):
        return 0
    past = PlayedSteps()
    async with aclosing(log.stream.read(0, follow=False)) as batches:
        async for batch in batches:
            for message in batch:
                named = any(player.encode() in message.data for player in PLAYERS)
                if named and (commit := decode(message, 0, 0).commit).by in PLAYERS:
                    past.add(commit.events)
    found = past.match(script)
    receipts = [step.receipt for step in found.values() if step.receipt]
    origin = max((each.origin + shift(each, script.epoch) for each in receipts), default=log.now())
    origin = own.origin if (own := played(log.cluster, script.name)) else origin
    # A job that lives on has the id that its own files gave it.
    ids = {
        fact.job: step.fact.job
        for index, step in found.items()
        if isinstance(fact := script.facts[index], JobSubmitted) and isinstance(step.fact, JobSubmitted)
    }
    script.jobs = [ids.get(job, job) for job in script.jobs]
    script.pass_over(found, log.now() - origin)
    await log.report(SOURCE, [Played(len(found), origin).memo(script.name)], PLAYER)
    return len(found)


async def play(log: Log, script: Script) -> None:
    wakeup = asyncio.Event()
    with log.clock.working():
        so_far = played(log.cluster, script.name) or Played(0, log.now())
        steps, origin = so_far.steps, so_far.origin
        while steps < len(script):
            if facts := script.due(steps, log.now() - origin):
                times = tuple(script.written[steps : steps + len(facts)])
                steps += len(facts)
                receipt = Played(steps, origin, times, script.epoch).memo(script.name)
                # If a kill comes between two commits of this, the jobs' ids keep them from running twice.
                await log.report(SOURCE, [*facts, receipt], PLAYER)
            else:
                await log.wait(wakeup, origin + script.times[steps])


def steps_played(log: Log, script: Script) -> int:
    so_far = played(log.cluster, script.name)
    return so_far.steps if so_far else 0


def jobs_left(log: Log, script: Script) -> int:
    """How many of the script's jobs have not ended."""
    own = set(script.jobs)
    live = sum(job.phase != "ended" and job.id in own for job in log.cluster.jobs.values())
    return live + sum(isinstance(fact, JobSubmitted) for fact in script.facts[steps_played(log, script) :])


def is_done(log: Log, script: Script) -> bool:
    """Whether every job of the script has ended, or all is played and no job is on its way to an end."""
    cluster = log.cluster
    if not log.clock.at_rest or cluster.unsettled or cluster.inbox:
        return False
    if script.jobs and not jobs_left(log, script):
        return True
    if steps_played(log, script) < len(script):
        return False
    if cluster.plans or cluster.watched or cluster.submitted or cluster.incidents:
        return False
    timed = (job for job in cluster.jobs.values() if duration_of(job.spec) is not None)
    return not any(job.phase == "placed" or job.observed.nodes for job in timed)
