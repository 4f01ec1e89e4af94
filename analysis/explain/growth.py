"""What a shrunken job waits for before it grows back."""

from collections.abc import Iterator

from rackward.analysis.pools import why_not_acting
from rackward.analysis.text import counted, host_list, to_the_second
from rackward.controllers.scheduler.growth import room_to_grow
from rackward.placement.draft import Draft
from rackward.placement.growth import grows_from, loses_no_work
from rackward.state.cluster import Cluster
from rackward.state.records import Job


def why_small(cluster: Cluster, job: Job, now: float) -> str:
    """Empty for a job that has all that it asked for."""
    if not job.spec.full_nodes or job.phase != "placed":
        return ""
    return f"it has {job.spec.nodes} of its {job.spec.asked} nodes, and {_growth(cluster, job, now)}"


def ways_to_grow(cluster: Cluster, job: Job) -> Iterator[str]:
    if not job.spec.full_nodes or job.terms.fixed_size:
        return
    yield f"room for a slice of {job.slice}, so that it can grow"
    missed: list[str] = []
    for rack in cluster.rooms[job.pool].by_rack:
        nodes = cluster.racks[rack].nodes
        out = [name for name in nodes if not cluster.nodes[name].usable]
        missed += out if len(nodes) - len(out) < job.slice <= len(nodes) else ()
    if missed:
        yield f"the return of some of {host_list(sorted(missed))}"


def _growth(cluster: Cluster, job: Job, now: float) -> str:
    pool = cluster.pool_of(job)
    for plan in (cluster.plans[name].started for name in job.plans):
        if plan.purpose == "grow":
            return f"takes {host_list(plan.moves[0].nodes)} at its next checkpoint"
    if job.spec.external:
        return "its launcher grows it when a rack has standbys for a slice"
    if why := job.terms.fixed_size or why_not_acting(cluster, pool):
        return f"does not grow: {why}"
    if not loses_no_work(job, now):
        if not job.terms.allows_stop:
            return f"does not grow: {job.terms.protection or 'it may not be stopped'}"
        if job.training.step is None:
            return "does not grow, since it is not restart-safe and its checkpoints are not seen"
        return "grows only once it has shown regular checkpoints"
    with Draft(cluster, pool) as draft:
        room = room_to_grow(draft, job, now)
    if (due := grows_from(job, room or job.slice, pool.policy, now)) is None:
        return "ends too soon for growth to pay"
    if due > now:
        return f"grows no sooner than {to_the_second(due)}, so that this pays"
    if pool.hold and pool.hold.job == job.id:
        return f"grows once {host_list(pool.hold.racks)} has room, which is held for it"
    return "grows in its turn" if room else f"grows when a rack has {counted(job.slice, 'free node')} for it"
