"""The decisions that carry out, or advise, the repairs that `placement/repair` has chosen."""

from collections.abc import Iterator

from msgspec.structs import replace

from rackward.controllers.hotswap.degraded import repair_deadline
from rackward.controllers.hotswap.shrinking import goes_without, shrink
from rackward.events import decisions as d
from rackward.events.groups import grouped
from rackward.events.reasons import because
from rackward.placement.checkpoints import awaits_checkpoint
from rackward.placement.outcome import Outcome
from rackward.placement.plans import abandon, make_move, propose_plan
from rackward.placement.repair.choice import choose_repairs
from rackward.placement.repair.lost_ranks import planned_ranks, repairable
from rackward.placement.repair.round import Repair, RepairRound
from rackward.placement.repair.swap import idle_nodes
from rackward.state.cluster import Cluster
from rackward.state.records import Job, Pool


def repair_lost_ranks(repairs: RepairRound, outcome: Outcome) -> None:
    """One job's repairs go in one group, so that it restarts once."""
    cluster, pool = repairs.cluster, repairs.draft.pool
    for own in grouped((repair.job.id, repair) for repair in choose_repairs(repairs)).values():
        outcome.add(*(_carry_out(cluster, own, repairs.now, outcome) if pool.acts else _advise(cluster, own)))


def _carry_out(cluster: Cluster, repairs: list[Repair], now: float, outcome: Outcome) -> list[d.Decision]:
    job = repairs[0].job
    if dropped := goes_without(cluster, repairs):
        others = (repair for repair in repairs if repair.step != "degrade")
        return [*(step for each in others for step in _steps(cluster, each, now)), shrink(repairs, dropped)]
    stuck = [repair for repair in repairs if repair.step == "degrade"]
    if stuck and (deadline := repair_deadline(cluster, job)) and outcome.due(deadline[0], now):
        return [d.JobRequeued(job.id, front=True, cause=first_loss(job), reason=deadline[1])]
    borrowers = [other for repair in repairs for other in repair.borrowers]
    if awaits_checkpoint(borrowers, job.size, cluster.pool_of(job).policy.checkpoint_wait, now, outcome):
        return []
    planned = planned_ranks(cluster, job)
    # A plan that was to complete a slice no longer does, once that slice must move or wait.
    void = dict.fromkeys(
        planned[rank]
        for repair in repairs
        if repair.step == "degrade" or any(move.how == "slice" for move in repair.moves)
        for rank in job.ranks_of(job.start_of(repair.ranks[0]))
        if rank in planned
    )
    if void:
        return [abandon(cluster.plans[plan], because("superseded")) for plan in void]
    events = [event for repair in repairs for event in _steps(cluster, repair, now)]
    ranks = tuple(rank for repair in stuck for rank in repair.ranks)
    if not set(ranks) <= set(job.placement.degraded_ranks):
        cause, last = job.lost[ranks[-1]].ref, stuck[-1]
        events.append(
            d.JobDegraded(job.id, ranks, cause=cause, reason=last.reason, alternatives=last.alternatives)
        )
    return events


def _steps(cluster: Cluster, repair: Repair, now: float) -> Iterator[d.Decision]:
    job = repair.job
    for swap in repair.swaps:
        node = swap.nodes[0]
        standby = node in job.terms.standbys
        why = because("standby", node=node) if standby else because("idle_node", node=node, rack=repair.rack)
        why = repair.reason if repair.reason.code == "shared_node" else why
        lost = repair.alternatives if repair.step == "swap" and swap is repair.swaps[-1] else ()
        yield replace(make_move(cluster, swap, job.lost[swap.rank].ref, why), alternatives=lost)
    cause, why, lost = job.lost[repair.ranks[-1]].ref, repair.reason, repair.alternatives
    if repair.step == "move":
        yield replace(make_move(cluster, repair.moves[0], cause, why), alternatives=lost)
    elif repair.step == "reclaim":
        stops = tuple(other.id for other in repair.borrowers)
        plan = d.PlanStarted("", "reclaim", job.id, repair.moves, stops, stops, cause=cause, reason=why)
        yield from propose_plan(cluster, replace(plan, alternatives=lost), now)


def call_off_reclaim(repairs: RepairRound, outcome: Outcome) -> None:
    """Nodes that have come free since a reclaim began repair the job sooner, and let the borrower stay."""
    cluster = repairs.cluster
    for job in cluster.in_order(cluster.broken):
        if job.pool != repairs.draft.pool.name or not repairable(cluster, job):
            continue
        for plan in (cluster.plans[name] for name in job.plans):
            if plan.started.purpose != "reclaim":
                continue
            moves = plan.started.moves
            rack = plan.racks[moves[0].nodes[0]]
            ours = cluster.racks[rack].pool == job.pool and moves[0].how == "swap"
            if ours and len(idle_nodes(repairs, job, moves[0].rank, rack).nodes) >= len(moves):
                outcome.add(abandon(plan, because("job_changed", job=job.name)))
                return  # one at a time, so that two never count on one node


def _advise(cluster: Cluster, repairs: list[Repair]) -> Iterator[d.Decision]:
    shrinks = goes_without(cluster, repairs)
    for repair in repairs:
        job = repair.job
        ranks = [*(swap.rank for swap in repair.swaps), *repair.ranks]
        losses = dict.fromkeys(job.lost[rank].ref for rank in ranks)
        if topics := tuple(ref for ref in losses if ref not in job.advised):
            moves = repair.moves if repair.step == "move" else _unadvised_swaps(repair)
            nodes = {name for move in moves for name in move.nodes}
            stops = tuple(other.id for other in repair.borrowers if not nodes.isdisjoint(other.nodes))
            why, lost = repair.reason, repair.alternatives
            advice = d.ActionAdvised(
                job.id, repair.step, topics, moves, stops, cause=topics[-1], reason=why, alternatives=lost
            )
            dropped = shrinks and repair.step == "degrade"
            yield replace(advice, action="shrink", moves=()) if dropped else advice


def _unadvised_swaps(repair: Repair) -> tuple[d.Move, ...]:
    """Advice repairs nothing, so earlier losses are still in `repair`. Each keeps its advised spare."""
    job, swaps = repair.job, (*repair.swaps, *repair.moves)
    ranks = sorted({*(swap.rank for swap in swaps), *repair.ranks}, key=list(job.lost).index)
    return tuple(
        d.Move("swap", job.id, rank, swap.nodes)
        for rank, swap in zip(ranks, swaps, strict=False)
        if job.lost[rank].ref not in job.advised
    )


def requeue_whole(pool: Pool, job: Job) -> list[d.Decision]:
    cause, why = first_loss(job), because("no_hot_swap")
    if pool.acts:
        return [d.JobRequeued(job.id, cause=cause, reason=why)]
    advice = d.ActionAdvised(job.id, "requeue", (cause,), cause=cause, reason=why)
    return [] if cause in job.advised else [advice]


def first_loss(job: Job) -> str:
    return min(job.lost.values(), key=lambda loss: loss.at).ref
