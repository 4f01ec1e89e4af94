"""Keeps the replicas of a service in several racks, so that the incident of one rack does not end it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need
from rackward.state.records import Job


def other_replicas(cluster: Cluster, job: Job) -> list[Job]:
    """Those that have nodes."""
    names = cluster.services.get(job.terms.service.name, ()) if job.terms.service else ()
    return [cluster.jobs[name] for name in names if name != job.id]


def racks_of_others(
    cluster: Cluster, job: Job, placing: Iterable[tuple[Job, Sequence[str]]] = ()
) -> Counter[str]:
    """How many other replicas begin in each rack, with those that are being placed."""
    if (service := job.terms.service) is None:
        return Counter()
    firsts = [next(filter(None, other.nodes), None) for other in other_replicas(cluster, job)]
    firsts += (
        nodes[0]
        for other, nodes in placing
        if other.terms.service and other.terms.service.name == service.name
    )
    return Counter(cluster.nodes[name].rack for name in firsts if name)


def apart(cluster: Cluster, need: Need, others: Counter[str]) -> Need | None:
    """The need of a replica that keeps out of the rack that has most of the others, if one has."""
    crowded = next((rack for rack, count in others.items() if 2 * count > others.total()), None)
    return kept_out_of(cluster, need, crowded) if crowded else None


def kept_out_of(cluster: Cluster, need: Need, rack: str) -> Need:
    parts = tuple(kept_out_of(cluster, part, rack) for part in need.parts)
    return replace(need, excluded=need.excluded.union(cluster.racks[rack].nodes), parts=parts)
