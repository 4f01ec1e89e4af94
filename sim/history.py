"""Turns a recorded log into a scenario, and measures what happened in it as a simulation is measured."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from rackward.adapters.emulated.physics import Physics
from rackward.analysis.goodput.account import Goodput
from rackward.analysis.measures.log_measures import Measures
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event
from rackward.files.topology import Topology
from rackward.sim.recorded_jobs import RecordedJobs
from rackward.sim.simulation import Scenario, Summary, summarise
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold.entries import fold
from rackward.state.records import Node

_CORDON = "recorded:cordon"


@dataclass(frozen=True)
class History:
    scenario: Scenario
    recorded: Summary
    assumed: Counter[str]  # by the codes of `assumptions`


class HistoryReader:
    """Fold the log through `apply`, then call `finish`. With `until`, only that many seconds count."""

    def __init__(self, physics: Physics, until: float | None = None) -> None:
        self._physics, self._until = physics, until
        self._measures, self._assumed = Measures(partial_jobs=False), Counter[str]()
        self._jobs = RecordedJobs(physics, self._assumed)
        self._goodput = Goodput(kept=0)
        self._origin: float | None = None
        self._now = 0.0
        self._topology: Topology | None = None
        self._steps: list[tuple[float, f.Fact]] = []
        self._states: dict[str, str] = {}
        self._racks: dict[str, str] = {}
        self._history: History | None = None

    def apply(self, cluster: Cluster, entry: Entry) -> Changes:
        if entry.seq != cluster.seq + 1:
            return fold(cluster, entry)  # which refuses it, before the missing time is measured
        self._origin = entry.at if self._origin is None else self._origin
        now = max(round(entry.at - self._origin, 6), self._now)
        if self._until is not None and now > self._until:
            self._now = self._until
            self._history = self.finish(cluster)
            return fold(cluster, entry)
        early, had_policy = cluster.ledger.source is None, cluster.ledger.settings
        self._now = now
        for stall, since in _stalls_that_end_badly(cluster, entry):
            self._follow_hang(stall, max(round(since - self._origin, 6), 0.0))
        overruled = _returned_by_operator(cluster, entry)
        changes = self._measures.apply(cluster, entry)
        self._goodput.after(cluster, entry)
        touched = set(changes.jobs)
        for event in entry.commit.events if entry.decision else ():
            if isinstance(event, d.Verdict | d.NodeRacked | d.NodeRemoved):
                touched.update(cluster.nodes[event.node].occupants)
                self._follow_node(cluster.nodes[event.node], event.node in overruled)
            elif isinstance(event, d.PolicySet):
                self._assumed["policy_changes"] += had_policy not in (None, event.settings)
            else:
                self._follow_decision(event, self._origin)
        if self._topology is None and cluster.racks and cluster.ledger.source and not cluster.unracked:
            self._take_fleet(cluster)
        for job in cluster.in_order(touched & cluster.jobs.keys()):
            self._jobs.follow(cluster, job, now, early)
        return changes

    def finish(self, cluster: Cluster) -> History | None:
        """None if the log never gets as far as a fleet."""
        if self._history is not None or self._topology is None or self._origin is None:
            return self._history
        end, measures = self._now, self._measures
        measures.finish(cluster, last := max(self._origin + end, cluster.time))
        causes = self._goodput.total(last).both
        demand = self._jobs.demand(end)
        measures.turnaround -= demand.turnaround_left_out
        recorded = replace(
            summarise("recorded", cluster, measures, end, demand.useful, causes), jobs=demand.counts
        )
        # Stable, so at one instant faults come before submissions, as they do from files.
        demand.replay.steps = sorted([*self._steps, *demand.replay.steps], key=lambda step: step[0])
        scenario = Scenario(
            self._topology,
            (),
            settings=cluster.settings,
            physics=self._physics,
            until=end,
            needed_slices=demand.needed_slices,
            replay=demand.replay,
        )
        return History(scenario, recorded, self._assumed)

    def _take_fleet(self, cluster: Cluster) -> None:
        racks = cluster.racks.values()
        switches = {rack.name: rack.switch for rack in racks if rack.switch}
        self._topology = Topology({rack.name: tuple(rack.nodes) for rack in racks}, switches)
        self._racks = {node: rack.name for rack in racks for node in rack.nodes}
        for name in self._racks:
            self._follow_node(cluster.nodes[name])

    def _follow_decision(self, event: Event, origin: float) -> None:
        if isinstance(event, d.MaintenanceSet):
            self._assumed["windows"] += 1
            self._step(f.MaintenanceRequested(event.rack, max(round(event.opens - origin, 6), 0.0)))
        elif isinstance(event, d.MaintenanceEnded):
            self._step(f.RackResumeRequested(event.rack))
        elif isinstance(event, d.JobRejected) and event.reason.code == "name_in_use":
            self._jobs.leave_out(event.job)
        elif isinstance(event, d.Paused | d.SilenceNoticed):
            self._assumed["pauses"] += 1

    def _follow_hang(self, stall: f.JobStalled, since: float) -> None:
        if self._jobs.hung(stall.job, since):
            self._assumed["hangs"] += 1
            self._steps.append((since, stall))

    def _follow_node(self, node: Node, overruled: bool = False) -> None:
        name = node.name
        if self._topology is None or not (node.rack or name in self._racks):
            return
        if node.rack and node.rack != self._racks.get(name):
            self._racks[name] = node.rack
            self._assumed["nodes_came"] += 1
            self._step(f.NodeSeen(name, node.rack, node.switch))
        was, state = self._states.get(name, ""), _outage(node)
        if state == was:
            return
        self._states[name] = state
        if state:
            self._assumed[state] += 1
        down = state in ("faults", "nodes_went")
        if was == "cordons":
            self._step(f.SignalCleared(name, _CORDON))
        elif was and not down and (overruled or was != "quarantines"):
            self._step(f.VerdictRequested(name, "return", repaired=not overruled))
        if state == "cordons":
            self._step(f.SignalRaised(name, _CORDON, "cordon"))
        elif state not in ("", "quarantines"):  # each policy decides on its own quarantines
            self._step(f.VerdictRequested(name, "fail" if down else "drain"))

    def _step(self, fact: f.Fact) -> None:
        self._steps.append((self._now, fact))


def _stalls_that_end_badly(cluster: Cluster, entry: Entry) -> Iterator[tuple[f.JobStalled, float]]:
    """Those that `entry` shows to be hangs, with their starts. One on a failed node is that node's fault."""
    said: dict[str, tuple[f.JobStalled, float]] = {}  # in this entry, so the state does not have it yet
    for event in entry.commit.events:
        if not isinstance(event, d.JobHung | f.JobStalled | f.JobStopped | f.JobExited):
            continue
        job = cluster.jobs.get(event.job)
        if job is None or job.lost:
            continue
        known = job.training.stall
        stall = (known.report, known.since) if known else said.get(job.id)
        if isinstance(event, f.JobStalled):
            said[job.id] = event, entry.at - event.ago
            if event.mended:
                yield said[job.id]
        elif isinstance(event, d.JobHung):
            if stall and not event.by_launcher:
                yield stall
        elif stall and stall[0].passed and getattr(event, "outcome", "") != "finished":
            yield stall  # nobody acted, as in observe mode


def _returned_by_operator(cluster: Cluster, entry: Entry) -> set[str]:
    """The nodes whose verdict in `entry` answers a `node return`, which overrules a quarantine."""
    verdicts = (event for event in entry.commit.events if isinstance(event, d.Verdict))
    asked = (cluster.inbox[event.cause].request for event in verdicts if event.cause in cluster.inbox)
    return {
        request.node
        for request in asked
        if isinstance(request, f.VerdictRequested) and request.verdict == "return" and not request.repaired
    }


def _outage(node: Node) -> str:
    """What keeps the node from taking work, as the code of its assumption."""
    if not node.rack:
        return "nodes_went"
    if node.health == "failed":
        return "faults"
    if node.quarantined:
        return "quarantines"
    if node.evict:
        return "drains"
    return "" if node.health == "healthy" else "cordons"
