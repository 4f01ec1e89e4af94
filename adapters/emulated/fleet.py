"""The emulated hardware and the jobs on it. It is a pure machine: time comes in as an argument."""

from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Literal

from msgspec.structs import replace

from rackward.adapters.base.watching import REPEAT_EVERY
from rackward.adapters.emulated.memos import duration_of, keeps_state
from rackward.adapters.emulated.physics import Physics, Showing
from rackward.adapters.emulated.watcher import launcher_mends, next_report, stall_reports, steps_until
from rackward.adapters.emulated.workload import Hang, Workload
from rackward.events.facts import (
    Fact,
    JobChanged,
    JobStalled,
    JobSubmitted,
    Memo,
    NodeSeen,
    Severity,
    SignalCleared,
    SignalRaised,
    SourceSynced,
)
from rackward.events.jobs import Terms, shared_gpus
from rackward.events.roles import Roles, is_split
from rackward.events.settings import DEFAULT_POOL, Policy

SOURCE = "emulated"
_GPUS_PER_NODE = Policy().gpus_per_node


class Fleet:
    def __init__(self, racks: Mapping[str, Sequence[str]], switches: Mapping[str, str]) -> None:
        self.racks = {rack: list(nodes) for rack, nodes in sorted(racks.items())}
        self.switches = dict(switches)
        self.rack_of = {node: rack for rack, nodes in self.racks.items() for node in nodes}
        self.pool_of_rack: dict[str, str] = {}
        self.physics = Physics()
        self.restart_times: dict[str, float] = {}  # by pool, from its policy
        self.gpus_per_node: dict[str, int] = {}  # the same
        self.faults_hit_foreign_jobs = True
        self.reports_stalls = True
        self.resizes = True  # False: a job keeps the size that it starts at, until it is requeued
        self.acting_pools: set[str] = set()  # where a job's launcher may mend a hang
        self.memos: dict[str, Memo] = {}  # the log's, as far as their hangs have been played
        self.needed_slices: dict[str, Roles] = {}  # by job, where it runs best on other slices than it has
        self.jobs: dict[str, Workload] = {}
        self.on_node: dict[str, tuple[Workload, ...]] = {}  # only busy nodes
        self.partly_used: set[str] = set()  # so that a job of part of a node does not scan the fleet
        self.down: set[str] = set()
        self.signals: dict[str, SignalRaised] = {}
        self.outbox: list[Fact] = []
        self.changed = False  # whether nodes may have come free since the host last placed
        self._timers: list[tuple[float, int, Workload]] = []
        self._tie = count()

    def full_report(self, now: float) -> list[Fact]:
        facts: list[Fact] = [
            NodeSeen(node, rack, self.switches.get(rack, "")) for node, rack in self.rack_of.items()
        ]
        facts += self.signals.values()
        for job in self.jobs.values():
            if job.state != "exited" and not job.spec.placed_by_rackward:
                facts.append(JobSubmitted(job.id, job.spec, job.terms))
            if job.terms_revision:
                facts.append(JobChanged(job.id, job.terms_revision, job.terms))
            if job.revision:
                facts.append(job.report(now))
        return [*facts, SourceSynced(SOURCE)]

    def tell(self, job: Workload, now: float) -> None:
        job.revision += 1
        self.outbox.append(job.report(now))

    def set_terms(self, job: Workload, terms: Terms) -> None:
        if terms != job.terms:
            job.terms, job.terms_revision = terms, job.terms_revision + 1
            self.outbox.append(JobChanged(job.id, job.terms_revision, terms))

    def set_timer(self, at: float | None, job: Workload) -> None:
        if at is not None:
            heappush(self._timers, (at, next(self._tie), job))

    def next_timer(self) -> float | None:
        while self._timers:
            at, _, job = self._timers[0]
            if at in (job.watch_at, job.finish_at) or (job.intent is not None and at == job.act_at):
                return at
            heappop(self._timers)
        return None

    def pop_timer(self) -> Workload:
        return heappop(self._timers)[2]

    def gpus_left(self, node: str, *more: Workload) -> int:
        """With its jobs and these on it. Below 0 if there is no room for that."""
        pool = self.pool_of_rack.get(self._rack(node), DEFAULT_POOL)
        whole, jobs = self.gpus_per_node.get(pool, _GPUS_PER_NODE), {*more, *self.on_node.get(node, ())}
        return whole - sum(shared_gpus(each.spec, whole) or whole for each in jobs)

    def enter(self, job: Workload) -> None:
        for node in filter(None, job.nodes):
            self.on_node[node] = (*self.on_node.get(node, ()), job)
            if job.spec.gpus or node in self.partly_used:
                self._note_use(node)

    def has_room(self, job: Workload, node: str) -> bool:
        return node not in self.on_node or self.gpus_left(node, job) >= 0

    def put_on(self, job: Workload, nodes: Sequence[str | None], now: float) -> None:
        """The job is on these nodes, and makes progress if it is whole."""
        old = job.nodes
        by_rank = job.terms.repair == "rank" and bool(old)
        swapped = (
            by_rank
            and len(old) == len(nodes)
            and all(not b or self._rack(a) in ("", self._rack(b)) for a, b in zip(old, nodes, strict=True))
        )
        # Every rank has a copy of the state, so any that is left can hand it on.
        carries_on = by_rank and keeps_state(job.spec) and any({*old} & {*nodes} - job.lost_on)
        interrupted = job.since is not None or bool(job.lost_on)
        self.halt(job, now)
        if interrupted and not carries_on:
            job.done = job.saved
        if job.lost_on:  # a newcomer has no state until the job has run again
            job.lost_on |= {*filter(None, nodes)}.difference(old)
        job.run_began = job.run_began if old else now  # a swap of one rank does not renew the time limit
        self._leave(job)
        job.state, job.nodes, job.saving = "on_nodes", tuple(nodes), False
        job.hang = job.watch_at = None
        self.enter(job)
        self._tell_how_it_resizes(job)
        if self.is_whole(job):
            restart = self.restart_times.get(job.pool, self.physics.restart_time)
            if (swapped or carries_on) and self.physics.swap_time is not None:
                restart = min(self.physics.swap_time, restart)
            self.proceed(job, now + (restart if job.has_run else 0.0))

    def _tell_how_it_resizes(self, job: Workload) -> None:
        if job.spec.min_nodes:
            carries_on = keeps_state(job.spec) and job.terms.repair == "rank"
            fixed = "its scheduler resizes no running job" if job.nodes and not self.resizes else ""
            self.set_terms(job, replace(job.terms, carries_on=carries_on, fixed_size=fixed))

    def proceed(self, job: Workload, since: float) -> None:
        split = is_split(self.needed_slices.get(job.id, job.roles), [self._rack(node) for node in job.nodes])
        job.rate = job.share_on(len(job.nodes)) / (1 + self.physics.split_penalty * split)
        job.since, job.has_run, job.lost_on, job.told_step = since, True, frozenset(), None
        self.set_timer(job.finish_at, job)
        self._watch_at(next_report(job), job)

    def tell_steps(self, job: Workload, now: float) -> None:
        if job.spec.managed and (steps := steps_until(job, now)):
            self.outbox.append(steps)

    def tell_all_steps(self, now: float) -> None:
        for job in self.jobs.values():
            self.tell_steps(job, now)

    def halt(self, job: Workload, now: float) -> None:
        """It makes no more steps, and has lost nothing yet."""
        if job.since is not None:
            self.tell_steps(job, now)
            job.stall(now)
            job.watch_at = None

    def lose_rank(self, job: Workload, node: str, now: float) -> None:
        self.halt(job, now)
        job.lost_on |= {node}
        job.hang = job.watch_at = None  # the fault is known, so nobody waits for a time-out
        if not keeps_state(job.spec):
            job.done = job.saved

    def freeze(
        self, job: Workload, node: str, now: float, seconds: float = inf, shows: Showing | None = None
    ) -> None:
        """Its rank on `node` hangs, and so the others do. In start-up, that shows at the first step."""
        if job.since is None or not self._feels_faults(job) or now + seconds <= job.since:
            return
        hang = Hang(node, max(now, job.since), now + seconds, shows)
        self.halt(job, now)
        job.hang, job.lost_on = hang, frozenset([node])
        if self.reports_stalls and job.spec.managed:
            hang.reports = stall_reports(job, hang, self.physics)
        self._watch_hang(job, hang)

    def watch(self, job: Workload, now: float) -> bool:
        """Does what is due at `watch_at`. Returns whether the job has given up on a hang."""
        if (hang := job.hang) is None:
            self.tell_steps(job, now)
            self._watch_at(next_report(job), job)
        elif now >= hang.since + self.physics.collective_timeout:
            if job.spec.managed:  # its own error tells of the hang. With no evidence, nobody acts on that.
                self.outbox.append(JobStalled(job.id, round(now - hang.since, 6), passed="learned"))
            return True
        elif now >= hang.until:
            job.hang = job.watch_at = None
            job.lost_on = frozenset()
            if not job.saving:
                self.proceed(job, now)
                self._watch_at(now + 1 / job.rate, job)  # a step ends the stall, so it is told at once
        elif job.pool in self.acting_pools and launcher_mends(job, hang.reports[0][1]):
            self.outbox.append(replace(hang.reports[0][1], mended=True))
            self.put_on(job, job.nodes, now)
        else:
            self.outbox.append(report := hang.reports.pop(0)[1])
            if not hang.reports:
                hang.reports = [(now + REPEAT_EVERY, replace(report, ago=report.ago + REPEAT_EVERY))]
            self._watch_hang(job, hang)
        return False

    def _watch_hang(self, job: Workload, hang: Hang) -> None:
        report = hang.reports[0][0] if hang.reports else inf
        self._watch_at(min(report, hang.until, hang.since + self.physics.collective_timeout), job)

    def _watch_at(self, at: float | None, job: Workload) -> None:
        job.watch_at = at
        self.set_timer(at, job)

    def is_whole(self, job: Workload) -> bool:
        return None not in job.nodes and (self.down.isdisjoint(job.nodes) or not self._feels_faults(job))

    def take_off(self, job: Workload, state: Literal["pending", "held", "exited"], now: float) -> None:
        """The job leaves its nodes, with what it had saved."""
        self.halt(job, now)
        job.done, job.hang, job.watch_at, job.lost_on = job.saved, None, None, frozenset()
        self._leave(job)
        job.state, job.nodes, job.saving = state, (), False
        self._tell_how_it_resizes(job)

    def exit(self, job: Workload, outcome: Literal["finished", "failed", "cancelled"], now: float) -> None:
        cut_short = job.finish_at == now != job.complete_at
        job.cut_off_at = job.done_at(now) if cut_short else None
        self.take_off(job, "exited", now)
        job.outcome, job.intent = outcome, None
        if outcome == "finished" and not cut_short:
            job.done = job.saved = duration_of(job.spec) or job.done
        self.tell(job, now)

    def break_node(self, node: str, now: float, signal: Severity | None = None) -> None:
        """With `signal`, the host notices and reports it."""
        if signal is not None:
            self.signals[node] = SignalRaised(node, f"{SOURCE}:down", signal, "not responding")
            self.outbox.append(self.signals[node])
        if node not in self.down:
            self.down.add(node)
            for job in filter(self._feels_faults, self.on_node.get(node, ())):
                self.lose_rank(job, node, now)
                if job.crashes_with_peer:
                    self.exit(job, "failed", now)

    def mend_node(self, node: str, now: float) -> None:
        if (signal := self.signals.pop(node, None)) is not None:
            self.outbox.append(SignalCleared(node, signal.signal))
        if node in self.down:
            self.down.remove(node)
            self.changed = True
            for job in self.on_node.get(node, ()):
                if self._feels_faults(job) and not job.saving and self.is_whole(job):
                    self.put_on(job, job.nodes, now)
                    self.tell(job, now)

    def move_node(self, node: str, rack: str) -> None:
        """A node joins the fleet, or comes back from repair in another rack."""
        if node in self.rack_of:
            self.racks[self.rack_of[node]].remove(node)
        self.rack_of[node] = rack
        self.racks.setdefault(rack, []).append(node)
        self.changed = True
        self.outbox.append(NodeSeen(node, rack, self.switches.get(rack, "")))

    def _feels_faults(self, job: Workload) -> bool:
        return job.spec.managed or self.faults_hit_foreign_jobs

    def _leave(self, job: Workload) -> None:
        for node in filter(None, job.nodes):
            if len(jobs := self.on_node.pop(node)) > 1:
                self.on_node[node] = tuple(other for other in jobs if other is not job)
            if job.spec.gpus or node in self.on_node:
                self._note_use(node)
            self.changed = True

    def _note_use(self, node: str) -> None:
        self.partly_used.discard(node)
        if node in self.on_node and self.gpus_left(node) > 0:
            self.partly_used.add(node)

    def _rack(self, node: str | None) -> str:
        return self.rack_of.get(node or "", "")
