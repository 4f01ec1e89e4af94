"""The steps of one job, by node, and the rendezvous that they share."""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence

from rackward.node.launch.step import Listener, StallDetector, Step, Work
from rackward.node.launch.tenure import DeposedError

_PORTS = 1000  # a port that the last generation still holds must not be used again
_CLOSE_SECONDS = 5.0


class StepGroup:
    def __init__(self, work: Work, ranks: Sequence[str], slice: int = 1) -> None:
        self._work, self._stalls = work, StallDetector(work.lease)
        self.ranks = list(ranks)
        self.slice = slice
        self.generation = 0
        self.saving = False
        self.steps: dict[str, Step] = {}
        self.wakeup = asyncio.Event()
        self.ever_up = False
        self.listener: Listener | None = None
        self.on_announce: Callable[[], None] = lambda: None
        self._retired: list[Step] = []
        self._last: dict[str, Step] = {}  # of each node, among the retired
        self.lease = work.lease

    def _notice(self) -> None:
        self.ever_up = self.ever_up or any(step.up for step in self.steps.values())
        self.wakeup.set()

    def _master(self) -> tuple[str, int]:
        address = self._work.master_address.replace("{node}", self.ranks[0])
        return address, self._work.master_port + self.generation % _PORTS

    def _state(self) -> str:
        address, port = self._master()
        state = {"generation": self.generation, "hosts": self.ranks, "slice": self.slice, "save": self.saving}
        return json.dumps({**state, "master_addr": address, "master_port": port})

    async def start(self, nodes: Iterable[str], held: bool = False) -> None:
        """On a node with no rank, the command starts as a standby. A step that is `held` only connects."""
        if not (nodes := list(nodes)):
            return
        if not held:
            await self._confirm()
        (address, port), state = self._master(), self._state()
        rank_of = self._rank_of
        for node in nodes:
            own = {"NODE_RANK": rank_of[node]} if node in rank_of else {"RACKWARD_STANDBY": 1}
            shared = {"NNODES": len(self.ranks), "MASTER_ADDR": address, "MASTER_PORT": port}
            variables = {"RACKWARD_NODE": node, "RACKWARD_GENERATION": self.generation, **own, **shared}
            step = self.add(node)
            await step.start({name: str(value) for name, value in variables.items()}, state)
            if not held:
                step.go()
                self.on_announce()

    def add(self, node: str, token: str = "") -> Step:
        self.retire(node)
        label = str(self._rank_of.get(node, node))
        step = self.steps[node] = Step(
            self._work, self._stalls, node, label, self._notice, self.listener, token
        )
        return step

    async def _confirm(self) -> None:
        if self._work.tenure:
            await self._work.tenure.confirm()

    def conclude(self, status: int) -> None:
        """Tells the nodes that the job is over, so that no backup starts it again."""
        if tenure := self._work.tenure:
            if tenure.lost:
                raise DeposedError(tenure.lost)
            self.tell(f"end {status}")

    async def reassign(self, ranks: Sequence[str], ending: Iterable[str]) -> None:
        """Starts the next generation on these nodes, once nothing can be running on `ending`."""
        fenced = asyncio.ensure_future(self.fence(list(ending)))
        try:
            fresh = [node for node in ranks if node not in self.steps and node not in self.ranks]
            self.ranks, self.generation = list(ranks), self.generation + 1
            await self.start(fresh, held=True)  # connecting takes about as long as the fence
            await fenced
        finally:
            fenced.cancel()
        await self._confirm()
        for node in fresh:
            self.steps[node].go()
        self.announce()
        await self.start([node for node in ranks if node not in self.steps])

    def retire(self, node: str) -> Step | None:
        if step := self.steps.pop(node, None):
            self._last[node] = step
            if not step.running:
                step.hang_up()
            self._retired = [*self._retired[-2 * len(self.ranks) :], step]
        return step

    async def fence(self, nodes: Iterable[str]) -> None:
        await asyncio.gather(*(step.fence() for node in list(nodes) if (step := self.retire(node))))

    async def is_clear(self, node: str) -> bool:
        """Whether a node with no step answers, and nothing of its last one was left there."""
        step = self._last.get(node) or Step(self._work, self._stalls, node, node, self._notice, None)
        return await step.sweep() and not step.lingered

    async def end_ranks(self) -> None:
        await asyncio.gather(*(step.fence() for step in self.of_ranks if step.up))

    def announce(self) -> None:
        self.on_announce()
        self.tell(f"state {self._state()}")
        for rank, node in enumerate(self.ranks):
            if node in self.steps:
                self.steps[node].label = str(rank)

    def tell(self, line: str, ranks_only: bool = False) -> None:
        for node in self.ranks if ranks_only else self.steps:
            if node in self.steps:
                self.steps[node].send(line)

    def ask_to_save(self, asked: bool = True) -> None:
        self.saving = asked
        for step in self.steps.values():
            step.saved = False
        self.announce()

    def expect_exits(self, until: float, signalled: bool) -> None:
        """Many programs exit once they have saved."""
        for step in self.of_ranks:
            step.asked_until, step.knows_of_save = until, signalled

    def woke_at(self) -> float:
        return self._stalls.woke_at()

    def rank_of(self, step: Step) -> int | None:
        """None for a standby, and for a step that has been replaced."""
        return self._rank_of.get(step.node) if self.steps.get(step.node) is step else None

    @property
    def ranks(self) -> list[str]:
        return self._ranks

    @ranks.setter
    def ranks(self, nodes: list[str]) -> None:
        self._ranks, self._rank_of = nodes, {node: rank for rank, node in enumerate(nodes)}

    @property
    def of_ranks(self) -> list[Step]:
        return [self.steps[node] for node in self.ranks if node in self.steps]

    @property
    def unfinished(self) -> set[int]:
        done = {node for node, step in self.steps.items() if step.finished}
        return {rank for rank, node in enumerate(self.ranks) if node not in done}

    @property
    def has_saved(self) -> bool:
        return self.saving and all(step.saved or step.left or step.status == 0 for step in self.of_ranks)

    @property
    def finished(self) -> bool:
        """A rank that came after a request to save shows by its own end that the others' is the real one."""
        steps = self.of_ranks
        if not steps or len(steps) < len(self.ranks) or any(step.status != 0 for step in steps):
            return False
        return not any(step.left for step in steps) or any(step.asked_until is None for step in steps)

    @property
    def all_started(self) -> bool:
        started = [step for step in self.of_ranks if step.up and (step.running or step.finished)]
        return 0 < len(started) == len(self.ranks)

    async def close(self) -> None:
        """Ends every step. One that does not answer is left to its watchdog."""
        steps = [*self.steps.values(), *self._retired]
        fences = [asyncio.create_task(step.fence()) for step in steps if step.running]
        if fences:
            await asyncio.wait(fences, timeout=_CLOSE_SECONDS)
        for task in fences:
            task.cancel()
        for step in steps:
            step.hang_up()
            if step.status is None:
                step.abandon()
        await asyncio.gather(*(step.drained() for step in steps))
        await asyncio.gather(*(step.dispose() for step in steps))
