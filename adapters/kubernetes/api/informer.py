"""A local copy of one kind of object, kept current by list and watch."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NoReturn, TypeVar

from rackward.adapters.base.waiting import Backoff
from rackward.adapters.kubernetes.api.client import Api, ApiError
from rackward.adapters.kubernetes.api.objects import Object

T = TypeVar("T", bound=Object)
Key = tuple[str, str]  # namespace and name

PATIENCE = 20.0
ABSENT_RETRY = 15.0
_STEADY = 1.0  # a watch that lasted this long was a working one


class Informer(Generic[T]):
    """`items` is by (namespace, name), and is current while `synced`.

    An optional one is synced and empty while its kind is missing or was never permitted; `absent` says so.
    So is an expendable one while the server answers it with any error. The paths of `older` versions are
    tried where `path` is not served.
    """

    def __init__(
        self,
        api: Api,
        path: str,
        kind: type[T],
        changed: Callable[[], None],
        *,
        optional: bool = False,
        expendable: bool = False,
        remember: int = 0,
        older: Sequence[str] = (),
    ) -> None:
        self.items: dict[Key, T] = {}
        self.deleted: deque[T] = deque(maxlen=remember)  # the last states of the latest to go
        self._touched: set[Key] = set()
        self.synced = False
        self.absent = ""
        self._api = api
        self._path, self._paths = path, (path, *older)
        self.kind = kind
        self._changed = changed
        self._optional, self._expendable = optional, expendable
        self._listed = False
        self._version = ""  # every change up to this one is in `items`
        self._written: dict[Key, T] | None = None  # by `put`, while a list is under way
        self._failing_since: float | None = None
        self._was_down = False  # since `_failing_since`
        self._backoff = Backoff(0.025, 2.0, jitter=True)

    def take_changes(self) -> list[tuple[Key, T | None]]:
        """The objects that have changed since the last call. None is for one that is gone."""
        touched, self._touched = self._touched, set()
        return [(key, self.items.get(key)) for key in sorted(touched)]

    def touch(self, key: Key) -> None:
        """Has the object count as changed, since what is read from it depends on another that has."""
        self._touched.add(key)

    def put(self, item: T) -> None:
        """Takes the reply to a write ahead of its event."""
        # A version that the watch has passed is ignored, so a deleted object needs no tombstone.
        if _number(item.metadata.resource_version) <= _number(self._version):
            return
        if self._store(item) and self._written is not None:
            self._written[_key(item)] = item

    async def run(self) -> NoReturn:
        self._recovered()
        try:
            async with self._api:
                while True:
                    try:
                        await self._list()
                        while True:
                            await self._watch()
                            await asyncio.sleep(self._backoff.pause())
                    except ApiError as error:
                        await self._handle_error(error)
        finally:
            self._report(synced=False, absent=self.absent)

    async def _list(self) -> None:
        written: dict[Key, T] = {}
        self._written = written
        try:
            listed, version = await self._list_newest()
        finally:
            self._written = None
        # Earlier writes are in the list. Versions alone cannot tell: they go back when etcd is restored.
        ahead = {key: item for key, item in written.items() if _revision(item) > _number(version)}
        self._listed, self._version = True, version
        self._replace({_key(item): item for item in listed} | ahead)

    async def _list_newest(self) -> tuple[list[T], str]:
        for path in self._paths[:-1]:
            self._path = path
            try:
                return await self._api.list(path, self.kind)
            except ApiError as error:
                if error.status != 404:
                    raise
        self._path = self._paths[-1]
        return await self._api.list(self._path, self.kind)

    async def _watch(self) -> None:
        opened = None
        try:
            async with self._api.watch(self._path, self.kind, self._version) as events:
                opened = time.monotonic()
                self._report(synced=True, absent="")
                async for change, item in events:
                    self._apply(change, item)
                    self._recovered()
        finally:
            if opened is not None and time.monotonic() - opened >= _STEADY:
                self._recovered()

    def _apply(self, change: str, item: T) -> None:
        self._version = item.metadata.resource_version or self._version
        if change in ("ADDED", "MODIFIED"):
            self._store(item)
        elif (
            change == "DELETED"
            and (held := self.items.get(_key(item)))
            and _revision(held) <= _revision(item)
        ):
            del self.items[_key(item)]
            self._touched.add(_key(item))
            self.deleted.append(item)
            self._changed()

    def _store(self, item: T) -> bool:
        held = self.items.get(_key(item))
        if held is not None and (_revision(held) > _revision(item) or held == item):
            return False
        self.items[_key(item)] = item
        self._touched.add(_key(item))
        self._changed()
        return True

    async def _handle_error(self, error: ApiError) -> None:
        """Returns when it is time to list again. Only a list shows that `items` has caught up."""
        missing = error.status == 404 or (error.status == 403 and not self._listed)
        if (self._optional and missing) or (self._expendable and error.status not in (0, 410)):
            self._recovered()
            self._replace({})
            self._report(synced=True, absent=str(error))
            await asyncio.sleep(ABSENT_RETRY)
            return
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        elif error.status == 410 and now - self._failing_since >= PATIENCE:
            raise error
        if error.status != 410:
            self._report(synced=False, absent=self.absent)
            # A server that is starting answers 403 until it has loaded its roles.
            denied = error.status in (401, 403) and not self._optional and not self._was_down
            if denied or now - self._failing_since >= PATIENCE:
                raise error
            self._was_down |= error.status == 0
        await asyncio.sleep(self._backoff.pause())

    def _recovered(self) -> None:
        self._failing_since, self._was_down = None, False
        self._backoff.reset()

    def _replace(self, items: dict[Key, T]) -> None:
        if touched := {key for key in (*items, *self.items) if items.get(key) != self.items.get(key)}:
            self._touched |= touched
            self.items.clear()
            self.items.update(items)
            self._changed()

    def _report(self, *, synced: bool, absent: str) -> None:
        if (synced, absent) != (self.synced, self.absent):
            self.synced, self.absent = synced, absent
            self._changed()


def _key(item: Object) -> Key:
    return item.metadata.namespace, item.metadata.name


def _revision(item: Object) -> int:
    return _number(item.metadata.resource_version)


def _number(version: str) -> int:
    """kube-apiserver's versions are etcd's revisions. Any others count as equal, so events simply apply."""
    return int(version) if version.isdecimal() else 0
