"""Which node has which rank, which stand by, and what Slurm and the server say of their health."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from rackward.adapters.base.rank_layout import Layout
from rackward.events.jobs import Terms
from rackward.node.launch.outbox import Outbox
from rackward.node.launch.shape import Shape

if TYPE_CHECKING:
    from rackward.node.launch.free_nodes import FreeNodes

# The mildest first. suspect: it may only have seen a peer's fault. doubted: by the breaker.
# unusable: it takes no new rank. draining: work is to leave it.
Health = Literal["suspect", "doubted", "unusable", "draining", "failed"]


class Verdict(NamedTuple):
    health: Health
    why: str


STARTING = Terms(not_running="starting", why_not_running="its launcher has not started all its ranks")


class RankTable:
    def __init__(self, layout: Layout, rack_of: Mapping[str, str], shape: Shape | None = None) -> None:
        self.ranks, self.standbys, self.rack_of = list(layout.ranks), list(layout.standbys), rack_of
        self.shape = shape or Shape(1, len(self.ranks))
        self.listed = frozenset(self.nodes)  # those that its owner gave it
        self.supply: FreeNodes | None = None  # of others
        self.away: list[str] = []  # nodes that it has lost, and that may come back
        self.rejoins = self.saves = False  # whether its program has called `join`, and has shown a checkpoint
        self.swaps: dict[str, str] = {}  # for each node that has left, the one that has its first rank now
        self.cleared: list[str] = []  # nodes that a rank has left, and that have turned out to be sound
        self.revision = 1
        self.readiness = STARTING  # whether all ranks are running, and if not, why
        self.judged_at: dict[str, float] = {}  # when each node's verdict last changed
        self.cancelled = ""  # why the job is to end
        self.verdicts_due: float | None = None  # how long after a crash one can come, if any can
        self.acts = True  # not where the server's pool only observes, or is paused
        self.outbox = Outbox()
        self.on_change: Callable[[], None] = lambda: None
        self.on_revise: Callable[[], None] = lambda: None
        self._first = {node: node for node in layout.ranks}  # by the node that has that one's rank now
        self._verdicts: dict[str, Mapping[str, Verdict]] = {}
        self._changed = asyncio.Event()

    @property
    def nodes(self) -> list[str]:
        return [*self.ranks, *self.standbys]

    def judge(self, judge: str, verdicts: Mapping[str, Verdict]) -> None:
        if verdicts != (before := self._verdicts.get(judge, {})):
            for node, verdict in verdicts.items():
                if node not in before or before[node].health != verdict.health:
                    self.judged_at[node] = asyncio.get_running_loop().time()
            self._verdicts[judge] = verdicts
            self.on_change()

    def verdict(self, node: str) -> Verdict | None:
        """The gravest."""
        found = [verdicts[node] for verdicts in self._verdicts.values() if node in verdicts]
        return max(found, key=lambda each: get_args(Health).index(each.health), default=None)

    def is_usable(self, node: str) -> bool:
        """A suspect one is better than none, since one fault can make a whole rack suspect."""
        return (verdict := self.verdict(node)) is None or verdict.health in ("suspect", "doubted")

    def standbys_for(self, node: str) -> list[str]:
        rack = self.rack_of.get(node)  # a job that the server places has no table of racks, and no standbys
        return [name for name in self.standbys if self.rack_of[name] == rack and self.is_usable(name)]

    def show(self, readiness: Terms) -> None:
        if readiness != self.readiness:
            self.readiness = readiness
            self._revise()

    def learn(self, rejoins: bool = False, saves: bool = False) -> None:
        self.rejoins, self.saves = self.rejoins or rejoins, self.saves or saves
        self._revise()

    def arrange(self, ranks: Sequence[str], lost: Collection[str]) -> None:
        """A node that has no rank any more stands by, unless it is `lost`."""
        self.swaps |= dict.fromkeys(lost, "")
        if len(ranks) == len(self.ranks):
            moves = [(old, new) for old, new in zip(self.ranks, ranks, strict=True) if old != new]
            firsts = {new: self._first.pop(old, old) for old, new in moves}
            self._first |= firsts
            self.swaps |= {first: new for new, first in firsts.items()}
        taken = {*ranks, *lost}
        self.standbys = [node for node in (*self.standbys, *self.ranks) if node not in taken]
        self.ranks = list(ranks)
        self.away += lost
        self._revise()

    def restore(self, ranks: Sequence[str], standbys: Sequence[str]) -> None:
        """As an earlier launcher has left it."""
        if unknown := {*ranks} - self.rack_of.keys():  # free nodes of a server that this one has not reached
            racks, size = dict(self.rack_of), self.shape.slice
            for nodes in (ranks[first : first + size] for first in range(0, len(ranks), size)):
                rack = next((racks[node] for node in nodes if node in racks), nodes[0])
                racks |= dict.fromkeys(unknown.intersection(nodes), rack)
            self.rack_of = racks
        standbys = [node for node in standbys if node in self.rack_of]
        kept = {*ranks, *standbys}
        self.away = [node for node in (*self.nodes, *self.away) if node not in kept]
        self.ranks, self.standbys = list(ranks), list(standbys)
        self._revise()

    def add(self, standby: str) -> None:
        self.standbys.append(standby)
        self.away = [node for node in self.away if node != standby]
        self._revise()

    def drop(self, standby: str) -> None:
        self.standbys.remove(standby)
        self.away.append(standby)
        self.swaps[standby] = ""
        self._revise()

    def release(self, standby: str) -> None:
        self.standbys.remove(standby)
        self._revise()

    def _revise(self) -> None:
        self.revision += 1
        self.on_revise()
        self._changed.set()
        self._changed = asyncio.Event()

    async def beyond(self, revision: int) -> None:
        while self.revision <= revision:
            await self._changed.wait()
