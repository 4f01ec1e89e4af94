"""The scheduler: it alone admits and ends jobs, and it places the queue and keeps each pool's hold."""

from math import inf

from rackward.controllers.scheduler.admission import admit, admit_again, answer_misfits
from rackward.controllers.scheduler.deadlines import Reprieve
from rackward.controllers.scheduler.growth import missing_slices, plan_growth
from rackward.controllers.scheduler.lifecycle import answer_cancels, follow_backend
from rackward.controllers.scheduler.queue_pass import pass_over_queue
from rackward.controllers.scheduler.reserve import keep_reserves
from rackward.controllers.scheduler.restarts import size_hosts_jobs
from rackward.controllers.scheduler.spares import open_spares
from rackward.events import decisions as d
from rackward.events.reasons import because
from rackward.events.times import rough_duration
from rackward.placement.draft import Draft
from rackward.placement.outcome import AT_ONCE, Outcome
from rackward.placement.repair.choice import reserve_repairs
from rackward.state.cluster import Changes, Cluster
from rackward.state.records import Job


class Scheduler:
    def __init__(self, placer: type[Draft] = Draft) -> None:
        self._placer = placer
        self._reprieve = Reprieve()  # losing this in a restart only puts a withdrawal off again
        self._reviewed: dict[str, float] = {}  # each pool's hold; losing this costs one early review

    def decide(self, cluster: Cluster, changes: Changes, now: float) -> Outcome:
        outcome = Outcome()
        answer_cancels(cluster, outcome)
        if not outcome.groups:
            follow_backend(cluster, self._reprieve, now, outcome)
        if not outcome.groups:
            _apply_new_rules(cluster, changes, outcome)
        # The queue waits until the nodes that these decisions free are in the state.
        if outcome.groups or not cluster.ready:
            return outcome
        if not cluster.unracked and (changes.everything or changes.fleet):
            outcome.add_each(answer_misfits(cluster))
            if outcome.groups:
                return outcome
        outcome.add_each(keep_reserves(cluster, changes))
        if outcome.groups:
            return outcome
        arrivals = _admit(cluster, outcome)
        if len(outcome.groups) >= AT_ONCE:
            return outcome  # one that is still to be admitted may come first
        for pool in cluster.pools.values():
            own = [job for job in arrivals if job.pool == pool.name]
            if own or changes.has_pool(pool.name):
                _place_queue(self._placer(cluster, pool), own, self._reviewed, now, outcome)
                if cluster.to_size and not outcome.groups:
                    size_hosts_jobs(cluster, pool, now, outcome)
        return outcome


def _admit(cluster: Cluster, outcome: Outcome) -> list[Job]:
    """Answers the submissions, and returns the jobs that are Rackward's to place."""
    arrivals: dict[str, Job] = {}
    for job in cluster.in_order(cluster.submitted)[:AT_ONCE]:
        event, admitted = admit(cluster, job)
        if isinstance(event, d.JobRejected) and cluster.unracked:
            break  # the racks that it needs may be on their way
        if job.spec.placed_by_rackward and (job.name in cluster.names or job.name in arrivals):
            event = d.JobRejected(job.id, cause=job.ref, reason=because("name_in_use", name=job.name))
        outcome.add(event)
        never_ran = job.exit is None and not job.observed.nodes
        if isinstance(event, d.JobAdmitted) and event.kind == "placed" and never_ran:
            arrivals[job.name] = admitted
    return [job for job in arrivals.values() if job.wants_nodes]


def _apply_new_rules(cluster: Cluster, changes: Changes, outcome: Outcome) -> None:
    jobs = cluster.jobs if changes.everything else changes.jobs
    of_host = [job for job in jobs if job in cluster.jobs and not cluster.jobs[job].spec.placed_by_rackward]
    for job in cluster.in_order(of_host):
        if event := admit_again(cluster, job):
            outcome.add(event)


def _place_queue(
    draft: Draft, arrivals: list[Job], reviewed: dict[str, float], now: float, outcome: Outcome
) -> None:
    cluster, pool, hold = draft.cluster, draft.pool, None
    if pool.opened and not (pool.acts and (arrivals or cluster.queues[pool.name].members)):
        outcome.add_each(open_spares(cluster, pool, {}))
    if pool.acts and (arrivals or cluster.shrunk or cluster.queues[pool.name].members):
        with draft:
            reserve_repairs(draft, now)
            growing = {job.id: job for job in missing_slices(draft, now, outcome)}
            result = pass_over_queue(
                draft, [*arrivals, *growing.values()], now, reviewed.get(pool.name, -inf)
            )
        outcome.wake_at(result.wake)
        outcome.add_each(open_spares(cluster, pool, result.opened))
        for job, nodes in result.placed:
            if job.id in growing:
                outcome.add(
                    plan_growth(cluster, cluster.jobs[job.id], nodes, len(nodes), result.ruled_out[job.id])
                )
                continue
            why = because("packed" if job.gpus and draft.reason != "scattered" else draft.reason)
            if len(nodes) < job.spec.nodes:
                why = because("starts_small", nodes=len(nodes), asked=job.spec.nodes, least=job.least)
            why = result.on_spares.get(job.id, why)
            lost = tuple(result.ruled_out[job.id])
            outcome.add(d.JobPlaced(job.id, nodes, cause=job.ref, reason=why, alternatives=lost))
        hold, kept = result.hold, result.kept
        if kept is not None:
            outcome.wake_at(kept.wake)
            if kept.reviewed:
                reviewed[pool.name] = now
        if hold is not None and kept is not None and hold != pool.hold:
            job = growing.get(hold.job) or cluster.jobs[hold.job]
            waited = rough_duration(now - (job.queued_at or job.submitted_at))
            why = because("clears_sooner" if kept.sooner else "waited", waited=waited, busy=kept.busy)
            outcome.add(d.NodesHeld(job.id, pool.name, hold.racks, hold.for_moves, cause=job.ref, reason=why))
        if pool.hold is not None and pool.hold.job in {job.id for job, _ in result.placed} - growing.keys():
            return  # a placement ends its job's hold
    if hold is None and pool.hold is not None:
        why = because("hold_over") if pool.acts else because("not_acting", pool=pool.name)
        outcome.add(
            d.HoldReleased(pool.hold.job, pool.name, cause=cluster.jobs[pool.hold.job].ref, reason=why)
        )
