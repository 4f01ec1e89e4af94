"""One job's time. It is settled up to its last known step, and the rest is a short list of marks."""

from collections import deque
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from rackward.analysis.goodput.figures import JobGoodput, Pace, Seconds, no_seconds
from rackward.analysis.goodput.gap import (
    Condition,
    Ending,
    Mark,
    Part,
    Stalled,
    assumed_parts,
    measured_parts,
    was_interrupted,
)
from rackward.analysis.goodput.shares import Shares
from rackward.analysis.goodput.steps import Steps
from rackward.events.facts import JobStalled, ProgressSeen
from rackward.events.progress import StepAt
from rackward.state.records import Job

_MOST_MARKS = 32
_MOST_PACES = 16
_SAME_FAULT = 15.0
LATE_REPORT = 2.0

Layout = tuple[int, int]  # a job's racks, and its split slices


class Interruption(NamedTuple):
    """What a watched job lost between its last step before a stop and its first step after."""

    since: float
    until: float
    held: float  # the seconds of it in which the job had its nodes. Like `redone`, at its share of them.
    redone: float
    exact: bool  # False: it reaches back beyond the part of the log that was read


class JobAccount:
    def __init__(self, job: Job, at: float, condition: Condition, restart_time: float) -> None:
        self.job, self.restart_time = job, restart_time
        self.started_at = at
        self.ended_at: float | None = None
        self.measured = False
        self.faults = self.stalls = self.hangs = 0
        self.settled = no_seconds()
        self._layouts: deque[tuple[float, Layout]] = deque([(-inf, (0, 0))], _MOST_MARKS)  # and from when
        self.shares = Shares()
        self.shares.follow(job, at)
        self._assumed: Seconds = {}
        self._marks = [Mark(at, condition, False)]
        self._has_run = condition in ("running", "fresh")
        self._ending: Ending = "open"
        self._stall: Stalled | None = None
        self._in_stall = False  # which has been counted
        self._fault_at = -inf
        self._step: int | None = None
        self._steps = Steps()
        self._known_from: int | None = None  # in the middle of a log: the first step whose time is known
        self._taken_up = False  # and it has made no step since
        self._paces: dict[Layout, tuple[float, float]] = {}  # by layout: seconds, and steps

    def take_up(self) -> None:
        """It has run since before the first entry that is read."""
        self._has_run = self._taken_up = True
        self._marks = [self._marks[0]._replace(again=True)]
        if (step := self.job.training.step) is not None:
            self.measured, self._step, self._known_from = True, step, step
            self._steps.add(step, 0.0)
            if stall := self.job.training.stall:
                self._stall = Stalled(stall.report.activity, stall.at, bool(stall.report.passed))
                self._in_stall = True

    def mark(self, at: float, condition: Condition) -> None:
        marks = self._marks
        if condition == marks[-1].condition or self.ended_at is not None:
            return
        self._in_stall &= condition != "fresh"
        marks.append(Mark(max(at, marks[-1].at), condition, self._has_run))
        self._has_run |= condition in ("running", "fresh")
        if len(marks) > _MOST_MARKS:
            self._settle(self._parts(until := marks[_MOST_MARKS // 2].at, "step"), until)

    def lay_out(self, layout: Layout, since: float | None = None) -> None:
        """With no `since`, it corrects the latest."""
        self._layouts.append((self._layouts.pop()[0] if since is None else since, layout))

    def count_fault(self, at: float) -> None:
        """A launcher and a backend may each tell of the same one."""
        self.faults += at > self._fault_at + _SAME_FAULT
        self._fault_at = at

    def stalled(self, fact: JobStalled, now: float) -> None:
        self.stalls += not self._in_stall
        noticed = self._stall.noticed if self._stall else now
        self._stall, self._in_stall = Stalled(fact.activity, noticed, bool(fact.passed)), not fact.mended

    def end(self, at: float, failed: bool) -> None:
        self.ended_at = at = max(at, self._marks[0].at)
        self._marks[1:] = (mark for mark in self._marks[1:] if mark.at < at)
        self._ending = "failed" if failed else "finished"

    def progress(self, fact: ProgressSeen, now: float) -> Interruption | None:
        if not self.measured:  # its steps show how long it worked, where that was a guess
            self._marks[1:] = (mark for mark in self._marks[1:] if mark.condition != "undetected")
        self.measured, self._in_stall = True, False
        first, interruption = fact.first, None
        if first is None and (self._step is None or fact.last.step < self._step):
            first = fact.last  # the report of where its steps began was lost
        began_unseen = self._taken_up and (first is None or now - first.ago < self.started_at)
        if first is not None:
            interruption = self._begin_stretch(first, now, fact.step_time or self.job.training.step_time)
        until = self._time_of(fact.last, now)
        # Its newest save may have come after its last step.
        later = min(fact.saving, self._time_of(fact.saved, now) - until) if fact.saved else 0.0
        later, seconds = max(later, 0.0), until - self._marks[0].at
        if first is not None or fact.last.step != self._step:
            saving = min(fact.saving - later, seconds)
            self._settle((Part("saving", saving), Part("productive", seconds - saving)), until)
            self._stepped(fact.last.step, until)
            self._note_pace(until - seconds / 2, seconds - saving, fact.step_time)
        if began_unseen:
            self._known_from = fact.last.step
        if later:
            self._settle([Part("saving", later)], self._marks[0].at + later)
        return interruption

    def _time_of(self, step: StepAt, now: float) -> float:
        at = now - step.ago
        return max(at if self.ended_at is None else min(at, self.ended_at), self._marks[0].at)

    def _begin_stretch(self, first: StepAt, now: float, step_time: float) -> Interruption | None:
        since, until, last = self._marks[0].at, self._time_of(first, now), self._step
        if not was_interrupted(self._marks, until):
            # After a quick swap, the first step can be older than the report of the swap.
            self._marks[1:] = (
                mark._replace(at=until) if until < mark.at <= until + LATE_REPORT else mark
                for mark in self._marks[1:]
            )
        interrupted = was_interrupted(self._marks, until)
        base = last if last is not None and last < first.step else first.step - 1
        # Steps that begin anew with no sign of a stop are another run in the same job, or another epoch.
        if last is None or (not interrupted and base < last and base <= self._steps.first):
            self._steps = Steps()
        redone = self._lost_after(base) if last is not None and self._steps else 0.0
        work = min((first.step - base) * step_time, until - since)
        parts = list(self._parts(until, "step", work))
        exact = self._is_exact(base)
        if self._known_from is not None:
            self._known_from = min(self._known_from, base)
        self.settled["productive"] -= redone
        self.settled["redone"] += redone
        self._steps.add(base, self.settled["productive"])
        held = self._held(parts)
        self._settle((*parts, Part("productive", work)), until, with_marks_at_end=True)
        self._stepped(first.step, until)
        return Interruption(since, until, held, round(redone, 3), exact) if interrupted else None

    def _is_exact(self, base: int | None) -> bool:
        return not self._taken_up and (self._known_from is None or base is None or base >= self._known_from)

    def _lost_after(self, step: int) -> float:
        if self._step is None or step >= self._step:
            return 0.0
        return max(self.settled["productive"] - self._steps.productive_at(step), 0.0)

    def _stepped(self, step: int, at: float) -> None:
        self._step, self._stall, self._taken_up, self._has_run = step, None, False, True
        self._steps.add(step, self.settled["productive"])
        if self._marks[0].condition in ("fresh", "unwatched", "undetected"):
            self._marks[0] = Mark(at, "running", True)

    def _note_pace(self, at: float, seconds: float, step_time: float) -> None:
        """Steps are often reported only once the job has left the nodes that it made them on."""
        layout = next((each for since, each in reversed(self._layouts) if since <= at), self._layouts[0][1])
        if seconds and step_time and (layout in self._paces or len(self._paces) < _MOST_PACES):
            before, steps = self._paces.get(layout, (0.0, 0.0))
            self._paces[layout] = (before + seconds, steps + seconds / step_time)

    @property
    def _is_watched(self) -> bool:
        """Whether its silence means anything. The emulated fleet tells of any job's steps when it stops."""
        job = self.job
        return self.measured and bool(job.spec.progress or job.terms.launcher or self._stall or self.ended_at)

    def _parts(self, until: float, ending: Ending, but_for: float = 0.0) -> Iterable[Part]:
        if not (self._is_watched if ending == "open" else self.measured):
            return assumed_parts(self._marks, until, self.restart_time)
        stall, training = self._stall, self.job.training
        if ending == "finished" and training.saved_step is not None and self._step is not None:
            stall = Stalled("saving", until, False) if training.saved_step >= self._step else stall
        marks = [mark for mark in self._marks if mark.at <= until]
        return measured_parts(marks, until - but_for, ending, stall)

    def _settle(self, parts: Iterable[Part], until: float, with_marks_at_end: bool = False) -> None:
        self._add(parts, self.settled, self._assumed)
        self.shares.forget(until)
        marks = self._marks
        # A stop that is reported with the job's last step has come after that step.
        passed = sum(mark.at <= until if with_marks_at_end else mark.at < until for mark in marks) or 1
        marks[:passed] = [marks[passed - 1]._replace(at=until)]

    def _until(self, now: float) -> float:
        return max(now, self._marks[0].at) if self.ended_at is None else self.ended_at

    def _lost_for_good(self) -> float:
        saved = self.job.training.saved_step
        return self._lost_after(saved) if self._ending == "failed" and saved is not None else 0.0

    def last_interruption(self, now: float) -> Interruption | None:
        """The one that no step has followed."""
        until, failed = self._until(now), self._ending == "failed"
        if not self._is_watched or not (failed or was_interrupted(self._marks, until)):
            return None
        held = self._held(self._parts(until, self._ending))
        exact = self._is_exact(self.job.training.saved_step)
        return Interruption(self._marks[0].at, until, held, round(self._lost_for_good(), 3), exact)

    def figures(self, now: float) -> JobGoodput:
        job, seconds, assumed = self.job, dict(self.settled), dict(self._assumed)
        self._add(self._parts(self._until(now), self._ending), seconds, assumed)
        lost, labels = self._lost_for_good(), job.spec.labels
        seconds["productive"] -= lost
        seconds["redone"] += lost
        return JobGoodput(
            id=job.id,
            nodes=job.spec.asked,
            size=job.full_size,
            pool=job.pool,
            user=labels.get("user", ""),
            account=labels.get("account") or labels.get("namespace", ""),
            started_at=self.started_at,
            ended_at=self.ended_at,
            measured=self.measured,
            seconds=seconds,
            assumed=assumed,
            faults=self.faults,
            stalls=self.stalls,
            hangs=self.hangs,
            save_time=job.training.save_time,
            save_every=job.training.save_every,
            paces=[Pace(*layout, time, time / steps) for layout, (time, steps) in self._paces.items()],
        )

    def _add(self, parts: Iterable[Part], seconds: Seconds, assumed: Seconds) -> None:
        for part in self.shares.weigh(parts, self._marks[0].at):
            seconds[part.name] += part.seconds
            if part.assumed and part.seconds:
                assumed[part.name] = assumed.get(part.name, 0.0) + part.seconds

    def _held(self, parts: Iterable[Part]) -> float:
        weighed = self.shares.weigh(parts, self._marks[0].at)
        return sum(part.seconds for part in weighed if part.holds_nodes and part.name != "productive")
