"""Folds what watchers say of jobs' steps, and the decision that a job has hung."""

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.state.cluster import Cluster
from rackward.state.fold.intent import edit_job, edit_node, raise_generation
from rackward.state.fold.plans import count_stop
from rackward.state.hangs import fruitless_restarts, is_hard
from rackward.state.records import Blame, Hang, Job, Signal, Silence, Stall, Stop

KEPT = 16  # of a job's or a node's hangs
# A watcher may see a run start this long before the log hears of it.
_START_SLACK = 30.0


def fold_progress(cluster: Cluster, fact: f.ProgressFact, ref: str) -> None:
    """Most of these change nothing that a controller reads, and so do not mark the job as changed."""
    job = cluster.jobs.get(fact.job)
    if job is None:
        return
    if isinstance(fact, f.JobStalled):
        _stall(cluster, job, fact, ref)
        return
    training, now = job.training, cluster.time
    unseen = fact.why if isinstance(fact, f.WatchEnded) else ""
    if unseen != training.unseen or training.step is None or job.stop is not None or job.spec.full_nodes:
        edit_job(cluster, job.id)
    training.unseen = unseen
    end_stall(cluster, job)
    if isinstance(fact, f.ProgressSeen):
        training.step, training.step_at = fact.last.step, now - fact.last.ago
        training.step_time = fact.step_time or training.step_time
        training.save_time = fact.save_time or training.save_time
        training.save_every = fact.save_every or training.save_every
        if fact.saved:
            training.saved_step, training.saved_at = fact.saved.step, now - fact.saved.ago


def _stall(cluster: Cluster, job: Job, fact: f.JobStalled, ref: str) -> None:
    training, now = job.training, cluster.time
    stall = Stall(fact, now - fact.ago, ref, now)
    if fact.mended:
        if job.phase != "placed":
            return
        training.mended = [*training.mended[1 - KEPT :], stall]
    elif not job.observed.whole or job.terms.not_running or _is_of_an_earlier_run(job, stall):
        return
    edit_job(cluster, job.id)
    training.stall, training.unseen = stall, ""
    silences = cluster.ledger.silences
    known = silences.get(job.id) or Silence(stall.since, now)
    hard = known.hard if fact.evidence is None else is_hard(stall)
    silences[job.id] = Silence(stall.since, known.noticed, hard=hard)
    if fact.mended:
        end_stall(cluster, job)


def _is_of_an_earlier_run(job: Job, stall: Stall) -> bool:
    training, slack = job.training, min(_START_SLACK, stall.report.ago / 4)
    hang = training.hang
    stopped_at = hang.at if hang and hang.at <= training.began and not hang.event.by_launcher else 0.0
    return stall.since < max(stopped_at, training.began - slack)


def end_stall(cluster: Cluster, job: Job) -> None:
    if job.training.stall is None:
        return
    edit_job(cluster, job.id).training.stall = None
    del cluster.ledger.silences[job.id]


def begin_run(cluster: Cluster, job: Job) -> None:
    """Its ranks have changed, so its silence up to now says nothing of them."""
    job.training.began = cluster.time
    end_stall(cluster, job)


def fold_hang(cluster: Cluster, job: Job, event: d.JobHung, ref: str) -> None:
    training, now = job.training, cluster.time
    if training.stall is None and not event.by_launcher:
        return  # a step, or the end of that run, came just ahead of the decision
    restarts = fruitless_restarts(job) + (not event.in_storm)
    evidence = training.stall.report.evidence if training.stall and not event.by_launcher else None
    missing = evidence.missing if evidence else ""
    training.hang = Hang(event, now, ref, training.step, training.saved_step, restarts, missing)
    cluster.count("hangs")
    _blame(cluster, job, event, ref)
    if event.by_launcher:
        training.mended = [each for each in training.mended if each.ref != event.cause]
        return
    end_stall(cluster, job)
    count_stop(cluster, job)
    if event.why != "evidence":
        cluster.ledger.hung_at = now
    # A crash that overtakes the stop, as when NCCL's watchdog fires, is part of the hang.
    job.placement.stop, job.placement.fault_at = Stop(now, True, []), now
    raise_generation(cluster, job)


def _blame(cluster: Cluster, job: Job, event: d.JobHung, ref: str) -> None:
    culprit, training, now = event.culprit, job.training, cluster.time
    if culprit is None or not event.blame or culprit.node not in cluster.nodes:
        return
    blame = Blame(job.id, culprit, now)
    if event.blame == "rank":
        for earlier in training.blames:
            if earlier.culprit.rank == culprit.rank and earlier.culprit.sign == culprit.sign:
                cleared = edit_node(cluster, earlier.culprit.node)
                cleared.blames = tuple(each for each in cleared.blames if each != earlier)
    training.blames = (*training.blames[1 - KEPT :], blame)
    if event.blame == "rank":
        return
    node = edit_node(cluster, culprit.node)
    node.blames = (*node.blames[1 - KEPT :], blame)
    if event.blame == "node_again":
        detail = "it was the culprit of a second hang"
        node.signals["hang:culprit"] = Signal("drain", detail, now, ref, latched=True)
        node.signal_ref, node.blames = ref, ()
