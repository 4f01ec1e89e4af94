"""Reclaims, drains and defrags are all plans: hold nodes, stop jobs, wait to a deadline, assign."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events.jobs import job_name
from rackward.events.reasons import Reason, because
from rackward.events.sizes import without_slices
from rackward.events.times import rough_duration
from rackward.placement.checkpoints import next_save
from rackward.placement.growth import loses_no_work
from rackward.placement.outcome import Outcome
from rackward.placement.segments import requeue_keeping
from rackward.state.cluster import Cluster
from rackward.state.doubt import runs_on
from rackward.state.records import Job, Plan
from rackward.state.sharing import fits_beside
from rackward.state.validity import STOP_GRACE, live_moves, why_void
from rackward.state.views import checkpoint_time, has_fault, host_name

_JUST_SAVED = 120.0  # a watcher tells of a checkpoint up to a minute late


def propose_plan(
    cluster: Cluster, plan: d.PlanStarted, now: float, topics: Sequence[str] = ()
) -> list[d.Decision]:
    """Names the plan and orders its stops. In observe mode it is advised instead, once for each topic."""
    job, cause, reason = cluster.jobs[plan.job], plan.cause, plan.reason
    pool = cluster.pool_of(job)
    if not pool.acts:
        new = tuple(topic for topic in topics if topic not in job.advised)
        advice = d.ActionAdvised(
            job.id, plan.purpose, new, plan.moves, plan.stops, cause=cause, reason=reason
        )
        advice = replace(advice, action="shrink") if plan.drops else advice
        return [replace(advice, alternatives=plan.alternatives)] if new else []
    # No node is in two plans, and a writer commits once for each state of the log, so this is unique.
    name = f"{cluster.seq}-{plan.moves[0].nodes[0] if plan.moves else job.node_at(plan.drops[0])}"
    events: list[d.Decision] = [replace(plan, plan=name)]
    for other in map(cluster.jobs.__getitem__, plan.stops):
        broken = other is job and bool(job.lost)  # it is not running, so it has nothing to save
        allowed = 0.0 if broken else checkpoint_time(cluster, other)
        if plan.purpose == "defrag" and other is not job and other.terms.service:
            allowed += other.terms.service.lead_time
        if job.lost:  # no job's own checkpoint time keeps a broken job waiting without bound
            allowed = min(allowed, max(pool.policy.degraded_timeout, pool.policy.checkpoint_time))
        events.append(d.StopOrdered(other.id, name, now + allowed, broken, cause=cause, reason=reason))
    return events


def make_move(
    cluster: Cluster, move: d.Move, cause: str, reason: Reason, defrag: bool = False
) -> d.JobPlaced | d.NodeSwapped | d.SliceMoved | d.JobResized | d.JobRequeued:
    job = cluster.jobs[move.job]
    if move.how == "place":
        return d.JobPlaced(job.id, move.nodes, cause=cause, reason=reason)
    if move.how == "grow" and job.terms.launcher:
        return requeue_keeping(cluster, job, cause, reason)
    if move.how == "grow":
        return d.JobResized(job.id, len(job.nodes), (*job.nodes, *move.nodes), cause=cause, reason=reason)
    rack = cluster.nodes[move.nodes[0]].rack
    if move.how == "swap":
        old = job.node_at(move.rank)
        return d.NodeSwapped(job.id, move.rank, old, move.nodes[0], rack, cause=cause, reason=reason)
    old_rack = cluster.rack_at(job, move.rank)
    return d.SliceMoved(job.id, move.rank, move.nodes, old_rack, rack, defrag, cause=cause, reason=reason)


def abandon(plan: Plan, reason: Reason, spared: Sequence[Job] = ()) -> d.PlanAbandoned:
    started = plan.started
    names = tuple(job.id for job in spared)
    return d.PlanAbandoned(started.plan, started.purpose, started.job, names, cause=plan.ref, reason=reason)


def advance_plans(cluster: Cluster, purposes: tuple[d.Purpose, ...], now: float) -> Outcome:
    """Takes each plan of these purposes as far as it can go. It needs nothing but the state."""
    outcome = Outcome()
    busy: set[str] = set()  # a job shared by two plans is dealt with once in a commit
    for plan in cluster.plans.values():
        if plan.started.purpose in purposes and busy.isdisjoint(plan.started.stops):
            events = _advance(cluster, plan, now, outcome)
            if events:
                outcome.add(*events)
                busy.update(plan.started.stops)
    return outcome


def _advance(cluster: Cluster, plan: Plan, now: float, outcome: Outcome) -> list[d.Decision]:
    started = plan.started
    if (why := next(why_void(cluster, plan, now), None)) is not None:
        return [abandon(plan, why)]
    if started.purpose == "grow" and cluster.jobs[started.job].stop is None:
        return _grow_once_saved(cluster, plan, now, outcome) if cluster.ready else []
    stopping = [cluster.jobs[job] for job in started.stops if job not in plan.dropped]
    late = [job for job in stopping if job.occupied or not job.settled]
    if not late and cluster.ready and not any(_occupied(cluster, plan)):
        if started.purpose == "grow" and (lost := cluster.jobs[started.job].lost):  # its repair comes first
            return [abandon(plan, because("cannot_save", node=next(iter(lost.values())).node))]
        return _complete(cluster, plan)
    pool = cluster.pools[plan.pool]
    if cluster.ready and pool.plans_repairs and (orders := list(_cut_saves_short(cluster, plan, late, now))):
        return orders
    timeout = pool.policy.start_timeout
    last_chance = max((job.stop.due for job in stopping if job.stop), default=plan.at) + STOP_GRACE + timeout
    for job in late:
        assert job.stop is not None
        replica = started.purpose == "defrag" and job.id != started.job and job.terms.service
        if replica and job.intent.refusal:  # its service cannot spare it after all, and it is never forced
            return [abandon(plan, because("not_stopped", job=job.name), [job])]
        if job.stop.force or not outcome.due(job.stop.due + STOP_GRACE, now):
            continue
        if job.spec.confirms and started.purpose != "reclaim":
            return [abandon(plan, because("unconfirmed", job=job.name), [job])]
        why = because("overdue", allowed=rough_duration(checkpoint_time(cluster, job) + STOP_GRACE))
        return [d.StopOrdered(job.id, started.plan, now, True, cause=plan.ref, reason=why)]
    if outcome.due(last_chance, now):
        names = [job.name for job in late] or [job_name(job) for job in _occupied(cluster, plan)]
        why = (
            because("not_stopped", job=", ".join(names))
            if names
            else because("source_lost", source=host_name(cluster))
        )
        return [abandon(plan, why, late)]
    return []


def _grow_once_saved(cluster: Cluster, plan: Plan, now: float, outcome: Outcome) -> list[d.Decision]:
    """At the job's next regular checkpoint. With none in sight it carries on, or is stopped to save."""
    started, job = plan.started, cluster.jobs[plan.started.job]
    if job.training.saved_at >= max(plan.at, now - _JUST_SAVED):
        return _complete(cluster, plan)
    if (save := next_save(job, now)) is not None:
        outcome.wake_at(save)
        return []
    if job.terms.carries_on:
        return _complete(cluster, plan)
    if not loses_no_work(job, now):
        return [abandon(plan, because("no_checkpoint", job=job.name))]
    due = now + checkpoint_time(cluster, job)
    return [d.StopOrdered(job.id, started.plan, due, cause=plan.ref, reason=started.reason)]


def _cut_saves_short(cluster: Cluster, plan: Plan, jobs: list[Job], now: float) -> Iterator[d.Decision]:
    """A job that has lost a rank to a fault cannot save, and its repair waits for the stop."""
    for job in jobs:
        saving = job.stop is not None and not job.stop.force
        if job.lost and saving and has_fault(cluster, job) and not runs_on(cluster, job):
            loss = next(iter(job.lost.values()))
            why = because("cannot_save", node=loss.node)
            yield d.StopOrdered(job.id, plan.started.plan, now, True, cause=loss.ref, reason=why)


def _occupied(cluster: Cluster, plan: Plan) -> Iterator[str]:
    for move in live_moves(plan):
        for name in move.nodes:
            node, job = cluster.nodes[name], cluster.jobs[move.job]
            coming = (other.job for other in live_moves(plan) if job.gpus and name in other.nodes)
            if not fits_beside(cluster, node, job, (*node.occupants, *coming)):
                yield from (other for other in node.occupants if other != move.job)


def _complete(cluster: Cluster, plan: Plan) -> list[d.Decision]:
    started, cause = plan.started, plan.ref
    events: list[d.Decision] = [
        d.JobRequeued(job, cause=cause, reason=started.reason)
        for job in started.requeues
        if job not in plan.dropped
    ]
    moves = sorted(live_moves(plan), key=lambda move: move.job == started.job)
    events += (make_move(cluster, move, cause, started.reason, started.purpose == "defrag") for move in moves)
    job = cluster.jobs[started.job]
    nodes = nodes_after(job, moves, started.drops)
    if started.drops:
        why = because("goes_without", why=started.reason.text, least=job.least)
        events.append(d.JobResized(job.id, len(job.nodes), nodes, cause=cause, reason=why))
    ran_on = job.stop is None and (started.purpose == "grow" or started.drops)
    done = because("no_stop" if ran_on else "all_stopped")
    if started.purpose == "drain" and (left := _yet_to_empty(cluster, nodes)):
        done = because("still_on", nodes=left)
    return [*events, d.PlanCompleted(started.plan, started.purpose, started.job, cause=cause, reason=done)]


def nodes_after(job: Job, moves: Iterable[d.Move], drops: Collection[int]) -> tuple[str | None, ...]:
    """The job's nodes once it has made its moves, and gone without the slices that start at `drops`."""
    nodes = list(job.nodes)
    for move in (move for move in moves if move.job == job.id):
        nodes[move.rank : move.rank + len(move.nodes)] = move.nodes
    return tuple(without_slices(nodes, job.slice, drops) if drops else nodes)


def _yet_to_empty(cluster: Cluster, names: Iterable[str | None]) -> str:
    nodes = (cluster.nodes[name] for name in names if name)
    left = [
        node.name
        for node in nodes
        if node.health == "draining" or (node.rack and cluster.racks[node.rack].in_maintenance)
    ]
    return ", ".join(left[:4]) + (f" and {len(left) - 4} more" if len(left) > 4 else "")
