"""What each job of the log has been through. The state forgets ended jobs, and this does not."""

from collections import defaultdict
from itertools import pairwise
from sys import intern

from msgspec import Struct
from msgspec.structs import replace

from rackward.analysis.explain.explanation import alternatives_to, belongs_in_history, untold_change
from rackward.analysis.goodput.figures import JobGoodput
from rackward.analysis.selection import Subjects
from rackward.analysis.story import sentence_of
from rackward.console.documents import Happening, Stay
from rackward.events import facts as f
from rackward.events.commit import Entry, type_name
from rackward.events.groups import grouped
from rackward.state.cluster import Changes, Cluster
from rackward.state.records import Job
from rackward.state.views import JobState, job_state, nodes_of

MAX_HISTORY = 500
MAX_STEPS = 400

Places = tuple[tuple[str, tuple[str, ...]], ...]  # each rack, with the job's nodes there


class Curve:
    """Steps by time. Thinning keeps the ends of each unbroken run, as long as those are few enough."""

    __slots__ = ("_points",)

    def __init__(self) -> None:
        self._points: list[tuple[float, int, bool]] = []

    @property
    def points(self) -> list[tuple[float, int]]:
        return [(round(at, 3), step) for at, step, _ in self._points]

    def add(self, at: float, step: int, begins: bool = False) -> None:
        points = self._points
        if points and not begins and points[-1][1] == step:
            return
        points.append((max(at, points[-1][0]) if points else at, step, begins))
        if len(points) > MAX_STEPS:
            gap, kept = (points[-1][0] - points[0][0]) / (MAX_STEPS // 2), [points[0]]
            for point, following in pairwise(points[1:]):
                if point[2] or following[2] or point[0] - kept[-1][0] > gap:
                    kept.append(point)
            self._points = [*(kept if len(kept) < 0.9 * MAX_STEPS else kept[::2]), points[-1]]


class Turn(Struct, frozen=True, gc=False):
    """A job's state and nodes, from one commit until its next turn."""

    seq: int
    at: float
    state: JobState
    places: Places


class JobRecord(Struct, eq=False):
    job: Job
    turns: list[Turn] = []
    history: list[Happening] = []  # the latest
    happenings: int = 0
    steps: Curve | None = None
    checkpoints: Curve | None = None
    goodput: JobGoodput | None = None  # once it is final
    ended_at: float | None = None
    nodes: tuple[str | None, ...] = ()
    stays: dict[str, Stay] = {}  # by the nodes that it is on

    def tell(self, happening: Happening) -> None:
        self.history.append(happening)
        self.happenings += 1
        del self.history[:-MAX_HISTORY]


class JobRecords:
    """Call `before` and `after` around the fold of each entry of the whole log."""

    def __init__(self) -> None:
        self.by_id: dict[str, JobRecord] = {}  # in order of arrival
        self.by_name: defaultdict[str, list[JobRecord]] = defaultdict(list)
        self.stays: defaultdict[str, list[Stay]] = defaultdict(list)  # by node
        self._told: list[tuple[set[str], Happening]] = []

    def find(self, name: str) -> JobRecord | None:
        """By id, or else as `explain` does: the oldest live job of the name, or the one that ended last."""
        if name in self.by_id:
            return self.by_id[name]
        own = self.by_name.get(name, [])
        live = next((each for each in own if each.ended_at is None), None)
        return live or max(reversed(own), key=lambda each: each.ended_at or 0.0, default=None)

    def keep_goodput(self, figures: JobGoodput) -> None:
        self.by_id[figures.id].goodput = figures

    def before(self, cluster: Cluster, entry: Entry) -> None:
        for index, event in enumerate(entry.commit.events):
            if not belongs_in_history(event):
                continue
            about = Subjects(cluster)
            about.add(event)
            if jobs := {event.job} if isinstance(event, f.JobSubmitted) else about.jobs:
                text, lost = sentence_of(entry, index, cluster), map(intern, alternatives_to(cluster, event))
                self._told.append((jobs, Happening(entry.seq, entry.at, type_name(event), text, tuple(lost))))

    def after(self, cluster: Cluster, entry: Entry, changes: Changes) -> None:
        changed = cluster.in_order(changes.jobs & cluster.jobs.keys()) if changes.jobs else ()
        for job in changed:
            if job.id not in self.by_id:
                self.by_id[job.id] = JobRecord(job)
                self.by_name[job.name].append(self.by_id[job.id])
        for jobs, happening in self._told:
            for record in filter(None, map(self.by_id.get, jobs)):
                record.tell(happening)
        self._told.clear()
        for job in changed:
            self._follow(cluster, entry, job, changes.fleet)
        for event in () if entry.problem else entry.commit.events:
            if type(event) is f.ProgressSeen and event.job in self.by_id:
                _add_steps(self.by_id[event.job], event, entry.at)

    def _follow(self, cluster: Cluster, entry: Entry, job: Job, racks_changed: bool) -> None:
        record = self.by_id[job.id]
        record.job, state, nodes = job, job_state(job), tuple(nodes_of(job))
        last = record.turns[-1] if record.turns else None
        if text := untold_change(cluster, entry, job, last.state if last else ""):
            record.tell(Happening(entry.seq, entry.at, state, text, ()))
        places = last.places if last else ()
        if nodes != record.nodes or racks_changed:
            racks = grouped((cluster.nodes[name].rack, name) for name in nodes if name)
            places = tuple((rack, tuple(own)) for rack, own in racks.items())
            self._move(record, nodes, entry)
        if last is None or (last.state, last.places) != (state, places):
            record.turns.append(Turn(entry.seq, entry.at, state, places))
        if job.phase != "ended":
            record.ended_at = None
        elif record.ended_at is None:
            record.ended_at = entry.at

    def _move(self, record: JobRecord, nodes: tuple[str | None, ...], entry: Entry) -> None:
        """Nodes that a job gets together, and leaves together, share one stay."""
        begun = Stay(record.job.id, record.job.name, entry.seq, entry.at, None)
        before, record.nodes = record.stays, nodes
        record.stays = {name: before.get(name, begun) for name in nodes if name}
        for name in record.stays.keys() - before.keys():
            self.stays[name].append(begun)
        ended: dict[int, Stay] = {}
        for name in before.keys() - record.stays.keys():
            own, stay = self.stays[name], before[name]
            if stay.seq not in ended:
                ended[stay.seq] = replace(stay, until=entry.at)
            position = len(own) - 1
            while own[position] is not stay:
                position -= 1
            own[position] = ended[stay.seq]


def _add_steps(record: JobRecord, seen: f.ProgressSeen, now: float) -> None:
    steps = record.steps = record.steps or Curve()
    if seen.first:
        steps.add(now - seen.first.ago, seen.first.step, begins=True)
    steps.add(now - seen.last.ago, seen.last.step)
    if seen.saved:
        record.checkpoints = record.checkpoints or Curve()
        record.checkpoints.add(now - seen.saved.ago, seen.saved.step)
