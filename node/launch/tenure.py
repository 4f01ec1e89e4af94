"""Whether this launcher still has its job, which another may take over.

A successor writes its epoch to the log, and then to half of the job's nodes or more, one of them a rank's.
With no log it needs them all. So nobody had taken over at a time when the log still named this launcher, or
when all ranks or most of the nodes still answered it. No beat is dated later than that time. Hence a rank
that the successor cannot reach ends within a lease of the takeover, even if this launcher lives.
"""

import asyncio
import math
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from rackward.adapters.base.waiting import wait_at_most
from rackward.events import facts as f
from rackward.events.errors import RackwardError
from rackward.node.launch.connection import ask
from rackward.node.launch.keeper import Keeper
from rackward.runtime.tasks import tasks

if TYPE_CHECKING:
    from rackward.runtime.log.follower import Log
    from rackward.state.cluster import Cluster

TAKEN_OVER = "another launcher has taken the job over"

_LOG_PATIENCE = 2.0


class DeposedError(Exception):
    """This launcher must leave the job alone."""


class Witness(Protocol):
    said_at: float  # when its node last spoke to this launcher

    @property
    def running(self) -> bool: ...
    def send(self, line: str) -> None: ...


class Tenure:
    def __init__(self, key: str, lease: float, reach: Callable[[str], list[str]]) -> None:
        self.keeper, self.reach = Keeper(key, secrets.token_hex(8), lease), reach
        self.job = ""
        self.log: Callable[[], Log | None] = lambda: None
        self.ranks: Collection[str] = ()
        self.standbys: Collection[str] = ()
        self.steps: Mapping[str, Witness] = {}
        self.held_at = -math.inf
        self.lost = ""  # why
        self._now = asyncio.get_running_loop().time
        self._lost = asyncio.Event()
        self._log_answers = True

    def lose(self, why: str = TAKEN_OVER) -> None:
        self.lost = self.lost or why
        self._lost.set()

    def is_refused_in(self, said: bytes) -> bool:
        """Whether a node has answered that it knows of a successor."""
        if refused := f"{self.keeper.launcher} deposed".encode() in said:
            self.lose()
        return refused

    def launched(self, generation: int, state: f.LaunchState) -> f.RanksLaunched:
        keeper = self.keeper
        return f.RanksLaunched(self.job, keeper.launcher, generation, state, keeper.epoch, keeper.key)

    def is_named_in(self, cluster: "Cluster") -> bool:
        """It also notices a successor there."""
        job = cluster.jobs.get(self.job)
        if job is None or (launch := job.observed.launch) is None:
            return False
        mine = launch.launcher == self.keeper.launcher
        if not mine and launch.epoch >= self.keeper.epoch:
            self.lose()
        return mine and job.outcome != "failed"  # a successor leaves such a job's record alone

    async def may_report(self, log: "Log") -> bool:
        await log.catch_up()
        self.is_named_in(log.cluster)
        return not self.lost

    async def keep(self) -> None:
        """Raises once the job is another's."""
        async with tasks() as start:
            start(self._keep_renewing())
            await self._lost.wait()
        raise DeposedError(self.lost)

    async def confirm(self) -> None:
        """Before anything starts. It raises unless the job is this launcher's now."""
        until = self._now() + self.keeper.lease
        while not self.lost and not await self._renew():
            if self._now() >= until:
                self.lose(
                    "neither the server nor most of the job's nodes answer, so another may have the job"
                )
        if self.lost:
            raise DeposedError(self.lost)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(self.keeper.tick / 2)
            self.held_at = max(self.held_at, self._answered_at({}))
            if self.steps and self.held_at > -math.inf and self._now() > self.held_at + 2 * self.keeper.tick:
                await self._renew()

    def _answered_at(self, votes: Mapping[str, float]) -> float:
        heard = {node: step.said_at for node, step in self.steps.items()} | {**votes}
        times = sorted(heard.get(node, -math.inf) for node in {*self.ranks, *self.standbys})
        most = times[(len(times) - 1) // 2] if times else -math.inf
        return max(most, min((heard.get(node, -math.inf) for node in self.ranks), default=-math.inf))

    async def _renew(self) -> bool:
        """Asks the log, and the nodes if that is slow. It gives up after a part of the lease."""
        began, confirmed = self._now(), asyncio.Event()
        async with tasks() as start:
            start(self._ask_log(confirmed))
            patience = min(self.keeper.lease / 8, _LOG_PATIENCE) if self._log_answers and self.log() else 0
            if not (patience and await wait_at_most(patience, confirmed.wait())):
                self._log_answers = False
                start(self._ask_nodes(began, confirmed))
                await wait_at_most(self.keeper.quiet, confirmed.wait())
        if confirmed.is_set():
            self.held_at = max(self.held_at, began)
        return confirmed.is_set()

    async def _ask_log(self, confirmed: asyncio.Event) -> None:
        if log := self.log():
            with suppress(RackwardError):
                await log.catch_up()
                while not self.is_named_in(log.cluster):  # its first report may be on its way
                    await log.reach(log.cluster.seq + 1)
                self._log_answers = True
                confirmed.set()

    async def _ask_nodes(self, began: float, confirmed: asyncio.Event) -> None:
        voters, votes = {*self.ranks, *self.standbys}, dict[str, float]()
        lately = began - 3 * self.keeper.tick
        heard = {node for node in voters if (s := self.steps.get(node)) and s.running and s.said_at > lately}

        async def vote(node: str) -> None:
            said, _ = await ask([*self.reach(node), self.keeper.vote(node)])
            if f"{self.keeper.launcher} holds".encode() in said:
                votes[node] = began
            self.is_refused_in(said)

        async with tasks() as start:
            for node in voters - heard if 2 * len(heard) <= len(voters) else ():
                start(vote(node))
            await asyncio.sleep(0.02)  # a node's clock counts in hundredths of a second
            for node in heard & self.steps.keys():
                self.steps[node].send("ping")
            while self._answered_at(votes) < began:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            confirmed.set()
