"""When a launch that has shrunk takes slices back, and what it learns of its program for that."""

import asyncio
from collections.abc import Callable
from weakref import WeakSet

from rackward.events.sizes import pays_after
from rackward.files.hostlist import compress
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.standbys import Standbys
from rackward.node.launch.step import Step
from rackward.node.launch.step_group import StepGroup
from rackward.node.launch.watch import Watch


class Habits:
    """Hears whether the program rejoins and saves, also where its steps are not watched."""

    def __init__(self, group: StepGroup, table: RankTable, watch: Watch | None) -> None:
        self._group, self._table, self._watch = group, table, watch
        self.joined: WeakSet[Step] = WeakSet()
        self.checkpoints = 0
        group.listener = self
        if watch:
            watch.on_saved = self._saved

    def printed(self, step: Step, stream: int, data: bytes) -> None:
        if self._watch:
            self._watch.printed(step, stream, data)

    def told(self, step: Step, line: str) -> None:
        has_rank = self._group.rank_of(step) is not None
        if line == "joined":
            if has_rank and not self._table.rejoins:  # a program may call `join` only to wait as a standby
                self._table.learn(rejoins=True)
            self.joined.add(step)
        elif has_rank and line.startswith("checkpointed "):
            self._saved()
        if self._watch:
            self._watch.told(step, line)

    def _saved(self) -> None:
        self.checkpoints += 1
        if not self._table.saves:
            self._table.learn(saves=True)
        if len(self._table.ranks) < self._table.shape.full:
            self._group.wakeup.set()

    @property
    def is_starting(self) -> bool:
        steps = self._group.of_ranks
        joining = self._table.rejoins and any(step.running and step not in self.joined for step in steps)
        return joining or not self._group.all_started or bool(self._watch and self._watch.is_starting)


class Growth:
    def __init__(
        self,
        group: StepGroup,
        table: RankTable,
        standbys: Standbys,
        habits: Habits,
        ask_to_save: Callable[[], float] | None,
    ) -> None:
        """`ask_to_save` gives the time that the program has for it."""
        self._group, self._table, self._standbys, self._habits = group, table, standbys, habits
        self._ask_to_save = ask_to_save
        self._now = asyncio.get_running_loop().time
        self._began: float | None = None  # the resize whose cost is being measured
        self._resized_at, self._cost = self._now(), 0.0
        self._checkpoints = 0
        self._told: list[str] = []
        self.asked_until: float | None = None

    def resizing(self) -> None:
        self._began = self._now() if self._began is None else self._began
        self._told = []

    def ready(self, free: bool) -> list[str]:
        """The slices that it could take. `free`: nothing else is going on with the job."""
        table, steps, now = self._table, self._group.steps, self._now()
        if self._began is not None and not self._habits.is_starting:
            self._resized_at, self._cost = now, now - self._began
            self._began = None
        if not free or self._began is not None or len(table.ranks) >= table.shape.full:
            return []
        # Nobody is to wait for an import on a warm standby.
        loading = {node for node, step in steps.items() if table.rejoins and step not in self._habits.joined}
        ready = [node for node in self._standbys.for_growth if node not in loading]
        return table.shape.newcomers(len(table.ranks), ready, table.rack_of)

    def is_due(self, nodes: list[str], restarts: bool) -> bool:
        """Whether it grows onto `nodes` now. `restarts`: its ranks would all start afresh."""
        table, habits, now = self._table, self._habits, self._now()
        saved, self._checkpoints = habits.checkpoints > self._checkpoints, habits.checkpoints
        if not nodes:
            return False
        if self.asked_until is not None:
            return saved or self._group.has_saved or now >= self.asked_until
        if now < self._resized_at + pays_after(len(table.ranks), len(nodes), self._cost):
            return False
        if not all(step.running for step in self._group.of_ranks) or not self._are_there(nodes):
            return False
        if saved or not (restarts or table.saves):
            return True
        if restarts and self._ask_to_save:
            tell(f"the job is asked to save, so that it can grow onto {compress(nodes)}")
            self.asked_until = now + self._ask_to_save()
        elif nodes != self._told:
            self._told = nodes
            unseen = "" if table.saves else ". It has shown none so far, and has no --checkpoint-signal."
            tell(f"the job grows onto {compress(nodes)} at its next checkpoint{unseen}")
        return False

    def _are_there(self, nodes: list[str]) -> bool:
        answers = [self._standbys.is_there(node) for node in nodes]  # so that all are asked at once
        return all(answers)
