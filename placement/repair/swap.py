"""The first choice for a lost rank: an idle node of its own rack, which stops nobody else."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from rackward.events.alternatives import Alternative, Code, ruled_out
from rackward.events.jobs import Limits
from rackward.events.reasons import because
from rackward.placement.repair.round import BrokenSlice, Repair, RepairRound
from rackward.placement.room import best_first
from rackward.state.cluster import Cluster
from rackward.state.index.queue import need_of
from rackward.state.records import Job, Node
from rackward.state.views import use_of

_NEAR_MISSES: dict[str, Code] = {
    "restricted": Code.nodes_restricted,
    "avoided": Code.nodes_avoided,
    "taken": Code.nodes_taken,
}


class Idle(Struct, frozen=True):
    nodes: list[str] = []  # those that the job can have at once, the best first
    others: dict[str, str] = {}  # the rest of the rack, each with what rules it out

    def near_misses(self) -> Iterator[Alternative]:
        for obstacle, code in _NEAR_MISSES.items():
            if names := [name for name, own in self.others.items() if own == obstacle]:
                yield ruled_out(code, names)


def swap_in_idle_nodes(repairs: RepairRound, broken: BrokenSlice, idle: Idle) -> Repair | None:
    repairs.record(broken, _alternatives(broken, idle))
    if len(idle.nodes) < len(broken.ranks):
        return None
    swaps = repairs.take(broken.job, broken.rack, broken.ranks, idle.nodes)
    why = because("idle_node", node=idle.nodes[0], rack=broken.rack)
    return Repair("swap", broken.job, broken.ranks, broken.rack, why, swaps)


def idle_nodes(repairs: RepairRound, job: Job, rank: int, rack: str) -> Idle:
    """Its own standbys come first, then free nodes, and last those that a defrag would have to give up."""
    cluster, room = repairs.cluster, repairs.draft.rooms.by_rack[rack]
    own, free, planned, others = [], [], [], {}
    limits = job.limits_at(rank)
    for name in cluster.racks[rack].nodes:
        node = cluster.nodes[name]
        if obstacle := _obstacle(repairs, job, limits, node):
            others[name] = obstacle
        elif node.occupants:
            own.append(name)
        elif node.plan:
            planned.append(name)
        elif name in room.free or name in room.kept:
            free.append(name)
        else:
            others[name] = "closed"
    offered = best_first(room, need_of(job), room.by_risk(free))
    return Idle([*room.by_risk(own), *offered, *room.by_risk(planned)], others)


def _obstacle(repairs: RepairRound, job: Job, limits: Limits, node: Node) -> str:
    cluster = repairs.cluster
    if node.job or not node.usable:
        return use_of(cluster, node, job)
    # The job itself is on a standby, and on a node that came back before the job left it.
    if node.occupants and (node.plan or list(node.occupants) != [job.id]):
        return use_of(cluster, node, job)
    if node.plan and not _yields_to_repairs(cluster, node.plan):
        return "planned"
    if node.name in job.terms.excluded or (job.terms.racks is not None and node.rack not in job.terms.racks):
        return "restricted"
    if not limits.allows(node.rack, node.name):
        return "restricted"
    if node.name in job.retry.avoided:
        return "avoided"
    return "taken" if node.name in repairs.taken else ""


def _yields_to_repairs(cluster: Cluster, plan: str) -> bool:
    """Repairs go before a defrag for a waiting job, which they void by taking its nodes."""
    started = cluster.plans[plan].started
    return started.purpose == "defrag" and cluster.jobs[started.job].phase == "queued"


def _alternatives(broken: BrokenSlice, idle: Idle) -> Iterator[Alternative]:
    needs = len(broken.ranks)
    if broken.unusable:
        yield ruled_out(Code.rack_unusable, why=broken.unusable.code, rack=broken.rack)
    elif len(idle.nodes) < needs:
        figures: dict[str, str | int] = {"rack": broken.rack, "has": len(idle.nodes), "needs": needs}
        yield Alternative("too_few_idle", data=figures | Counter(idle.others.values()))
    elif others := idle.nodes[needs:]:
        yield ruled_out(Code.also_idle, others)
    yield from idle.near_misses()
