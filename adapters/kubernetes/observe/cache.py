"""A cache of every object that the adapter reads, with an informer for each kind.

A change costs only what it touches. The informers say which objects have changed, `view_builder.py` makes
the next view from those, and `feed.py` tells each task which gangs to look at. `extras.py` says how to watch
a further kind of object, and `gang_members.py` has the rules for which gang a pod belongs to.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

import msgspec

from rackward.adapters.base.waiting import wait_at_most
from rackward.adapters.kubernetes.api.client import Api, ApiError
from rackward.adapters.kubernetes.api.informer import Informer, T
from rackward.adapters.kubernetes.observe.view import KubeView
from rackward.adapters.kubernetes.observe.view_builder import ViewBuilder
from rackward.adapters.kubernetes.options import Options

# After observing for T seconds it pauses for this many T, so that a busy cluster leaves time to decide.
_PAUSE_FACTOR = 3
_SHORTEST_PAUSE = 0.02
_CONFLICT_PATIENCE = 2.0
# After a stall this long, the watches still look open, but their events may be delayed or lost.
STALL_SECONDS = 3.0


class ClusterCache(ViewBuilder):
    """An async context manager, which may be entered many times at once."""

    def __init__(self, options: Options) -> None:
        self.api = Api(options.kubeconfig, options.context, self._may_write)
        super().__init__(self.api, options, self._notice)
        self.gaps = 0  # rises whenever changes may have gone unseen
        self.wakeups: set[asyncio.Event] = set()  # each is set at any change
        self._changed = asyncio.Event()
        self._tasks: dict[Informer[Any], asyncio.Task[Any]] = {}
        self._users = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        self._checked_at = (0.0, 0.0)
        self._waking = False  # from a stall, until all is listed again
        self._observed: KubeView | None = None  # None once it is out of date
        self._next_at = 0.0

    async def __aenter__(self) -> Self:
        await self.api.__aenter__()
        self._users += 1
        for informer in self._informers:
            if informer not in self._tasks or self._tasks[informer].done():
                self._start(informer)
        if self._stall_timer is None:
            self._checked_at = _idle_clocks()
            self._keep_checking()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        try:
            if not self._users:
                assert self._stall_timer
                self._stall_timer.cancel()
                self._stall_timer = None
                tasks, self._tasks = list(self._tasks.values()), {}
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            await self.api.__aexit__(None, None, None)

    def _start(self, informer: Informer[Any]) -> None:
        before = self._tasks.get(informer)

        async def run() -> None:
            if before is not None:
                await asyncio.wait([before])
            await informer.run()

        if before is not None:
            before.cancel()
        informer.synced = False
        self._tasks[informer] = asyncio.create_task(run())
        self._tasks[informer].add_done_callback(self._informer_ended)

    def _keep_checking(self) -> None:
        self._check_for_stall()
        self._stall_timer = asyncio.get_running_loop().call_later(STALL_SECONDS / 6, self._keep_checking)

    def _check_for_stall(self) -> None:
        """Lists everything again if the process has stalled, as under SIGSTOP or in a paused machine."""
        before, self._checked_at = self._checked_at, _idle_clocks()
        if self._tasks and any(
            now - then > STALL_SECONDS for now, then in zip(self._checked_at, before, strict=True)
        ):
            self._waking = True
            self.gaps += 1
            for informer in self._tasks:
                self._start(informer)
            self._notice()

    def _may_write(self, path: str) -> None:
        self._check_for_stall()
        if self._waking and not path.endswith("/events"):  # an Event changes nothing, and has no retry
            raise ApiError(0, "Rackward was stalled, and lists the cluster again before it writes")

    def _informer_ended(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # `observe` raises it
            self._notice()

    def _notice(self) -> None:
        self._observed = None
        self._changed.set()
        self._changed = asyncio.Event()
        for wakeup in self.wakeups:
            wakeup.set()

    def mark(self, handles: Iterable[str]) -> None:
        """Has the gangs with these handles, such as their names, count as changed. See `extras.py`."""
        self._marked.update(handles)
        self._notice()

    async def current(self) -> None:
        """Returns once every informer follows the server, and raises if one has given up."""
        while True:
            self._check_for_stall()
            for task in self._tasks.values():
                if task.done():
                    task.result()
            if all(informer.synced for informer in self._informers):
                self._waking = False
                return
            self.gaps += 1
            await self._changed.wait()

    async def observe(self) -> KubeView:
        clock = asyncio.get_running_loop().time
        if self._observed is None and self._next_at > clock():
            await asyncio.sleep(self._next_at - clock())
        await self.current()
        if self._observed is None:
            began = clock()
            self._observed = self._read()
            self._next_at = clock() + max(_PAUSE_FACTOR * (clock() - began), _SHORTEST_PAUSE)
        return self._observed

    async def change_from(self, observed: KubeView, timeout: float) -> None:
        """Returns once `observed` is out of date, or after `timeout`."""
        if self._observed is observed:
            await wait_at_most(timeout, self._changed.wait())

    async def newer_than(self, informer: Informer[T], item: T) -> T | None:
        """Waits a moment for the change that made a write to `item` conflict. None if it is gone."""
        key = (item.metadata.namespace, item.metadata.name)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFLICT_PATIENCE):
                while (held := informer.items.get(key)) and held.metadata == item.metadata:
                    await self._changed.wait()
        return informer.items.get(key)

    def wrote(self, informer: Informer[Any], reply: bytes) -> None:
        """Takes in the reply to a write, so that the next `observe` has it even if the watch lags."""
        informer.put(msgspec.json.decode(reply, type=informer.kind))
        self._notice()


def _idle_clocks() -> tuple[float, float]:
    """Two, as the monotonic one leaves out a suspension, and the other can be set back.

    Neither counts the loop's own work, or a cluster that is slow to read would be listed without end.
    """
    worked = time.thread_time()
    return time.monotonic() - worked, time.time() - worked
