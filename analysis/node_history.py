"""The document that `node history --json` prints. It comes from the log, since the state forgets."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rackward.analysis.text import time_if_any
from rackward.analysis.trust import quarantined_until
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event
from rackward.events.times import format_time
from rackward.events.validation import Occasion, Result
from rackward.state.cluster import Cluster
from rackward.state.quarantine import faults_for_quarantine, quarantine_ends
from rackward.state.records import Health, Node
from rackward.state.risk import risk
from rackward.state.views import health_of

_EXCUSES = {
    "": "",
    "nvlink": "an NVLink switch tray of its rack had failed",
    "network": "a network switch had failed",
    "rack": "it was part of an incident of its whole rack",
    "burst": "it was part of a burst of failures that tripped the breaker",
    "test": "the test itself was broken",
}
_OUT = ("failed", "draining")


class SignalRecord(Struct):
    signal: str
    severity: f.Severity
    detail: str
    at: str
    reports: int = 1


class FaultRecord(Struct, kw_only=True):
    at: str
    ref: str
    rack: str
    reason: str
    signals: list[SignalRecord]  # that it had at that moment
    counts: bool = True  # toward its risk
    excuse: str = ""  # why it does not
    back_at: str | None = None
    out_seconds: float = 0.0  # so far, if it is not back
    not_quarantined: str = ""  # why, if with this fault it had enough for a quarantine


class RemedyRecord(Struct):
    at: str
    result: Literal["ordered", "succeeded", "failed", "abandoned"] = "ordered"
    detail: str = ""


class ResultRecord(Struct):
    at: str
    occasion: Occasion
    nodes: tuple[str, ...]
    result: Result
    detail: str
    bandwidth: float | None  # in GB/s
    excuse: str = ""  # why its failure says nothing of the node


class QuarantineRecord(Struct):
    at: str
    reason: str
    ended_at: str | None = None


class NodeHistory(Struct, kw_only=True):
    rack: str = ""  # empty if it has left the fleet
    health: Health = "unknown"
    reason: str = ""
    risk: float = 0.0
    quarantined_until: str | None = None
    out_seconds: float = 0.0  # after faults. Time that several share counts once.
    # Each list has the oldest first.
    faults: list[FaultRecord] = []
    tests: list[ResultRecord] = []
    remedies: list[RemedyRecord] = []
    quarantines: list[QuarantineRecord] = []
    signals: list[SignalRecord] = []  # the latest of each that it has ever raised

    @property
    def state(self) -> str:
        return (
            "not in the fleet" if not self.rack else "quarantined" if self.quarantined_until else self.health
        )

    @property
    def fault_count(self) -> str:
        excused = sum(not fault.counts for fault in self.faults)
        return f"{len(self.faults):,}" + (f" ({excused:,} not counted)" if excused else "")


class Histories(Struct):
    seq: int
    since: str | None
    at: str | None
    nodes: dict[str, NodeHistory]  # the riskiest first


class Historian:
    """Call `before` and `after` around the fold of each entry of the whole log. It reads no index."""

    def __init__(self, names: Collection[str]) -> None:
        """With no names it follows every node."""
        self._names = frozenset(names)
        self._since: float | None = None
        self._histories: defaultdict[str, NodeHistory] = defaultdict(NodeHistory)
        self._faults: dict[tuple[str, str], FaultRecord] = {}  # by node and event
        self._out: defaultdict[str, list[tuple[float, FaultRecord]]] = defaultdict(list)
        self._signals: defaultdict[str, dict[str, SignalRecord]] = defaultdict(dict)
        self._remedies: dict[tuple[str, str], RemedyRecord] = {}  # by node and order, until they end

    def before(self, cluster: Cluster, entry: Entry) -> None:
        # The fold forgets a test's report as the test ends.
        for index, event in enumerate(entry.commit.events):
            self._note(cluster, event, f"{entry.seq}.{index}", entry.at)

    def after(self, cluster: Cluster, entry: Entry) -> None:
        self._since = entry.at if self._since is None else self._since
        if entry.decision:
            changed = self._histories.keys() & cluster.nodes if cluster.changes.everything else ()
            for name in self._wanted({*changed, *cluster.changes.nodes}):
                self._follow(cluster.nodes[name], entry.at)

    def finish(self, cluster: Cluster, now: float) -> Histories:
        """Of the nodes that were named, or else of those that have had a fault or a test."""
        eventful = (name for name, own in self._histories.items() if own.faults or own.tests)
        nodes = [cluster.nodes[name] for name in self._names or eventful if name in cluster.nodes]
        nodes.sort(key=lambda node: (-risk(node, now), node.name))
        histories = {node.name: self.history_of(cluster, node, now) for node in nodes}
        return Histories(
            cluster.seq, time_if_any(self._since), time_if_any(now if cluster.seq else None), histories
        )

    def history_of(self, cluster: Cluster, node: Node, now: float) -> NodeHistory:
        """Good until the next entry, since it shares its lists with the historian."""
        own, out = self._histories.get(node.name) or NodeHistory(), self._out.get(node.name, [])
        return replace(
            own,
            rack=node.rack,
            health=health_of(cluster, node) if node.rack else "unknown",
            reason=node.reason,
            risk=round(risk(node, now), 4),
            quarantined_until=time_if_any(quarantined_until(cluster, node)),
            out_seconds=own.out_seconds + _time_out(out, now),
            signals=sorted(self._signals.get(node.name, {}).values(), key=lambda signal: signal.at),
        )

    def _wanted(self, names: Iterable[str]) -> Iterable[str]:
        return self._names.intersection(names) if self._names else names

    def _note(self, cluster: Cluster, event: Event, ref: str, at: float) -> None:
        match event:
            case f.SignalRaised() if self._wanted([event.node]):
                known = self._signals[event.node].get(event.signal)
                reports = known.reports + 1 if known else 1
                signal = SignalRecord(event.signal, event.severity, event.detail, format_time(at), reports)
                self._signals[event.node][event.signal] = signal
            case d.RemedyOrdered() if self._wanted([event.node]):
                self._remedies[event.node, ref] = RemedyRecord(format_time(at))
                self._histories[event.node].remedies.append(self._remedies[event.node, ref])
            case f.RemedyFinished() if remedy := self._remedies.pop((event.node, event.order), None):
                remedy.result, remedy.detail = "succeeded" if event.succeeded else "failed", event.detail
            case d.RemedyAbandoned() if order := cluster.nodes[event.node].remedy:
                if remedy := self._remedies.pop((event.node, order.order), None):
                    remedy.result, remedy.detail = "abandoned", event.reason.text
            case d.ValidationEnded() if event.result:
                test = cluster.ledger.tests[event.test]
                detail = test.report.detail if test.report else event.reason.text
                bandwidth = (test.report and test.report.bandwidth) or None
                ended = ResultRecord(
                    format_time(at), test.occasion, test.nodes, event.result, detail, bandwidth
                )
                tripped = cluster.pool_at(cluster.nodes[test.nodes[0]]).testing.breaker
                if event.result == "failed" and (tripped or (test.occasion == "control" and test.nodes[1:])):
                    ended.excuse = _EXCUSES["test"]
                for name in self._wanted(test.nodes):
                    self._histories[name].tests.append(ended)
            case d.ValidationBreakerTripped():
                for name in self._wanted(event.nodes):
                    failed = [test for test in self._histories[name].tests if test.result == "failed"]
                    failed[-1].excuse = _EXCUSES["test"]
            case d.RackTested(broken=True) if search := cluster.racks[event.rack].test:
                since = format_time(search.since)
                for name in self._wanted(event.nodes):
                    for each in self._histories[name].tests:
                        if each.occasion == "rack" and each.result == "failed" and each.at >= since:
                            each.excuse = _EXCUSES["test"]
            case d.NodeReturned() | d.ProvingStarted() | d.NodeSuspected() | d.NodeSilenced():
                node = cluster.nodes[event.node]
                if node.faulted and node.name in self._out and _is_spared(cluster, node, at):
                    self._out[node.name][-1][1].not_quarantined = _why_spared(cluster, node, event)

    def _follow(self, node: Node, now: float) -> None:
        if not (node.faults or node.name in self._histories):
            return
        own = self._histories[node.name]
        for fault in node.faults:
            if (record := self._faults.get((node.name, fault.ref))) is None:
                record = self._faults[node.name, fault.ref] = FaultRecord(
                    at=format_time(fault.at),
                    ref=fault.ref,
                    rack=node.rack,
                    reason=fault.reason,
                    signals=[
                        SignalRecord(name, signal.severity, signal.detail, format_time(signal.since))
                        for name, signal in node.signals.items()
                    ],
                )
                own.faults.append(record)
                self._out[node.name].append((fault.at, record))
            # It may be excused later, as more nodes fail.
            record.counts, record.excuse = not fault.shared, _EXCUSES[fault.shared]
        if node.health == "healthy" and node.name in self._out:
            self._end_outage(node.name, now)
        was_quarantined = bool(own.quarantines) and own.quarantines[-1].ended_at is None
        if node.quarantined and not was_quarantined:
            own.quarantines.append(QuarantineRecord(format_time(now), node.reason))
        elif was_quarantined and node.health not in _OUT:  # a new fault does not end it
            own.quarantines[-1].ended_at = format_time(now)

    def _end_outage(self, name: str, now: float) -> None:
        faults = self._out.pop(name)
        for _, fault in faults:
            fault.back_at = format_time(now)
        self._histories[name].out_seconds += _time_out(faults, now)


def _time_out(faults: list[tuple[float, FaultRecord]], now: float) -> float:
    """Brings the faults of one outage up to `now`, and says how long it has lasted."""
    for since, fault in faults:
        fault.out_seconds = round(now - since, 6)
    return faults[0][1].out_seconds if faults else 0.0


def _is_spared(cluster: Cluster, node: Node, now: float) -> bool:
    """Of a node that is let back: whether its faults call for a quarantine that it has not had."""
    policy = cluster.pool_at(node).policy
    let_back = node.health in _OUT and bool(node.rack) and not node.quarantined
    return let_back and bool(faults_for_quarantine(node, policy)) and now < quarantine_ends(node, policy)


def _why_spared(cluster: Cluster, node: Node, verdict: d.Verdict) -> str:
    asked = cluster.inbox.get(verdict.cause)
    if asked and isinstance(asked.request, f.VerdictRequested) and not asked.request.repaired:
        return "an operator returned it"
    if node.job:
        return "a job was still on it"
    return "its pool was at `max_quarantined`, or its rack would have had too few nodes for `max_slice`"
