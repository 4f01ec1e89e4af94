"""Tells the owners of gangs that stay gated in a released pool, where no condition says why."""

from collections.abc import Iterable

from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import writes
from rackward.adapters.kubernetes.observe.cache import ClusterCache
from rackward.adapters.kubernetes.observe.gangs import Gang

_MESSAGE = "An administrator has released its pool. Its pods stay gated until all have room"


class ReleasedOwners:
    """The command and the running adapter name an Event alike, so an owner gets it once."""

    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self._told: set[str] = set()

    async def tell(self, gangs: Iterable[tuple[Gang, str]], period: int) -> None:
        """`gangs` are all those that stay gated, each with its pool. A new `period` repeats the Events."""
        found = self._cache.config_maps.items.get((self._cache.options.namespace, names.RELEASED))
        since = found.data if found else {}
        due = {
            f"{gang.name} {gang.meta.uid} {since.get(pool)} {period}": gang
            for gang, pool in gangs
            if gang.is_wanted
        }
        new, self._told = due.keys() - self._told, set(due)
        await writes.for_each(
            new, lambda key: writes.emit_event(self._cache, due[key], "Released", _MESSAGE, key, warn=True)
        )
