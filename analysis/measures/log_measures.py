"""What a log says about a policy: use of the fleet, waits, recoveries and stops."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil

from msgspec import Struct

from rackward.analysis.measures.allocations import Allocations, allocated_to
from rackward.analysis.measures.gauges import healthy_nodes, stranded_nodes
from rackward.analysis.measures.stops import Stops
from rackward.events import decisions as d
from rackward.events.commit import Entry, Event
from rackward.events.groups import grouped
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold.entries import fold
from rackward.state.records import Job
from rackward.state.views import split_slices


class Spread(Struct, frozen=True):
    """Of some durations, in seconds. One that is still running counts as far as it has got."""

    count: int
    unfinished: int
    median: float | None
    p95: float | None
    longest: float | None


def spread(finished: Sequence[float], unfinished: Sequence[float] = ()) -> Spread:
    ordered = sorted([*finished, *unfinished])

    def rank(share: float) -> float | None:
        return round(ordered[ceil(share * len(ordered)) - 1], 3) if ordered else None

    return Spread(len(ordered), len(unfinished), rank(0.5), rank(0.95), rank(1))


class Measures:
    """Fold the log through `apply`, then call `finish`. Amounts are node-seconds.

    Of a log that has no end, `take_waits` and `take_recoveries` hand each duration over once instead.
    """

    def __init__(self, keep_allocations: bool = False, partial_jobs: bool = True) -> None:
        """Without `partial_jobs`, those take up nodes, and have no waits or turnaround."""
        self._partial_jobs = partial_jobs
        self.allocations = Allocations(keep_allocations)
        self.allocated = self.healthy = self.stranded = 0.0
        self.turnaround = 0.0  # from each job's submission to its end, times its nodes
        self.splits, self.stops = 0, Stops()
        self.waits: dict[int, Spread] = {}
        self.recovery = spread(())
        self._time: float | None = None
        self._changed: set[str] = set()
        self._admitted: set[str] = set()
        self._waiting: dict[str, tuple[int, float]] = {}
        self._waited: defaultdict[int, list[float]] = defaultdict(list)
        self._broken: dict[str, float] = {}
        self._recovered: list[float] = []

    def take_up(self, cluster: Cluster) -> None:
        """Starts in the middle of a log, with the waits and repairs that are under way in `cluster`."""
        self._time, self._changed = cluster.time, set(cluster.jobs)
        for job in cluster.jobs.values():
            if job.phase == "queued" and not job.intent.generation:
                self._waiting[job.id] = (job.slice, job.submitted_at)
            elif job.lost:
                self._broken[job.id] = min(loss.at for loss in job.lost.values())
            elif job.placement.unconfirmed and job.placement.fault_at is not None:
                self._broken[job.id] = job.placement.fault_at

    def apply(self, cluster: Cluster, entry: Entry) -> Changes:
        self.pass_time(cluster, entry.at)
        for event in entry.commit.events:
            for job in cluster.nodes[event.node].jobs if isinstance(event, d.NodeFailed) else ():
                self._broken.setdefault(job, entry.at)
        if entry.decision:
            self.stops.before(cluster, entry)
        changes = fold(cluster, entry)
        self._changed |= changes.jobs
        for event in entry.commit.events if entry.decision else ():
            self._follow(cluster, event, entry.at)
        for name in self._waiting.keys() & changes.jobs:
            # No decision marks the start of a foreign job.
            if not cluster.jobs[name].spec.managed and cluster.jobs[name].observed.nodes:
                self._end_wait(name, entry.at)
        return changes

    def finish(self, cluster: Cluster, end: float) -> None:
        self.pass_time(cluster, end)
        live = [job for job in cluster.jobs.values() if job.phase != "ended" and self.counts(job)]
        self.turnaround += sum(job.full_size * (end - job.submitted_at) for job in live)
        self.waits = self.waits_until(end)
        self.recovery = spread(self._recovered, [end - since for since in self._broken.values()])

    def waits_until(self, end: float) -> dict[int, Spread]:
        """By slice. The fold may go on after this."""
        left = grouped((size, end - since) for size, since in self._waiting.values())
        sizes = sorted({*self._waited, *left})
        return {size: spread(self._waited.get(size, ()), left.get(size, ())) for size in sizes}

    def take_waits(self) -> list[tuple[int, float]]:
        """Each with its job's slice."""
        waits = [(size, wait) for size, waits in self._waited.items() for wait in waits]
        self._waited.clear()
        return waits

    def take_recoveries(self) -> list[float]:
        recoveries, self._recovered = self._recovered, []
        return recoveries

    def oldest_waits(self) -> dict[int, float]:
        """By slice, since when a job has waited for its first start."""
        oldest: dict[int, float] = {}
        for size, since in self._waiting.values():
            oldest[size] = min(since, oldest.get(size, since))
        return oldest

    def counts(self, job: Job) -> bool:
        return self._partial_jobs or not job.spec.partial

    def _follow(self, cluster: Cluster, event: Event, now: float) -> None:
        match event:
            case d.JobAdmitted() if event.job not in self._admitted:  # new rules can admit a job again
                self._admitted.add(event.job)
                if self.counts(job := cluster.jobs[event.job]):
                    self._waiting[job.id] = (job.slice, job.submitted_at)
            case d.JobAdopted() if event.reason.code == "ran_on":
                self._broken.pop(event.job, None)  # there was nothing to recover from
            case d.JobPlaced() | d.JobAdopted():
                self.splits += len(split_slices(cluster, cluster.jobs[event.job]))
                self._end_wait(event.job, now)
            case d.JobEnded() | d.JobRejected():
                self._waiting.pop(event.job, None)
                self._admitted.discard(event.job)
                if isinstance(event, d.JobEnded) and self.counts(job := cluster.jobs[event.job]):
                    self.turnaround += job.full_size * (now - job.submitted_at)
            case d.Verdict():
                self._changed.update(cluster.nodes[event.node].occupants)

    def _end_wait(self, job: str, now: float) -> None:
        if job in self._waiting:
            size, since = self._waiting.pop(job)
            self._waited[size].append(now - since)

    def pass_time(self, cluster: Cluster, now: float) -> None:
        """The state has been as it is since the last commit."""
        since, self._time = self._time, now
        if since is None or now <= since:
            return
        for name in sorted(self._changed):
            self.allocations.update(cluster, name, since)
            job = cluster.jobs.get(name)
            if name in self._broken and (job is None or job.phase == "ended"):
                del self._broken[name]
            elif name in self._broken and job and _runs_again(cluster, job):
                self._recovered.append(since - self._broken.pop(name))
        self._changed = set()
        span = now - since
        self.allocated += span * self.allocations.nodes_in_use
        for pool in cluster.pools:
            self.healthy += span * healthy_nodes(cluster, pool)
            self.stranded += span * stranded_nodes(cluster, pool)


def _runs_again(cluster: Cluster, job: Job) -> bool:
    """A decision that gives it every node is not enough: the host must have carried it out."""
    seen = job.settled and job.observed.whole and job.exit is None and job.terms.not_running != "starting"
    return job.phase == "placed" and seen and all(allocated_to(cluster, job))
