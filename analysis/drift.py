"""What the host has done against the guarantees. It reads where jobs were seen, not where they should be."""

from collections.abc import Iterator

from msgspec import Struct

from rackward.analysis.text import called, counted, host_list, is_or_are, jobs_listed
from rackward.events.groups import grouped
from rackward.events.reasons import job_called
from rackward.events.roles import role_at, slice_sizes, slices_of
from rackward.state.cluster import Cluster
from rackward.state.records import Job, Node, Rack
from rackward.state.sharing import gpus_left
from rackward.state.views import host_name


class Drift(Struct):
    guarantee: str  # or "Spares", for the spare rule
    job: str
    nodes: list[str]
    text: str


class Split(Struct):
    job: str
    rank: int  # the slice's first
    racks: list[str]


def drift_of(cluster: Cluster) -> list[Drift]:
    jobs = cluster.in_order(job.id for job in cluster.jobs.values() if job.observed.nodes)
    seen_on = grouped((name, job) for job in jobs for name in dict.fromkeys(job.observed.nodes) if name)
    found = list(_shared(cluster, seen_on))
    for job in jobs:
        found += [*_split(cluster, job), *_unhealthy(cluster, job), *_on_other_nodes(cluster, job)]
    for rack in sorted(cluster.racks):
        found += _on_spares(cluster, cluster.racks[rack], seen_on)
    return found


def splits_seen(cluster: Cluster, job: Job) -> Iterator[Split]:
    """The job's slices that run in several racks. A foreign job has not said what must share one."""
    if not job.spec.managed or job.slice == 1 or job.phase == "ended":
        return
    for ranks in slices_of(job.roles, len(job.observed.nodes)):
        racks = {
            cluster.nodes[name].rack for name in job.observed.nodes[ranks.start : ranks.stop] if name
        } - {""}
        if len(racks) > 1:
            yield Split(job.name, ranks.start, sorted(racks))


def _since(node: Node, job: Job) -> int:
    return node.occupants.get(job.id, 0)


def _clash(cluster: Cluster, node: Node, jobs: list[Job]) -> bool:
    """Foreign work may share a node with more of its kind, and may use GPUs that Rackward cannot count."""
    managed = [job for job in jobs if job.spec.managed]
    known = (job for job in jobs if job.gpus or not job.spec.partial)
    return bool(managed) and (not all(job.gpus for job in managed) or gpus_left(cluster, node, known) < 0)


def _shared(cluster: Cluster, seen_on: dict[str, list[Job]]) -> Iterator[Drift]:
    shared: dict[tuple[str, ...], list[str]] = {}
    for name, jobs in seen_on.items():
        if len(jobs) > 1 and _clash(cluster, cluster.nodes[name], jobs):
            by_arrival = sorted((_since(cluster.nodes[name], job), job.order, job.name) for job in jobs)
            shared.setdefault(tuple(job for *_, job in by_arrival), []).append(name)
    for (*earlier, last), nodes in shared.items():
        text = f"{job_called(last)} runs on {host_list(nodes)} together with {jobs_listed(earlier)}"
        yield Drift("Exclusive", last, nodes, text)


def _split(cluster: Cluster, job: Job) -> Iterator[Drift]:
    if splits := list(splits_seen(cluster, job)):
        nodes = [
            name
            for split in splits
            for name in job.observed.nodes[split.rank : job.ranks_of(split.rank).stop]
            if name
        ]
        racks = sorted({rack for split in splits for rack in split.racks})
        sizes = slice_sizes(tuple(role_at(job.roles, split.rank)[1] for split in splits))
        slices = f"{counted(len(splits), 'slice')} of {sizes}"
        text = f"{called(job.id)} has {slices} split over {host_list(racks)}"
        yield Drift("Local", job.name, nodes, text)


def _unhealthy(cluster: Cluster, job: Job) -> Iterator[Drift]:
    """A node that fails under a job is a fault. Drift is a job that came to it afterwards, or unasked."""
    unasked = set(_unintended(job))
    out: dict[str, list[str]] = {}
    for node in (cluster.nodes[name] for name in job.observed.nodes if name):
        if node.health in ("failed", "draining", "proving"):
            judged_at = int(node.verdict_ref.partition(".")[0])
            if _since(node, job) > judged_at or node.name in unasked:
                out.setdefault(node.health, []).append(node.name)
    for health, nodes in out.items():
        where = f"{host_list(nodes)}, which {is_or_are(len(nodes))} {health}"
        text = f"{host_name(cluster)} runs {called(job.id)} on {where}"
        yield Drift("Healthy", job.name, nodes, text)


def _on_other_nodes(cluster: Cluster, job: Job) -> Iterator[Drift]:
    if nodes := _unintended(job):
        missing = [name for name in job.nodes if name and name not in job.observed.nodes]
        instead = f" instead of {host_list(missing)}" if missing else ", which Rackward did not give it"
        text = f"{host_name(cluster)} runs {called(job.id)} on {host_list(nodes)}{instead}"
        yield Drift("Minimal repair", job.name, nodes, text)


def _unintended(job: Job) -> list[str]:
    """A host that is only slow still has the job on its old nodes, and has not strayed."""
    if not job.observed.elsewhere or job.phase != "placed":
        return []
    intended = {*job.nodes, *(loss.node for loss in job.lost.values())}
    return [name for name in job.observed.nodes if name and name not in intended]


def _is_approved(job: Job) -> bool:
    """Whether Rackward chose its nodes, or opened spares to it."""
    return job.spec.placed_by_rackward or job.given_spares or job.intent.generation > 0


def _on_spares(cluster: Cluster, rack: Rack, seen_on: dict[str, list[Job]]) -> Iterator[Drift]:
    room = cluster.rooms[rack.pool].by_rack[rack.name]
    if not room.protected or room.headroom >= 0:
        return
    non_borrowers = []
    for node in (cluster.nodes[name] for name in rack.nodes):
        jobs = (job for job in seen_on.get(node.name, ()) if node.name not in job.terms.standbys)
        job = next((job for job in jobs if not job.borrower), None)
        if job is not None and node.health != "failed":
            non_borrowers.append((node, job))
    over = len(non_borrowers) - (room.size - cluster.pools[rack.pool].policy.spares)
    # Spares are a count, so the nodes that the host gave out last stand for them.
    # Those that it gave out before spares last gave way to a job were not spares then.
    arrived = {job: min(own) for job, own in grouped((j.id, _since(n, j)) for n, j in non_borrowers).items()}
    approved = {job.id for _, job in non_borrowers if _is_approved(job)}
    last = max(map(arrived.__getitem__, approved), default=0)
    hosts = [(node, job) for node, job in non_borrowers if job.id not in approved and arrived[job.id] >= last]
    hosts.sort(key=lambda pair: (not pair[1].protected, _since(*pair), pair[0].name), reverse=True)
    taken = grouped((job.name, node.name) for node, job in reversed(hosts[: max(over, 0)]))
    for name, nodes in taken.items():
        text = f"{job_called(name)} may not borrow, but uses {counted(len(nodes), 'spare')} of {rack.name}"
        yield Drift("Spares", name, nodes, f"{text} ({host_list(nodes)})")
