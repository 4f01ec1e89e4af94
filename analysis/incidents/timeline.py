"""Reads a log for its faults, and ties to each the events and the jobs that belong to it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from math import inf
from typing import Literal

from rackward.analysis.goodput.account import Goodput
from rackward.analysis.goodput.job_account import LATE_REPORT, Interruption
from rackward.analysis.incidents.absences import Absences
from rackward.analysis.incidents.aftermath import Aftermath
from rackward.analysis.incidents.causes import by_incident, felt_at, switch_behind, with_relatives
from rackward.analysis.incidents.costs import REPAIRS, share_out, summarise
from rackward.analysis.incidents.hangs import Stalls
from rackward.analysis.incidents.incident import Fault, Incident, Step
from rackward.analysis.incidents.outages import (
    Case,
    Cause,
    Outage,
    add_step,
    follow_job,
    is_crash,
    is_running,
    is_time_out,
    outcome_of,
)
from rackward.analysis.story import sentence_of
from rackward.analysis.text import called
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event, type_name
from rackward.events.facts import GRAVE
from rackward.events.groups import grouped
from rackward.state.cluster import Cluster
from rackward.state.records import Job, Node

_REF = re.compile(r"([0-9]{1,19})\.[0-9]+")
_STEPS = (
    *REPAIRS,
    d.PlanAbandoned,
    d.RankLost,
    d.JobRestarted,
    d.JobPlaced,
    d.JobAdopted,
    d.PlacementWithdrawn,
    d.JobEnded,
)


class Incidents:
    """Call `before` and `after` around the fold of each entry, and then `finish`."""

    def __init__(self, start: Cluster | None = None) -> None:
        """`start` is the state before the first entry. If that is not the empty one, see `sure_after`."""
        self._cases: list[Case] = []
        self._latest: dict[str, Case] = {}
        self._groups: dict[str, Case] = {}  # by rack
        self._switches: dict[str, Cause] = {}  # by their ids
        self._broken_tests: dict[str, Cause] = {}  # by pool
        self._outages: dict[str, Outage] = {}  # those that are open, by job
        self._warnings: dict[str, dict[str, Step]] = {}  # by node: signals and requests, by their refs
        self._crashes: dict[str, list[tuple[Step, Outage]]] = {}  # the latest, by node
        self._stalls = Stalls()
        self._aftermath = Aftermath()
        self._hangs: dict[str, Case] = {}  # the latest, by job
        self._interruptions: defaultdict[str, list[Interruption]] = defaultdict(list)
        self.goodput = Goodput(start, kept=0)
        self.goodput.on_interruption = lambda job, each: self._interruptions[job].append(each)
        start = start or Cluster()
        self._start, self._time = (start.seq, start.time), start.time
        # What may be in the middle of an incident that began unseen, and the faults that have met with it.
        self._unseen_jobs = {job.id for job in start.jobs.values() if _may_be_out(start, job)}
        self._seen_from: dict[str, float] = {}  # when each of those ran again
        self._unseen_racks = {rack.name for rack in start.racks.values() if rack.incident}
        self._out = Absences(start)
        self._incomplete: set[Case] = set()

    def before(self, cluster: Cluster, entry: Entry) -> None:
        self._stalls.next_entry()
        for index, event in enumerate(entry.commit.events):
            self._note(cluster, entry, index, event)

    def _note(self, cluster: Cluster, entry: Entry, index: int, event: Event) -> None:
        def step() -> Step:
            return _step_of(cluster, entry, index)

        ref = f"{entry.seq}.{index}"
        self._out.note(event, step)
        if isinstance(event, f.SignalRaised | f.VerdictRequested):
            node = cluster.nodes.get(event.node)
            live = {signal.ref for signal in (node.signals.values() if node else ())}
            kept = self._warnings.get(event.node, {}).items()
            current = {
                key: each
                for key, each in kept
                if key in live or key in cluster.inbox or each.seq == entry.seq
            }
            self._warnings[event.node] = {**current, ref: step()}
        elif isinstance(event, d.NodeFailed) and cluster.nodes[event.node].health != "failed":
            fail = self._fail_test if event.by_test else self._fail
            fail(cluster, cluster.nodes[event.node], event, ref, step())
        elif isinstance(event, d.NodeDrained | d.NodeSuspected):
            if switch := self._switch_of(cluster.nodes[event.node], event):
                self._take_out(
                    switch, cluster.nodes[event.node], event.reason.text, isinstance(event, d.NodeDrained)
                )
        elif isinstance(event, d.ValidationBreakerTripped):
            self._blame_test(event, ref, step())
        elif isinstance(event, d.ValidationBreakerReset) and event.pool in self._broken_tests:
            self._broken_tests.pop(event.pool).steps.append(step())
        elif isinstance(event, f.JobExited | f.JobStopped) and is_crash(cluster, event):
            self._crash(cluster, cluster.jobs[event.job], ref, step())
        elif isinstance(event, f.JobExited) and (job := cluster.jobs.get(event.job)):
            if self._stalls.is_stalled(job) and is_time_out(job, event, entry.at):
                self._crash(cluster, job, ref, step())
        elif isinstance(event, f.ProgressSeen | f.WatchEnded):
            self._stalls.forget(event.job)
        elif isinstance(event, f.JobStalled) and event.job in cluster.jobs:
            self._stalls.note(event, step())
            if event.mended:
                self._hang(cluster, cluster.jobs[event.job], ref, entry.at)
        elif isinstance(event, d.JobHung):
            if not event.by_launcher:
                self._hang(cluster, cluster.jobs[event.job], ref, entry.at)
            if case := self._hangs.get(event.job):
                case.steps.append(step())
                case.fault.reason = event.reason.text
        elif isinstance(event, d.NodeSwapped) and (case := self._mended(cluster, event, entry.at)):
            case.outages[0].outcome = "swapped"
            case.steps.append(step())
        elif isinstance(event, d.IncidentOpened):
            self._group(cluster, event.rack, step())
        elif isinstance(event, d.IncidentClosed):
            self._unseen_racks.discard(event.rack)
            if event.rack in self._groups:
                self._groups.pop(event.rack).steps.append(step())
        elif isinstance(event, _STEPS):
            if isinstance(event, d.NodeSwapped) and event.by_launcher:
                self._lose(cluster, event, ref, entry.at)
            if isinstance(event, d.PlanStarted) and event.purpose == "drain":
                self._leave(cluster, cluster.jobs[event.job], step())
            if isinstance(event, d.PlanStarted) and event.job in self._unseen_jobs:
                self._unseen_jobs.update(event.stops)
                for name in self._outages.keys() & event.stops:
                    self._incomplete.update(self._outages[name].cases)
            if outage := self._outages.get(event.job):
                self._step(cluster, outage, event, step())

    def _lose(self, cluster: Cluster, swap: d.NodeSwapped, ref: str, at: float) -> None:
        node = cluster.nodes[swap.old]
        if node.health != "failed":
            case = self._open(ref, Fault(swap.old, swap.rack, "its launcher lost it", None, None, at), at, [])
            case.cause = self._switch_under(cluster, [node.name], at)
            self._hit(cluster, case, swap.job, "repaired", at)

    def _hang(self, cluster: Cluster, job: Job, ref: str, at: float) -> None:
        hang, since, steps = self._stalls.take(job, at)
        node = cluster.nodes.get(hang.culprit.node) if hang.culprit else None
        fault = Fault(node.name if node else "", node.rack if node else "", "it made no step", None, None)
        case = self._hangs[job.id] = self._open(ref, fault, since, steps)
        case.hang, case.opened_at, case.group = hang, at, None
        case.cause = self._switch_under(cluster, [node.name] if node else job.observed.nodes, since)
        if self._start[0] and since <= self._start[1]:
            self._incomplete.add(case)
        self._hit(cluster, case, job.id, "repaired", since)
        case.outages[0].interrupted = case.outages[0].left = True

    def _mended(self, cluster: Cluster, swap: d.NodeSwapped, at: float) -> Case | None:
        """The hang for which a launcher has made this swap."""
        case = self._hangs.get(swap.job)
        if case is None or not swap.by_launcher or case.fault.node != swap.old:
            return None
        window = cluster.pool_of(cluster.jobs[swap.job]).policy.start_timeout
        return case if at <= case.opened_at + window else None

    def _open(self, ref: str, fault: Fault, at: float, steps: list[Step]) -> Case:
        case = self._latest[fault.node] = Case(ref, fault, at, steps, group=self._groups.get(fault.rack))
        case.opened_at = steps[-1].at if steps else at
        self._cases.append(case)
        if fault.rack in self._unseen_racks:
            self._incomplete.add(case)
        return case

    def _fail(self, cluster: Cluster, node: Node, event: d.NodeFailed, ref: str, verdict: Step) -> None:
        warning = self._warnings.pop(node.name, {}).get(event.cause)
        steps = [warning, verdict] if warning else [verdict]
        fault = Fault(node.name, node.rack, event.reason.text, warning.at if warning else None, verdict.at)
        policy = cluster.pool_at(node).policy
        window, near = policy.start_timeout, steps[0].at - policy.fault_window
        case = self._claim_hang(node, near) or self._latest.get(node.name)
        if case is not None and case.fault.verdict_at is None and verdict.at <= case.opened_at + window:
            # The verdict on what a launcher, or a hang, showed first.
            case.fault, case.steps = fault, [*case.steps, *steps]
        else:
            case = self._open(ref, fault, steps[0].at, steps)
        case.cause = self._switch_of(node, event) or case.cause
        self._out.begin(case, verdict.at)
        seq, at = self._start
        if seq and (0 < seq_of(event.cause) <= seq or verdict.at <= at + window or near <= at):
            self._incomplete.add(case)  # its signal, a crash or its launcher's report may not have been seen
        users = {*node.jobs, *node.occupants}
        for crash, outage in self._crashes.pop(node.name, ()):
            # A job that has run on this node again since its crash is hit afresh.
            if crash.at >= near and not (outage.resumed and outage.job.id in users):
                case.steps += [] if outage.cases else [crash]
                self._join(case, outage)
        foreign = (job for job in node.occupants if not cluster.jobs[job].spec.managed)
        for job in (*node.jobs, *foreign):
            self._hit(cluster, case, job, "repaired", case.began_at)

    def _fail_test(self, cluster: Cluster, node: Node, event: d.NodeFailed, ref: str, verdict: Step) -> None:
        """A node that fails the test for its return stays in the incident that took it out."""
        if node.name in self._out.cases:
            self._out.add_verdict(event, verdict)
            return
        test = self._out.tests.pop(node.name, [])
        fault = Fault(node.name, node.rack, event.reason.text, None, verdict.at, by_test=True)
        case = Case(ref, fault, verdict.at, [*test, verdict], verdict.at)
        self._cases.append(case)
        self._out.begin(case, verdict.at)
        if self._start[0] and (node.name in self._out.unseen or not test):
            self._incomplete.add(case)

    def _blame_test(self, event: d.ValidationBreakerTripped, ref: str, step: Step) -> None:
        cases = filter(None, map(self._out.cases.get, event.nodes))
        own = [case for case in cases if case.fault.by_test and not case.cause]
        unseen = not self._out.unseen.isdisjoint(event.nodes)
        self._broken_tests.pop(event.pool, None)
        if own or unseen:
            test = self._broken_tests[event.pool] = self._open_cause(ref, event.reason.text, step.at)
            test.steps.append(step)
            for case in own:
                case.cause = test
            if unseen:
                self._incomplete.add(test)

    def _open_cause(self, ref: str, reason: str, at: float) -> Cause:
        self._cases.append(cause := Cause(ref, Fault("", "", reason, None, None), at, [], at))
        return cause

    def _switch(self, ref: str) -> Cause:
        if ref not in self._switches:  # it was blamed before the log that is read
            self._switches[ref] = self._open_cause(ref, "", self._start[1])
            self._incomplete.add(self._switches[ref])
        return self._switches[ref]

    def _switch_of(self, node: Node, verdict: d.Verdict) -> Cause | None:
        own = (each for each in node.signals.values() if each.severity in GRAVE or each.ref == verdict.cause)
        return next((self._switch(each.switch) for each in own if each.switch), None)

    def _switch_under(self, cluster: Cluster, names: Iterable[str | None], at: float) -> Cause | None:
        nodes = (cluster.nodes[name] for name in names if name)
        blamed = (switch_behind(node, at - cluster.pool_at(node).policy.fault_window) for node in nodes)
        return next(map(self._switch, filter(None, blamed)), None)

    def _blame_switch(self, cluster: Cluster, event: d.SwitchBlamed, ref: str, step: Step) -> None:
        """After the fold, which marks the signals. It takes in what came before it."""
        if not event.incident:
            self._switches[ref] = self._open_cause(ref, event.reason.text, step.at)
        switch = self._switch(event.incident or ref)
        switch.fabric = event.fabric
        switch.steps.append(step)
        for node in map(cluster.nodes.__getitem__, event.nodes):
            switch.racks[node.name] = node.rack
            since = felt_at(node, switch.id, step.at) - cluster.pool_at(node).policy.fault_window
            if self._start[0] and (since <= self._start[1] or node.name in self._out.unseen):
                self._incomplete.add(switch)
            self._add_signals(switch, node)
            if (case := self._latest.get(node.name)) and (case.fault.verdict_at or case.opened_at) >= since:
                case.cause = case.cause or switch
            if node.health in ("suspect", "draining") and node.out_since >= since:
                self._take_out(switch, node, node.reason, node.health == "draining")
            for crash, outage in self._crashes.get(node.name, ()):
                if crash.at >= since and not outage.cases:
                    switch.steps.append(crash)
                    self._join(switch, outage)

    def _add_signals(self, switch: Cause, node: Node) -> list[Step]:
        warnings = self._warnings.get(node.name, {})
        own = (each.ref for each in node.signals.values() if each.switch == switch.id)
        switch.steps += (steps := [warnings[ref] for ref in own if ref in warnings])
        return steps

    def _take_out(self, switch: Cause, node: Node, reason: str, drained: bool) -> None:
        """The switch has made the node suspect, or drained it."""
        if node.name in self._out.unseen:
            self._incomplete.add(switch)
        if node.name not in self._out.cases and (verdict := self._out.verdicts.pop(node.name, None)):
            signal_at = min((step.at for step in self._add_signals(switch, node)), default=None)
            fault = Fault(node.name, node.rack, reason, signal_at, verdict.at if drained else None)
            case = Case(f"{verdict.seq}.{verdict.index}", fault, verdict.at, [verdict], verdict.at)
            case.cause, case.mild = switch, True
            self._cases.append(case)
            self._out.begin(case, verdict.at)

    def _leave(self, cluster: Cluster, job: Job, plan: Step) -> None:
        """A move off a draining node is in no incident, unless a switch is or will be blamed for that."""
        nodes = (cluster.nodes[name] for name in job.observed.nodes if name)
        cut = [n.name for n in nodes if n.evict and any(each.fabric for each in n.signals.values())]
        if cut:
            outage = self._outages.get(job.id)
            if outage is None or not outage.cases:
                outage = self._begin(cluster, job, "repaired", plan.at)
            self._await_blame(cluster, outage, cut, plan)

    def _claim_hang(self, node: Node, since: float) -> Case | None:
        """A stall that named no node and has just ended in a crash on this one belongs to its fault."""
        for crash, outage in self._crashes.get(node.name, ()):
            for case in outage.cases:
                if case.hang and not case.fault.node and case.opened_at == crash.at >= since:
                    case.group, self._latest[node.name] = self._groups.get(node.rack), case
                    return case
        return None

    def _group(self, cluster: Cluster, rack: str, opened: Step) -> None:
        since = opened.at - cluster.pools[cluster.racks[rack].pool].policy.fault_window
        own = filter(None, map(self._latest.get, cluster.racks[rack].nodes))
        cases = sorted(
            (case for case in own if (case.fault.verdict_at or 0) >= since), key=lambda c: c.began_at
        )
        if self._start[0] and since <= self._start[1]:
            self._unseen_racks.add(rack)
            self._incomplete.update(cases)
        if cases:
            first = self._groups[rack] = cases[0].group or cases[0]
            first.steps.append(opened)
            for case in cases:
                case.group = first

    def _hit(
        self, cluster: Cluster, case: Case, name: str, role: Literal["repaired", "stopped"], at: float
    ) -> None:
        job, outage = cluster.jobs[name], self._outages.get(name)
        since = at - cluster.pool_of(job).policy.fault_window
        if outage is not None and not outage.cases and (role == "stopped" or outage.since < since):
            outage.until, outage = at, None  # an earlier crash, which no fault explains
        if name in self._unseen_jobs:
            self._incomplete.add(case)
        self._join(case, outage or self._begin(cluster, job, role, at))

    def _begin(self, cluster: Cluster, job: Job, role: Literal["repaired", "stopped"], at: float) -> Outage:
        restart, unseen = cluster.pool_of(job).policy.restart_time, job.id in self._unseen_jobs
        outage = self._outages[job.id] = Outage(
            job, role, at, restart, job.observed.nodes, job.run.started_at, unseen
        )
        outage.interrupted = outage.left = not job.observed.whole
        outage.size = len(job.observed.nodes)
        return outage

    def _join(self, case: Case, outage: Outage) -> None:
        if outage.unseen:
            self._incomplete.add(case)
        if case not in outage.cases:
            outage.cases.append(case)
            case.outages.append(outage)

    def _crash(self, cluster: Cluster, job: Job, ref: str, crash: Step) -> None:
        """In a real fault the job's crash usually comes before the node's verdict."""
        outage = self._outages.get(job.id)
        if outage is None or not outage.cases:
            if self._stalls.is_stalled(job):
                self._hang(cluster, job, ref, crash.at)
                self._hangs[job.id].fault.reason = "it made no step, and then crashed or timed out"
                outage = self._outages[job.id]
            else:
                outage = self._begin(cluster, job, "repaired", crash.at)
        add_step(outage.steps, crash)
        self._await_blame(cluster, outage, [name for name in job.observed.nodes if name], crash)

    def _await_blame(self, cluster: Cluster, outage: Outage, nodes: list[str], crash: Step) -> None:
        if not outage.cases and (switch := self._switch_under(cluster, nodes, crash.at)):
            self._join(switch, outage)
        policy = cluster.pool_of(outage.job).policy
        since = crash.at - policy.fault_window - policy.debounce
        for name in nodes:
            recent = (each for each in self._crashes.get(name, ()) if each[0].at >= since)
            self._crashes[name] = [*recent, (crash, outage)]

    def _step(self, cluster: Cluster, outage: Outage, event: Event, step: Step) -> None:
        add_step(outage.steps, step)
        if not outage.requeued:
            outage.outcome = outcome_of(cluster, outage.job, event) or outage.outcome
        if isinstance(event, d.JobRequeued | d.PlacementWithdrawn):
            outage.requeued = True
            outage.freed_at = step.at if outage.freed_at is None else outage.freed_at
        if isinstance(event, d.PlanStarted) and outage.role == "repaired":
            for name in event.stops:
                for case in outage.cases if name != event.job else ():
                    self._hit(cluster, case, name, "stopped", step.at)

    def after(self, cluster: Cluster, entry: Entry) -> None:
        self._time = entry.at
        self.goodput.after(cluster, entry)
        if self._out.cases:
            self._out.follow_doubt(cluster, entry)
        for index, event in enumerate(entry.commit.events if entry.decision else ()):
            if isinstance(event, d.SwitchBlamed):
                self._blame_switch(cluster, event, f"{entry.seq}.{index}", _step_of(cluster, entry, index))
        for name in cluster.changes.jobs & self._unseen_jobs:
            if name not in cluster.jobs or is_running(cluster, cluster.jobs[name]):
                self._unseen_jobs.remove(name)
                self._seen_from[name] = entry.at
        for name in self._aftermath.among(cluster.changes.jobs):
            self._aftermath.follow(name, cluster.jobs.get(name), entry.at)
        for name in sorted(cluster.changes.jobs & self._outages.keys()):
            outage = self._outages[name]
            job, index = outage.job, len(entry.commit.events)
            if job.phase == "ended":
                outage.outcome = f"ended: {job.outcome}"
                self._outages.pop(name).until = entry.at if outage.exited_at is None else outage.exited_at
                continue
            follow_job(cluster, outage, entry.at)
            self._aftermath.note_size(outage, entry.at)
            if is_running(cluster, job):
                outage.resumed = True
                if outage.left:
                    self._aftermath.resume(outage)
                outage.outcome = (outage.outcome or "restarted") if outage.left else "ran on"
                if outage.interrupted:
                    text = f"{called(job.id)} runs again"
                    outage.steps.append(Step(entry.at, entry.seq, index, "running", text))
                self._outages.pop(name).until = entry.at

    def finish(self, cluster: Cluster, end: float) -> list[Incident]:
        """Oldest first. What is still going on counts up to `end`. The fold may go on after this."""
        seq = self.sure_after()[0] if self._start[0] else 0
        self._measure(end)
        groups = by_incident(self._cases).items()
        return [summarise(cluster, first, cases, end) for first, cases in groups if seq_of(first.id) > seq]

    def count(self) -> int:
        """How many `finish` would give of a whole log, at a small part of its cost."""
        return len(by_incident(self._cases))

    def _measure(self, end: float) -> None:
        unfinished = grouped(self.goodput.open_interruptions(end))
        outages = dict.fromkeys(outage for case in self._cases for outage in case.outages)
        for job, own in grouped((outage.job.id, outage) for outage in outages).items():
            share_out([*self._interruptions[job], *unfinished.get(job, ())], own)
            # An outage counts from its signal, which may have come during the restart from the one before.
            stops = sorted((each for each in own if each.interrupted), key=lambda each: each.since)
            for earlier, later in pairwise(stops):
                earlier.ran_until = min(earlier.ran_until, later.since)
        for outage in outages:
            # An interruption that goes back so far may be shared with an outage that began unseen.
            seen = self._seen_from.get(outage.job.id, -inf) + LATE_REPORT
            if not all(each.exact and each.since > seen for each, _ in outage.measured):
                self._incomplete.update(outage.cases)

    def sure_after(self) -> tuple[int, float]:
        """The sequence and time after which each incident is just as the whole log would have it.

        `finish` leaves out the others, since a part of an incident would pass for a smaller one.
        """
        self._measure(self._time)
        incomplete = with_relatives(self._cases, self._incomplete)
        return max([self._start, *((seq_of(case.id), case.opened_at) for case in incomplete)])


def _step_of(cluster: Cluster, entry: Entry, index: int) -> Step:
    kind = type_name(entry.commit.events[index])
    return Step(entry.at, entry.seq, index, kind, sentence_of(entry, index, cluster))


def seq_of(ref: str) -> int:
    """Of an event's `SEQ.INDEX`, such as an incident's id. 0 for any other text."""
    return int(found[1]) if (found := _REF.fullmatch(ref)) else 0


def _may_be_out(cluster: Cluster, job: Job) -> bool:
    """An outage ends only with a change to its job, so one can outlast the return of its node."""
    seen = seq_of(job.observed.ref)
    verdicts = filter(None, (cluster.nodes[name].verdict_ref for name in job.observed.nodes if name))
    return job.phase != "ended" and (
        not is_running(cluster, job) or any(seq_of(ref) > seen for ref in verdicts)
    )
