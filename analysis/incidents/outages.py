"""A fault, and a job's outage, while the log is still being read."""

from math import inf
from typing import Literal

from msgspec import Struct

from rackward.analysis.goodput.account import LONGEST_HANG
from rackward.analysis.goodput.job_account import Interruption
from rackward.analysis.incidents.incident import Fault, Hang, Step
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Event
from rackward.placement.stop_limits import limit_ends
from rackward.state.cluster import Cluster
from rackward.state.records import Job
from rackward.state.views import host_name, job_state

_LIMIT_SLACK = 30.0  # a run may start this long before the log hears of it
_MOST_STEPS = 200  # of one job's outage, or one node's time out of service


class Case(Struct, eq=False):
    """One fault, with what has followed from it so far. A `Cause` is that of many."""

    id: str
    fault: Fault
    began_at: float
    steps: list[Step]
    opened_at: float = 0.0
    outages: "list[Outage]" = []
    group: "Case | None" = None  # the first fault of its rack's incident
    hang: Hang | None = None  # its fault then has a verdict only if the culprit's node has been given one
    cause: "Cause | None" = None
    mild: bool = False  # a switch has taken the node out of service, and it has not failed
    earlier: "Case | None" = None  # from which the node was not yet back
    out_until: float | None = None  # when a later case took over


class Cause(Case, eq=False):
    """A switch, or with no `fabric` the site's test. Its fault names no node."""

    fabric: f.Fabric | None = None
    racks: dict[str, str] = {}  # of each node that the switch is blamed for


class Shortfall(Struct):
    """The nodes that a job is without, from a shrink until it is as large as it `was` or has ended."""

    was: int
    changes: list[tuple[float, int]]  # from when, and how many

    def node_seconds(self, since: float, until: float) -> float:
        ends = [*(at for at, _ in self.changes[1:]), inf]
        return sum(
            nodes * max(min(end, until) - max(start, since), 0.0)
            for (start, nodes), end in zip(self.changes, ends, strict=True)
        )


class Outage(Struct, eq=False):
    """One job, from a loss until it runs again or has ended. Faults that overlap share it, and its cost.

    A crash opens one too, which has no cases until a verdict on one of the job's nodes claims it.
    """

    job: Job
    role: Literal["repaired", "stopped"]
    since: float
    restart_time: float
    seen: tuple[str | None, ...]  # where the job was
    started_at: float
    unseen: bool  # it may have begun before the log that is read
    cases: list[Case] = []
    steps: list[Step] = []
    outcome: str = ""
    freed_at: float | None = None  # when it gave up its nodes
    until: float | None = None
    resumed: bool = False
    interrupted: bool = False  # it has left a node, or Rackward has told it to stop
    left: bool = False  # a rank has left its node, so there is a restart to pay for
    exited_at: float | None = None
    requeued: bool = False  # it has given up all its nodes
    measured: list[tuple[Interruption, float]] = []  # what its watcher saw of it, and its share of each
    size: int = 0  # the nodes that the job was last seen on
    shortfalls: list[Shortfall] = []
    ran_until: float = inf  # when the job, having resumed, next stopped


def add_step(steps: list[Step], step: Step) -> None:
    """Past the limit, only the latest is kept."""
    steps[_MOST_STEPS:] = [step]


def is_crash(cluster: Cluster, event: f.JobExited | f.JobStopped) -> bool:
    """Whether the job leaves its nodes as it would for a fault, without Rackward having stopped it."""
    job = cluster.jobs.get(event.job)
    if job is None or not job.observed.nodes or job.phase in ("submitted", "ended") or job.stop is not None:
        return False
    unasked = event.outcome == "failed" if isinstance(event, f.JobExited) else job.settled
    return unasked and job.observed.is_older_than(event.revision, event.generation)


def is_time_out(job: Job, event: f.JobExited, now: float) -> bool:
    """A scheduler reports a job that has reached its time limit as finished."""
    ends_at = limit_ends(job, now)
    at_limit = ends_at is not None and now >= ends_at - _LIMIT_SLACK
    return event.outcome == "finished" and at_limit and job.phase != "ended" and job.stop is None


def outcome_of(cluster: Cluster, job: Job, event: Event) -> str:
    # Where ranks cannot be restarted singly, the job restarts on all its nodes.
    whole = job.terms.repair == "requeue"
    match event:
        case d.NodeSwapped():
            return "requeued with a new node" if whole and not event.by_launcher else "swapped"
        case d.SliceMoved():
            return "requeued with a slice moved" if whole else "moved"
        case d.JobResized():
            return f"{'shrunk' if len(event.nodes) < event.was else 'grown'} to {len(event.nodes)} nodes"
        case d.JobRequeued() if event.by_host:
            return f"taken off its nodes by {host_name(cluster)}"
        case d.JobRequeued() | d.PlacementWithdrawn():
            return "requeued"
        case d.JobAdopted() if event.reason.code != "ran_on":
            return f"placed again by {host_name(cluster)}"
        case _:
            return ""


def follow_job(cluster: Cluster, outage: Outage, now: float) -> None:
    """Notes what the latest commit shows of a job that has not ended."""
    job, state = outage.job, job_state(outage.job)
    outage.exited_at = job.exit.at if job.exit is not None and job.exit.outcome != "requeued" else None
    if job.observed.outcome in ("finished", "cancelled"):
        return
    outage.left |= job.observed.nodes != outage.seen or job.terms.not_running == "starting"
    if not outage.interrupted and (outage.left or not job.settled):
        outage.interrupted = True
        outage.since = now if now > outage.since + LONGEST_HANG else outage.since
    kept = job.phase == "placed" and cluster.pool_of(job).acts
    if outage.freed_at is None and (state == "suspended" or (state == "queued" and not kept)):
        outage.freed_at = now if outage.interrupted else None


def is_running(cluster: Cluster, job: Job) -> bool:
    on_failed = any(node and cluster.nodes[node].health == "failed" for node in job.observed.nodes)
    return job_state(job) == "running" and not (on_failed or job.exit)
