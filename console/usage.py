"""The use of the fleet: in all, by rack, and through time in a bounded number of even steps."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from rackward.analysis.measures.gauges import allocated_nodes, healthy_nodes, is_fragmented
from rackward.console.documents import Series
from rackward.state.cluster import Changes, Cluster
from rackward.state.views import job_state

MAX_POINTS = 512
_FIRST_STEP = 15 / 128  # which doubles to 15 s, 30 s, 1 min and so on


class Totals(NamedTuple):
    """Node-seconds since the log began, so that dropping a point loses none of them."""

    allocated: float = 0.0
    healthy: float = 0.0
    stranded: float = 0.0
    down: float = 0.0
    waiting: float = 0.0  # job-seconds

    def after(self, seconds: float, rates: "Totals") -> "Totals":
        return Totals(*[total + seconds * rate for total, rate in zip(self, rates, strict=True)])


class _Rack(NamedTuple):
    pool: str
    allocated: float
    idle: int
    healthy: int
    since: float
    fragmented: float  # its pool's seconds of fragmentation by then


class Usage:
    """Call `reach` before each fold and `touch` after it. Asking for figures does not move its clock."""

    def __init__(self) -> None:
        self._time: float | None = None
        self._totals, self._rates = Totals(), Totals()
        self._points: list[tuple[float, Totals]] = []
        self._step = _FIRST_STEP
        self._racks: dict[str, _Rack] = {}
        self._by_rack: dict[str, tuple[float, float]] = {}  # stranded and healthy, until each one's `since`
        self._allocated = 0.0
        self._fragmented: defaultdict[str, float] = defaultdict(float)
        self._fragmented_now: list[str] = []
        self._uncounted: set[str] = set()
        self._waiting: set[str] = set()
        self._stale = False

    def touch(self, cluster: Cluster, changes: Changes) -> None:
        if changes.routine:
            return
        self._stale = True
        self._uncounted |= changes.racks
        # Not the pools' queues, which a job leaves while a plan clears a rack for it.
        self._waiting -= changes.jobs
        known = filter(None, map(cluster.jobs.get, changes.jobs))
        self._waiting.update(job.id for job in known if job_state(job) == "queued")

    def reach(self, cluster: Cluster, now: float) -> None:
        """The cluster has been as it is since the last call."""
        if self._time is None:
            self._time, self._points = now, [(now, Totals())]
        if (span := now - self._time) > 0:
            self._count(cluster)
            self._points, self._step = self._points_until(now, self._points)
            for pool in self._fragmented_now:
                self._fragmented[pool] += span
            self._time, self._totals = now, self._totals.after(span, self._rates)

    def totals(self, cluster: Cluster, end: float) -> Totals:
        self._count(cluster)
        return self._totals.after(self._since(end), self._rates)

    def series(self, cluster: Cluster, end: float) -> Series:
        if self._time is None:
            return Series([], [], [], [], [], [])
        end = max(end, self._time)
        last = (end, self.totals(cluster, end))
        points = [*(each for each in self._points_until(end, list(self._points))[0] if each[0] < end), last]
        means = (
            [
                round((new[field] - old[field]) / (to - since), 3)
                for (since, old), (to, new) in pairwise(points)
            ]
            for field in range(len(Totals._fields))
        )
        return Series([at for at, _ in points], *means)

    def by_rack(self, cluster: Cluster, end: float) -> dict[str, tuple[float, float]]:
        """The stranded and the healthy node-seconds of each rack that the fleet has had."""
        self._count(cluster)
        return self._by_rack | {name: self._of_rack(name, self._since(end)) for name in self._racks}

    def _since(self, end: float) -> float:
        return 0.0 if self._time is None else max(end - self._time, 0.0)

    def _points_until(
        self, end: float, points: list[tuple[float, Totals]]
    ) -> tuple[list[tuple[float, Totals]], float]:
        start, step = points[0][0], self._step
        while end - start > step * MAX_POINTS:
            points, step = points[::2], step * 2
        while (at := start + len(points) * step) < end:
            points.append((at, self._totals.after(self._since(at), self._rates)))
        return points, step

    def _of_rack(self, name: str, later: float) -> tuple[float, float]:
        rack, (stranded, healthy) = self._racks[name], self._by_rack.get(name, (0.0, 0.0))
        fragmented = self._fragmented[rack.pool] + later * (rack.pool in self._fragmented_now)
        span = (self._time or 0.0) + later - rack.since
        return stranded + rack.idle * (fragmented - rack.fragmented), healthy + rack.healthy * span

    def _count(self, cluster: Cluster) -> None:
        if not self._stale:
            return
        for name in sorted(self._uncounted):
            if name in self._racks:
                self._by_rack[name] = self._of_rack(name, 0.0)
                self._allocated -= self._racks.pop(name).allocated
            if name in cluster.racks:
                pool, size, down = cluster.rack_counts[name]
                allocated, idle = allocated_nodes(cluster, name), len(cluster.rooms[pool].by_rack[name].free)
                self._allocated += allocated
                since = self._time or 0.0
                self._racks[name] = _Rack(pool, allocated, idle, size - down, since, self._fragmented[pool])
        self._uncounted, self._stale = set(), False
        self._fragmented_now = [pool for pool in cluster.pools if is_fragmented(cluster, pool)]
        self._rates = Totals(
            allocated=self._allocated,
            healthy=sum(healthy_nodes(cluster, pool) for pool in cluster.pools),
            stranded=sum(cluster.rooms[pool].free for pool in self._fragmented_now),
            down=sum(cluster.failed[pool] for pool in cluster.pools),
            waiting=len(self._waiting),
        )
