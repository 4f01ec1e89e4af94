"""Folds facts. They change what is observed and asked, and never an intent."""

from typing import assert_never

from msgspec.structs import replace

from rackward.events import facts as f
from rackward.state.cluster import Cluster
from rackward.state.fold.cliques import locate
from rackward.state.fold.health import fold_health
from rackward.state.fold.intent import classify, edit_job, edit_node, occupy, occupy_only
from rackward.state.fold.progress import begin_run, end_stall, fold_progress
from rackward.state.fold.validation import report_test
from rackward.state.records import Exit, Job, OpenRequest, Placed, SourceState, Submitted
from rackward.state.transitions import step_release


def fold_fact(cluster: Cluster, fact: f.Fact, ref: str, by: str) -> None:
    ledger = cluster.ledger
    match fact:
        # Cases are tried in order, so the commonest come first.
        case f.AllocationSeen() | f.JobExited() | f.JobStopped():
            _report(cluster, fact, ref)
        case f.JobSubmitted():
            if fact.job not in cluster.jobs:
                order = cluster.count("submitted")
                new = cluster.jobs[fact.job] = Job(fact.job, fact.spec, fact.terms, order, cluster.time, ref)
                if _is_resized_replica(cluster, new):
                    new.state = Submitted(front=True)
                if fact.spec.gpus:  # the host may run it beside others before it is admitted
                    classify(new, (cluster.pools.get(fact.spec.pool) or cluster.pool_of(new)).policy)
                cluster.changes.jobs.add(fact.job)
        case f.ProgressSeen() | f.JobStalled() | f.WatchEnded():
            fold_progress(cluster, fact, ref)
        case f.MemoKept():
            ledger.memos[fact.key] = fact.figures
        case f.NodeSeen():
            node = edit_node(cluster, fact.node)
            above = node.place.switches[:1] if node.place else ()
            node.listed_switch, node.clique_wins, node.seen_ref = fact.switch, fact.rough, ref
            node.seen_switch = fact.switch or "".join(above)
            locate(cluster, node, fact.rack, node.clique, ref)
        case f.NodeGone():
            if fact.node in cluster.nodes:
                node = edit_node(cluster, fact.node)
                node.seen_switch, node.listed_switch, node.seen_ref, node.place = "", "", ref, None
                locate(cluster, node, "", "", ref)
        case f.PlaceSeen():
            if fact.node in cluster.nodes and cluster.nodes[fact.node].listed_rack:
                node = edit_node(cluster, fact.node)
                node.place, node.seen_ref = fact, ref
                node.seen_switch = node.listed_switch or "".join(fact.switches[:1])
        case f.RanksLaunched():
            if fact.job in cluster.jobs and _has_the_job(fact, cluster.jobs[fact.job].observed.launch):
                launched = edit_job(cluster, fact.job)
                launched.observed.launch, launched.observed.launch_at = fact, cluster.time
        case f.CliqueSeen():
            node = edit_node(cluster, fact.node)
            locate(cluster, node, node.listed_rack, fact.clique, ref)
        case f.SignalRaised() | f.NodeBooted() | f.NodeChecked():
            fold_health(cluster, fact, ref, by)
        case f.SignalCleared() | f.RemedyStarted() | f.RemedyFinished():
            if fact.node in cluster.nodes:
                fold_health(cluster, fact, ref, by)
        case f.ValidationFinished():
            report_test(cluster, fact, ref)
        case f.SourceSynced():
            ledger.source = SourceState(fact.source, False, "", ref)
            ledger.synced_at = cluster.time
            cluster.changes.everything = True
        case f.SourceLost():
            since = ledger.source.since if ledger.source and ledger.source.lost else ledger.time
            ledger.source = SourceState(fact.source, True, fact.why, ref, since)
        case f.JobChanged():
            _terms(cluster, fact)
        case f.ActionRefused():
            if fact.rack in cluster.racks:
                cluster.racks[fact.rack].refusal = fact.why
            job = cluster.jobs.get(fact.job)
            if job is not None and fact.generation == job.intent.generation and not job.settled:
                job.intent.refusal, job.intent.refused_by = fact.why, fact.nodes
                cluster.changes.jobs.add(job.id)
        case f.BackendReleased():
            pool = cluster.pools.get(fact.pool)
            was_asked = pool is not None and pool.release == "asked"
            if pool is not None and step_release(pool, "released"):
                # A resume that came during the release had to wait for it, or jobs would have stayed held.
                if was_asked and pool.mode == "enforce" and not pool.paused:
                    step_release(pool, "resume")
                give_up_intents(cluster, ref)
        case f.BackendResumed():
            pool = cluster.pools.get(fact.pool)
            if pool is not None and step_release(pool, "resumed"):
                cluster.changes.everything = True
        case f.Request():
            cluster.inbox[ref] = OpenRequest(fact, by)
            if isinstance(fact, f.VerdictRequested) and fact.verdict != "return":
                edit_node(cluster, fact.node).open_requests += 1
        case _:
            assert_never(fact)


def _is_resized_replica(cluster: Cluster, new: Job) -> bool:
    """It reads every job, since a rebuild has no index. That leaves out a Deployment's many single pods."""
    if new.terms.service is None or new.spec.nodes == 1:
        return False
    alike = (old for old in cluster.jobs.values() if old.spec.name == new.spec.name)
    return any(old.nodes and len(old.nodes) != new.spec.nodes for old in alike)


def _has_the_job(new: f.RanksLaunched, last: f.RanksLaunched | None) -> bool:
    return last is None or not last.epoch or new.epoch > last.epoch or new.launcher == last.launcher


def _terms(cluster: Cluster, fact: f.JobChanged) -> None:
    job = cluster.jobs.get(fact.job)
    if job is None or fact.revision <= job.terms_revision:
        return
    edit_job(cluster, job.id)
    if fact.terms.not_running != job.terms.not_running:
        end_stall(cluster, job)
    job.terms, job.terms_revision = fact.terms, fact.revision
    if fact.terms.min_nodes and not (job.spec.min_nodes or job.spec.roles):
        job.spec = replace(job.spec, min_nodes=min(fact.terms.min_nodes, job.spec.nodes))
    classify(job, cluster.pool_of(job).policy)
    _time_missing_ranks(cluster, job)
    cluster.changes.nodes.update(job.occupied, filter(None, job.nodes))
    cluster.changes.fleet = True
    if job.observed.nodes and job.settled and job.terms.launcher:
        occupy_only(cluster, job, job.observed.nodes)
    elif job.observed.nodes:
        occupy(cluster, job, job.terms.standbys)


def _report(cluster: Cluster, fact: f.AllocationSeen | f.JobStopped | f.JobExited, ref: str) -> None:
    job = cluster.jobs.get(fact.job)
    if job is None or not job.observed.is_older_than(fact.revision, fact.generation):
        return
    if job.spec.external and job.outcome:
        return
    cluster.changes.jobs.add(job.id)
    observed, intent, now = job.observed, job.intent, cluster.ledger.time
    was_settled, answers = job.settled, fact.generation > observed.generation
    current = fact.generation >= intent.generation or was_settled
    before = observed.nodes
    nodes = observed.nodes = fact.nodes if type(fact) is f.AllocationSeen else ()
    if nodes != before:
        begin_run(cluster, job)
    observed.revision = fact.revision
    if fact.progress is not None:
        observed.progress = fact.progress
    observed.outcome, observed.at, observed.ref = "", now, ref
    if nodes and (not before or (answers and job.terms.repair == "requeue")):
        job.run.started_at = now
        if job.terms.repair == "requeue" and current and not job.lost:
            job.placement.fault_at = None  # no process of this run has met that fault
    if type(fact) is f.JobExited:
        observed.outcome = fact.outcome
        if fact.outcome == "failed" and fact.generation < intent.restarted and not current:
            return  # the crash that the restart answers
        # An exited job stays so whatever intent is on its way, so nothing is left to wait for.
        current = True
        if job.phase != "ended" and (job.exit is None or job.exit.outcome != fact.outcome):
            crashed_on = tuple(filter(None, before)) if fact.outcome == "failed" else ()
            job.exit = Exit(fact.outcome, now, ref, crashed_on)
    if current:
        _settle(cluster, job)
    else:
        observed.generation = max(observed.generation, fact.generation)
        occupy(cluster, job, nodes)
    _time_missing_ranks(cluster, job)
    if not nodes:
        observed.elsewhere = False
        if type(fact) is f.JobStopped and current and job.phase == "placed":
            if job.exit and job.exit.outcome == "failed" and not cluster.pool_of(job).writes:
                job.exit = None  # a restart that a release gave up was made after all
            waits_as_told = job.stop is not None or (job.lost and not was_settled)
            job.exit = job.exit or (None if waits_as_told else Exit("requeued", now, ref))
    elif job.phase != "ended" and job.spec.managed:
        job.exit = None
        if not current:
            # A placement that did start after all is adopted, where withdrawing it would stop the job.
            moved = job.not_before is not None if answers else nodes != before
            observed.elsewhere = (observed.elsewhere or moved) and seen_elsewhere(job)
            return
        observed.elsewhere = seen_elsewhere(job)
        if not observed.elsewhere and None not in nodes:
            job.run.was_whole = True
            if not job.lost:
                job.placement.taken_off = ()
            if job.retry.attempts:
                job.retry = replace(job.retry, attempts=0)


def _settle(cluster: Cluster, job: Job) -> None:
    """Nothing more is awaited of the backend, so the job is only where it was last seen."""
    intent, placed = job.intent, job.state
    job.observed.generation, intent.refusal, intent.refused_by = intent.generation, "", ()
    if type(placed) is Placed:
        placed.unconfirmed = []
    occupy_only(cluster, job, job.observed.nodes)


def _time_missing_ranks(cluster: Cluster, job: Job) -> None:
    if None not in job.observed.nodes or not job.settled or job.terms.not_running:
        job.run.short_since = None
    elif job.run.short_since is None:
        job.run.short_since = cluster.time


def give_up_intents(cluster: Cluster, ref: str) -> None:
    """In pools where Rackward no longer writes, what is not yet carried out never will be."""
    cluster.changes.everything = True
    for job in cluster.jobs.values():
        # A cancel was confirmed to its user, so it is still carried out once Rackward writes again.
        if not cluster.pool_of(job).writes and job.phase != "ended":
            _settle(cluster, job)
            if job.phase in ("queued", "placed") and job.spec.managed:
                observed = job.observed
                observed.elsewhere = bool(observed.nodes) and seen_elsewhere(job)
                if observed.outcome or (job.phase == "placed" and not observed.nodes):
                    job.exit = job.exit or Exit(observed.outcome or "requeued", cluster.time, ref)


def seen_elsewhere(job: Job) -> bool:
    """Whether the host has the whole job on other nodes than were intended."""
    seen, placed = job.observed.nodes, job.placement
    if seen == tuple(placed.nodes) or None in seen:
        return False
    return list(seen) != [name or placed.lost[rank].node for rank, name in enumerate(placed.nodes)]
