"""Whether a plan or an intent still stands. Controllers void what does not, and backends are not sent it."""

from collections.abc import Iterator

from rackward.events import decisions as d
from rackward.events.reasons import Reason, because
from rackward.state.cluster import Cluster
from rackward.state.hangs import stop_is_stale
from rackward.state.records import Job, Plan, Rack
from rackward.state.sharing import fits_beside

# How long after its checkpoint time a job may take to be reported stopped.
STOP_GRACE = 30.0
UNATTENDED = 10.0  # a deadline that is past by this much means that no controller was running


def void_plans(cluster: Cluster, now: float) -> set[str]:
    return {name for name, plan in cluster.plans.items() if any(why_void(cluster, plan, now))}


def is_overtaken(cluster: Cluster, job: Job, void: set[str]) -> bool:
    """Whether what has been seen since contradicts the job's intent, so that a decision will change it."""
    if job.observed.elsewhere:
        return True
    if job.stop is not None:
        return void.issuperset(job.stop.plans) if job.stop.plans else stop_is_stale(cluster, job)
    if cluster.contested.isdisjoint(job.nodes):
        return False
    return any(name and rival_on(cluster, name, job) for name in job.nodes)


def rival_on(cluster: Cluster, name: str, job: Job) -> Job | None:
    """Other work that is seen on the job's node and leaves it no room, while the job itself is not seen."""
    node = cluster.nodes[name]
    if name in job.observed.nodes or job.id not in node.jobs:
        return None
    seen = [other for other in node.occupants if name in cluster.jobs[other].observed.nodes]
    ahead = node.jobs[: node.jobs.index(job.id)]
    if fits_beside(cluster, node, job, (*seen, *ahead)):
        return None
    return next((cluster.jobs[other] for other in seen if other not in node.jobs), None)


def live_moves(plan: Plan) -> list[d.Move]:
    return [move for move in plan.started.moves if move.job not in plan.dropped]


def why_void(cluster: Cluster, plan: Plan, now: float) -> Iterator[Reason]:
    """Why the plan can no longer do what it was made for."""
    started, owner = plan.started, cluster.jobs[plan.started.job]
    if not cluster.pools[plan.pool].writes:
        yield because("not_acting", pool=plan.pool)
    withdrawn = owner.phase == "queued" and not owner.wants_nodes
    if owner.id in plan.dropped or owner.observed.elsewhere or withdrawn:
        yield because("job_changed", job=owner.name)
    if owner.exit is not None and owner.exit.outcome in ("finished", "cancelled"):
        yield because("job_changed", job=owner.name)
    if started.purpose == "grow":
        yield from _growth_void(cluster, plan, owner)
    if started.drops:
        # A repair comes first, and may drop a slice itself.
        needed = all(must_leave(cluster, owner, owner.ranks_of(first)) for first in started.drops)
        if owner.lost or not (needed and owner.resizable and (started.stops or owner.terms.carries_on)):
            yield because("job_changed", job=owner.name)
    elif started.purpose == "drain" and not any(
        must_leave(cluster, cluster.jobs[move.job], move.ranks) for move in live_moves(plan)
    ):
        yield because("job_changed", job=owner.name)
    for job in (cluster.jobs[name] for name in started.stops):
        has_work_to_save = job.id not in plan.dropped and not (job is owner and job.lost)
        if has_work_to_save and _may_have_missed_stop(cluster, job, now):
            yield because("unattended", job=job.name)
    for move in live_moves(plan):
        job = cluster.jobs[move.job]
        if move.how == "swap":
            if started.purpose == "reclaim" and move.rank not in job.lost:
                yield because("job_changed", job=job.name)
            racks = cluster.racks_of(job, job.ranks_of(job.start_of(move.rank)))
            if len({*racks, plan.racks[move.nodes[0]]}) > 1:
                yield because("job_changed", job=job.name)
        for rank, name in enumerate(move.nodes, move.rank):
            node = cluster.nodes[name]
            moved = node.rack != plan.racks[name] or node.plan != started.plan
            if (
                moved
                or not node.usable
                or _rack_refuses(cluster.racks[node.rack], move)
                or name in job.excluded
                or not job.limits_at(rank).allows(node.rack, name)
            ):
                yield because("node_unusable", node=name)
            staying = [other for other in (*node.jobs, *node.occupants) if other not in started.stops]
            staying += (other for other in node.jobs if other in plan.dropped)
            if job.spec.gpus:
                staying += (other.job for other in live_moves(plan) if name in other.nodes)
            if staying and not fits_beside(cluster, node, job, staying):
                yield because("node_unusable", node=name)


def _growth_void(cluster: Cluster, plan: Plan, job: Job) -> Iterator[Reason]:
    """Until it stops for its growth, whatever else happens to the job comes first."""
    stops_for_it = job.stop is not None and plan.started.plan in job.stop.plans
    if len(job.nodes) != plan.started.moves[0].rank or not (job.resizable or job.resizes_by_requeue):
        yield because("job_changed", job=job.name)
    elif not stops_for_it and not cluster.pools[plan.pool].acts:
        yield because("not_acting", pool=plan.pool)
    elif not stops_for_it and (job.lost or job.stop or job.exit):
        yield because("job_changed", job=job.name)


def must_leave(cluster: Cluster, job: Job, ranks: range) -> bool:
    """Whether one of the ranks is lost, on a node that is not healthy, or in a rack with a window."""
    names = job.nodes[ranks.start : ranks.stop]
    return any(
        name is None or (node := cluster.nodes[name]).health != "healthy" or node.rack in cluster.windows
        for name in names
    )


def _may_have_missed_stop(cluster: Cluster, job: Job, now: float) -> bool:
    """Whether the job's time to save has gone by in an outage, of the backend or of the controllers."""
    stop, ledger = job.stop, cluster.ledger
    if stop is None or job.settled:
        return False
    if ledger.synced_at > max(job.intent.at, stop.due):
        return True
    was_away = ledger.synced_at > job.intent.at or (ledger.source is not None and ledger.source.lost)
    return not stop.force and now >= stop.due + STOP_GRACE + (0 if was_away else UNATTENDED)


def _rack_refuses(rack: Rack, move: d.Move) -> bool:
    return rack.out_of_service if move.how == "swap" else rack.closed
