"""A cloud job as the log has it, and its launcher's reports, which are queued during an outage."""

import asyncio
import math
from collections.abc import Callable

from rackward.adapters.base.waiting import wait_at_most
from rackward.events import facts as f
from rackward.events.errors import RackwardError
from rackward.events.jobs import Terms
from rackward.node.launch.log_connection import keep_following
from rackward.node.launch.outbox import Outbox
from rackward.node.launch.rank_table import STARTING
from rackward.node.launch.server import SOURCE
from rackward.node.launch.tenure import Tenure
from rackward.runtime.log.client import FindServer
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import who
from rackward.state.cluster import Changes
from rackward.state.records import Job

_WRITE_TIME = 10.0


class Assignment:
    def __init__(self, find: FindServer, log: Log, tenure: Tenure, beat: float) -> None:
        """It repeats its last answer after `beat` seconds, or the backend would count it as dead."""
        self._find, self.log, self.id, self._beat = find, log, tenure.job, beat
        self._tenure, tenure.log = tenure, lambda: self.log
        self.may_wait = True  # for a server that is away before it has taken a report
        self.on_change: Callable[[], None] = lambda: None
        self._now = asyncio.get_running_loop().time
        self._unsent: list[f.Fact] = []
        self._outbox = Outbox()
        self._answer: f.RanksLaunched | None = None
        self._readiness = STARTING
        self._to_send, self._sent = asyncio.Event(), asyncio.Event()
        self._sent_at = -math.inf

    @property
    def job(self) -> Job | None:
        return self.log.cluster.jobs.get(self.id)

    @property
    def _claimed(self) -> bool:
        return self._sent_at > -math.inf

    @property
    def in_touch(self) -> bool:
        """If not, its nodes may have gone to another job, whose ranks a new step would kill."""
        return self._now() < self._sent_at + self._beat + _WRITE_TIME

    def send_from(self, outbox: Outbox) -> None:
        self._outbox, outbox.on_urgent = outbox, self._to_send.set

    @property
    def is_anothers(self) -> bool:
        return bool(self._tenure.lost)

    def answer(self, generation: int, state: f.LaunchState) -> None:
        self._answer = self._tenure.launched(generation, state)
        self._unsent.append(self._answer)
        self._sent.clear()
        self._to_send.set()

    def show(self, readiness: Terms) -> None:
        self._readiness = readiness
        if self._new_terms():
            self._to_send.set()

    async def sent(self) -> None:
        await self._sent.wait()

    async def run(self) -> None:
        await keep_following(
            self._find, self._on_connect, self._on_disconnect, "the ranks run on without a server"
        )

    async def _on_connect(self, log: Log) -> None:
        self.log = log
        log.listen(self._notice)
        self.on_change()
        await self._send(log)

    def _notice(self, changes: Changes) -> None:
        if self.id in changes.jobs:
            if self._answer is not None:
                self._tenure.is_named_in(self.log.cluster)
            self.on_change()

    def _on_disconnect(self, error: RackwardError) -> None:
        if not (self._claimed or self.may_wait):
            raise error

    def _new_terms(self) -> list[f.Fact]:
        """They also replace what the backend says of a job whose launcher it has not heard."""
        job, terms = self.job, self._readiness
        if job is None or job.phase == "ended" or job.terms == terms:
            return []
        return [f.JobChanged(self.id, job.terms_revision + 1, terms)]

    async def _send(self, log: Log) -> None:
        while True:
            self._to_send.clear()
            facts = list(self._unsent)
            if self._answer is not None and await self._tenure.may_report(log):
                repeated = [] if self._answer in facts else [self._answer]
                with self._outbox.taken(self.id) as progress:
                    await log.report(SOURCE, [*progress, *self._new_terms(), *facts, *repeated], who())
                self._sent_at = self._now()
            del self._unsent[: len(facts)]
            if not self._unsent:
                self._sent.set()
                await wait_at_most(self._beat, self._to_send.wait())
