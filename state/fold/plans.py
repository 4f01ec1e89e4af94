"""Folds the decisions about plans, and advice."""

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.state.cluster import Cluster
from rackward.state.fold.intent import edit_job, edit_node, raise_generation
from rackward.state.records import Job, Plan, Stop

KEPT_ADVICE = 20
HOUR = 3600.0
DAY = 86_400.0


def start_plan(cluster: Cluster, event: d.PlanStarted, ref: str) -> None:
    job = edit_job(cluster, event.job)
    racks = {name: cluster.nodes[name].rack for move in event.moves for name in move.nodes}
    cluster.plans[event.plan] = Plan(event, job.pool, ref, cluster.time, racks)
    job.plans.append(event.plan)
    for move in event.moves:
        for name in move.nodes:
            node = edit_node(cluster, name)
            # Of the jobs that are to share it, one that does not borrow decides that it is no spare.
            if node.plan != event.plan or cluster.jobs[node.planned_for].borrower:
                node.plan, node.planned_for = event.plan, move.job
    if job.lost:
        raise_generation(cluster, job)  # so that the backend keeps the survivors meanwhile


def count_stop(cluster: Cluster, job: Job) -> None:
    """Against its pool's `max_stops_per_hour`."""
    pool, now = cluster.pool_of(job), cluster.time
    pool.stops = [at for at in pool.stops if at > now - HOUR] + [now]


def order_stop(cluster: Cluster, job: Job, event: d.StopOrdered) -> None:
    now, plan = cluster.time, cluster.plans[event.plan].started
    if job.stop is None:
        job.placement.stop = Stop(event.due, event.force, [event.plan])
        raise_generation(cluster, job)
        if plan.purpose == "drain" or plan.job != job.id:
            count_stop(cluster, job)
        if plan.purpose == "defrag" and plan.job != job.id:
            recent = (at for at in job.stop_history.moves if at > now - DAY)
            job.stop_history = replace(job.stop_history, moves=(*recent, now))
        return
    if event.plan not in job.stop.plans:
        job.stop.plans.append(event.plan)
    if event.force and not job.stop.force:
        job.stop.force, job.stop.due = True, event.due
        raise_generation(cluster, job)


def close_plan(cluster: Cluster, event: d.PlanCompleted | d.PlanAbandoned) -> None:
    plan = cluster.plans.pop(event.plan).started
    edit_job(cluster, plan.job).plans.remove(plan.plan)
    for move in plan.moves:
        for name in move.nodes:
            node = edit_node(cluster, name)
            if node.plan == plan.plan:
                node.plan = node.planned_for = ""
    for name in plan.stops:
        job = edit_job(cluster, name)
        if job.stop is not None and plan.plan in job.stop.plans:
            job.stop.plans.remove(plan.plan)
            if not job.stop.plans:
                job.placement.stop = None
                raise_generation(cluster, job)
    if isinstance(event, d.PlanAbandoned):
        for name in event.spared:
            job = edit_job(cluster, name)
            policy = cluster.pool_of(job).policy
            until = cluster.time + max(policy.move_cooldown, policy.start_timeout)
            job.stop_history = replace(job.stop_history, exempt_until=until)
            cluster.ledger.exempt_until = max(cluster.ledger.exempt_until, until)
    elif plan.purpose in ("reclaim", "defrag"):
        for name in plan.stops:
            if name != plan.job:
                cluster.count("reclaims" if plan.purpose == "reclaim" else "defrag_moves")


def advise(cluster: Cluster, event: d.ActionAdvised) -> None:
    edit_job(cluster, event.job).advised += event.topics
    cluster.count(f"advised_{event.action}")
    for _ in event.stops:
        cluster.count("advised_stops")
    advice = cluster.ledger.advice
    advice.append((cluster.time, event))
    del advice[:-KEPT_ADVICE]
