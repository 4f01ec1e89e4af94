"""Each event's place in a trace, worked out from the log, so that every process has the same answer."""

import re
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Commit, Entry, Event
from rackward.state.cluster import Changes, Cluster
from rackward.state.views import job_state

REMEMBERED = 50_000  # events, and as many jobs whose intent is not carried out yet
_KEPT_EVENTS = 16  # of one step, to describe it

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}")


@dataclass(slots=True, eq=False)
class Step:
    """The events of one commit that belong to one trace. It becomes one span."""

    trace_id: int
    span_id: int
    by: str
    seq: int = 0
    stamp: float = 0.0  # by the server's clock, which `--speed` does not move
    events: list[Event] = field(default_factory=list)
    # A fact that starts a trace may come from a process with no telemetry, such as an agent. So its
    # span is owed until a decision names it, and the writer of that decision sends it.
    owed: bool = False


class Lineage:
    def __init__(self) -> None:
        self._by_ref: OrderedDict[str, Step] = OrderedDict()
        self._intents: OrderedDict[str, Step] = OrderedDict()

    def intent_of(self, job: str) -> Step | None:
        """The decision that the backend has yet to carry out for the job."""
        return self._intents.get(job)

    def first_step(self, commit: Commit) -> Step:
        """Of a decision that is about to be written."""
        return _step(commit, self._parent(commit.events[0]), "")

    def add(self, cluster: Cluster, entry: Entry, changes: Changes) -> dict[Step, Step | None]:
        """The steps of a commit that was just folded, each with its parent."""
        commit = entry.commit
        steps: dict[tuple[int, str], Step] = {}
        parents: dict[Step, Step | None] = {}
        placed: list[tuple[Event, Step]] = []
        stated = _TRACEPARENT.fullmatch(commit.trace)
        for index, event in enumerate(commit.events):
            parent = self._parent(event)
            # Two faults that are reported together are two traces. A listing of the fleet is one.
            alone = not (parent or entry.decision or stated or isinstance(event, f.NodeSeen | f.PlaceSeen))
            key = (parent.trace_id if parent else 0, str(index) if alone else "")
            if (step := steps.get(key)) is None:
                step = steps[key] = _step(commit, parent, key[1])
                step.seq, step.stamp = entry.seq, entry.at - cluster.ledger.offset
                # The writer's ids are kept: it may remember a cause that this process has not read.
                if stated and (index == 0 if entry.decision else parent is None):
                    step.trace_id, step.span_id = int(stated[1], 16), int(stated[2], 16)
                else:
                    step.owed = parent is None and not entry.decision
                parents[step] = parent
            if len(step.events) < _KEPT_EVENTS:
                step.events.append(event)
            _remember(self._by_ref, f"{entry.seq}.{index}", step)
            if isinstance(event, d.ValidationOrdered):
                _remember(self._by_ref, f"test {event.test}", step)
            placed.append((event, step))
        if entry.decision:
            self._note_intents(cluster, placed)
        for name in changes.jobs:
            job = cluster.jobs.get(name)
            if job is None or (job.settled and (job.phase == "ended" or job_state(job) == "running")):
                self._intents.pop(name, None)
        return parents

    def _parent(self, event: Event) -> Step | None:
        if isinstance(event, f.JobReport | f.ActionRefused):
            return self._intents.get(event.job)
        if isinstance(event, f.RemedyStarted | f.RemedyFinished):
            return self._by_ref.get(event.order)
        if isinstance(event, f.ValidationFinished):
            return self._by_ref.get(f"test {event.test}")
        if not isinstance(event, d.BaseDecision):
            return None
        # A restart names the crash, which may have been reported before the fault that it belongs to.
        repair = self._intents.get(event.job) if isinstance(event, d.JobRestarted) else None
        return repair or self._by_ref.get(event.cause)

    def _note_intents(self, cluster: Cluster, placed: list[tuple[Event, Step]]) -> None:
        for event, step in placed:
            if isinstance(event, d.NodeFailed):
                names = cluster.nodes[event.node].jobs or tuple(cluster.nodes[event.node].occupants)
            else:
                names = (getattr(event, "job", ""),)
            for name in names:
                if (job := cluster.jobs.get(name)) is not None and not job.settled:
                    _remember(self._intents, name, step)


def _step(commit: Commit, parent: Step | None, part: str) -> Step:
    digest = blake2b(f"{commit.id} {part} {parent and parent.trace_id}".encode(), digest_size=24).digest()
    trace_id = parent.trace_id if parent else int.from_bytes(digest[:16])
    return Step(trace_id, int.from_bytes(digest[16:]), commit.by)


def _remember(known: OrderedDict[str, Step], key: str, value: Step) -> None:
    known[key] = value
    if len(known) > REMEMBERED:
        known.popitem(last=False)
