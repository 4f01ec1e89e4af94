"""A shrunken job waits in the queue for the slices that it lacks. It takes only nodes that are free."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events.alternatives import Alternative
from rackward.events.reasons import because
from rackward.events.roles import one_role
from rackward.placement.draft import Draft
from rackward.placement.growth import grows_from, loses_no_work
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need, need_of
from rackward.state.records import Job, Queued


def missing_slices(draft: Draft, now: float, outcome: Outcome) -> Iterator[Job]:
    """For each job that should grow now, a waiting job of the slices that fit, or else of one."""
    cluster = draft.cluster
    for job in cluster.in_order(cluster.shrunk):
        if job.pool != draft.pool.name or not job.resizable or not runs_undisturbed(job):
            continue
        if not loses_no_work(job, now):
            continue
        added = room_to_grow(draft, job, now) or job.slice
        if (due := grows_from(job, added, draft.policy, now)) is not None and outcome.due(due, now):
            yield as_waiting(draft, job, added, due)


def room_to_grow(draft: Draft, job: Job, now: float) -> int:
    """In nodes, no more than it lacks."""
    return draft.capacity(need_of(as_waiting(draft, job, job.spec.asked - job.spec.nodes, now))) * job.slice


def runs_undisturbed(job: Job) -> bool:
    busy = job.lost or job.stop or job.plans or job.exit or job.training.stall or job.terms.not_running
    return job.settled and job.observed.whole and not (busy or job.observed.elsewhere)


def as_waiting(draft: Draft, job: Job, nodes: int, since: float) -> Job:
    """More nodes for a job that has some, as a job of their own. No rack that it fills is held for them."""
    cluster, spec, terms = draft.cluster, job.spec, job.terms
    own = Counter(cluster.nodes[name].rack for name in job.nodes if name)
    racks = {
        rack
        for rack in draft.rooms.by_rack.keys() & (draft.rooms.by_rack if terms.racks is None else terms.racks)
        if not own[rack] or (not spec.spread and len(cluster.racks[rack].nodes) - own[rack] >= job.slice)
    }
    kept = (name for name in job.nodes if name and cluster.nodes[name].rack in racks)
    terms = replace(terms, racks=tuple(sorted(racks)), excluded=(*terms.excluded, *kept), service=None)
    spec = replace(spec, kind="placed", nodes=nodes, min_nodes=None, full_nodes=None)
    return replace(
        job, spec=spec, terms=terms, roles=one_role(nodes, job.slice), state=Queued(), queued_at=since
    )


def most_that_fits(draft: Draft, job: Job, need: Need) -> Need:
    """For a waiting job whose least size fits."""
    if need.nodes >= job.spec.nodes:
        return need
    return replace(need, nodes=draft.capacity(replace(need, nodes=job.spec.nodes)) * need.slice)


def plan_growth(
    cluster: Cluster, job: Job, nodes: tuple[str, ...], added: int, lost: Sequence[Alternative] = ()
) -> d.PlanStarted:
    """It keeps the nodes until the job has saved. No stop is ordered yet, and most jobs need none."""
    why = because("room_to_grow", added=added, missing=job.spec.asked - job.spec.nodes)
    name, moves = f"{cluster.seq}-{nodes[0]}", (d.Move("grow", job.id, job.spec.nodes, nodes),)
    return d.PlanStarted(
        name, "grow", job.id, moves, (job.id,), cause=job.observed.ref, reason=why, alternatives=tuple(lost)
    )
