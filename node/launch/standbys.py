"""Keeps a launch's standbys: drops lost ones, takes back those that are sound again, and adds free ones."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from rackward.adapters.base.rank_layout import by_rack
from rackward.node.launch.absence import Absence, absence
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.step_group import StepGroup

PROBES_AT_ONCE = 8  # sshd turns connections away from ten on

_REFILL_PATIENCE = 10.0
_REFILL_TICK = 0.1


class Standbys:
    def __init__(self, group: StepGroup, table: RankTable, warm: bool, refills: bool) -> None:
        """Slurm takes a down node out of the allocation, so there nothing `refills`."""
        self._group, self._table, self._warm, self._refills = group, table, warm, refills
        self._now = asyncio.get_running_loop().time
        self._absences: dict[str, Absence] = {}  # each node's latest, also once it is back
        self._probes: dict[str, asyncio.Task[bool]] = {}
        self._answered_at: dict[str, float] = {}
        self._cold: set[str] = set()  # new standbys, on which nothing has been started
        self._may_grow_on_free = True
        self._needed: Counter[str] = Counter()  # by rack, for ranks that are lost now
        self.doubted: set[str] = set()  # nodes that are about to be left for a hang or a slow rank

    @property
    def for_growth(self) -> list[str]:
        table = self._table
        sound = (node for node in table.standbys if not table.verdict(node))
        return [node for node in sound if self._may_grow_on_free or node in table.listed]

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
        if supply := self._table.supply:
            supply.review()
        self._drop_lost()
        if self._refills:
            self._take_back()
            self._top_up()
        self._cold &= {*self._table.standbys}
        ready = [node for node in self._cold if self._table.is_usable(node)]
        self._cold.difference_update(ready)
        for node in ready:
            tell(f"{node} is a standby now")
        await self.warm_up(ready)

    async def refill_for(self, lost: Iterable[str]) -> None:
        """Waits a little for free nodes, where they would save a slice that has too few standbys."""
        table, until = self._table, self._now() + _REFILL_PATIENCE
        if not (supply := table.supply) or not (table.shape.standby or table.shape.least):
            return
        self._needed = self._count(lost)
        try:
            while short := self._needed - self._count(filter(table.is_usable, table.standbys)):
                offers = filter(self._is_trusted, supply.offers()[0])
                coming = self._count([*offers, *filter(supply.awaits, table.standbys)])
                if self._now() >= until or all(coming[rack] < count for rack, count in short.items()):
                    return
                await asyncio.sleep(_REFILL_TICK)
                await self.keep()
        finally:
            self._needed = Counter()

    def _count(self, nodes: Iterable[str]) -> Counter[str]:
        return Counter(self._table.rack_of.get(node, "") for node in nodes)

    def _is_trusted(self, offer: str) -> bool:
        return offer not in self._absences or self._has_recovered(offer)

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
            elif node in table.ranks:
                continue
            elif (stay := self._absences.get(node)) and not stay.is_over:
                self._absences[node] = stay.tried(answered, now, self._group.lease)
            elif not answered:
                self.lose([node])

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

    def _take_back(self) -> None:
        table = self._table
        cleared = {node for node in table.cleared if table.is_usable(node)}
        table.cleared.clear()
        self.lose([node for node in table.away if node not in self._absences])  # under an earlier launcher
        table.away = [node for node in table.away if node in table.listed]  # others have to be offered anew
        for node in sorted(table.away, key=lambda node: self._absences[node].try_at):
            if node in cleared or self._has_recovered(node):
                self._add(node)

    def _has_recovered(self, node: str) -> bool:
        """If not, it is tried when that is due."""
        stay, verdict, now = self._absences[node], self._table.verdict(node), self._now()
        if verdict:
            judged = stay.judged or verdict.health in ("failed", "draining")
            self._absences[node] = replace(stay, judged=judged, answers=0)
        elif stay.judged:
            self._absences[node] = stay.returned(now)
        elif stay.is_over:
            return True
        elif now >= stay.try_at:
            self._probe(node)
        return False

    def _top_up(self) -> None:
        """Takes the free nodes that it has a use for, and gives back those for which it has none any more."""
        table, shape = self._table, self._table.shape
        if table.supply is None:
            return
        for node in [node for node in table.standbys if node not in table.listed]:
            if not table.is_usable(node) and not table.supply.awaits(node):
                self._release(node)
        counted = [node for node in table.standbys if table.is_usable(node) or table.supply.awaits(node)]
        had, offers = by_rack(counted, table.rack_of), list[str]()
        quotas = self._needed | Counter(shape.quotas(table.ranks, counted, (), table.rack_of, grows=False))
        if len(table.ranks) < shape.full or quotas - self._count(counted):
            offers, self._may_grow_on_free = table.supply.offers()
            offers = list(filter(self._is_trusted, offers))
            quotas |= Counter(
                shape.quotas(table.ranks, counted, offers, table.rack_of, self._may_grow_on_free)
            )
        for rack, nodes in by_rack(offers, table.rack_of).items():
            for node in nodes[: max(quotas[rack] - len(had.get(rack, ())), 0)]:
                if self._now() < self._answered_at.get(node, -math.inf) + self._group.lease:
                    self._add(node)
                else:
                    self._probe(node)
        for rack, nodes in had.items():
            sure = [node for node in nodes if not table.verdict(node)]  # one that is awaited may yet be lost
            taken = [node for node in reversed(sure) if node not in table.listed]
            for node in taken[: max(len(sure) - quotas[rack], 0)]:
                self._release(node)

    def _add(self, node: str) -> None:
        if self._table.supply:
            self._table.supply.claim(node)
        self._table.add(node)
        self._cold.add(node)

    def _release(self, node: str) -> None:
        tell(f"the standby {node} goes back to the fleet")
        self._end_step(node)
        self._table.release(node)
