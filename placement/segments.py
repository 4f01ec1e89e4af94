"""Where a job that its host starts afresh could run: whole segments, each a slice with its own standbys."""

from collections.abc import Collection

from rackward.events import decisions as d
from rackward.events.reasons import Reason
from rackward.placement.room import narrowed, usable
from rackward.state.cluster import Cluster
from rackward.state.index.queue import need_of
from rackward.state.records import Job


def own_nodes(cluster: Cluster, job: Job) -> list[str]:
    """Those that it could start on again. One fault can make all its peers suspect."""
    planned = (
        name for plan in job.plans for move in cluster.plans[plan].started.moves for name in move.nodes
    )
    names = {*job.occupied, *filter(None, job.nodes), *planned}.difference(job.excluded)
    return [
        node.name
        for node in map(cluster.nodes.__getitem__, sorted(names))
        if node.health in ("healthy", "suspect") and node.rack and not cluster.racks[node.rack].closed
        if {*node.jobs, *node.occupants} <= {job.id}
    ]


def find_segments(cluster: Cluster, job: Job) -> list[tuple[str, ...]]:
    """No more than it asked for. Those with the most of its own nodes come first, and the rest are free."""
    pool, need, own = cluster.pool_of(job), need_of(job), set(own_nodes(cluster, job))
    size = job.slice + job.terms.standbys_a_slice
    held = pool.hold.all_racks if pool.hold and pool.hold.job != job.id else ()
    opened = {name for other, names in pool.opened.items() if other != job.id for name in names}
    found: list[tuple[str, ...]] = []
    for rack, whole in sorted(cluster.rooms[pool.name].by_rack.items()):
        room, mine = narrowed(whole, need), [name for name in cluster.racks[rack].nodes if name in own]
        nodes = mine + [name for name in room.free if rack not in held and name not in opened]
        # Standbys count as the rack's spares, so only ranks come under the spare rule.
        ranks = usable(room.shape, need) + sum(name not in job.terms.standbys for name in mine)
        count = max(min(len(nodes) // size, ranks // job.slice), len(mine) // size)
        count = min(count, 1) if need.spread else count
        found += (tuple(nodes[at * size : (at + 1) * size]) for at in range(count))
    found.sort(key=lambda segment: -len(own.intersection(segment)))
    return found[: job.spec.asked // job.slice]


def is_enough(job: Job, segments: Collection[object]) -> bool:
    may_shrink = job.spec.min_nodes and not job.terms.fixed_size
    return len(segments) * job.slice >= (job.least if may_shrink else job.spec.asked)


def requeue_keeping(cluster: Cluster, job: Job, cause: str, reason: Reason) -> d.JobRequeued:
    """It keeps the nodes of its next run. Until there are enough for one, it keeps those that it has."""
    segments, size = find_segments(cluster, job), None
    if is_enough(job, segments):
        keeps, size = sorted(name for segment in segments for name in segment), len(segments) * job.slice
    else:
        keeps = own_nodes(cluster, job)
    front = job.phase == "placed"
    return d.JobRequeued(job.id, front=front, keeps=tuple(keeps), size=size, cause=cause, reason=reason)
