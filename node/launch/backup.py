"""A launcher before it has the job: it waits while another runs it, and claims it once that falls silent."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from hashlib import sha256

from msgspec.structs import replace

from rackward.adapters.base.waiting import wait_at_most
from rackward.events import facts as f
from rackward.events.errors import RackwardError
from rackward.events.jobs import job_id
from rackward.node.launch.output import tell
from rackward.node.launch.rivals import refuse_namesake
from rackward.node.launch.server import SOURCE
from rackward.node.launch.succession import Turn
from rackward.node.launch.survey import Answer, Note, answer_of, has_quorum, newest_note, survey
from rackward.node.launch.tenure import DeposedError, Tenure
from rackward.runtime.log.requests import who
from rackward.state.records import Job

_PATIENCE = 10.0
_WATCH = 60.0  # how long one connection watches a node


class OverError(Exception):
    """The job has ended under another launcher."""

    def __init__(self, status: int) -> None:
        self.status = status


class Backup:
    """It lasts for the whole command, through every turn."""

    def __init__(self, name: str, hosts: Sequence[str] | None, beat: float) -> None:
        """With no `hosts`, the log has the job's nodes. One with no step reports within `beat` seconds."""
        self._name, self._hosts, self._beat = name, hosts, beat
        self._job, self._epoch = "", 0  # what it has seen run, which it must not start again once it is over
        self._has_run = False  # launchers that start together can all lose their turn before anything runs
        self._last: Tenure | None = None
        self._told = ""

    async def take_turns(self, turn: Callable[[], Awaitable[int]]) -> int:
        while True:
            try:
                return await turn()
            except DeposedError as error:
                tell(str(error))
                if last := self._last:
                    self._has_run |= last.held_at > -math.inf
                    await asyncio.sleep(random.uniform(0, last.keeper.quiet))  # out of step with a rival
            except OverError as over:
                tell(f"the job has ended under another launcher, with status {over.status}")
                return over.status

    async def wait(self, tenure: Tenure) -> Turn:
        """It gives the tenure its job and epoch."""
        while (turn := await self._try(tenure)) is None:
            pass
        self._job, self._epoch, self._told = tenure.job, tenure.keeper.epoch, ""
        self._last = tenure
        return turn

    async def _try(self, tenure: Tenure) -> Turn | None:
        keeper = tenure.keeper
        job = self._find(tenure)
        nodes = {*(self._hosts or ())}
        if job and job.phase != "ended":
            nodes |= {*filter(None, (*job.nodes, *job.observed.nodes)), *job.terms.standbys}

        def enough(answers: dict[str, Answer]) -> bool:
            note = 2 * len(answers) >= len(nodes) and newest_note(answers.values(), "")
            return bool(note and has_quorum(note, answers, True))

        if job and (log := tenure.log()):
            await refuse_namesake(log, job, tenure)
        answers = await survey(tenure, nodes, min(keeper.lease, _PATIENCE), enough)
        epoch = max((answer.epoch for answer in answers.values()), default=0)
        if led := sorted(node for node, answer in answers.items() if answer.standing == "led"):
            note = newest_note(answers.values(), "")
            self._job, self._epoch = note.job if note else self._job, epoch
            self._has_run = True
            self._tell("another launcher runs the job; waiting as its backup")
            await _watch(tenure, {led[0], led[len(led) // 2], led[-1]})
            return None
        logged = await _caught_up(tenure)
        job = self._find(tenure)
        self._end_if_over(job, answers.values(), epoch)
        launch = job.observed.launch if job else None
        keeper.epoch = max(epoch, self._epoch, launch.epoch if launch else 0) + 1
        live = job if logged and job and job.phase != "ended" else None
        ours = launch if live and launch and launch.command == keeper.key and _is_open(launch) else None
        note = newest_note(answers.values(), live.id if live and ours else self._job)
        if self._hosts is None and live and not live.observed.nodes:
            note = None  # its nodes have been taken from it
        if live and ours:
            tenure.job = live.id
        elif self._hosts is not None:
            tenure.job = note.job if note else _new_id(self._name, keeper.key, keeper.epoch, job)
        if why := self._obstacle(tenure, answers, note, live if ours else None, logged):
            self._job, self._epoch = tenure.job, keeper.epoch - 1
            self._tell(f"waiting as a backup: {why}")
            await asyncio.sleep(keeper.quiet / 2)
            return None
        if ours and not await _claim(tenure, ours):
            await asyncio.sleep(keeper.tick)
            return None
        return Turn(tenure, note, bool(ours))

    def _obstacle(
        self, tenure: Tenure, answers: dict[str, Answer], note: Note | None, job: Job | None, logged: bool
    ) -> str:
        """`job` is there if the log can take a claim."""
        log = tenure.log()
        # Between two generations, and while its job is queued, a launcher has no step to show for itself.
        if not any(answer.standing != "none" for answer in answers.values()):
            due = job.observed.launch_at + self._beat + tenure.keeper.quiet if job else 0
            if job and log and log.now() < due and not self._spoke_last(job):
                return "no rank runs, and another launcher has just reported"
            if (self._job and (self._has_run or note) and not job) if self._hosts is not None else not logged:
                return "no rank runs, and the server cannot say whether the job is over"
            if job and not note and job.observed.nodes and answers.keys().isdisjoint(job.observed.nodes):
                return "none of the job's ranks can be reached"
        if note and not has_quorum(note, answers, job is not None):
            needs = "half of them, with a rank" if job else "them all, or the server"
            return (
                f"{len(note.nodes & answers.keys())} of {len(note.nodes)} nodes answer, and it needs {needs}"
            )
        return ""

    def _spoke_last(self, job: Job) -> bool:
        launch = job.observed.launch
        return bool(launch and self._last and launch.launcher == self._last.keeper.launcher)

    def _find(self, tenure: Tenure) -> Job | None:
        if (log := tenure.log()) is None:
            return None
        return log.cluster.jobs.get(tenure.job) if self._hosts is None else log.cluster.find(self._name)

    def _end_if_over(self, job: Job | None, answers: Collection[Answer], epoch: int) -> None:
        if not self._job and self._hosts is not None:
            return
        for answer in answers:
            if self._job and answer.ended_in >= max(epoch, self._epoch, 1):
                raise OverError(answer.status)
        launch = job.observed.launch if job and job.id == self._job else None
        if launch and not _is_open(launch) and launch.epoch >= self._epoch:
            raise OverError(int(launch.state == "failed"))
        runs_on = any(answer.standing == "alone" for answer in answers)
        if job and job.phase == "ended" and not runs_on and (job.id == self._job or self._hosts is None):
            raise OverError({"finished": 0, "cancelled": 143}.get(job.outcome or "", 1))

    def _tell(self, line: str) -> None:
        if line != self._told:
            tell(line)
        self._told = line


def _is_open(launch: f.RanksLaunched) -> bool:
    return launch.state in ("running", "stopped")


def _new_id(name: str, key: str, epoch: int, last: Job | None) -> str:
    """Launchers that start together choose the same, so that the log can choose between them."""
    return job_id(name, sha256(f"{key} {epoch} {last.id if last else ''}".encode()).hexdigest()[:8])


async def _watch(tenure: Tenure, nodes: Collection[str]) -> None:
    """Returns when one of these nodes has lost its launcher, or is itself lost."""
    looks = [asyncio.create_task(answer_of(tenure, node, tenure.keeper.look(node, _WATCH))) for node in nodes]
    try:
        await asyncio.wait(looks, timeout=2 * _WATCH, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for look in looks:
            look.cancel()
        await asyncio.gather(*looks, return_exceptions=True)


async def _caught_up(tenure: Tenure) -> bool:
    with suppress(RackwardError):
        if log := tenure.log():
            return await wait_at_most(min(tenure.keeper.lease / 5, _PATIENCE), log.catch_up())
    return False


async def _claim(tenure: Tenure, last: f.RanksLaunched) -> bool:
    """Of two backups, the log keeps the first."""
    claim = replace(tenure.launched(last.generation, last.state), takes_over=True)
    with suppress(RackwardError):
        if (log := tenure.log()) and await wait_at_most(_PATIENCE, log.report(SOURCE, [claim], who())):
            job = log.cluster.jobs.get(claim.job)
            return job is not None and job.observed.launch == claim
    return False
