"""Which nodes of a rack Slurm or Kubernetes must keep its own placements off. Adapters only apply this."""

from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from rackward.state.borrowing import lend_up_to
from rackward.state.cluster import Cluster
from rackward.state.records import Job, Node, Pool
from rackward.state.sharing import main_tenant
from rackward.state.views import held_nodes, is_spare, stays_out


class RackFence(Struct, frozen=True, kw_only=True):
    """The nodes of one rack that the host must keep its own placements off. It replaces the last fence."""

    rack: str
    pool: str
    spares: tuple[str, ...] = ()  # for borrowers only
    lend_up_to: int = 0  # the largest borrower, in nodes
    held: dict[str, str] = {}  # node: the one job that may use it
    barred: dict[str, str] = {}  # node: why nothing new may use it
    faulty: tuple[str, ...] = ()  # of those, the ones that stay out when the fence lapses or is released
    proving: tuple[str, ...] = ()  # of those barred, the ones that must be able to run Rackward's own test
    lapse_after: float = 0.0  # unless it is sent again
    # A maintenance window: the host starts nothing in the rack that may still run then. It does not lapse.
    closes_at: float | None = None

    @property
    def empty(self) -> bool:
        return not (self.spares or self.held or self.barred) and self.closes_at is None


def next_fence(
    cluster: Cluster, rack: str, applied: RackFence | None, sent: RackFence | None
) -> RackFence | None:
    """What follows the fence that is `applied`, or else was last `sent`. None if nothing may be written."""
    pool = cluster.pools[cluster.racks[rack].pool] if rack in cluster.racks else None
    if pool is None or not pool.writes:
        last = applied or sent
        if last is None or (last.pool in cluster.pools and not cluster.pools[last.pool].writes):
            return None
        # No release reaches a rack whose pool is gone, or writes on without it.
        barred = {name: last.barred[name] for name in last.faulty if stays_out(cluster, cluster.nodes[name])}
        lapse = last.lapse_after if barred else 0.0
        return RackFence(rack=rack, pool=last.pool, barred=barred, faulty=tuple(barred), lapse_after=lapse)
    fence = fence_of(cluster, rack)
    if pool.paused and applied is not None:  # a pause starts nothing new
        spares = tuple(node for node in fence.spares if node in applied.spares)
        barred = {node: why for node, why in fence.barred.items() if node in applied.barred}
        faulty = tuple(node for node in fence.faulty if node in applied.faulty)
        proving = tuple(node for node in fence.proving if node in barred)
        return replace(fence, spares=spares, barred=barred, faulty=faulty, proving=proving)
    return fence


def has_writes(pool: Pool) -> bool:
    """Whether the backend may still have something that Rackward set for the pool."""
    return pool.writes or pool.release == "asked"


def fences_in(cluster: Cluster, pools: Collection[str]) -> Iterator[RackFence]:
    for name in sorted(cluster.racks):
        pool = cluster.pools[cluster.racks[name].pool]
        if pool.name in pools and has_writes(pool) and not (fence := fence_of(cluster, name)).empty:
            yield fence


def fence_of(cluster: Cluster, name: str) -> RackFence:
    """The rack's fence in a pool that acts."""
    rack = cluster.racks[name]
    pool = cluster.pools[rack.pool]
    room = cluster.rooms[pool.name].by_rack[name]
    headroom, protected = room.headroom - _awaited_swaps(cluster, name), bool(room.protected)
    if room.reserved:  # all of it is spares
        headroom, protected = -room.size, True
    held: dict[str, str] = {}
    clearing_for = ""
    if pool.hold is not None and name in pool.hold.racks:
        waiting, idle = cluster.jobs[pool.hold.job], held_nodes(cluster, pool, name)
        if protected and waiting.spec.hosted and not waiting.borrower:
            idle = idle[: max(headroom, 0)]  # or the host would start it on the spares
        held = dict.fromkeys(idle, waiting.id)
        headroom -= 0 if waiting.borrower else len(held)
        protected |= waiting.protected and bool(held)
        clearing_for = waiting.id if len(held) < pool.hold.racks[name] else ""
    elif pool.hold is not None:
        held = dict.fromkeys(held_nodes(cluster, pool, name), pool.hold.job)
        headroom -= len(held)
    for job_id, names in pool.opened.items():
        opened = {*names} & {*room.free, *(seat.node for seat in room.seats)}
        headroom -= sum(node not in held for node in opened)
        protected |= cluster.jobs[job_id].protected and bool(opened)
        held |= dict.fromkeys(sorted(opened), job_id)
    barred, lent, busy = {}, [], []
    for node in map(cluster.nodes.__getitem__, rack.nodes):
        job = _next_to_start(cluster, node) if node.sharers else cluster.jobs.get(node.job)
        if job is not None and (job.observed.elsewhere or (job.awaits_verdict and job.lost)):
            job = None  # it is about to lose these nodes, or other work is taking them already
        if node.health in ("healthy", "suspect") and (keeper := _keeper(cluster, node)):
            held[node.name] = keeper
        elif node.health == "suspect" and job is not None and not node.planned_for:
            # One fault makes all its peers suspect, and their job must restart there.
            held[node.name] = job.id
        elif node.health in ("failed", "draining", "suspect", "proving") or (rack.incident and not node.job):
            barred[node.name] = node.reason or f"{name} has an incident"
        elif node.remedy is not None:
            barred[node.name] = "its remedy is running"
        elif node.planned_for:
            held[node.name] = node.planned_for
        elif job is not None and (job.lost or job.stop or not job.settled or job.id not in node.occupants):
            held[node.name] = job.id  # its job is between runs, or about to be
        elif node.name in held or (tenant := main_tenant(cluster, node)) is None:
            continue
        elif tenant.gpus and (degraded := _degraded_in(cluster, name)):
            held[node.name] = degraded  # or new tenants would keep it from ever coming free
        elif tenant.borrower:
            lent.append(node.name)  # also before its adoption: a short one would leave it unfenced
        else:
            busy.append(node)
    # Lent nodes first, so that the fence does not move when a borrower ends. Then the riskiest idle ones.
    lent = room.by_risk(lent, riskiest_first=True)
    lendable = [*lent, *(node for node in reversed(room.free or room.kept) if node not in held)]
    spares = lendable[: max(len(lendable) - max(headroom, 0), 0)] if protected else []
    # The host refills a node before a new fence can reach it, so what is owed is fenced while still busy.
    if protected and headroom < 0:
        spares += room.by_risk(node.name for node in busy if not cluster.jobs[node.tenant].protected)[
            headroom:
        ]
    if clearing_for:
        owed = (*lent, *(node.name for node in busy))
        held |= {node: clearing_for for node in owed if node not in spares}
    return RackFence(
        rack=name,
        pool=pool.name,
        spares=tuple(sorted(spares)),
        lend_up_to=lend_up_to(pool.policy),
        held=held,
        barred=barred,
        faulty=tuple(node for node in barred if stays_out(cluster, cluster.nodes[node])),
        proving=tuple(node for node in barred if cluster.nodes[node].health == "proving"),
        lapse_after=pool.policy.fail_open_after,
        closes_at=rack.window.opens if rack.window else None,
    )


def kept_spares(cluster: Cluster, name: str) -> set[str]:
    """The spares that the rack keeps from ordinary jobs, or would if enforced. Standbys are among them."""
    rack = cluster.racks[name]
    room = cluster.rooms[rack.pool].by_rack[name]
    if not (room.protected or room.reserved):
        return set()
    fenced = fence_of(cluster, name).spares
    spares = (node for node in map(cluster.nodes.__getitem__, rack.nodes) if is_spare(cluster, node))
    return {
        node.name
        for node in spares
        if node.name in fenced or (node.tenant and node.name in cluster.jobs[node.tenant].terms.standbys)
    }


def _keeper(cluster: Cluster, node: Node) -> str:
    """The waiting job that keeps the node."""
    return next((job for job in node.occupants if node.name in cluster.jobs[job].kept), "")


def _next_to_start(cluster: Cluster, node: Node) -> Job:
    """A node is held for one job, so those that share it start on it in turn."""
    jobs = map(cluster.jobs.__getitem__, node.jobs)
    return min(
        jobs, key=lambda j: (j.observed.elsewhere, j.stop is not None, j.settled, j.id in node.occupants)
    )


def _degraded_in(cluster: Cluster, rack: str) -> str:
    """A job of whole nodes that waits for a node of the rack."""
    jobs = (job for job in cluster.in_order(cluster.broken) if job.placement.degraded_ranks and not job.gpus)
    return next((job.id for job in jobs if any(loss.rack == rack for loss in job.lost.values())), "")


def _awaited_swaps(cluster: Cluster, rack: str) -> int:
    """A rank that awaits its swap has a claim on the rack, though it is on no node."""
    jobs = (
        job for job in map(cluster.jobs.__getitem__, cluster.broken) if not (job.plans or job.awaits_verdict)
    )
    return sum(loss.rack == rack for job in jobs for loss in job.lost.values())
