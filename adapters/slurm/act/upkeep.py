"""Writes that a job needs between intents: late requeues, stale notices, sizes and renewed start times."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from rackward.adapters.slurm.act.job_writes import keep_waiting, leave_to_slurm, update_job
from rackward.adapters.slurm.act.output import Output
from rackward.adapters.slurm.act.requeue import requeue
from rackward.adapters.slurm.api.config import SlurmConfig
from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.marks import notified_by, with_notice
from rackward.adapters.slurm.observe.reports import saved_and_left
from rackward.adapters.slurm.sizes import next_changes
from rackward.adapters.slurm.start_times import is_deferred
from rackward.events.jobs import job_id
from rackward.state.cluster import Cluster
from rackward.state.hangs import recent_hang
from rackward.state.records import Job
from rackward.state.views import job_state


def upkeep_for(
    cluster: Cluster, known: Job, job: SlurmJob, config: SlurmConfig
) -> Callable[[], Awaitable[None]] | None:
    if saved_and_left(job) and known.phase in ("queued", "placed"):
        # Also while its intent waits out a back-off: until the requeue, `scancel` cannot reach it.
        why = "requeued, since it exited on the checkpoint signal of a move that was cancelled"
        return partial(requeue, job, config, job.mark, why if known.settled else "", Output())
    if not known.settled or known.phase == "submitted":
        return None
    if notified_by(job.admin_comment) and not job.exited and _has_nothing_to_tell(cluster, known):
        # The process that gave the notice may not have lived to take it back.
        return partial(update_job, job, f"AdminComment={with_notice(job.admin_comment, '', '')}")
    in_queue = job.phase == "pending" and known.phase == "queued" and not known.kept
    if in_queue and (changes := next_changes(job, None)):
        return partial(update_job, job, *changes)
    if job.phase != "pending" or job.step != "waiting":
        return None
    if known.outcome == "rejected" or not known.spec.placed_by_rackward:  # Rackward will never place it
        return partial(leave_to_slurm, job, config, Output())
    pool = cluster.pool_of(known)
    lapse = pool.policy.fail_open_after
    if pool.acts and is_deferred(job) and job.mark.until - time.time() < lapse / 2:
        return partial(keep_waiting, job, config, lapse)
    return None


def _has_nothing_to_tell(cluster: Cluster, known: Job) -> bool:
    first = cluster.jobs.get(job_id(known.name, "1"))  # the reason why that was left to Slurm stays
    rejected = first is not None and first.outcome == "rejected"
    if rejected or known.terms.protection or known.intent.refusal or known.not_before:
        return False
    if known.training.unseen or recent_hang(cluster, known):
        return False
    return job_state(known) == "running" or (job_state(known) == "queued" and known.spec.hosted)
