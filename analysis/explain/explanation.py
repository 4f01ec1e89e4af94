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


class _Story:
    """The latest events of one node, rack or job."""

    def __init__(self, job: Job | None = None) -> None:
        self.links: deque[Link] = deque(maxlen=_KEPT)
        self.count = 0
        self.job = job  # the state forgets ended jobs, and this does not
        self.state = job_state(job) if job else ""
        self.ended_seq = 0

    def add(self, link: Link) -> None:
        self.links.append(link)
        self.count += 1


class Explainer:
    """Fold the log through `apply`. Only at its end is it known what kind of thing has the name.

    `start` is the state before the first entry. A job that had ended by then is not found.
    """

    def __init__(self, name: str, start: Cluster) -> None:
        self._name = name
        self._horizon = Horizon(start.seq, format_time(start.time)) if start.seq else None
        self._node, self._rack = _Story(), _Story()
        self._inherited = {job.id: job for job in start.jobs.values() if name in (job.id, job.name)}
        # Several, since a job can be submitted before the last of its name is known to have ended.
        self._jobs = {job.id: _Story(job) for job in self._inherited.values() if job.phase != "ended"}

    def apply(self, cluster: Cluster, entry: Entry) -> None:
        for index, event in enumerate(entry.commit.events):
            if isinstance(event, f.JobSubmitted) and self._name in (event.job, event.spec.name):
                live = {job: story for job, story in self._jobs.items() if not story.ended_seq}
                self._jobs = self._jobs if event.job in self._jobs else live | {event.job: _Story()}
            for story in self._stories(cluster, event) if belongs_in_history(event) else ():
                cause = event.cause if isinstance(event, d.BaseDecision) else ""
                others = alternatives_to(cluster, event)
                ref, text = f"{entry.seq}.{index}", sentence_of(entry, index, cluster)
                story.add(Link(ref, format_time(entry.at), type_name(event), text, cause, others))
        fold(cluster, entry)
        for name, story in self._jobs.items():
            job = story.job = cluster.jobs.get(name, story.job)
            if job is not None and name in cluster.changes.jobs:
                before, story.state = story.state, job_state(job)
                story.ended_seq = story.ended_seq or (entry.seq if job.phase == "ended" else 0)
                if text := untold_change(cluster, entry, job, before):
                    story.add(Link(str(entry.seq), format_time(entry.at), story.state, text, "", []))

    def _stories(self, cluster: Cluster, event: Event) -> list[_Story]:
        about = Subjects(cluster)
        about.add(event)
        in_rack = self._name in cluster.racks and self._name in about.every_rack()
        jobs = [story for job, story in self._jobs.items() if job in about.jobs]
        return jobs + [self._node] * (self._name in about.nodes) + [self._rack] * in_rack

    @property
    def _job(self) -> _Story | None:
        """The oldest live job of the name, or else the one that ended last."""
        ranked = [
            ((bool(story.ended_seq), -story.ended_seq, job.exit is not None, job.order), story)
            for story in self._jobs.values()
            if (job := story.job)
        ]
        return min(ranked, key=lambda each: each[0])[1] if ranked else None

    def kinds(self, cluster: Cluster) -> list[Kind]:
        found = (self._job, cluster.nodes.get(self._name), cluster.racks.get(self._name))
        return [kind for kind, one in zip(KINDS, found, strict=True) if one is not None]

    def explain(self, cluster: Cluster, kind: Kind, now: float, most: int | None) -> Explanation:
        """Of a node or a rack it gives the `most` latest events, and of a job all."""
        horizon = self._horizon
        if kind == "job" and (story := self._job) and story.job:
            current, most = outlook.of_job(cluster, story.job, now), None
            horizon = horizon if story.job.id in self._inherited else None
        elif kind == "node":
            story, current = self._node, outlook.of_node(cluster, cluster.nodes[self._name], now)
        else:
            story, current = self._rack, outlook.of_rack(cluster, cluster.racks[self._name])
        links = list(story.links)[-most if most else 0 :]
        head, earlier = (self._name, kind, cluster.seq, format_time(now)), story.count - len(links)
        return Explanation(*head, **asdict(current), history=links, earlier=earlier, history_after=horizon)


def alternatives_to(cluster: Cluster, event: Event) -> list[str]:
    lost = event.alternatives if isinstance(event, d.Choice) else ()
    return [sentence_for(each, host_name(cluster)) for each in lost]


def untold_change(cluster: Cluster, entry: Entry, job: Job, before: str) -> str:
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


def belongs_in_history(event: Event) -> bool:
    return not is_routine(event) or isinstance(event, f.JobSubmitted | f.Request | f.JobExited)
