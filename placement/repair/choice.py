"""The least disruptive way to give each lost rank a node again."""

from collections.abc import Iterator

from msgspec.structs import replace

from rackward.events.groups import grouped
from rackward.events.reasons import because
from rackward.placement.draft import Draft
from rackward.placement.repair.lost_ranks import lost_ranks, planned_ranks, repairable
from rackward.placement.repair.reclaim import reclaim_spares
from rackward.placement.repair.round import BrokenSlice, Repair, RepairRound
from rackward.placement.repair.shared_node import join_shared_node, offer_rest
from rackward.placement.repair.slice_move import move_slice
from rackward.placement.repair.swap import Idle, idle_nodes, swap_in_idle_nodes
from rackward.state.borrowing import may_reclaim
from rackward.state.doubt import kept_ranks
from rackward.state.faults import about_to_fail, coming_incidents
from rackward.state.index.queue import need_of_slice
from rackward.state.records import Job
from rackward.state.views import keeps_survivors


def choose_repairs(repairs: RepairRound) -> list[Repair]:
    """For each broken slice of the pool. Jobs with protected slices choose first, then by priority."""
    cluster, draft = repairs.cluster, repairs.draft
    failing = list(about_to_fail(cluster, repairs.now)) if repairs.foresee else []
    closing = {
        rack for rack in coming_incidents(cluster, failing, repairs.now) if rack in draft.rooms.by_rack
    }
    for rack in closing:
        draft.close(rack)
    lost = lost_ranks(cluster, draft.pool, failing)
    jobs = [job for job in cluster.in_order(lost) if repairable(cluster, job, repairs.foresee)]
    jobs.sort(key=lambda job: (not may_reclaim(job, draft.policy), -job.spec.priority))
    return [
        _repair(repairs, broken)
        for job in jobs
        if job.id not in repairs.stopping
        for broken in _broken_slices(repairs, job, lost[job.id], closing)
    ]


def _repair(repairs: RepairRound, broken: BrokenSlice) -> Repair:
    if joined := join_shared_node(repairs, broken):
        return joined
    idle = Idle() if broken.unusable else idle_nodes(repairs, broken.job, broken.first, broken.rack)
    repair = (
        swap_in_idle_nodes(repairs, broken, idle)
        or reclaim_spares(repairs, broken, idle.nodes)
        or move_slice(repairs, broken, idle.nodes)
        or _degrade(repairs, broken, idle.nodes)
    )
    offer_rest(repairs, broken, repair)
    return replace(repair, alternatives=tuple(broken.alternatives))


def _degrade(repairs: RepairRound, broken: BrokenSlice, idle: list[str]) -> Repair:
    # What is idle is taken now, so that the next node to come free may complete the slice.
    swaps = repairs.take(broken.job, broken.rack, broken.ranks, idle)
    left = broken.ranks[len(idle) :]
    if not (broken.unusable or broken.need.gpus):
        repairs.draft.stop_sharing(broken.rack)
    why = because("no_room", rack=broken.rack, needs=len(left), slice=broken.need.slice)
    if keeps_survivors(repairs.cluster, broken.job):
        why = because("survivors_protected", rack=broken.rack, detail=broken.job.terms.protection)
    return Repair("degrade", broken.job, left, broken.rack, why, swaps)


def _broken_slices(
    repairs: RepairRound, job: Job, lost: list[int], closing: set[str]
) -> Iterator[BrokenSlice]:
    cluster, rooms = repairs.cluster, repairs.draft.rooms.by_rack
    left = planned_ranks(cluster, job) | ({} if repairs.foresee else kept_ranks(cluster, job))
    # A host that chooses the nodes may have mixed the slices' ranks, and replaces a node within its rack.
    homes = {rank: cluster.rack_at(job, rank) if job.terms.host_chooses else "" for rank in lost}
    slices = grouped(((job.start_of(rank), homes[rank]), rank) for rank in sorted(lost) if rank not in left)
    for (first, home), ranks in slices.items():
        racks = [home] if home else cluster.racks_of(job, job.ranks_of(first)) or [job.lost[ranks[0]].rack]
        if len(racks) > 1 and keeps_survivors(cluster, job):
            # The host has split it and it may not move, so any of its racks will do.
            idle = {rack: len(idle_nodes(repairs, job, first, rack).nodes) for rack in racks if rack in rooms}
            racks = [max(idle, key=idle.__getitem__, default=racks[0])]
        unusable = None
        if len(racks) > 1 or racks[0] not in rooms:
            unusable = because("split_slice")
        elif cluster.racks[racks[0]].incident or racks[0] in closing:
            unusable = because("rack_incident", rack=racks[0])
        elif cluster.racks[racks[0]].in_maintenance:
            unusable = because("maintenance", rack=racks[0])
        yield BrokenSlice(job, need_of_slice(job, first), first, tuple(ranks), racks[0], unusable)


def reserve_repairs(draft: Draft, now: float) -> list[Repair]:
    """Takes from the draft what pending repairs would choose, so that repairs win races for a spare."""
    cluster, pool = draft.cluster, draft.pool
    if not (cluster.broken or cluster.inbox or cluster.signalled) or not pool.policy.hot_swap:
        return []
    return choose_repairs(RepairRound(draft, now, foresee=True))
