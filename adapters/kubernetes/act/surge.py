"""Gives a service one more replica while a defrag moves another, where its `maxSurge` allows that."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.base.protocol import JobIntent, RefusedError, Runtime
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.api.objects import ConfigMap, is_true
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.services import SURGE_WITHIN
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.jobs import job_name
from rackward.state.records import Job
from rackward.state.views import checkpoint_time

_LOOK_EVERY = 1.0
_NO_ROOM_AFTER = 10.0  # that the added replica has waited for nodes

logger = structlog.get_logger()


class Surge(Struct, frozen=True):
    """It is kept in Rackward's own namespace, by the workload's uid, before the workload is scaled."""

    job: str  # that is to move
    pool: str
    path: str
    replicas: int  # before
    at: float
    scaled: bool = False


class Surges:
    def __init__(self, cache: ClusterCache, runtime: Runtime) -> None:
        self._cache, self._runtime = cache, runtime

    async def comes_first(self, gang: Gang, intent: JobIntent) -> bool:
        """Whether the stop must wait for the added replica. It is refused if the service cannot bear it."""
        cluster, now, serving = self._runtime.cluster, self._runtime.now(), gang.serving
        job, uid = cluster.jobs.get(intent.job), gang.meta.uid
        if serving is None or job is None or not self._is_for_defrag(job):
            return False
        surge = dict(self._surges()).get(uid)
        if surge is None and serving.max_surge and not intent.force:
            path = gang.kind.path(gang.namespace, gang.meta.name)
            surge = await self._keep(uid, Surge(job.id, intent.pool, path, serving.replicas, now))
        if surge is not None and not surge.scaled:
            if await self._scale(uid, surge.path, surge.replicas, surge.replicas + 1):
                message = "It has one more replica while this one moves, as its maxSurge allows"
                await writes.emit_event(self._cache, gang, "Surged", message, f"{job.id} {surge.at}")
            await self._keep(uid, replace(surge, scaled=True))
            return True
        if surge is not None and serving.ready <= surge.replicas and not intent.force:
            added = cluster.find(f"{gang.namespace}/{gang.meta.name}-{surge.replicas}")
            coming = serving.replicas > surge.replicas and added is not None and added.phase == "placed"
            if now < surge.at + (SURGE_WITHIN if coming else _NO_ROOM_AFTER):
                return True
        if not serving.spares_one_of(min(surge.replicas, serving.replicas) if surge else serving.replicas):
            raise RefusedError("its service has no ready replica to spare, by its maxUnavailable")
        return False

    def without_lead_time(self, intent: JobIntent) -> JobIntent:
        """What is left of the time for the added replica is no grace period."""
        cluster = self._runtime.cluster
        if (job := cluster.jobs.get(intent.job)) is None:
            return intent
        return replace(intent, due=min(intent.due, self._runtime.now() + checkpoint_time(cluster, job)))

    async def run(self) -> None:
        while True:
            for uid, surge in list(self._surges()):
                if self._runtime.in_charge() and self._is_over(await self._cache.observe(), surge):
                    try:
                        await self._end(uid, surge)
                    except ApiError as error:
                        logger.warning("could not scale a service back", why=str(error))
            await asyncio.sleep(_LOOK_EVERY)

    async def release(self, pool: str) -> None:
        for uid, surge in list(self._surges()):
            if surge.pool == pool:
                await self._end(uid, surge)

    def _is_for_defrag(self, job: Job) -> bool:
        plans = (self._runtime.cluster.plans[name].started for name in (job.stop.plans if job.stop else ()))
        return not job.lost and any(plan.purpose == "defrag" and plan.job != job.id for plan in plans)

    def _is_over(self, observed: KubeView, surge: Surge) -> bool:
        """Once the replica serves again, or has had as long as the added one to do so."""
        job, gang = self._runtime.cluster.jobs.get(surge.job), observed.gangs.get(job_name(surge.job))
        if job is None or gang is None or job.phase != "placed":
            return True
        ready = (is_true(pod.status.conditions, "Ready") for _, pod in gang.live)
        serves = job.settled and not gang.missing and all(ready)
        return job.stop is None and (serves or self._runtime.now() > job.intent.at + SURGE_WITHIN)

    async def _end(self, uid: str, surge: Surge) -> None:
        await self._scale(uid, surge.path, surge.replicas + 1, surge.replicas)
        await writes.set_data(self._cache, names.SURGES, {uid: None})

    async def _scale(self, uid: str, path: str, old: int, new: int) -> bool:
        """Only from `old`, so the word of an owner or an autoscaler that has scaled it since stands."""
        reply = await self._cache.api.call_unless([404], "GET", f"{path}/scale")
        scale = msgspec.json.decode(reply) if reply else None
        if not scale or (scale["metadata"]["uid"], scale["spec"].get("replicas", 0)) != (uid, old):
            return False
        version = scale["metadata"]["resourceVersion"]
        patch = {"metadata": {"resourceVersion": version}, "spec": {"replicas": new}}
        await self._cache.api.call("PATCH", f"{path}/scale", patch)
        return True

    async def _keep(self, uid: str, surge: Surge) -> Surge:
        await writes.set_data(self._cache, names.SURGES, {uid: msgspec.json.encode(surge).decode()})
        return surge

    def _surges(self) -> Iterator[tuple[str, Surge]]:
        kept = self._cache.config_maps.items.get((self._cache.options.namespace, names.SURGES), ConfigMap())
        for uid, text in kept.data.items():
            with suppress(msgspec.DecodeError):
                yield uid, msgspec.json.decode(text, type=Surge)
