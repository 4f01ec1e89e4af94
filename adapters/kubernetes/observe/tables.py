"""Dictionaries that hand out snapshots, so that a view stays as it was while its reader awaits.

A table is copied only when it is written to after a snapshot, and that copies pointers alone.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Table(Generic[K, V]):
    def __init__(self) -> None:
        self.now: dict[K, V] = {}  # to read only
        self._shared = False

    def put(self, key: K, value: V | None) -> None:
        """None removes it."""
        if self.now.get(key) is value:
            return
        if self._shared:
            self.now, self._shared = self.now.copy(), False
        if value is None:
            del self.now[key]
        else:
            self.now[key] = value

    def snapshot(self) -> Mapping[K, V]:
        self._shared = True
        return self.now


class Groups(Generic[K, V]):
    """A table in groups, none of which is empty."""

    def __init__(self) -> None:
        self._groups = Table[str, dict[K, V]]()
        self._own: set[str] = set()  # the groups that no snapshot has

    def get(self, group: str) -> Mapping[K, V]:
        return self._groups.now.get(group, {})

    def put(self, group: str, key: K, value: V | None) -> None:
        members = self._groups.now.get(group, {})
        if members.get(key) is value:
            return
        if group not in self._own:
            members = members.copy()
            self._own.add(group)
        if value is None:
            del members[key]
        else:
            members[key] = value
        self._groups.put(group, members or None)

    def snapshot(self) -> Mapping[str, Mapping[K, V]]:
        self._own = set()
        return self._groups.snapshot()


def members(groups: Mapping[str, Mapping[K, V]]) -> Iterator[V]:
    return (value for group in groups.values() for value in group.values())


class Links(Generic[K, V]):
    """Which keys each dependent was worked out from, to find the dependents of a key."""

    def __init__(self) -> None:
        self._keys: dict[V, set[K]] = {}
        self._dependents: dict[K, set[V]] = {}

    def link(self, dependent: V, keys: set[K]) -> None:
        before = self._keys.pop(dependent, set())
        for key in before - keys:
            self._dependents[key].remove(dependent)
            if not self._dependents[key]:
                del self._dependents[key]
        for key in keys - before:
            self._dependents.setdefault(key, set()).add(dependent)
        if keys:
            self._keys[dependent] = keys

    def of(self, key: K) -> set[V]:
        return self._dependents.get(key, set())
