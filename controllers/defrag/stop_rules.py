"""Which jobs a defrag may stop, beyond the limits on every stop."""

from rackward.placement.services import other_replicas
from rackward.placement.stop_limits import Bar, bar_to_stop, ends_by, next_stop_allowed, running_whole
from rackward.state.cluster import Cluster
from rackward.state.fold.plans import DAY
from rackward.state.records import Job, Pool
from rackward.state.views import checkpoint_time


def bar_to_move(cluster: Cluster, job: Job, waiting: Job, now: float) -> Bar:
    """Why a defrag for `waiting` may not stop `job` now."""
    pool = cluster.pool_of(waiting)
    policy, ours, theirs = pool.policy, job.terms.priority, waiting.terms.priority
    if bar := bar_to_stop(job, pool, now):
        return bar
    if job.terms.host_chooses:
        return "protected"  # it might start again just where it was
    if job.spec.priority > waiting.spec.priority:
        return "higher_priority"
    if ours is not None and theirs is not None and ours > theirs:
        return "higher_host_priority"
    if ends_by(job, now + checkpoint_time(cluster, job) + policy.restart_time, now):
        return "ends_soon"  # sooner than a move would have it running again
    if not running_whole(job) or not cluster.contested.isdisjoint(job.nodes):
        return "busy"
    service = job.terms.service
    if service and not (service.may_move and all(map(running_whole, other_replicas(cluster, job)))):
        return "service_budget"
    moves = job.stop_history.moves
    if moves and now < moves[-1] + policy.move_cooldown:
        return "move_cooldown"
    return "daily_moves" if sum(at + DAY > now for at in moves) >= policy.max_moves_per_day else ""


def next_limit_ends(cluster: Cluster, pool: Pool, now: float) -> float | None:
    """When time alone next allows a stop that is ruled out now."""
    policy = pool.policy
    ends = [next_stop_allowed(pool, now) or now]
    for history in (cluster.jobs[job].stop_history for job in cluster.moved):
        ends += (history.exempt_until, *(at + policy.move_cooldown for at in history.moves[-1:]))
        if len(history.moves) >= policy.max_moves_per_day:
            ends += (at + DAY for at in history.moves)
    return min((at for at in ends if at > now), default=None)
