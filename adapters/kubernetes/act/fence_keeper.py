"""Applies each rack's fence, and fits it again when Kueue's topology-aware scheduling has moved a gang."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

import structlog
from msgspec import Struct

from rackward.adapters.base.protocol import Runtime
from rackward.adapters.kubernetes.act.fences import Fitted, RackNodes, apply_fence
from rackward.adapters.kubernetes.act.tas_fences import TasFences
from rackward.adapters.kubernetes.act.tas_pause import is_due_to_resume, resume
from rackward.adapters.kubernetes.api.client import ApiError
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.feed import ChangeFeed
from rackward.adapters.kubernetes.observe.reports import Reporter
from rackward.adapters.kubernetes.observe.tas_gangs import is_under_tas
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.state.fences import RackFence

_LOOK_EVERY = 1.0

logger = structlog.get_logger()


class _Applied(Struct):
    fence: RackFence
    at: float
    fitted: Fitted = {}


class FenceKeeper:
    def __init__(self, cache: ClusterCache, reporter: Reporter, runtime: Runtime) -> None:
        self._cache, self._reporter, self._runtime = cache, reporter, runtime
        self._applied: dict[str, _Applied] = {}  # by rack
        self._racks = RackNodes()
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def apply(self, fence: RackFence) -> None:
        async with self._locks[fence.rack]:
            applied = self._applied[fence.rack] = _Applied(fence, self._runtime.now())
            await self._write(await self._cache.observe(), applied)

    async def refit(self, racks: Iterable[str]) -> None:
        for rack in sorted(self._applied.keys() & racks):
            async with self._locks[rack]:
                observed, applied = await self._cache.observe(), self._applied[rack]
                fence, tas = applied.fence, self._tas(observed)
                # A fence that the core no longer renews is left to lapse.
                lapsed = 0 < fence.lapse_after < self._runtime.now() - applied.at
                values = (tas.value_for(*node) != value for node, value in applied.fitted.items())
                if fence.pool in observed.pools_written(self._runtime.cluster) and not lapsed and any(values):
                    await self._write(observed, applied)

    def _tas(self, observed: KubeView) -> TasFences:
        return TasFences(observed, self._runtime.cluster, self._reporter)

    async def _write(self, observed: KubeView, applied: _Applied) -> None:
        tas, now = self._tas(observed), self._runtime.now()
        applied.fitted = await apply_fence(self._cache, tas, applied.fence, now, self._racks)

    async def run(self) -> None:
        racks = set[str]()
        with ChangeFeed(self._cache, self._runtime) as feed:
            while True:
                observed, changed = await feed.next(_LOOK_EVERY)
                cluster, due = self._runtime.cluster, []
                for gang in filter(None, map(observed.gangs.get, changed.gangs)):
                    if (quota := observed.quotas.of(gang)) is None or not is_under_tas(gang, quota):
                        continue
                    job = cluster.jobs.get(self._reporter.job_of(observed, gang.name))
                    changed.nodes.update(filter(None, job.nodes if job else ()))
                    written = self._reporter.pool_of(observed, gang) in observed.pools_written(cluster)
                    if quota.paused_for and written:
                        feed.again(gang.name, _LOOK_EVERY)
                        due += [quota] * is_due_to_resume(cluster, job, self._runtime.now())
                racks.update(filter(None, map(observed.rack_of.get, changed.nodes)))
                try:
                    await self.refit(racks)
                    racks = set()
                    await resume(self._cache, due)
                except ApiError as error:
                    logger.warning("could not follow a change of Kueue's", why=str(error))
                    await asyncio.sleep(_LOOK_EVERY)
