"""Keeps a launch's standbys: drops those that are lost, and takes back nodes that are sound again."""

import asyncio
import math
from collections.abc import Iterable

from msgspec.structs import replace

from rackward.node.launch.absence import Absence, absence
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.step_group import StepGroup

PROBES_AT_ONCE = 8  # sshd turns connections away from ten on


class Standbys:
    def __init__(self, group: StepGroup, table: RankTable, warm: bool, refills: bool) -> None:
        """Slurm takes a down node out of the allocation, so there nothing `refills`."""
        self._group, self._table, self._warm, self._refills = group, table, warm, refills
        self._now = asyncio.get_running_loop().time
        self._absences: dict[str, Absence] = {}  # each node's latest, also once it is back
        self._probes: dict[str, asyncio.Task[bool]] = {}
        self._answered_at: dict[str, float] = {}
        self.doubted: set[str] = set()  # nodes that are about to be left for a hang or a slow rank

    def lose(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            doubted = node in self.doubted
            self.doubted.discard(node)
            self._absences[node] = absence(self._absences.get(node), self._now(), self._group.lease, doubted)
            self._answered_at.pop(node, None)
            if probe := self._probes.pop(node, None):
                probe.cancel()

    async def warm_up(self, nodes: Iterable[str]) -> None:
        await self._group.start(nodes if self._warm else ())

    async def roll_call(self) -> list[str]:
        """Before the start. The nodes of ranks that do not answer; such standbys are dropped."""
        nodes = self._table.nodes if self._refills else []
        answers = await asyncio.gather(*map(self._group.is_clear, nodes))
        # If none does, the fault is more likely in --via, and the ranks' own connections will show it.
        missing = [node for node, there in zip(nodes, answers, strict=True) if not there and any(answers)]
        for node in missing:
            if node in self._table.standbys:
                self._drop(node, "it cannot be reached")
        return [node for node in missing if node in self._table.ranks]

    def is_there(self, node: str) -> bool:
        """Whether a standby has answered lately. If not, it is asked, and is dropped unless it does."""
        if (step := self._group.steps.get(node)) is not None:
            return step.up and step.running and not step.is_quiet()
        age = self._now() - self._answered_at.get(node, -math.inf)
        if age > self._group.lease:  # early, so that an answer is fresh whenever a checkpoint comes
            self._probe(node)
        return age < 2 * self._group.lease or not self._refills

    async def keep(self) -> None:
        """It never waits for a node."""
        self._read_probes()
        self._drop_lost()
        if self._refills:
            await self._take_back()

    async def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        await asyncio.gather(*self._probes.values(), return_exceptions=True)

    def _probe(self, node: str) -> None:
        if self._refills and node not in self._probes and len(self._probes) < PROBES_AT_ONCE:
            self._probes[node] = asyncio.create_task(self._group.is_clear(node))
            self._probes[node].add_done_callback(lambda _: self._group.wakeup.set())

    def _read_probes(self) -> None:
        table, now = self._table, self._now()
        for node in [node for node, probe in self._probes.items() if probe.done()]:
            if answered := self._probes.pop(node).result():
                self._answered_at[node] = now
            if node in table.standbys:
                if not answered:
                    self._drop(node, "it cannot be reached")
            elif node not in table.ranks and node in self._absences:
                self._absences[node] = self._absences[node].tried(answered, now, self._group.lease)

    def _drop_lost(self) -> None:
        group, table = self._group, self._table
        for node in list(table.standbys):
            step, verdict = group.steps.get(node), table.verdict(node)
            if verdict and verdict.health == "failed":
                self._drop(node, verdict.why)
            elif step is not None and step.is_silent():
                self._drop(node, "it does not answer")
            elif step is not None and not step.running:
                tell(f"the command on the standby {node} has ended; it starts there again when it is needed")
                self._end_step(node)
                if step.broken:
                    self._probe(node)

    def _drop(self, node: str, why: str) -> None:
        tell(f"the standby {node} is lost: {why}")
        self._table.drop(node)
        self._end_step(node)
        self.lose([node])

    def _end_step(self, node: str) -> None:
        if step := self._group.retire(node):
            step.abandon()

    async def _take_back(self) -> None:
        table, now = self._table, self._now()
        back = {node for node in table.cleared if table.is_usable(node)}
        table.cleared.clear()
        away = list(table.away)
        self.lose([node for node in away if node not in self._absences])  # under an earlier launcher
        for node in sorted(away, key=lambda node: self._absences[node].try_at):
            stay, verdict = self._absences[node], table.verdict(node)
            if verdict:
                judged = stay.judged or verdict.health in ("failed", "draining")
                self._absences[node] = replace(stay, judged=judged, answers=0)
            elif stay.judged:
                self._absences[node] = stay.returned(now)
            elif stay.is_over:
                back.add(node)
            elif now >= stay.try_at:
                self._probe(node)
        for node in away:
            if node in back:
                tell(f"{node} is a standby now")
                table.add(node)
                await self.warm_up([node])
