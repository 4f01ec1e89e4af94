"""When a job that brings its own standbys is requeued, because its launcher cannot swap a rank."""

from collections import Counter

from rackward.events import decisions as d
from rackward.events.reasons import because
from rackward.events.times import rough_duration
from rackward.placement.outcome import Outcome
from rackward.placement.segments import requeue_keeping
from rackward.state.cluster import Cluster
from rackward.state.doubt import runs_on
from rackward.state.records import Job, Loss
from rackward.state.views import host_name


def fall_back(cluster: Cluster, job: Job, now: float, outcome: Outcome) -> d.JobRequeued | None:
    """The backend's own repair, for a job that its launcher can neither repair nor shrink."""
    if not _may_requeue(job) or job.observed.elsewhere or not job.settled:
        return None
    if job.exit:
        if job.exit.outcome != "requeued" or not job.lost:
            return None
        why = because("host_requeued", host=host_name(cluster))
        return requeue_keeping(cluster, job, job.exit.ref, why)
    if runs_on(cluster, job):
        return None
    if job.terms.launcher == "lost":
        return requeue_keeping(cluster, job, job.observed.ref, because("launcher_lost"))
    if (deadline := launcher_deadline(cluster, job)) is None:
        return None
    losses = _unswapped(job)
    standbys = (cluster.nodes[name] for name in job.terms.standbys if name in cluster.nodes)
    ready = Counter(node.rack for node in standbys if node.health in ("healthy", "suspect"))
    short = Counter(loss.rack for loss in losses) - ready
    # One slice's other nodes may mend the rest of its rack, so this is the least that its launcher drops.
    if short and job.spec.nodes - len(short) * job.slice < job.least:
        why = because("no_standby", rack=min(short))
    elif outcome.due(deadline, now):
        why = because("not_swapped", window=rough_duration(cluster.pool_of(job).policy.fault_window))
    else:
        return None
    return requeue_keeping(cluster, job, losses[0].ref, why)


def launcher_deadline(cluster: Cluster, job: Job) -> float | None:
    """By when the launcher must have started a lost rank on a standby."""
    losses = _unswapped(job) if _may_requeue(job) else []
    return losses[0].at + cluster.pool_of(job).policy.fault_window if losses else None


def _may_requeue(job: Job) -> bool:
    # A job that Rackward places would be placed again at once, with the same report on its launcher.
    return job.phase == "placed" and job.spec.hosted and job.terms.requeues and bool(job.terms.launcher)


def _unswapped(job: Job) -> list[Loss]:
    """The earliest first. The launcher has reported a swap for the other lost ranks."""
    seen = job.observed.nodes
    losses = (loss for rank, loss in job.lost.items() if seen[rank : rank + 1] in ((None,), (loss.node,)))
    return sorted(losses, key=lambda loss: loss.at)
