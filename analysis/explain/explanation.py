"""Why one job, node or rack is as it is: what happened to it, from the log, and how it stands."""

from collections import deque
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from rackward.analysis.explain import outlook
from rackward.analysis.explain.alternatives import sentence_for
from rackward.analysis.explain.wait_reasons import Waiting
from rackward.analysis.horizon import Horizon
from rackward.analysis.selection import Subjects
from rackward.analysis.story import is_routine, sentence_of
from rackward.analysis.text import called
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event, type_name
from rackward.events.times import format_time
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from rackward.state.records import Job
from rackward.state.views import host_name, job_state

Kind = Literal["job", "node", "rack"]
KINDS: tuple[Kind, ...] = ("job", "node", "rack")

_KEPT = 10_000


class Link(Struct, frozen=True):
    ref: str
    at: str
    type: str
    text: str
    cause: str  # the `ref` of the event that led to it
    alternatives: list[str]


class Explanation(Struct, frozen=True):
    name: str
    kind: Kind
    seq: int
    at: str
    state: str
    summary: str
    blocked_by: str | None
    history: list[Link]
    earlier: int  # events left out of `history`
    would_change: list[str]
    history_after: Horizon | None  # `history` and `earlier` know nothing up to here


class Explainer:
    """Fold the log through `apply`. Only at its end is it known what kind of thing has the name.

    `start` is the state before the first entry. A job that had ended by then is not found.
    """

    def __init__(self, name: str, start: Cluster) -> None:
        self._name = name
        self._horizon = Horizon(start.seq, format_time(start.time)) if start.seq else None
        self._links: dict[Kind, deque[Link]] = {kind: deque(maxlen=_KEPT) for kind in KINDS}
        self._counts = dict.fromkeys(KINDS, 0)
        self._inherited = {job.id: job for job in start.jobs.values() if name in (job.id, job.name)}
        live = (job for job in self._inherited.values() if job.phase != "ended")
        # The state forgets ended jobs, and this does not.
        self._job: Job | None = min(live, key=lambda job: (job.exit is not None, job.order), default=None)
        self._id = self._job.id if self._job else ""
        self._state = job_state(self._job) if self._job else ""

    def apply(self, cluster: Cluster, entry: Entry) -> None:
        for index, event in enumerate(entry.commit.events):
            if isinstance(event, f.JobSubmitted) and self._is_successor(event):
                self._id, self._job, self._counts["job"] = event.job, None, 0
                self._links["job"].clear()
            for kind in self._kinds(cluster, event) if _belongs_in_history(event) else ():
                cause = event.cause if isinstance(event, d.BaseDecision) else ""
                lost = event.alternatives if isinstance(event, d.Choice) else ()
                others = [sentence_for(each, host_name(cluster)) for each in lost]
                ref, text = f"{entry.seq}.{index}", sentence_of(entry, index, cluster)
                self._add(kind, Link(ref, format_time(entry.at), type_name(event), text, cause, others))
        fold(cluster, entry)
        self._job = cluster.jobs.get(self._id, self._job)
        if self._job is not None and self._id in cluster.changes.jobs:
            before, self._state = self._state, job_state(self._job)
            if text := _change(cluster, entry, self._job, before):
                self._add("job", Link(str(entry.seq), format_time(entry.at), self._state, text, "", []))

    def _add(self, kind: Kind, link: Link) -> None:
        self._links[kind].append(link)
        self._counts[kind] += 1

    def _is_successor(self, event: f.JobSubmitted) -> bool:
        """Whether a new job takes over the name. It does not while the last of that name is live."""
        in_use = self._job is not None and self._job.phase != "ended" and self._job.exit is None
        return self._name in (event.job, event.spec.name) and event.job != self._id and not in_use

    def _kinds(self, cluster: Cluster, event: Event) -> list[Kind]:
        about = Subjects(cluster)
        about.add(event)
        found = {"job": self._id in about.jobs and bool(self._id), "node": self._name in about.nodes}
        found["rack"] = self._name in cluster.racks and self._name in about.every_rack()
        return [kind for kind in KINDS if found[kind]]

    def kinds(self, cluster: Cluster) -> list[Kind]:
        found = (self._job, cluster.nodes.get(self._name), cluster.racks.get(self._name))
        return [kind for kind, one in zip(KINDS, found, strict=True) if one is not None]

    def explain(self, cluster: Cluster, kind: Kind, now: float, most: int | None) -> Explanation:
        """Of a node or a rack it gives the `most` latest events, and of a job all."""
        if kind == "job" and self._job is not None:
            current = outlook.of_job(cluster, self._job, now)
        elif kind == "node":
            current = outlook.of_node(cluster, cluster.nodes[self._name], now)
        else:
            current = outlook.of_rack(cluster, cluster.racks[self._name])
        links = list(self._links[kind])
        if most is not None and kind != "job":
            links = links[-most:]
        head, earlier = (self._name, kind, cluster.seq, format_time(now)), self._counts[kind] - len(links)
        horizon = None if kind == "job" and self._id not in self._inherited else self._horizon
        return Explanation(*head, **asdict(current), history=links, earlier=earlier, history_after=horizon)


def _change(cluster: Cluster, entry: Entry, job: Job, before: str) -> str:
    """A change of the job's state that came from routine reports, which its history leaves out."""
    if (state := job_state(job)) == before:
        return ""
    if state == "running":
        return f"{called(job.id)} runs"
    untold = (
        before in ("running", "stalled")
        and state != "stalled"
        and not entry.decision
        and not job.observed.outcome
    )
    return f"{called(job.id)} is {state}: {Waiting(cluster).reason(job)}" if untold else ""


def _belongs_in_history(event: Event) -> bool:
    return not is_routine(event) or isinstance(event, f.JobSubmitted | f.Request | f.JobExited)
