"""Tells a task which gangs to look at: those that changed on Kubernetes or in the log, or have a timer.

    async def run(self) -> None:
        with ChangeFeed(cache, runtime) as feed:
            while True:
                observed, changed = await feed.next()
                for name in changed.gangs:
                    gang, job = observed.gangs.get(name), reporter.job_of(observed, name)  # None, "" if gone
                    ...
                    feed.again(name, 5.0)  # if there is more to do with it, as after a failed write

Add the task to `Kubernetes._tasks` in `backend.py`. It runs for as long as the backend is watched.
"""

import asyncio
import heapq
import math
import time
from contextlib import ExitStack
from typing import Self

from rackward.adapters.base.protocol import Runtime
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.changes import Changed
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.events.jobs import job_name
from rackward.state.cluster import Changes

EVERYTHING_EVERY = 300.0  # so that nothing that was overlooked lasts


class ChangeFeed:
    def __init__(self, cache: ClusterCache, runtime: Runtime) -> None:
        self._cache, self._runtime = cache, runtime
        self._wakeup, self._stack = asyncio.Event(), ExitStack()
        self._seen: KubeView | None = None
        self._logged = Changed()
        self._due: dict[str, float] = {}
        self._timers: list[tuple[float, str]] = []  # a heap
        self._everything_at, self._basis = 0.0, object()

    def __enter__(self) -> Self:
        self._stack.enter_context(self._runtime.listen(self._notice))
        self._cache.wakeups.add(self._wakeup)
        return self

    def __exit__(self, *_: object) -> None:
        self._cache.wakeups.discard(self._wakeup)
        self._stack.close()

    def again(self, name: str, after: float) -> None:
        """Has the gang count as changed in so many seconds, unless it has an earlier timer."""
        if (at := time.monotonic() + after) < self._due.get(name, math.inf):
            self._due[name] = at
            heapq.heappush(self._timers, (at, name))

    async def next(self, within: float = math.inf) -> tuple[KubeView, Changed]:
        """Waits for any change, a timer or `within` seconds, so the sets may be empty.

        `everything` has changed at first, after a gap in the watches, with the settings, the fleet or a
        pool's mode, and every five minutes. The sets then have all gangs and nodes, also those just gone.
        """
        now = time.monotonic()
        until = min(now + within, self._everything_at, self._timers[0][0] if self._timers else math.inf)
        timer = asyncio.get_running_loop().call_later(until - now, self._wakeup.set)
        try:
            await self._wakeup.wait()
        finally:
            timer.cancel()
        observed = await self._cache.observe()
        self._wakeup.clear()
        return observed, self.take(observed)

    def take(self, observed: KubeView) -> Changed:
        """What `next` gives, for a task that has waited and observed by itself."""
        cluster, now = self._runtime.cluster, time.monotonic()
        changed, seen, self._seen = observed.changes_since(self._seen), self._seen, observed
        changed.absorb(self._logged)
        self._logged = Changed()
        while self._timers and self._timers[0][0] <= now:
            at, name = heapq.heappop(self._timers)
            if self._due.get(name) == at:
                del self._due[name]
                changed.gangs.add(name)
        modes = [(name, pool.mode, pool.release) for name, pool in cluster.pools.items()]
        basis = (self._cache.gaps, cluster.ledger.settings, modes)
        if changed.everything or basis != self._basis or now >= self._everything_at:
            changed.everything, self._basis, self._everything_at = True, basis, now + EVERYTHING_EVERY
            for view in filter(None, (seen, observed)):
                changed.gangs.update(view.gangs, view.records_of, view.pods.leftovers)
                changed.nodes.update(view.nodes)
            changed.nodes.update(cluster.nodes)
        return changed

    def _notice(self, changes: Changes) -> None:
        if not changes.routine:
            self._logged.absorb(
                Changed({*map(job_name, changes.jobs)}, changes.nodes, set(), changes.everything)
            )
            self._wakeup.set()
