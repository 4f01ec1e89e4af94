"""Maintenance windows as they are shown: when each opens, and the jobs that are still in its rack."""

from msgspec import Struct

from rackward.analysis.explain.alternatives import cause_in_words
from rackward.events.times import format_time
from rackward.placement.stop_limits import (
    ends_by,
    lasting_bar,
    shrinks_unstopped,
    slices_to_spare,
    with_detail,
)
from rackward.state.cluster import Cluster
from rackward.state.doubt import runs_on
from rackward.state.records import Job, Rack
from rackward.state.views import checkpoint_time, host_name, jobs_in


class Remaining(Struct):
    job: str
    fate: str  # ends, moves or stays
    why: str


class WindowStatus(Struct):
    opens_at: str
    open: bool
    remaining: list[Remaining]


def remaining(cluster: Cluster, rack: str, now: float, opens: float) -> list[Remaining]:
    """What becomes of each job in the rack, if its window opens then. Whether there is room is left open."""
    return [Remaining(job.name, *_fate(cluster, job, rack, now, opens)) for job in jobs_in(cluster, rack)]


def _fate(cluster: Cluster, job: Job, rack: str, now: float, opens: float) -> tuple[str, str]:
    pool = cluster.pool_of(job)
    if ends_by(job, opens, now):
        return "ends", "its time limit ends before then"
    # It leaves racks whose windows are near all at once, or not at all.
    near = now + pool.policy.evacuate_before + checkpoint_time(cluster, job)
    may_drop = _may_drop(cluster, job, rack, max(opens, near))
    if (bar := lasting_bar(job, pool)) and not (may_drop and shrinks_unstopped(job, pool)):
        return "stays", f"it is {cause_in_words(*with_detail(job, bar), host_name(cluster))}"
    if pool.mode == "observe":
        return "stays", f"pool {pool.name} is only observed"
    if runs_on(cluster, job):
        return "stays", "the breaker doubts the verdicts on its nodes"
    if not pool.acts:
        return "stays", f"Rackward has stopped acting in pool {pool.name}"
    if may_drop:
        return "moves", "out by shrinking" if bar else "to another rack, or out by shrinking if none has room"
    return "moves", "once another rack has room"


def _may_drop(cluster: Cluster, job: Job, rack: str, by: float) -> bool:
    """Whether it can spare its slices in the rack, with those in all racks whose windows open by then."""
    closing = {
        name for name in cluster.windows if (window := cluster.racks[name].window) and window.opens <= by
    }
    slices = [cluster.racks_of(job, job.ranks_of(first)) for first in job.slice_starts if job.resizable]
    going = [racks for racks in slices if rack in racks or not closing.isdisjoint(racks)]
    return any(rack in racks for racks in going) and len(going) <= slices_to_spare(job)


def window_of(cluster: Cluster, rack: Rack) -> WindowStatus | None:
    if (window := rack.window) is None:
        return None
    jobs = remaining(cluster, rack.name, cluster.time, window.opens)
    return WindowStatus(format_time(window.opens), window.open, jobs)
