"""Questions about the state that controllers, adapters and displays all ask."""

from math import inf
from typing import Literal

from rackward.events.facts import GRAVE
from rackward.events.roles import limits_of
from rackward.state.cluster import Cluster
from rackward.state.doubt import failed_in_burst, is_doubted
from rackward.state.records import Health, Job, Node, Pool
from rackward.state.sharing import main_tenant

FLAP = 600.0  # a node that has been out for less may be back at any moment

_HOST_NAMES = {
    "slurm": "Slurm",
    "kubernetes": "Kubernetes",
    "aws": "AWS",
    "gcp": "Google Cloud",
    "emulated": "the emulated scheduler",
}

JobState = Literal[
    "queued",
    "starting",
    "running",
    "stalled",
    "suspended",
    "degraded",
    "moving",
    "finished",
    "cancelled",
    "rejected",
]


def job_state(job: Job) -> JobState:
    """`running` only while the host runs all its ranks, and its watcher has not said that it has stalled."""
    if _runs_though_rejected(job):
        return _as_seen(job)
    if job.outcome is not None:
        return "finished" if job.outcome == "failed" else job.outcome
    if job.phase != "placed":
        return _as_seen(job) if _is_on_hosts_nodes(job) else "queued"
    if job.lost or (job.exit is not None and job.exit.outcome == "failed"):
        return "degraded"
    if job.stop is not None:
        return "moving"
    if job.settled and job.observed.nodes:
        return _as_seen(job)
    if job.exit is not None and job.exit.outcome == "requeued":
        return "queued"
    return "moving" if job.run.was_whole else "starting"


def _runs_though_rejected(job: Job) -> bool:
    """As after a release, which hands the job to the host's own scheduler."""
    return job.outcome == "rejected" and any(job.observed.nodes)


def _is_on_hosts_nodes(job: Job) -> bool:
    return (
        bool(job.observed.nodes) and not job.spec.placed_by_rackward and job.settled and job.outcome is None
    )


def _as_seen(job: Job) -> JobState:
    if job.terms.not_running:
        return job.terms.not_running
    if job.training.stall:
        return "stalled"
    return "running" if job.observed.whole else "degraded" if job.run.was_whole else "starting"


def nodes_of(job: Job) -> list[str | None]:
    """The job's nodes in rank order: those intended, or where there is no intent those observed."""
    if job.phase == "placed":
        return list(job.nodes)
    return list(job.observed.nodes) if _is_on_hosts_nodes(job) or _runs_though_rejected(job) else []


def stays_out(cluster: Cluster, node: Node) -> bool:
    """Whether it stays out of service if Rackward is released or dies. Not if the breaker doubts it."""
    return node.health in ("failed", "draining") and bool(node.pinned or not is_doubted(cluster, node))


def has_fault(cluster: Cluster, job: Job) -> bool:
    """Whether it is on a failed node, or has lost one, so that its other ranks can no longer save."""
    names = (*job.occupied, *(loss.node for loss in job.lost.values()))
    return any(cluster.nodes[name].health == "failed" for name in names)


def keeps_survivors(cluster: Cluster, job: Job) -> bool:
    """Whether its other ranks must run on: it has lost one to a drain or the like, and may not be stopped."""
    protected = job.terms.repair == "rank" and not job.terms.stoppable
    has_survivors = job.run.was_whole and any(job.observed.nodes)
    return protected and has_survivors and bool(job.lost) and not has_fault(cluster, job)


def host_name(cluster: Cluster) -> str:
    """What its users call the backend, for the middle of a sentence."""
    source = cluster.ledger.source
    return backend_name(source.name if source else "")


def backend_name(kind: str) -> str:
    return _HOST_NAMES.get(kind, f"the {kind} backend" if kind else "the backend")


def health_of(cluster: Cluster, node: Node) -> Health:
    if node.health != "healthy":
        return node.health
    if node.rack and cluster.racks[node.rack].in_maintenance:
        return "draining"
    return "unknown" if cluster.ledger.silent else "healthy"


def flap_end(node: Node) -> float:
    """From when a node that is out counts as gone. A drain is meant to last, so it is no flap."""
    if node.health == "healthy":  # in doubt, with no verdict yet
        return min((signal.since for signal in node.signals.values()), default=-inf) + FLAP
    return -inf if "draining" in (node.health, node.pinned) else node.out_since + FLAP


def in_planned_downtime(cluster: Cluster, node: Node, now: float) -> bool:
    """Whether its rack's maintenance window is open, or its own maintenance has begun."""
    own = node.due is not None and now >= node.due
    return own or (bool(node.rack) and cluster.racks[node.rack].in_maintenance)


def may_remedy(cluster: Cluster, node: Node) -> bool:
    """Whether a fault has taken the node out of service, and a reboot now would disturb no job."""
    pool = cluster.pool_at(node)
    ours = pool.policy.remediation == "rackward" and pool.acts and (node.confirmed or not pool.breaker)
    # An operator is dealing with a pinned node or a rack in maintenance. A reboot does not end an incident.
    if not ours or not node.rack or node.pinned or node.tenant:
        return False
    rack = cluster.racks[node.rack]
    if node.due is not None:  # the provider's maintenance is coming
        return False
    # No reboot of a node mends a network switch. After NVLink errors, its GPUs do need a reset.
    own = (each for each in node.signals.values() if not (each.switch and each.fabric == "network"))
    faulty = any(each.severity in GRAVE and not each.over for each in own)
    return faulty and (node.health == "failed" or node.evict) and not rack.out_of_service


def is_spare(cluster: Cluster, node: Node) -> bool:
    """Healthy, in the reserve or a rack with a protected slice, and idle, lent or a standby."""
    if not node.rack or health_of(cluster, node) != "healthy":
        return False
    room = cluster.rooms[cluster.racks[node.rack].pool].by_rack[node.rack]
    if not (room.protected or room.reserved):
        return False
    user = cluster.jobs.get(node.planned_for) or main_tenant(cluster, node)
    return user is None or user.borrower or node.name in user.terms.standbys


def use_of(cluster: Cluster, node: Node, job: Job | None = None) -> str:
    """What the node is doing, in a word. It is `own` if `job` has it."""
    if node.health != "healthy":
        return node.health
    if (user := main_tenant(cluster, node) or cluster.jobs.get(node.planned_for)) is None:
        return "idle" if node.usable else "in_doubt"
    return "own" if job and user.id == job.id else "lent" if user.borrower else "in_use"


def held_nodes(cluster: Cluster, pool: Pool, rack: str) -> tuple[str, ...]:
    """The idle nodes of `rack` that the pool's hold keeps."""
    room = cluster.rooms[pool.name].by_rack.get(rack)
    if pool.hold is None or room is None:
        return ()
    if rack not in pool.hold.racks:
        return room.free[: (pool.hold.for_moves or {}).get(rack, 0)]
    job = cluster.jobs[pool.hold.job]
    excluded, limits = job.excluded, limits_of(job.terms, job.roles)
    free = (name for name in room.free if name not in excluded)
    if limits:
        free = (name for name in free if any(own.allows(rack, name) for own in limits))
    return tuple(free)[: pool.hold.racks[rack]]


def split_slices(cluster: Cluster, job: Job) -> list[int]:
    """The first rank of each slice that lies in several racks."""
    starts = job.slice_starts if job.nodes and job.slice > 1 else ()
    return [first for first in starts if len(cluster.racks_of(job, job.ranks_of(first))) > 1]


def crashed_with_fault(cluster: Cluster, job: Job) -> bool:
    """Whether the job's exit and a fault on one of its nodes are one incident."""
    if job.exit is None or job.placement.fault_at is None or not may_come_back(job):
        return False
    if job.placement.degraded_at is None and any(
        failed_in_burst(cluster, cluster.nodes[loss.node]) for loss in job.lost.values()
    ):
        return True  # it was left on those nodes, so its end can come long after their verdicts
    return abs(job.exit.at - job.placement.fault_at) <= cluster.pool_of(job).policy.fault_window


def may_come_back(job: Job) -> bool:
    """Whether a fault on one of its nodes would make the job's exit something to repair."""
    if job.exit is None or job.exit.outcome not in ("failed", "requeued") or job.phase != "placed":
        return False
    if job.exit.outcome == "requeued" and job.spec.placed_by_rackward and not job.wants_nodes:
        return False  # the host has stopped it on purpose, and others may be waiting for its nodes
    if job.exit.outcome == "requeued" and job.terms.host_chooses:
        return job.terms.repair != "none"  # its host starts it again whether or not it is restart-safe
    # A job that the host may requeue is requeued for a fault whichever comes first, the verdict or the crash.
    return job.terms.repair == "requeue" or (job.spec.restart_safe and job.terms.repair == "rank")


def checkpoint_time(cluster: Cluster, job: Job) -> float:
    own = job.spec.checkpoint_time
    return cluster.pool_of(job).policy.checkpoint_time if own is None else own


def jobs_in(cluster: Cluster, rack: str) -> list[Job]:
    nodes = [cluster.nodes[name] for name in cluster.racks[rack].nodes]
    return cluster.in_order({job for node in nodes for job in (*node.jobs, *node.occupants)})
