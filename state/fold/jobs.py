"""Folds the decisions about a job: the step of `JOB_LIFE`, and then what else each one changes."""

from math import gcd
from typing import assert_never

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events.roles import one_role
from rackward.state.cluster import Cluster
from rackward.state.fold.facts import seen_elsewhere
from rackward.state.fold.intent import (
    assign,
    avoid,
    classify,
    edit_job,
    expire_avoided,
    lose,
    lose_rank,
    occupy,
    occupy_only,
    raise_generation,
    rearrange,
    vacate,
)
from rackward.state.fold.plans import order_stop
from rackward.state.fold.progress import end_stall, fold_hang
from rackward.state.hangs import stopped_for_hang
from rackward.state.records import Ended, Job, JobPhase, Phase, Placed, Queued, Submitted
from rackward.state.transitions import next_phase

KEPT_JOBS = 1000


def fold_job(cluster: Cluster, event: d.JobDecision, ref: str) -> None:
    job = edit_job(cluster, event.job)
    before = job.state
    phase = next_phase(before.phase, event)
    if phase is None:
        return
    if phase != "stays":
        if type(before) is not Submitted:  # which holds nothing yet
            vacate(cluster, job)
        job.state = _new_record(phase, before, event)
        if isinstance(before, Queued) and before.kept and job.settled:
            occupy_only(cluster, job, job.observed.nodes)
    match event:
        case d.JobAdmitted():
            _admit(cluster, job, before, event, ref)
        case d.JobPlaced():
            _start(cluster, job, event.nodes, ref)
            job.run.was_whole = False
            raise_generation(cluster, job)
        case d.JobEnded() | d.JobRejected():
            _end(cluster, job, before, event)
        case d.JobAdopted():
            _adopt(cluster, job, before, event, ref)
        case d.JobRequeued() | d.PlacementWithdrawn():
            _requeue(cluster, job, before, event, ref)
        case d.RankLost():
            _lose_rank(cluster, job, event, ref)
        case d.NodeSwapped():
            _swap(cluster, job, event)
        case d.SliceMoved():
            _move_slice(cluster, job, event)
        case d.JobResized():
            _resize(cluster, job, event)
        case d.JobDegraded():
            _degrade(cluster, job, event)
        case d.JobRestarted():
            _restart(cluster, job)
        case d.JobHung():
            fold_hang(cluster, job, event, ref)
        case d.StopOrdered():
            order_stop(cluster, job, event)
        case _:
            assert_never(event)


def _new_record(phase: Phase, before: JobPhase, event: d.JobDecision) -> JobPhase:
    if phase == "placed":
        return Placed()
    if phase == "ended":
        return Ended(event.outcome if isinstance(event, d.JobEnded) else "rejected")
    if type(event) is d.PlacementWithdrawn:
        return Queued(not_before=event.until)
    return Queued(
        front=(isinstance(before, Queued | Submitted) and before.front)
        or (type(event) is d.JobRequeued and event.front)
    )


def _admit(cluster: Cluster, job: Job, before: JobPhase, event: d.JobAdmitted, ref: str) -> None:
    spec, is_new = job.spec, type(before) is Submitted
    if (spec.kind, spec.priority, spec.restart_safe) != (event.kind, event.priority, event.restart_safe):
        job.as_submitted = job.as_submitted or spec
        job.spec = replace(spec, kind=event.kind, priority=event.priority, restart_safe=event.restart_safe)
    job.roles = event.roles or one_role(spec.nodes, event.slice)
    job.no_spares = event.no_spares
    job.admitted_under = cluster.ledger.policy_ref
    if is_new:
        job.queued_at = job.submitted_at
    if type(job.state) is Placed:
        cluster.changes.nodes.update(filter(None, job.nodes))
    else:
        if is_new or job.spec.placed_by_rackward:
            job.pool = event.pool
        job.ref = ref
        job.observed.elsewhere = job.observed.whole and job.spec.managed
    classify(job, cluster.pool_of(job).policy)
    cluster.changes.nodes.update(job.occupied)


def _start(cluster: Cluster, job: Job, nodes: tuple[str, ...], ref: str) -> None:
    job.ref = ref
    assign(cluster, job, 0, nodes)
    if job.spec.min_nodes:
        _set_size(cluster, job, len(nodes))


def _set_size(cluster: Cluster, job: Job, size: int) -> None:
    if size != job.spec.nodes:
        cluster.changes.nodes.update(job.occupied, filter(None, job.nodes))
        job.spec = job.spec.resized(size)
        job.roles = one_role(size, gcd(size, *(role.slice for role in job.roles)))
        job.resized_at = cluster.time


def _resize(cluster: Cluster, job: Job, event: d.JobResized) -> None:
    rearrange(cluster, job, event.nodes)
    _set_size(cluster, job, len(event.nodes))
    cluster.count("shrinks" if len(event.nodes) < event.was else "growths")
    if not event.by_host:
        raise_generation(cluster, job)
        return
    job.observed.elsewhere = job.observed.elsewhere and seen_elsewhere(job)
    for name in filter(None, event.nodes):
        _lose_if_failed(cluster, name)


def _adopt(cluster: Cluster, job: Job, before: JobPhase, event: d.JobAdopted, ref: str) -> None:
    _start(cluster, job, event.nodes, ref)
    observed = job.observed
    job.run.was_whole = True
    # The host may have moved it again, or stopped it, since the scheduler looked.
    observed.elsewhere = observed.whole and observed.nodes != event.nodes
    _set_size(cluster, job, len(event.nodes))
    job.pool = cluster.pool_at(cluster.nodes[event.nodes[0]]).name
    classify(job, cluster.pool_of(job).policy)
    was_stopping = isinstance(before, Placed) and before.stop is not None
    if was_stopping or not job.settled or not observed.nodes:
        raise_generation(cluster, job)
    for name in event.nodes:
        _lose_if_failed(cluster, name)


def _lose_if_failed(cluster: Cluster, name: str) -> None:
    """For a node that Rackward did not choose, and whose verdict came first."""
    node = cluster.nodes[name]
    if node.health == "failed":
        for job in node.jobs:
            cluster.jobs[job].placement.fault_at = cluster.time
        lose(cluster, node, node.verdict_ref)


def _requeue(
    cluster: Cluster, job: Job, before: JobPhase, event: d.JobRequeued | d.PlacementWithdrawn, ref: str
) -> None:
    # The host has queued it already. Telling it to could stop the job that it has started since.
    follows_host = isinstance(event, d.JobRequeued) and event.by_host and job.settled
    # Its run has met a fault, so a crash that overtakes this requeue must not end the job.
    met_fault = isinstance(before, Placed) and before.fault_at is not None
    may_crash = met_fault and job.terms.repair == "requeue" and not follows_host
    job.ref, job.why, job.run.was_whole = ref, event.reason, False
    if isinstance(event, d.PlacementWithdrawn):
        avoid(cluster, job, event.avoid, job.retry.attempts + 1)
        # The report of its start may have come just ahead of this decision.
        job.observed.elsewhere |= job.settled and job.observed.whole
    expire_avoided(cluster, job)
    size = event.size if isinstance(event, d.JobRequeued) else None
    if size and size != job.spec.nodes and isinstance(before, Placed):
        cluster.count("shrinks" if size < job.spec.nodes else "growths")
    _set_size(cluster, job, size or job.spec.asked)
    if job.exit is not None and job.exit.outcome in ("requeued", "failed" if may_crash else ""):
        job.exit = None
    cluster.changes.fleet = True  # racks may have gone while it ran
    if isinstance(before, Placed):
        job.queued_at = cluster.time
        if not follows_host:
            raise_generation(cluster, job)
        if may_crash:
            job.intent.restarted = job.intent.generation
    if isinstance(event, d.JobRequeued) and event.keeps:
        job.state = Queued(front=job.at_front, kept=event.keeps, ready_at=cluster.time if size else None)
        occupy(cluster, job, event.keeps)
        cluster.changes.nodes.update(event.keeps)
        if not isinstance(before, Placed):
            raise_generation(cluster, job)


def _end(cluster: Cluster, job: Job, before: JobPhase, event: d.JobEnded | d.JobRejected) -> None:
    known_to_backend = job.exit is None or job.exit.outcome == "requeued"
    outcome = event.outcome if isinstance(event, d.JobEnded) else "rejected"
    job.state = _failure(cluster, job, before) if outcome == "failed" else Ended(outcome, cluster.time)
    job.why, job.exit, job.observed.elsewhere = event.reason, None, False
    if outcome != "rejected" and (known_to_backend or job.occupied):
        raise_generation(cluster, job)
    if job.spec.external:  # its launcher may be dead, and then nobody would ever say that it has left
        job.observed.nodes = ()
        occupy_only(cluster, job, ())
    end_stall(cluster, job)
    cluster.count(outcome)
    ended = cluster.ledger.ended
    ended[job.id] = None
    if len(ended) > KEPT_JOBS:
        _forget_oldest(cluster)


def _failure(cluster: Cluster, job: Job, before: JobPhase) -> Ended:
    placed = before if type(before) is Placed else Placed()
    lost = [loss.node for loss in placed.lost.values()]
    nodes = tuple(dict.fromkeys([*lost, *filter(None, placed.nodes), *(job.exit.nodes if job.exit else ())]))
    met_fault = lost if placed.fault_at is not None else ()
    faulty = tuple(name for name in nodes if name in met_fault or cluster.nodes[name].health == "failed")
    return Ended("failed", cluster.time, nodes, faulty)


def _forget_oldest(cluster: Cluster) -> None:
    ended = cluster.ledger.ended
    done: list[str] = []
    for name in ended:
        if len(ended) - len(done) <= KEPT_JOBS:
            break
        job = cluster.jobs[name]
        in_a_plan = cluster.plans and any(name in plan.dropped for plan in cluster.plans.values())
        if name in cluster.changes.jobs:
            break  # the indexes have yet to see it end
        if job.settled and not job.occupied and not in_a_plan:
            done.append(name)
    for name in done:
        del ended[name], cluster.jobs[name]


def _lose_rank(cluster: Cluster, job: Job, event: d.RankLost, ref: str) -> None:
    if job.id in (node := cluster.nodes[event.node]).jobs:
        lose_rank(cluster, job, node, ref)
    if event.avoid:
        is_first = len(job.lost) == 1  # ranks that are given up together count as one attempt
        avoid(cluster, job, (*job.retry.avoided, event.node), job.retry.attempts + is_first)


def _swap(cluster: Cluster, job: Job, event: d.NodeSwapped) -> None:
    if event.new in job.terms.standbys:
        job.terms = replace(job.terms, standbys=tuple(n for n in job.terms.standbys if n != event.new))
    assign(cluster, job, event.rank, [event.new])
    cluster.count("swaps")
    if event.by_launcher:
        job.observed.elsewhere = job.observed.elsewhere and seen_elsewhere(job)
        _lose_if_failed(cluster, event.new)
        return
    if event.rank not in job.placement.unconfirmed:
        job.placement.unconfirmed.append(event.rank)
    raise_generation(cluster, job)


def _move_slice(cluster: Cluster, job: Job, event: d.SliceMoved) -> None:
    assign(cluster, job, event.rank, event.nodes)
    placed = job.placement
    placed.unconfirmed = [rank for rank in placed.unconfirmed if job.start_of(rank) != event.rank]
    raise_generation(cluster, job)
    if not event.by_defrag:
        cluster.count("slice_moves")


def _degrade(cluster: Cluster, job: Job, event: d.JobDegraded) -> None:
    placed = job.placement
    job.why, placed.degraded_ranks = event.reason, event.ranks
    if placed.degraded_at is None:
        placed.degraded_at = cluster.time
    raise_generation(cluster, job)


def _restart(cluster: Cluster, job: Job) -> None:
    if stopped_for_hang(job):
        job.placement.stop = None
        if job.exit is None:
            job.placement.fault_at = job.placement.fault_at if job.lost else None
            raise_generation(cluster, job)
            return
    # The owner may have cancelled it since the decision was made.
    if job.exit is None or job.exit.outcome in ("failed", "requeued"):
        job.exit = job.placement.fault_at = None  # one fault accounts for one crash
        raise_generation(cluster, job)
        job.intent.restarted = job.intent.generation
