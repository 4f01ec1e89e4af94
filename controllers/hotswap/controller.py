"""The hotswap controller: repairs jobs that lost a node, and swaps restart-safe work off draining nodes."""

from collections.abc import Iterator

from rackward.controllers.hotswap.departure import empty_closing_racks, empty_draining_nodes
from rackward.controllers.hotswap.hangs import answer_stalls
from rackward.controllers.hotswap.repairs import (
    call_off_reclaim,
    first_loss,
    repair_lost_ranks,
    requeue_whole,
)
from rackward.controllers.hotswap.standbys import fall_back
from rackward.events import decisions as d
from rackward.events.reasons import because
from rackward.events.times import rough_duration
from rackward.placement.draft import Draft
from rackward.placement.outcome import Outcome
from rackward.placement.plans import advance_plans
from rackward.placement.repair.lost_ranks import repairable
from rackward.placement.repair.round import RepairRound
from rackward.placement.stop_limits import next_stop_allowed
from rackward.state.cluster import Changes, Cluster
from rackward.state.doubt import runs_on
from rackward.state.records import Job, Pool
from rackward.state.sharing import has_room
from rackward.state.views import crashed_with_fault, host_name


class Hotswap:
    def decide(self, cluster: Cluster, changes: Changes, now: float) -> Outcome:
        outcome = advance_plans(cluster, ("reclaim", "drain", "grow"), now)
        if cluster.stalled and not outcome.groups:
            answer_stalls(cluster, now, outcome)
        if outcome.groups or not (
            cluster.broken or cluster.evicting or cluster.watched or cluster.windows or cluster.launched
        ):
            return outcome
        for pool in cluster.pools.values():
            if not changes.has_pool(pool.name):
                continue
            broken = [job for job in cluster.in_order(cluster.broken) if job.pool == pool.name]
            if pool.breaker:
                outcome.add_each(_keep_nodes_that_are_back(cluster, broken))
            if not pool.acts and not outcome.groups:
                _return_jobs_to_host(cluster, pool, broken, outcome)
            if cluster.ready and pool.plans_repairs and not outcome.groups:
                _repair_jobs(cluster, pool, [job for job in broken if repairable(cluster, job)], now, outcome)
        return outcome


def _keep_nodes_that_are_back(cluster: Cluster, broken: list[Job]) -> Iterator[d.JobAdopted]:
    for job in broken:
        if not runs_on(cluster, job) or job.plans or job.stop or job.observed.elsewhere or not job.settled:
            continue
        nodes = (cluster.nodes[loss.node] for loss in job.lost.values())
        if all(node.health != "failed" and node.rack and has_room(cluster, node.name, job) for node in nodes):
            seen = tuple(filter(None, job.observed.nodes))
            yield d.JobAdopted(job.id, seen, cause=first_loss(job), reason=because("ran_on"))
            return  # one at a time, so that two never claim one node


def _return_jobs_to_host(cluster: Cluster, pool: Pool, broken: list[Job], outcome: Outcome) -> None:
    """Where Rackward does not act, a broken job is left to the host, unless its nodes have come back."""
    for job in broken:
        left_to_host = job.spec.hosted or pool.release
        if not left_to_host or job.plans or job.stop or job.exit or job.observed.elsewhere:
            continue
        nodes = tuple(name for name in job.observed.nodes if name and has_room(cluster, name, job))
        back = all(cluster.nodes[loss.node].usable and loss.node in nodes for loss in job.lost.values())
        if back and job.settled and len(nodes) == len(job.nodes):
            why = because("host_placed", host=host_name(cluster))
            outcome.add(d.JobAdopted(job.id, nodes, cause=job.observed.ref, reason=why))
            return  # one at a time, so that two never claim one node
        down = job.placement.degraded_at is not None or not job.observed.nodes or None in job.observed.nodes
        if down and job.spec.hosted and pool.writes and not job.terms.launcher:
            why = because("not_acting", pool=pool.name)
            outcome.add(d.JobRequeued(job.id, cause=first_loss(job), reason=why))


def _repair_jobs(cluster: Cluster, pool: Pool, broken: list[Job], now: float, outcome: Outcome) -> None:
    """Each step waits until those before it have nothing to decide."""
    if pool.acts:
        _restart_crashed(cluster, pool, outcome)
        for job in cluster.in_order(cluster.launched):
            if job.pool == pool.name and (requeue := fall_back(cluster, job, now, outcome)):
                outcome.add(requeue)
    if outcome.groups:
        return
    if not pool.policy.hot_swap:
        for job in broken:
            outcome.add(*requeue_whole(pool, job))
        return
    with Draft(cluster, pool) as draft:
        repairs = RepairRound(draft, now)
        for step in (repair_lost_ranks, call_off_reclaim, empty_closing_racks, empty_draining_nodes):
            if not outcome.groups:
                step(repairs, outcome)
    if broken or cluster.evicting or cluster.windows:
        # Time alone can allow a stop that was ruled out.
        outcome.wake_at(next_stop_allowed(pool, now))
        outcome.wake_at(cluster.ledger.exempt_until if cluster.ledger.exempt_until > now else None)


def _restart_crashed(cluster: Cluster, pool: Pool, outcome: Outcome) -> None:
    for job in cluster.in_order(cluster.watched):
        if job.pool == pool.name and job.exit is not None and crashed_with_fault(cluster, job):
            why = because("crashed_with_fault", window=rough_duration(pool.policy.fault_window))
            outcome.add(d.JobRestarted(job.id, cause=job.exit.ref, reason=why))
