"""Sizes and nodes for jobs that their host starts: after a requeue, for a small start, and to grow."""

from rackward.controllers.scheduler.growth import plan_growth, runs_undisturbed
from rackward.events import decisions as d
from rackward.events.reasons import because
from rackward.events.times import rough_duration
from rackward.placement.draft import Draft
from rackward.placement.growth import grows_from, loses_no_work
from rackward.placement.outcome import Outcome
from rackward.placement.repair.choice import reserve_repairs
from rackward.placement.segments import find_segments, is_enough, requeue_keeping
from rackward.state.cluster import Cluster
from rackward.state.records import Job, Pool, Queued


def size_hosts_jobs(cluster: Cluster, pool: Pool, now: float, outcome: Outcome) -> None:
    """One decision at a time, so that two jobs never count on one node."""
    jobs = [job for job in cluster.in_order(cluster.to_size) if job.pool == pool.name]
    if not jobs:
        return
    with Draft(cluster, pool) as draft:
        if pool.acts:
            reserve_repairs(draft, now)
        for job in sorted(jobs, key=lambda job: job.place_in_queue):
            event: d.Decision | None = None
            if isinstance(job.state, Queued) and job.kept:
                event = _review_kept(cluster, job, job.state, now, outcome)
            elif pool.acts and job.phase == "queued":
                event = _start_small(cluster, job, now, outcome)
            elif pool.acts:
                event = _grow(cluster, job, now, outcome)
            if event is not None:
                outcome.add(event)
                return


def _review_kept(
    cluster: Cluster, job: Job, state: Queued, now: float, outcome: Outcome
) -> d.JobRequeued | None:
    pool = cluster.pool_of(job)
    if job.exit or job.observed.elsewhere:
        return None
    if not pool.writes:
        return d.JobRequeued(job.id, cause=job.ref, reason=because("not_acting", pool=pool.name))
    if state.ready_at is None:
        since, timeout = job.queued_at, pool.policy.degraded_timeout
    else:
        since, timeout = state.ready_at, pool.policy.start_timeout
    if outcome.due(since + timeout, now):
        why = because("kept_too_long", timeout=rough_duration(timeout))
        return d.JobRequeued(job.id, cause=job.ref, reason=why)
    if not (pool.acts and job.settled):
        return None
    again = requeue_keeping(cluster, job, job.ref, because("nodes_changed"))
    return None if again.keeps == job.kept else again


def _start_small(cluster: Cluster, job: Job, now: float, outcome: Outcome) -> d.JobRequeued | None:
    if not job.settled or job.plans or job.exit or job.observed.nodes or job.not_before is not None:
        return None
    segments = find_segments(cluster, job)
    nodes = len(segments) * job.slice
    if not is_enough(job, segments) or nodes >= job.spec.asked:
        return None
    # One that did not start on the nodes that it was given must not idle them again at once.
    if job.resized_at and not outcome.due(job.resized_at + cluster.pool_of(job).policy.start_timeout, now):
        return None
    why = because("starts_small", nodes=nodes, asked=job.spec.asked, least=job.least)
    return requeue_keeping(cluster, job, job.ref, why)


def _grow(cluster: Cluster, job: Job, now: float, outcome: Outcome) -> d.PlanStarted | None:
    """Its next run needs whole segments, so the plan keeps its standbys too."""
    if not (runs_undisturbed(job) and loses_no_work(job, now)):
        return None
    segments = find_segments(cluster, job)
    added = len(segments) * job.slice - job.spec.nodes
    nodes = tuple(sorted({name for segment in segments for name in segment}.difference(job.nodes)))
    if added <= 0 or not all(cluster.nodes[name].usable for name in nodes):
        return None
    due = grows_from(job, added, cluster.pool_of(job).policy, now)
    return plan_growth(cluster, job, nodes, added) if due is not None and outcome.due(due, now) else None
