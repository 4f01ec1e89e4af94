"""Stops a gang that Kueue places, by deactivating its Workload. An annotation says that Rackward did."""

from collections.abc import Iterable

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.kueue import Quota
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.state.cluster import Cluster
from rackward.state.records import Job

_YIELDS_FOR = 30.0


def paused_in(observed: KubeView) -> list[tuple[Gang, Quota]]:
    found = ((gang, observed.quotas.of(gang)) for gang in observed.gangs.values())
    return [(gang, quota) for gang, quota in found if quota and quota.paused_for]


def is_due_to_resume(cluster: Cluster, job: Job | None, now: float) -> bool:
    """A borrower that was stopped for a repair must not be admitted to the spare that is open for it."""
    if job is None:
        return cluster.ready
    repairing = any(cluster.jobs[other].terms.host_chooses for other in cluster.unsettled)
    return job.settled and job.stop is None and not (repairing and now < job.intent.at + _YIELDS_FOR)


async def pause(cache: ClusterCache, quota: Quota, job: str) -> None:
    await _set(cache, quota, job)


async def resume(cache: ClusterCache, quotas: Iterable[Quota]) -> None:
    await writes.for_each(quotas, lambda quota: _set(cache, quota, None))


async def _set(cache: ClusterCache, quota: Quota, job: str | None) -> None:
    """The version keeps it from passing over the owner's own deactivation. A conflict is tried again."""
    meta = {"resourceVersion": quota.metadata.resource_version, "annotations": {names.PAUSED: job}}
    patch = {"metadata": meta, "spec": {"active": job is None}}
    await cache.api.call_unless([404, 409], "PATCH", quota.path, patch)
