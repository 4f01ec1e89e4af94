"""Where jobs' slices ran, and how long jobs took by how well they were placed."""

from collections import Counter, defaultdict
from copy import deepcopy
from typing import Literal, get_args

from msgspec import Struct

from rackward.adapters.emulated.memos import duration_of
from rackward.analysis.drift import splits_seen
from rackward.events.roles import Roles, role_at, slices_of
from rackward.state.cluster import Changes, Cluster
from rackward.state.records import Job

MAX_SAMPLE = 2000

Placed = Literal["whole", "split", "unsliced"]


class Sample:
    """Every value, or of more than `MAX_SAMPLE` every second, fourth and so on."""

    def __init__(self) -> None:
        self.count = 0
        self.values: list[float] = []
        self._stride = 1

    def add(self, value: float) -> None:
        if self.count % self._stride == 0:
            self.values.append(value)
        self.count += 1
        if len(self.values) > MAX_SAMPLE:
            self.values, self._stride = self.values[::2], self._stride * 2


class _Run(Struct):
    since: float
    roles: Roles = ()  # none, if no two of its ranks need share a rack
    seen: tuple[str | None, ...] = ()
    widest: dict[int, int] = {}  # by its first rank, the most racks that a split slice lay in


class Placements:
    """Goes by where the backend saw each job, so it also judges what Slurm or Kubernetes placed."""

    def __init__(self) -> None:
        self._slices: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self.run_times: dict[Placed, Sample] = {kind: Sample() for kind in get_args(Placed)}
        self.stretches: dict[Placed, Sample] = {kind: Sample() for kind in get_args(Placed)}
        self._runs: dict[str, _Run] = {}

    def touch(self, cluster: Cluster, changes: Changes) -> None:
        for job in cluster.in_order(changes.jobs & cluster.jobs.keys()):
            if job.phase == "ended":
                if run := self._runs.pop(job.id, None):
                    self._end(job, run, cluster.time)
            elif job.observed.nodes and job.phase != "submitted":
                run = self._runs.setdefault(job.id, _Run(cluster.time))
                run.roles = job.roles if job.spec.managed and job.slice > 1 else ()
                if job.observed.nodes != run.seen:
                    run.seen = job.observed.nodes
                    for split in splits_seen(cluster, job):
                        run.widest[split.rank] = max(run.widest.get(split.rank, 0), len(split.racks))

    def slices_so_far(self) -> dict[int, Counter[int]]:
        """By size, how many have lain in 1, 2 and 3 or more racks. Those that still run count too."""
        slices = deepcopy(self._slices)
        for run in self._runs.values():
            _count_slices(slices, run)
        return slices

    def _end(self, job: Job, run: _Run, now: float) -> None:
        _count_slices(self._slices, run)
        if job.outcome == "finished":
            placed: Placed = "unsliced" if not run.roles else "split" if run.widest else "whole"
            self.run_times[placed].add(now - run.since)
            if duration := duration_of(job.spec):
                self.stretches[placed].add((now - run.since) / duration)


def _count_slices(slices: defaultdict[int, Counter[int]], run: _Run) -> None:
    for ranks in slices_of(run.roles, len(run.seen)):
        if (size := role_at(run.roles, ranks.start)[1].slice) > 1:
            slices[size][min(run.widest.get(ranks.start, 1), 3)] += 1
