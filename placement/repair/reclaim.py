"""The second choice for a lost rank: a spare of its rack, taken back from the job that borrowed it."""

from collections.abc import Iterator

from rackward.events.alternatives import Alternative, Code, by_cause, ruled_out
from rackward.events.reasons import because
from rackward.placement.repair.round import BrokenSlice, Repair, RepairRound
from rackward.placement.stop_limits import Bar, bar_to_stop, stop_cost, with_detail
from rackward.state.borrowing import may_reclaim, small_job
from rackward.state.hangs import stopped_for_hang
from rackward.state.index.queue import Need
from rackward.state.records import Job, Node


def reclaim_spares(repairs: RepairRound, broken: BrokenSlice, idle: list[str]) -> Repair | None:
    job, rack = broken.job, broken.rack
    if broken.unusable:
        return None
    if not may_reclaim(job, repairs.draft.policy):
        repairs.record(broken, [ruled_out(Code.slice_unprotected, least=repairs.draft.policy.protect_from)])
        return None
    short = len(broken.ranks) - len(idle)
    lent, barred = _lent_nodes(repairs, broken)
    room = repairs.draft.rooms.by_rack[rack]
    costs = {
        name: _cost(repairs, repairs.cluster.jobs[name], room.risk_of(own)) for name, own in lent.items()
    }
    borrowers = [repairs.cluster.jobs[name] for name in sorted(costs, key=costs.__getitem__)]
    chosen = _fewest(borrowers, lent, short)
    nodes = room.by_risk(name for other in chosen for name in lent[other.id])
    stopped = _with_sharers(repairs, chosen)
    new_stops = {other.id for other in stopped if other.stop is None} - repairs.stopping
    if len(nodes) < short or (new_stops and len(new_stops) > repairs.stops_left()):
        repairs.record(broken, _no_reclaim(rack, stopped, barred, len(nodes) >= short))
        return None
    repairs.record(broken, _others_kept(repairs, costs, chosen, barred))
    repairs.stopping |= new_stops
    swaps = repairs.take(job, rack, broken.ranks, idle)
    later = repairs.take(job, rack, broken.ranks[len(idle) :], nodes)
    why = because("reclaim", job=job.name, rack=rack)
    return Repair("reclaim", job, broken.ranks, rack, why, swaps, later, tuple(stopped))


def _with_sharers(repairs: RepairRound, jobs: list[Job]) -> list[Job]:
    """A node is taken back from all its tenants. Until here, the first has stood for them all."""
    cluster = repairs.cluster
    sharers = (other for job in jobs for name in job.nodes if name for other in cluster.nodes[name].sharers)
    return [*jobs, *map(cluster.jobs.__getitem__, sharers)]


def _lent_nodes(
    repairs: RepairRound, broken: BrokenSlice
) -> tuple[dict[str, list[str]], dict[str, tuple[str, str]]]:
    """The nodes that a reclaim would bring, by borrower, and what bars it from the other small jobs."""
    cluster, spares = repairs.cluster, small_job(repairs.draft.policy)
    lent: dict[str, list[str]] = {}
    barred = {}
    for node in map(cluster.nodes.__getitem__, cluster.racks[broken.rack].nodes):
        job = cluster.jobs.get(node.tenant)
        if job is None or job is broken.job or job.spec.nodes > spares or not node.usable:
            continue
        tenants = [job, *map(cluster.jobs.__getitem__, node.sharers)]
        bars = [_bar_to_reclaim(repairs, broken.need, each, node) for each in tenants]
        if any(bars):
            for each, bar in zip(tenants, bars, strict=True):
                barred[each.id] = with_detail(each, bar or "shares_node")
        else:
            lent.setdefault(job.id, []).append(node.name)
    return lent, {job: bar for job, bar in barred.items() if job not in lent}


def _bar_to_reclaim(repairs: RepairRound, need: Need, job: Job, node: Node) -> Bar:
    cluster = repairs.cluster
    if bar := bar_to_stop(job, repairs.draft.pool, repairs.now):
        return bar
    if not job.borrower:
        return "not_borrower"
    plans = job.stop.plans if job.stop else job.plans
    if (
        not node.job
        or stopped_for_hang(job)
        or any(cluster.plans[plan].started.purpose != "reclaim" for plan in plans)
    ):
        return "busy"
    spoken_for = node.plan or node.name in repairs.taken or node.name in cluster.contested
    return "nodes_unusable" if spoken_for or not need.allows(node.rack, node.name) else ""


_CRITERIA = ("other_is_stopping", "higher_priority", "costs_more", "on_riskier_nodes", "older")
_Cost = tuple[bool, int, float, float, int]


def _cost(repairs: RepairRound, job: Job, risk: float) -> _Cost:
    jobs = _with_sharers(repairs, [job])
    stopping = all(each.stop is not None or each.id in repairs.stopping for each in jobs)
    cost = sum(stop_cost(repairs.cluster, each) for each in jobs)
    return (not stopping, max(each.spec.priority for each in jobs), cost, risk, -job.order)


def _fewest(borrowers: list[Job], lent: dict[str, list[str]], short: int) -> list[Job]:
    """The cheapest that together bring `short` nodes, or all of them."""
    chosen: list[Job] = []
    for job in borrowers:
        if sum(len(lent[other.id]) for other in chosen) < short:
            chosen.append(job)
    for job in chosen[:-1]:  # a later, larger borrower can make an earlier one needless
        if sum(len(lent[other.id]) for other in chosen if other is not job) >= short:
            chosen.remove(job)
    return chosen


def _no_reclaim(
    rack: str, chosen: list[Job], barred: dict[str, tuple[str, str]], enough: bool
) -> Iterator[Alternative]:
    yield from by_cause(Code.not_reclaimed, barred)
    if chosen:
        yield ruled_out(Code.stop_limit if enough else Code.too_few_lent, [job.id for job in chosen])
    elif not barred:
        yield ruled_out(Code.none_lent, rack=rack)


def _others_kept(
    repairs: RepairRound, costs: dict[str, _Cost], chosen: list[Job], barred: dict[str, tuple[str, str]]
) -> Iterator[Alternative]:
    costliest, causes = costs[chosen[-1].id], dict(barred)
    for name, cost in sorted(costs.items(), key=lambda each: each[1]):
        if (job := repairs.cluster.jobs[name]) not in chosen:
            criterion = next(why for why, a, b in zip(_CRITERIA, costliest, cost, strict=True) if a != b)
            for each in _with_sharers(repairs, [job]):
                causes[each.id] = (criterion if cost > costliest else "not_needed", "")
    yield from by_cause(Code.borrower_kept, causes)
