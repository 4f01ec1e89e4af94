"""The launcher's rules: which rank is lost, which restarts where it is, and when the job has failed."""

import asyncio
import math
import signal
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from rackward.adapters.base.waiting import wait_at_most
from rackward.events import facts as f
from rackward.events.errors import RackwardError
from rackward.events.jobs import Terms
from rackward.events.progress import Culprit
from rackward.node.launch.growth import Growth, Habits
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import STARTING, RankTable
from rackward.node.launch.shape import uprooted
from rackward.node.launch.slurm import Allocation
from rackward.node.launch.standbys import PROBES_AT_ONCE, Standbys
from rackward.node.launch.step_group import StepGroup
from rackward.node.launch.succession import Succession, Turn
from rackward.node.launch.watch import Hang, Watch, Watching
from rackward.runtime.tasks import tasks

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSING = (signal.SIGUSR1, signal.SIGUSR2)
NO_STANDBY = 75  # EX_TEMPFAIL: the same command may work on other nodes
NO_PROGRESS = 76

_UNREACHABLE = "launch:unreachable"
_MAX_RESTARTS = 3  # of a rank for one loss, and of a connection to one node within _RECONNECT_WINDOW
_RECONNECT_WINDOW = 3600.0
_MAX_DIALS = 10  # of connections in a row that a node drops before anything has run
_STOP_GRACE = 30.0
_SETTLE = 0.5  # a peer can crash a moment before the loss that it crashed on shows
_LOOK_EVERY = 2.0  # for the fault behind a crash
_NOT_RUN = (126, 127)  # the shell could not run the command
_ENDS_APART = 5.0  # ranks that finish together end within this of each other
_TICK = 0.25


class NoStandbyError(Exception):
    """A lost rank has no node to go to."""


class Crash(NamedTuple):
    """The first with no loss to explain it."""

    at: float
    rank: int
    status: int


@dataclass(frozen=True)
class Rules:
    fault_window: float | None = None  # else the server's, or a minute
    warm: bool = False
    restart_all: bool = False
    checkpoint_signal: int | None = None
    checkpoint_time: float | None = None  # None: a draining node keeps its rank
    watching: Watching | None = None


class Launch:
    _placed = False  # whether Rackward chooses its nodes

    def __init__(self, group: StepGroup, table: RankTable, rules: Rules, slurm: Allocation | None) -> None:
        """With `slurm`, Slurm judges the nodes, and a new connection cannot tell if one is there."""
        self._group, self._table, self._rules, self._slurm = group, table, rules, slurm
        self._now = asyncio.get_running_loop().time
        self._signals: list[int] = []
        self._stopping = asyncio.Event()
        self._loss_at = -math.inf
        self._restarts: Counter[int] = Counter()  # by rank, since the last loss
        self._reconnects: dict[str, list[float]] = {}
        self._dials: Counter[str] = Counter()
        self._crash: Crash | None = None
        self._look_at = 0.0
        self._drain_by: float | None = None
        self._given_up: set[str] = set()  # nodes that are lost, and still have their ranks
        # By a rank and its node: the node that it left for being behind, or "" once that one is cleared.
        self._was_behind_on: dict[tuple[int, str], str] = {}
        self.leaving = False  # once all have saved
        self._watch = Watch(group, table, rules.watching) if rules.watching else None
        self._standbys = Standbys(group, table, rules.warm, refills=slurm is None)
        self._habits = Habits(group, table, self._watch)
        ask = None if rules.checkpoint_time is None else self._ask_before_growing
        self._growth = Growth(group, table, self._standbys, self._habits, ask)
        self._succession: Succession | None = None
        table.on_change = group.wakeup.set

    async def run_turn(self, turn: Turn) -> int:
        """As `run`, for a job that other launchers may have too. It raises if it is taken over."""
        self._succession = Succession(turn, self._group, self._table, lambda: self.leaving)
        async with tasks() as start:
            start(self._succession.keep())
            return await self.run()

    async def _inherit(self) -> bool:
        """Whether it has taken over from an earlier launcher."""
        if not self._succession or not (note := await self._succession.inherit()):
            return False
        self.leaving |= note.leaving
        self._habits.joined.update(self._group.steps.values())
        if self._watch:
            self._watch.take_over()
        return True

    def on_signal(self, number: int) -> None:
        if number == self._rules.checkpoint_signal and not self.leaving:
            self.leaving = True
            self._group.ask_to_save()
        elif number in ENDING:
            self._signals.append(number)
            self._stopping.set()
        self._forward(number)
        self._group.wakeup.set()

    async def run(self) -> int:
        """The job's exit status."""
        work, stop = asyncio.create_task(self._run_to_end()), asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            if not self._signals:
                return work.result()
            work.cancel()
            self._group.conclude(128 + self._signals[0])
            return await self._wait_for_ranks(128 + self._signals[0])
        finally:
            work.cancel()
            stop.cancel()
            await asyncio.gather(work, return_exceptions=True)
            await self._standbys.close()
            await self._group.close()
            if self._watch:
                self._watch.end()

    async def _run_to_end(self) -> int:
        """A requeue, or a script that tries again, starts successors too. So no rank may outlive the job."""
        try:
            status = await self._work()
        except NoStandbyError:
            self._group.conclude(NO_STANDBY)
            await self._group.end_ranks()
            raise
        self._group.conclude(status)
        await self._group.end_ranks()
        return status

    @property
    def _window(self) -> float:
        given = (self._rules.fault_window, self._table.verdicts_due, 60.0)
        return next(seconds for seconds in given if seconds is not None)

    async def _begin(self) -> None:
        group, table = self._group, self._table
        verdicts = {node: table.verdict(node) for node in table.ranks}
        lost = {node: f"it has failed: {v.why}" for node, v in verdicts.items() if v and v.health == "failed"}
        if table.shape.least is not None:  # so that no rank starts at a size that cannot last
            lost = dict.fromkeys(await self._standbys.roll_call(), "it cannot be reached") | lost
        by_rank = {rank: lost[node] for rank, node in enumerate(table.ranks) if node in lost}
        if by_rank:
            self._record(self._repaired(by_rank), by_rank)
        group.ranks = list(table.ranks)
        await group.start(group.ranks)
        await self._standbys.warm_up(table.standbys)

    async def _work(self) -> int:
        group, table = self._group, self._table
        if not await self._inherit():
            await self._begin()
        while True:
            group.wakeup.clear()
            if table.cancelled:
                return await self._stop(f"the job is cancelled: {table.cancelled}", 128 + signal.SIGTERM)
            if group.finished or (self.leaving and group.has_saved):
                return 0
            self._show()
            await self._standbys.keep()
            lost, cut = await self._losses()
            if lost or cut:
                self._report_dead({rank: why for rank, why in lost.items() if self._is_gone(rank)})
                await self._replace(lost, cut)
            elif newcomers := self._newcomers():
                await self._rearrange([*group.ranks, *newcomers], {}, [])
            elif hang := self._look():
                if hang.hopeless:
                    return await self._give_up(hang)
                await self._mend(hang)
            elif (status := await self._handle_crashes()) is not None:
                return status
            else:
                await self._pause()

    def _show(self) -> None:
        if crash := self._crash:
            why = f"rank {crash.rank} has failed with status {crash.status}, and no fault is known yet"
            self._table.show(Terms(not_running="suspended", why_not_running=why))
        elif self._watch and self._watch.suspended:
            self._table.show(Terms(not_running="suspended", why_not_running="all its ranks are stopped"))
        else:
            self._table.show(Terms() if self._group.all_started else STARTING)

    async def _refresh(self) -> None:
        if self._slurm:
            await self._slurm.refresh(self._table)

    async def _pause(self) -> None:
        due = self._watch.wake - self._now() if self._watch else _TICK
        await wait_at_most(due if 0 < due < _TICK else _TICK, self._group.wakeup.wait())

    def _look(self) -> Hang | None:
        group = self._group
        ended = any(not step.running and not step.finished for step in group.of_ranks)
        hang = self._watch.look(excused=ended or group.saving) if self._watch else None
        self._show()  # so that the end of a suspension is in the same commit as the step that shows it
        return hang

    async def _mend(self, hang: Hang) -> None:
        group, culprit = self._group, hang.culprit
        if hang.dead:
            lost = dict.fromkeys(hang.dead, "it does not answer, and the job has stalled")
            self._report_dead(lost)
            await self._lose(lost)
        elif culprit:
            await self._restart_culprit(culprit, f"the job hangs: {hang.why}")
        else:
            which = "" if len(group.unfinished) == len(group.ranks) else " that has not finished"
            tell(f"every rank{which} starts again where it is: the job hangs, with {hang.why}")
            await self._move(list(group.ranks), group.unfinished)

    async def _restart_culprit(self, culprit: Culprit, why: str) -> None:
        """A hang that has followed a rank to another node is its program's, and no standby would end it."""
        group, rank, node, behind = self._group, culprit.rank, culprit.node, culprit.sign == "behind"
        left = self._was_behind_on.get((rank, node)) if behind else None
        if left is None and self._table.standbys_for(node):
            self._standbys.doubted.add(node)
            await self._replace({rank: why}, [])
            if behind:
                self._was_behind_on[rank, group.ranks[rank]] = node
            return
        if left:
            tell(f"the hang has followed rank {rank} from {left}, which is cleared: look at the rank's code")
            self._was_behind_on[rank, node] = ""
            self._table.cleared.append(left)
        tell(f"rank {rank} starts again on {node}: {why}")
        await self._move(list(group.ranks), {rank})

    async def _lose(self, lost: dict[int, str]) -> None:
        await self._replace(lost, [])

    async def _give_up(self, hang: Hang) -> int:
        """Its ranks get no time to end, since they hang."""
        tell(f"the job hangs ({hang.why}) and has used up --max-restarts with no new step, so it ends")
        return NO_PROGRESS

    def _is_gone(self, rank: int) -> bool:
        """Slurm ends a step for many reasons, so there only silence speaks against its node."""
        step = self._group.steps[self._group.ranks[rank]]
        judged = (verdict := self._table.verdict(step.node)) and verdict.health == "failed"
        return step.up and not judged and (step.is_silent() or (step.unreachable and not self._slurm))

    def _report_dead(self, lost: dict[int, str]) -> None:
        """If all are lost at once, the fault is more likely on this side."""
        nodes = self._group.ranks
        if len(lost) < max(len(nodes), 2):
            self._table.outbox.put(
                f.SignalRaised(nodes[rank], _UNREACHABLE, "fatal", why, latched=True)
                for rank, why in lost.items()
            )

    @property
    def carries_on(self) -> bool:
        """Whether its processes live through a resize. Others would keep a stale NODE_RANK and NNODES."""
        return self._table.rejoins and not self._rules.restart_all

    def _newcomers(self) -> list[str]:
        group, growth = self._group, self._growth
        busy = self.leaving or self._crash or self._drain_by is not None
        ready = growth.ready(free=not busy and len(group.unfinished) == len(group.ranks))
        if growth.asked_until is not None and not ready:
            growth.asked_until = None
            if not self.leaving and self._drain_by is None:
                group.ask_to_save(False)
        return ready if growth.is_due(ready, restarts=not self.carries_on) else []

    def _ask_before_growing(self) -> float:
        self._request_checkpoint(seconds := self._rules.checkpoint_time or 0.0)
        return seconds

    async def _losses(self) -> tuple[dict[int, str], list[int]]:
        """The ranks whose nodes are lost and why, and those that have only lost their connection."""
        group, lost, broken = self._group, self._drained(), []
        for rank, node in enumerate(group.ranks):
            step, verdict = group.steps[node], self._table.verdict(node)
            if step.finished or node in self._given_up:
                lost.pop(rank, None)
            elif verdict and verdict.health == "failed":
                lost[rank] = f"it has failed: {verdict.why}"
            elif step.is_silent():
                lost[rank] = "it does not answer"
            elif step.broken:
                broken.append(rank)
        lost = (self._blamed(lost) | lost) or ({} if broken else self._slowed())
        cut, broken = [], [rank for rank in broken if rank not in lost]
        for rank, there in zip(broken, await asyncio.gather(*map(self._is_there, broken)), strict=True):
            if not there:
                lost[rank] = "it cannot be reached"
            elif group.steps[group.ranks[rank]].up:
                cut.append(rank)
            else:
                await group.start([group.ranks[rank]])  # nothing had run, so the others need not know
        if lost and not group.ever_up and not any(step.running for step in group.steps.values()):
            raise RackwardError("no rank could be started: see the errors above.")
        return (lost, cut) if group.ever_up else ({}, [])

    async def _is_there(self, rank: int) -> bool:
        node, now = self._group.ranks[rank], self._now()
        step = self._group.steps[node]
        self._dials[node] = 0 if step.up else self._dials[node] + 1
        if not self._slurm and not step.up:
            return self._dials[node] < _MAX_DIALS and await step.sweep()
        recent = [at for at in self._reconnects.get(node, ()) if at > now - _RECONNECT_WINDOW]
        self._reconnects[node] = [*recent, now]
        if len(recent) >= _MAX_RESTARTS:
            return False
        return step.killed or (not step.up if self._slurm else await step.sweep())

    def _blamed(self, lost: dict[int, str]) -> dict[int, str]:
        """After a crash, ranks whose nodes were taken out of service about then, if the job can go on.

        Such a verdict stops no running job. But this one would end, so the swap can only save it.
        """
        group, table, blamed = self._group, self._table, dict[int, str]()
        if self._crash is None:
            return {}
        for rank, node in enumerate(group.ranks):
            verdict = table.verdict(node)
            if not verdict or verdict.health == "suspect" or rank in lost or group.steps[node].finished:
                continue
            recent = table.judged_at[node] >= self._crash.at - self._window
            if recent and self._plan({*lost, *blamed, rank}):
                blamed[rank] = f"it went out of service when the job crashed: {verdict.why}"
        return blamed

    def _drained(self) -> dict[int, str]:
        """Ranks on draining nodes that have a standby, once the job has had its time to save."""
        group, table, allowed = self._group, self._table, self._rules.checkpoint_time
        if allowed is None or self.leaving:
            return {}
        due, left = {}, Counter(table.rack_of[node] for node in table.standbys if not table.verdict(node))
        for rank, node in enumerate(group.ranks):
            verdict = table.verdict(node)
            if verdict and verdict.health == "draining" and left[table.rack_of[node]]:
                left[table.rack_of[node]] -= 1
                due[rank] = f"it is draining: {verdict.why}"
        if bool(due) != (self._drain_by is not None):
            self._drain_by = self._now() + allowed if due else None
            if due:
                self._request_checkpoint(allowed)
            else:
                group.ask_to_save(False)
        has_had_time = self._drain_by is not None and (group.has_saved or self._now() >= self._drain_by)
        return due if has_had_time else {}

    def _slowed(self) -> dict[int, str]:
        group = self._group
        if self._watch is None or group.saving or not all(step.running for step in group.of_ranks):
            return {}
        slow = self._watch.slow.leaving(group.ranks, self._placed)
        self._standbys.doubted.update(group.ranks[rank] for rank in slow)
        return slow

    def _request_checkpoint(self, seconds: float) -> None:
        self._group.ask_to_save()
        self._group.expect_exits(self._now() + seconds + self._window, bool(self._rules.checkpoint_signal))
        if self._rules.checkpoint_signal:
            self._forward(self._rules.checkpoint_signal)

    def _forward(self, number: int) -> None:
        self._group.tell(f"signal {signal.Signals(number).name.removeprefix('SIG')}", ranks_only=True)

    def _plan(self, lost: Collection[int]) -> list[str] | None:
        """A healthy standby goes first, and then one on which the command waits already."""
        table, steps = self._table, self._group.steps
        standbys = sorted(
            filter(table.is_usable, table.standbys),
            key=lambda node: (bool(table.verdict(node)), not (node in steps and steps[node].running)),
        )
        # A rank that has finished can neither get another number nor go with its slice.
        finishing = any(step.finished for step in self._group.of_ranks)
        shape = replace(table.shape, least=None) if finishing else table.shape
        return shape.repaired(table.ranks, lost, standbys, table.rack_of) if table.ranks else None

    def _repaired(self, lost: Mapping[int, str]) -> list[str]:
        if ranks := self._plan(lost):
            return ranks
        order, table = sorted(lost), self._table
        rank = next(rank for at, rank in enumerate(order) if not self._plan(order[: at + 1]))
        why = f"rank {rank} has lost {table.ranks[rank]} ({lost[rank]}), and its rack has no standby left"
        least = table.shape.least
        raise NoStandbyError(f"{why}. The job needs {least} nodes at least" if least else why)

    def _record(self, ranks: list[str], lost: Mapping[int, str]) -> None:
        table, nodes = self._table, [self._table.ranks[rank] for rank in lost]
        for line in table.shape.news(table.ranks, ranks, lost):
            tell(line)
        table.arrange(ranks, nodes)
        self._standbys.lose(nodes)

    async def _replace(self, lost: dict[int, str], cut: list[int]) -> None:
        await self._standbys.refill_for(self._group.ranks[rank] for rank in lost)
        await self._rearrange(self._repaired(lost), lost, cut)

    async def _rearrange(self, ranks: list[str], lost: dict[int, str], cut: list[int]) -> None:
        group, table, had_ranks = self._group, self._table, set(self._group.ranks)
        for rank in cut:
            if group.ranks[rank] in ranks:
                tell(f"rank {rank} starts again on {group.ranks[rank]}, whose connection broke")
        if self._drain_by is not None or self._growth.asked_until is not None:
            self._drain_by, self._growth.asked_until, group.saving = None, None, self.leaving
        await self._move(ranks, {*lost, *cut})
        self._record(ranks, lost)
        await self._standbys.warm_up(node for node in table.standbys if node in had_ranks)

    async def _move(self, ranks: Sequence[str], ending: set[int]) -> None:
        """`ending` are present ranks. `ranks` may be more or fewer; a node that is not among them ends."""
        group = self._group
        ending = ending | uprooted(group.ranks, ranks, group.slice)
        if len(ranks) != len(group.ranks):
            self._growth.resizing()
            self._was_behind_on.clear()
            ending |= set() if self.carries_on else set(range(len(group.ranks)))
        if self._watch:
            self._watch.flush()
        self._table.show(STARTING)
        # A program whose every rank crashed on the last loss would wait on a port that is no longer used.
        all_crashed = len(self._restarts) >= max(len(group.ranks) - 1, 2)
        if self._rules.restart_all or all_crashed or any(step.left for step in group.of_ranks):
            ending |= group.unfinished
        await group.reassign(ranks, [group.ranks[rank] for rank in ending])
        self._loss_at, self._crash, self._restarts = self._now(), None, Counter()
        self._watch_start()

    def _watch_start(self) -> None:
        if self._watch:
            self._watch.restart()

    def _may_restart(self) -> bool:
        return not self.leaving

    async def _handle_crashes(self) -> int | None:
        """The status to exit with, once a crash is known to be the program's own."""
        group = self._group
        crashed = {
            rank: status for rank, node in enumerate(group.ranks) if (status := group.steps[node].status)
        }
        if self._crash is not None:
            return await self._await_verdict(self._crash, [group.ranks[rank] for rank in crashed])
        after_loss = self._now() <= self._loss_at + self._window and self._may_restart()
        if crashed and after_loss and all(self._restarts[rank] < _MAX_RESTARTS for rank in crashed):
            for rank, status in crashed.items():
                self._restarts[rank] += 1
                tell(f"rank {rank} ended with status {status} just after a loss, and starts again")
                await group.start([group.ranks[rank]])
            self._watch_start()
        elif any(step.left for step in group.of_ranks) and not self.leaving:
            await self._bring_back()
        elif crashed:
            rank = min(crashed, key=lambda rank: group.steps[group.ranks[rank]].heard_at)
            self._crash = Crash(self._now(), rank, crashed[rank])
            self._look_at = self._crash.at + _SETTLE
            if self._watch:
                self._watch.flush()
            if (seconds := self._patience(self._crash)) > _SETTLE:
                tell(f"rank {rank} has failed; waiting {seconds:g} s to see if a node is at fault")
            await self._refresh()
        return None

    async def _bring_back(self) -> None:
        """Starts a job again that has saved and exited for a move that was called off, or is over."""
        group, now = self._group, self._now()
        running = [step for step in group.of_ranks if step.running]
        saving = any(step.asked_until is not None and now < step.asked_until for step in running)
        ending = running and now < max(step.heard_at for step in group.of_ranks if step.left) + _ENDS_APART
        if not (group.saving or saving or ending) and self._may_restart():
            tell("the ranks have exited on the request to save, and start again")
            await self._move(list(group.ranks), set())

    def _patience(self, crash: Crash) -> float:
        """A GPU's fault kills its rank first. The verdict comes later, or the node goes down."""
        table = self._table
        of_use = self._slurm or table.verdicts_due is not None or table.standbys or table.shape.least
        waits = of_use and not self.leaving and crash.status not in _NOT_RUN
        return max(self._window, _SETTLE) if waits else _SETTLE

    async def _await_verdict(self, crash: Crash, crashed: list[str]) -> int | None:
        group, now, until = self._group, self._now(), crash.at + self._patience(crash)
        if now >= self._look_at:
            await self._refresh()
            await self._notice_shutdowns(crashed)
            self._look_at = min(self._now() + _LOOK_EVERY, until) if now < until else math.inf
            return None
        if now < until:
            return None
        doubtful = [step for step in group.of_ranks if step.running and step.heard_at < crash.at + _SETTLE]
        for step in doubtful:
            step.send("ping")
        if doubtful:
            return None
        how = "keeps failing," if self._restarts[crash.rank] >= _MAX_RESTARTS else "has failed"
        why = f"rank {crash.rank} on {group.ranks[crash.rank]} {how} with status {crash.status}"
        return await self._stop(why, crash.status)

    async def _notice_shutdowns(self, nodes: list[str]) -> None:
        """A node that shuts down kills its processes first, which looks like a crash."""
        steps = [] if self._slurm else [self._group.steps[node] for node in nodes]
        for at in range(0, len(steps), PROBES_AT_ONCE):
            some = steps[at : at + PROBES_AT_ONCE]
            for step, there in zip(some, await asyncio.gather(*(step.sweep() for step in some)), strict=True):
                step.status = step.status if there else None  # so it counts as broken off

    async def _stop(self, why: str, status: int) -> int:
        tell(why)
        self._group.tell("signal TERM", ranks_only=True)
        await self._wait_for_ranks(status)
        return status

    async def _wait_for_ranks(self, otherwise: int) -> int:
        """Gives ranks that have been signalled time to end. The status is the highest of theirs."""
        group, deadline = self._group, self._now() + _STOP_GRACE
        steps = group.of_ranks
        while len(self._signals) < 2 and self._now() < deadline:
            group.wakeup.clear()
            if not any(step.running and step.up and not step.is_silent() for step in steps):
                break
            await self._pause()
        return max((otherwise if step.status is None else step.status for step in steps), default=otherwise)
