"""The launcher's watch on its job's progress: when the job has stalled, and when that is a hang to mend."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.events.progress import Activity, Culprit, hang_reason
from rackward.node.launch.inquiry import Findings, Inquiry
from rackward.node.launch.marks import Marks
from rackward.node.launch.output import tell
from rackward.node.launch.rank_table import RankTable
from rackward.node.launch.slow_nodes import SlowNodes
from rackward.node.launch.step import Step
from rackward.node.launch.step_group import StepGroup
from rackward.progress.formats import Formats
from rackward.progress.lines import Mark
from rackward.progress.watcher import Watcher

_AWAY = 1.5  # between two looks: the launcher was suspended, or busy, and has not read what came meanwhile
_FRESH = 1.0  # how long evidence may be acted on
_ASK_AGAIN = (1.0, 600.0)  # the least and the most time between two inquiries into one stall
_SIGNS = {
    "unreachable": "does not answer",
    "stopped": "is stopped",
    "blocked": "is blocked in a driver",
    "behind": "is in its own code while the others wait",
}


@dataclass(frozen=True)
class Watching:
    job: str
    formats: Formats
    hang_after: float | None
    max_restarts: int
    restart_safe: bool


class Hang(NamedTuple):
    dead: list[int]  # ranks whose nodes are gone
    culprit: Culprit | None
    why: str
    hopeless: bool = False  # its restarts are used up


@dataclass
class _Stall:
    number: int
    hangs_at: float  # it tells one stall from the next
    began: float
    ask_at: float
    asking: asyncio.Task[Findings] | None = None
    asked_at: float = 0.0
    findings: Findings | None = None
    found_at: float = -math.inf
    spared_until: float = 0.0  # ranks that were all stopped get the whole limit once they go on
    reported: object = None
    told: str = ""


class Watch:
    def __init__(self, group: StepGroup, table: RankTable, watching: Watching) -> None:
        self._group, self._table, self._watching = group, table, watching
        self._now = asyncio.get_running_loop().time
        self._looked_at = self._now()
        self._watcher = Watcher(watching.job, self._looked_at, watching.hang_after)
        self._marks, self._inquiry = Marks(watching.formats), Inquiry(watching.job)
        self._stall: _Stall | None = None
        self._stalls = 0
        self.slow = SlowNodes(table)
        self._awaited = True  # the log waits to hear that steps have begun
        self._continues = False  # its steps go on from those that an earlier launcher has reported
        self._survivors: set[Step] = set()
        self._exiting: set[Step] = set()
        self._starting_until, self._first_step = -math.inf, -1
        self._restarts, self._highest, self._hung_with = 0, -1, (-1, -1)
        self.on_saved: Callable[[], None] = lambda: None

    def printed(self, step: Step, stream: int, data: bytes) -> None:
        if self._group.rank_of(step) is not None:
            self._see(step, self._marks.printed(step, stream, data, self._now()))

    def told(self, step: Step, line: str) -> None:
        if (rank := self._group.rank_of(step)) is None:
            return
        if line == "exiting":
            self._exiting.add(step)
        elif call := self._marks.told(line):
            self._exiting.discard(step)
            self._see(step, [call.mark])
            self.slow.computed(rank, call.worker, call.mark.step or 0, call.computed, self._now())

    def _see(self, step: Step, marks: list[Mark]) -> None:
        watcher, now, saved = self._watcher, self._now(), self._watcher.saved
        was_away = self._group.woke_at() > self._looked_at
        # The stall is dropped only at the next look, and more steps may come before that.
        resumes = (stall := self._stall) and stall.spared_until and stall.hangs_at == watcher.hangs_at
        if marks and (was_away or resumes):
            self._looked_at = now
            watcher.excuse(now)  # or the time for which it was suspended would count as a step's
        for mark in marks:
            watcher.see(mark, now)
        if watcher.saved is not saved:
            self.on_saved()
            if self.slow.saved():
                self._group.wakeup.set()
        if marks and watcher.stepped and watcher.last:
            self._highest = max(self._highest, watcher.last.step)
            # A survivor of a swap may finish one more step, while the newcomer has yet to start.
            if step not in self._survivors or self._first_step not in (-1, watcher.last.step):
                self._starting_until = -math.inf
            self._first_step = watcher.last.step

    @property
    def wake(self) -> float:
        stall, wake = self._stall, self._watcher.wake_after(self._now())
        return min(wake, stall.ask_at) if stall and not stall.asking else wake

    @property
    def is_starting(self) -> bool:
        """Whether a job that has made steps has made none since its last restart or swap."""
        return self._highest >= 0 and (not self._watcher.stepped or self._now() < self._starting_until)

    @property
    def suspended(self) -> bool:
        """Whether every rank was stopped at the last look."""
        return self._stall is not None and self._stall.spared_until == math.inf

    def flush(self) -> None:
        """Before any interruption, so that the log has the last step that came before it."""
        self._table.outbox.put(self._facts(final=True))

    def _facts(self, final: bool = False) -> list[f.ProgressFact]:
        facts = self._watcher.facts(self._now(), final)
        return [
            replace(fact, first=None) if self._continues and isinstance(fact, f.ProgressSeen) else fact
            for fact in facts
        ]

    def take_over(self) -> None:
        """As `restart`, but the log is told of no new beginning, which it would count as lost time."""
        self._continues = continues = self._table.readiness == Terms() and self._group.all_started
        self.restart()  # which reports the steps that have waited in the ranks' pipes
        self._continues = continues

    def restart(self) -> None:
        """Once ranks have started afresh, or were swapped."""
        self.flush()
        self._drop_stall()
        self._looked_at, self._awaited, self._continues = self._now(), True, False
        self._watcher.restart(self._looked_at)
        self._exiting.clear()
        self.slow.restart(self._group.ranks)
        self._survivors = {step for step in self._group.of_ranks if step.up and step.running}
        self._starting_until, self._first_step = self._watcher.hangs_at if self._survivors else -math.inf, -1

    def end(self) -> None:
        self.flush()
        self._drop_stall()

    def look(self, excused: bool) -> Hang | None:
        """It never waits. With `excused`, silence is to be expected now. The caller must mend a hang."""
        watcher, now, group = self._watcher, self._now(), self._group
        away, self._looked_at = now > self._looked_at + _AWAY, now
        unread = self._marks.skimmed_at > watcher.hangs_at - watcher.limit and watcher.stall(now)
        if excused or away or unread or any(step.is_held_up() for step in group.of_ranks):
            watcher.excuse(now)
        # One rank is not enough, or one that quits early would hide a hang.
        if self._exiting and all(step in self._exiting or step.finished for step in group.of_ranks):
            self._exiting.clear()
            watcher.see(Mark("exiting"), now)
        if facts := self._facts():
            self._table.outbox.put(facts, urgent=self._awaited)
            self._awaited = False
        stalled = watcher.stall(now) if now >= self._starting_until else None
        if self._stall and (stalled is None or self._stall.hangs_at != watcher.hangs_at):
            if not (excused or away):
                tell("the job is no longer stalled")
            self._drop_stall()
        if stalled is None:
            return None
        stall = self._stall or self._announce(stalled)
        self._inquire(stall, stalled.activity)
        return (
            self._judge(stall, stalled, stall.findings) if stall.findings and self._is_fresh(stall) else None
        )

    def _announce(self, stalled: f.JobStalled) -> _Stall:
        now, last = self._now(), self._watcher.last
        since = f"step {last.step}" if last and self._watcher.stepped else "its start"
        tell(f"the job has stalled: it has made no step in the {stalled.ago:.0f} s since {since}")
        self.flush()
        self._table.outbox.put([stalled])
        self._stalls, self._awaited = self._stalls + 1, True
        self._stall = _Stall(self._stalls, self._watcher.hangs_at, began=now, ask_at=now)
        return self._stall

    def _drop_stall(self) -> None:
        if self._stall and self._stall.asking:
            self._stall.asking.cancel()
        self._stall = None

    def _is_fresh(self, stall: _Stall) -> bool:
        return self._now() <= stall.found_at + _FRESH

    def _inquire(self, stall: _Stall, activity: Activity) -> None:
        now, steps = self._now(), self._group.of_ranks
        if stall.asking and stall.asking.done():
            stall.findings, stall.found_at, stall.asking = stall.asking.result(), now, None
            stall.ask_at = now + min(max(now - stall.began, _ASK_AGAIN[0]), _ASK_AGAIN[1])
            if now + _FRESH < stall.hangs_at:  # so that fresh evidence is there when the limit passes
                stall.ask_at = min(stall.ask_at, stall.hangs_at - (now - stall.asked_at) - _FRESH / 4)
            elif now < stall.hangs_at:
                stall.ask_at = min(stall.ask_at, now + _FRESH)
        quiet = [rank for rank, step in enumerate(steps) if step.is_quiet()]
        if not stall.asking and (now >= stall.ask_at or (stall.findings and quiet != stall.findings.silent)):
            stall.asked_at = now
            stall.asking = asyncio.create_task(self._inquiry.collect(steps, activity, stall.number))
            stall.asking.add_done_callback(lambda _: self._group.wakeup.set())

    def _judge(self, stall: _Stall, stalled: f.JobStalled, findings: Findings) -> Hang | None:
        evidence, culprit = findings.evidence, findings.evidence.culprit
        # Once a rank has finished, the others' silence is likely a last upload, which a restart would lose.
        finishing = any(step.finished for step in self._group.of_ranks)
        uploading = finishing and self._watcher.last is not None and not culprit
        safe = self._watching.restart_safe and not finishing
        if findings.suspended:
            stall.spared_until = math.inf
        elif stall.spared_until == math.inf:
            stall.spared_until, stall.reported = self._now() + self._watcher.limit, None
        spared = self._now() < stall.spared_until or bool(findings.silent and not culprit)
        overdue = not spared and bool(stalled.passed)
        passed = stalled.passed if overdue and not uploading else ""
        reason = None if spared else hang_reason(passed, evidence, safe, self._watcher.has_saved)
        found = f"rank {culprit.rank} on {culprit.node} {_SIGNS[culprit.sign]}" if culprit else ""
        acts = bool(reason) and self._table.acts
        hopeless = acts and not findings.silent and self._count_restart() > self._watching.max_restarts
        news = "every rank is stopped" if findings.suspended else found or "no rank stands out"
        news += f"; the evidence is in {evidence.kept_in}" if evidence.kept_in else ""
        if news != stall.told:
            stall.told = news
            tell(news)
        if acts or stall.reported != (overdue, passed, culprit):
            stall.reported = (overdue, passed, culprit)
            self._table.outbox.put(
                [replace(stalled, passed=passed, evidence=evidence, mended=acts and not hopeless)]
            )
            if overdue and uploading:
                tell("the job is left as it is: a rank has finished, so the others may be saving its results")
            elif not acts and (reason or passed):
                tell(f"the job is left as it is: {self._why_left(bool(reason), safe)}")
        if not acts:
            return None
        why = found or f"no step in {stalled.ago:.0f} s"
        return Hang(findings.silent, culprit, why, hopeless)

    def _why_left(self, hung: bool, safe: bool) -> str:
        if hung:
            return "Rackward does not act in its pool"
        lacks = "it has shown no checkpoint" if safe else "it is not known to be safe to restart"
        return f"{lacks}. With --hang-after it would be restarted."

    def _count_restart(self) -> int:
        """Those in a row that have led to no higher step and no other checkpoint, with this one."""
        saved = self._watcher.saved
        reached = (self._highest, saved.step if saved else -1)
        self._restarts, self._hung_with = self._restarts + 1 if reached == self._hung_with else 1, reached
        return self._restarts
