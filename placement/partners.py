"""Services that are of no use without each other, such as prefill and decode, get their first nodes at once.

As soon as one of them has a replica with nodes, each scales and recovers by itself.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need, Queue, need_of
from rackward.state.records import Job


def awaits_partners(cluster: Cluster, job: Job) -> bool:
    own, others = job.terms.service, job.terms.starts_with
    return bool(own and others and cluster.services.keys().isdisjoint((own.name, *others)))


def first_replicas(
    cluster: Cluster, job: Job, queues: Iterable[Queue], arrivals: Iterable[Job] = ()
) -> dict[str, Job | None]:
    """For each service that the job starts with, or that those await in turn, the replica first in line."""
    heads = sorted((line[0], need.partner) for queue in queues for need, line in queue.lines.items())
    first = {service: head for (_, head), service in reversed(heads)}
    own, arrived = job.terms.service and job.terms.service.name, {each.id: each for each in arrivals}
    found: dict[str, Job | None] = {}
    services = list(job.terms.starts_with)
    for service in services:
        if service != own and service not in found:
            head = first.get(service)
            found[service] = replica = (arrived.get(head) or cluster.jobs[head]) if head else None
            if replica and awaits_partners(cluster, replica):
                services += replica.terms.starts_with
    return found


def joint_need(jobs: Sequence[Job]) -> Need:
    """That of one job with the roles of them all."""
    roles, parts = (
        tuple(role for job in jobs for role in job.roles),
        tuple(p for j in jobs for p in _parts(j)),
    )
    return Need(
        sum(part.nodes for part in parts),
        max(part.slice for part in parts),
        all(part.borrower for part in parts),
        any(part.protected for part in parts),
        mixed_roles=roles,
        parts=parts,
        large=any(part.large for part in parts),
    )


def _parts(job: Job) -> Sequence[Need]:
    need = replace(need_of(job), gpus=0)
    return need.parts or [need.alike(role.slice, role.nodes // role.slice) for role in job.roles]


def shared_out(jobs: Sequence[Job], nodes: tuple[str, ...]) -> Iterator[tuple[Job, tuple[str, ...]]]:
    """Each job with its own of the nodes that were taken for their joint need."""
    for job in jobs:
        yield job, nodes[: job.spec.nodes]
        nodes = nodes[job.spec.nodes :]
