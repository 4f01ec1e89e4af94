"""The scheduler's answers to what users and the backend do to jobs: cancels, exits and the host's choices."""

from collections.abc import Iterator

from rackward.controllers.scheduler.deadlines import Reprieve, choose_again, exit_deadline
from rackward.events import decisions as d
from rackward.events.facts import CancelRequested
from rackward.events.jobs import job_name
from rackward.events.reasons import because
from rackward.events.times import rough_duration
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Cluster
from rackward.state.records import Job
from rackward.state.sharing import has_room
from rackward.state.validity import rival_on
from rackward.state.views import host_name

LAUNCHER_SILENCE = 120.0  # a launcher reports every 40 s, and its ranks end within a lease of its death


def answer_cancels(cluster: Cluster, outcome: Outcome) -> None:
    ended: set[str] = set()
    for ref, asked in cluster.inbox.items():
        request = asked.request
        if not isinstance(request, CancelRequested):
            continue
        job = cluster.jobs.get(request.job)
        if job is None or job.phase == "ended" or job.id in ended:
            outcome.add(d.RequestDeclined(cause=ref, reason=because("unknown_job")))
        elif (
            job.spec.external
            or (job.spec.placed_by_rackward and not job.occupied)
            or (job.spec.managed and cluster.pool_of(job).writes)
        ):
            why = because("operator", who=asked.by, note=request.note)
            outcome.add(d.JobEnded(job.id, "cancelled", cause=ref, reason=why))
            ended.add(job.id)
        else:
            why = because("left_to_host", host=host_name(cluster))
            outcome.add(d.RequestDeclined(cause=ref, reason=why))


def follow_backend(cluster: Cluster, reprieve: Reprieve, now: float, outcome: Outcome) -> None:
    """Brings each job's intent in line with what has happened to it, with one step for a job at most."""
    adopted: set[str] = set()
    for job in cluster.in_order(cluster.watched | cluster.unsettled | cluster.broken):
        event: d.Decision | None = None
        if job.phase in ("ended", "submitted"):
            continue
        if job.exit is not None:
            event = _exit(cluster, job, now, outcome)
        elif job.observed.elsewhere:
            if (swaps := _swaps_by_launcher(cluster, job)) and adopted.isdisjoint(job.observed.nodes):
                adopted.update(filter(None, job.observed.nodes))
                outcome.add(*swaps)
            else:
                event = _adopt(cluster, job, adopted)
        elif job.not_before is not None or (job.retry.avoided and job.phase == "queued"):
            if outcome.due(job.retry.avoid_until if job.not_before is None else job.not_before, now):
                event = d.JobRequeued(job.id, cause=job.ref, reason=because("retry"))
        elif job.spec.external:
            event = _lost_launcher(cluster, job, reprieve, now, outcome)
        elif cluster.ready:
            outcome.add(*choose_again(cluster, job, reprieve, now, outcome))
        if event is not None:
            outcome.add(event)
    if not outcome.groups:
        outcome.add_each(_ranks_taken(cluster))


def _exit(cluster: Cluster, job: Job, now: float, outcome: Outcome) -> d.Decision | None:
    assert job.exit is not None
    pool = cluster.pool_of(job)
    if pool.release == "asked" and job.intent.restarted:
        return None  # the backend may have restarted it just before the release, and has yet to be heard
    if (deadline := exit_deadline(cluster, job)) is not None and not outcome.due(deadline, now):
        return None
    if job.exit.outcome == "requeued":
        why = because("host_requeued", host=host_name(cluster))
        return d.JobRequeued(job.id, by_host=True, cause=job.exit.ref, reason=why)
    barred = job.exit.outcome == "failed" and job.terms.repair == "none" and job.terms.protection
    detail = f"no fault would restart it, since {barred}" if barred and not job.terms.launcher else ""
    why = because("exited", outcome=job.exit.outcome, detail=detail)
    return d.JobEnded(job.id, job.exit.outcome, cause=job.exit.ref, reason=why)


def _lost_launcher(
    cluster: Cluster, job: Job, reprieve: Reprieve, now: float, outcome: Outcome
) -> d.Decision | None:
    """No backend has the job, so only its launcher's silence can tell that it is over."""
    if job.observed.launch is None:
        return None
    deadline = max(job.observed.launch_at, cluster.ledger.synced_at) + LAUNCHER_SILENCE
    if not outcome.due(reprieve.extend(deadline, now), now):
        return None
    why = because("launcher_silent", timeout=rough_duration(LAUNCHER_SILENCE))
    return d.JobEnded(job.id, "failed", cause=job.observed.ref, reason=why)


def _adopt(cluster: Cluster, job: Job, adopted: set[str]) -> d.Decision | None:
    nodes = tuple(name for name in job.observed.nodes if name)
    # Where another job's intent is in the way, that job first loses the rank.
    if not adopted.isdisjoint(nodes) or not all(has_room(cluster, name, job) for name in nodes):
        return None
    if not cluster.unracked.isdisjoint(nodes):
        return None  # their racks decide its pool
    adopted.update(nodes)
    cause, host = job.observed.ref, host_name(cluster)
    if job.spec.min_nodes and len(job.nodes) not in (0, len(nodes)) and not (job.plans or job.stop):
        why = because("resized_by", who="its launcher" if job.terms.launcher else host)
        return d.JobResized(job.id, len(job.nodes), nodes, by_host=True, cause=cause, reason=why)
    return d.JobAdopted(job.id, nodes, cause=cause, reason=because("host_placed", host=host))


def _ranks_taken(cluster: Cluster) -> Iterator[d.Decision]:
    """Ranks whose node is seen running other work, and not their own job."""
    for name in sorted(cluster.contested):
        for job in map(cluster.jobs.__getitem__, cluster.nodes[name].jobs):
            if (rival := rival_on(cluster, name, job)) is not None:
                why = because("taken", by=job_name(rival.id), node=name)
                yield d.RankLost(job.id, job.nodes.index(name), name, cause=rival.observed.ref, reason=why)


def _swaps_by_launcher(cluster: Cluster, job: Job) -> list[d.Decision]:
    """The swaps that make the intent what is seen, if that is all that has happened."""
    if not job.terms.launcher or job.phase != "placed" or len(job.observed.nodes) != len(job.nodes):
        return []
    swaps: list[d.Decision] = []
    for rank, new in enumerate(job.observed.nodes):
        if new is None or new == (old := job.node_at(rank)):
            continue
        rack, loss = cluster.nodes[new].rack, job.lost.get(rank)
        if cluster.nodes[new].job or rack != cluster.rack_at(job, rank):
            return []
        cause, why = loss.ref if loss else job.observed.ref, because("launcher", node=new)
        swaps.append(d.NodeSwapped(job.id, rank, old, new, rack, by_launcher=True, cause=cause, reason=why))
    return swaps
