"""Reads a log, one entry at a time, for where the time of each job went."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rackward.analysis.drift import splits_seen
from rackward.analysis.goodput.figures import JobGoodput, Total, sum_of
from rackward.analysis.goodput.gap import Condition
from rackward.analysis.goodput.job_account import Interruption, JobAccount, Layout
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event
from rackward.state.cluster import Cluster
from rackward.state.fold.jobs import KEPT_JOBS
from rackward.state.fold.plans import HOUR
from rackward.state.hangs import stopped_for_hang
from rackward.state.records import Job
from rackward.state.views import job_state

# A job that is first seen to stop longer than this after a fault was running meanwhile, and not hung.
LONGEST_HANG = HOUR
_LAST_REPORT = 120.0  # a watcher's last report may come this long after the job's end
_NOTED = frozenset((f.ProgressSeen, f.JobStalled, f.WatchEnded, d.JobHung, d.NodeFailed))


class Owner(NamedTuple):
    pool: str
    user: str
    account: str


class _Tracked:
    """A job's account, and what was last seen of it in the state."""

    __slots__ = ("account", "condition", "failed", "laid_out", "left_at", "nodes", "restarts")

    def __init__(self, account: JobAccount, condition: Condition) -> None:
        self.account, self.condition = account, condition
        self.nodes = account.job.observed.nodes
        self.laid_out: tuple[str | None, ...] = ()
        self.restarts = condition == "starting"  # its ranks will have started afresh when it next runs
        self.left_at: float | None = None  # when it stopped, if it was not told to
        self.failed: tuple[str, float] | None = None  # a node that has failed under it, and since when


class Goodput:
    """Call `after` when each entry has been folded. Memory grows with live jobs and owners, not with time."""

    def __init__(
        self,
        start: Cluster | None = None,
        kept: int | None = KEPT_JOBS,
        wanted: Callable[[str], bool] = lambda job: True,
    ) -> None:
        """`start` is the state before the first entry. Of the `wanted` jobs that end, `kept` are listed."""
        self.on_interruption: Callable[[str, Interruption], None] = lambda job, interruption: None
        self.on_end: Callable[[JobGoodput], None] = lambda figures: None
        self._wanted = wanted
        self._live: dict[str, _Tracked] = {}
        self._ending: deque[tuple[float, str]] = deque()
        self._ended: deque[JobGoodput] = deque(maxlen=kept)
        self.ended_totals: defaultdict[Owner, Total] = defaultdict(Total)
        for job in start.jobs.values() if start else ():
            if start and job.run.started_at and (condition := _condition(start, job)):
                self._open(start, job, condition).account.take_up()

    def after(self, cluster: Cluster, entry: Entry) -> None:
        now, live = entry.at, self._live
        for event in entry.commit.events:
            if type(event) is d.NodeFailed:
                self._node_failed(cluster, event, now)
        for name in cluster.changes.jobs:
            job = cluster.jobs.get(name)
            if name in live:
                _follow(cluster, live[name], self._ending)
            elif job is not None and job.observed.nodes and (condition := _condition(cluster, job)):
                self._open(cluster, job, "fresh" if condition == "running" else condition)
        for event in () if entry.problem else entry.commit.events:
            if type(event) in _NOTED:
                self._note(cluster, event, now)
        while self._ending and self._ending[0][0] < now - _LAST_REPORT:
            self._close(live.pop(self._ending.popleft()[1]).account, now)

    def accounts(self) -> Iterator[JobAccount]:
        """Of the jobs that are not in `ended_totals` yet."""
        return (each.account for each in self._live.values())

    def figures(self, job: str, now: float) -> JobGoodput | None:
        """Of a job that has started, and that `on_end` has not been given yet."""
        return self._live[job].account.figures(now) if job in self._live else None

    def jobs(self, now: float) -> list[JobGoodput]:
        """In the order of their first starts."""
        live = (each.account.figures(now) for name, each in self._live.items() if self._wanted(name))
        return sorted((*self._ended, *live), key=lambda job: (job.started_at, job.id))

    def totals(self, now: float) -> dict[Owner, Total]:
        """Of every job, listed or not."""
        totals = defaultdict(Total, {owner: sum_of([total]) for owner, total in self.ended_totals.items()})
        for each in self._live.values():
            _count(totals, each.account.figures(now))
        return dict(sorted(totals.items()))

    def total(self, now: float) -> Total:
        return sum_of(self.totals(now).values())

    def open_interruptions(self, now: float) -> Iterator[tuple[str, Interruption]]:
        """Those that `on_interruption` has not been given yet."""
        for name, each in self._live.items():
            if interruption := each.account.last_interruption(now):
                yield name, interruption

    def _open(self, cluster: Cluster, job: Job, condition: Condition) -> _Tracked:
        account = JobAccount(job, cluster.time, condition, cluster.pool_of(job).policy.restart_time)
        account.lay_out(_layout(cluster, job))
        tracked = self._live[job.id] = _Tracked(account, "running" if condition == "fresh" else condition)
        return tracked

    def _close(self, account: JobAccount, now: float) -> None:
        if interruption := account.last_interruption(now):
            self.on_interruption(account.job.id, interruption)
        figures = account.figures(now)
        _count(self.ended_totals, figures)
        self.on_end(figures)
        if self._wanted(figures.id):
            self._ended.append(figures)

    def _node_failed(self, cluster: Cluster, event: d.NodeFailed, now: float) -> None:
        node = cluster.nodes[event.node]
        since = min((each.since for each in node.signals.values() if each.ref == event.cause), default=now)
        for name in self._live.keys() & node.occupants:
            tracked = self._live[name]
            tracked.failed = tracked.failed or (node.name, since)
            # A launcher swaps at once, and a backend may hear of that only after the next step.
            if tracked.account.measured and tracked.account.job.terms.launcher == "present":
                _mark_restart(tracked, now)

    def _note(self, cluster: Cluster, event: Event, now: float) -> None:
        if isinstance(event, d.NodeFailed) or (tracked := self._live.get(getattr(event, "job", ""))) is None:
            return
        account, job = tracked.account, tracked.account.job
        match event:
            case f.ProgressSeen():
                if job.observed.whole and tracked.laid_out != job.observed.nodes:
                    # Its racks and its slice may not have been known yet when it came to these nodes.
                    tracked.laid_out = job.observed.nodes
                    account.lay_out(_layout(cluster, job))
                if interruption := account.progress(event, now):
                    self.on_interruption(job.id, interruption)
            case f.JobStalled():
                account.stalled(event, now)
                if event.mended:
                    _hung(tracked, now)
            case d.JobHung():
                account.hangs += 1
                if not event.by_launcher:
                    _hung(tracked, now)
            case f.WatchEnded() if tracked.condition == "running":
                account.mark(now, "unwatched")


def _layout(cluster: Cluster, job: Job) -> Layout:
    if not job.observed.whole:
        return (0, 0)
    racks = {cluster.nodes[name].rack for name in job.observed.nodes if name} - {""}
    return (len(racks), sum(1 for _ in splits_seen(cluster, job)))


def _count(totals: defaultdict[Owner, Total], job: JobGoodput) -> None:
    totals[Owner(job.pool, job.user, job.account)].add_job(job)


def _hung(tracked: _Tracked, now: float) -> None:
    tracked.account.measured = True
    if tracked.condition == "running":
        tracked.account.count_fault(now)
        _mark_restart(tracked, now)
    else:
        tracked.restarts = True


def _mark_restart(tracked: _Tracked, now: float) -> None:
    """For ranks that start afresh with no sign of it in the job's state."""
    if tracked.condition == "running":
        tracked.account.mark(now, "starting")
        tracked.account.mark(now, "fresh")


def _follow(cluster: Cluster, tracked: _Tracked, ending: deque[tuple[float, str]]) -> None:
    account, now = tracked.account, cluster.time
    job = account.job = cluster.jobs.get(account.job.id, account.job)
    if account.ended_at is not None:
        return
    condition, nodes = _condition(cluster, job), job.observed.nodes
    if condition is None:
        failed = job.outcome == "failed"
        if failed and (tracked.failed or job.training.hang) and tracked.left_at is not None:
            account.count_fault(tracked.left_at)
        account.end(job.observed.at if job.observed.outcome else now, failed)
        ending.append((now, job.id))
        return
    account.shares.follow(job, now)
    moved = nodes != tracked.nodes
    grows = bool(job.spec.min_nodes) and max(len(nodes), len(job.nodes)) > len(tracked.nodes) > 0
    if moved and job.observed.whole:
        account.lay_out(_layout(cluster, job), now)
    if grows and tracked.condition == "starting" and job.terms.launcher and not tracked.failed:
        tracked.left_at = None  # a launcher stops its ranks first, and only then tells of the new nodes
    tracked.nodes = nodes
    tracked.restarts |= moved or job.terms.not_running == "starting"
    if condition == "running" == tracked.condition and moved:  # its launcher has swapped a rank
        _leave(cluster, tracked, "starting", grows)
    if condition == tracked.condition:
        return
    if condition != "running":
        _leave(cluster, tracked, condition, grows)
        return
    if tracked.restarts and tracked.left_at is not None:
        account.count_fault(tracked.left_at)
    account.mark(now, "fresh" if tracked.restarts else "running")
    tracked.condition, tracked.restarts, tracked.left_at, tracked.failed = condition, False, None, None


def _leave(cluster: Cluster, tracked: _Tracked, condition: Condition, grows: bool) -> None:
    account, now = tracked.account, cluster.time
    is_asked = condition in ("stopping", "suspended") or (grows and not tracked.failed)
    if tracked.condition == "running" and not is_asked:
        tracked.left_at = now
        if tracked.failed and not account.measured:
            node, since = tracked.failed
            if cluster.nodes[node].health == "failed" and now <= since + LONGEST_HANG:
                account.mark(since, "undetected")
    account.mark(now, condition)
    tracked.condition = condition


def _condition(cluster: Cluster, job: Job) -> Condition | None:
    """None once it has ended."""
    state, observed = job_state(job), job.observed
    if state in ("running", "stalled"):
        return "running"
    if state in ("finished", "cancelled", "rejected"):
        return None
    if state == "suspended":
        return "suspended"
    if state == "queued":
        return "waiting" if job.phase == "placed" and cluster.pool_of(job).acts else "queued"
    if state == "degraded":
        # Until it is told to stop, or is seen to, a job may well run on a node that has failed.
        runs = observed.whole and job.settled and not job.terms.not_running
        return "running" if runs else "waiting"
    if job.stop is not None and not stopped_for_hang(job):
        return "stopping" if observed.nodes else "waiting"
    return "starting"
