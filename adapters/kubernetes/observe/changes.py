"""What differs between two views."""

from msgspec import Struct

_KEPT = 4096


class Changed(Struct):
    gangs: set[str] = set()  # by name: the gang, its leftovers, its records or an object that concerns it
    nodes: set[str] = set()  # the Node itself
    loads: set[str] = set()  # the nodes on which a pod has changed; "" for a pod that is on none
    everything: bool = False  # the sets may then lack some
    quotas: set[tuple[str, str]] = set()  # Kueue's Workloads, by namespace and name

    def absorb(self, other: "Changed") -> None:
        self.gangs |= other.gangs
        self.nodes |= other.nodes
        self.loads |= other.loads
        self.quotas |= other.quotas
        self.everything |= other.everything


class Journal:
    """What changed on the way to each of the latest views."""

    def __init__(self) -> None:
        self._steps: dict[int, Changed] = {}
        self._serial = 0

    def add(self, changed: Changed) -> int:
        self._serial += 1
        self._steps[self._serial] = changed
        self._steps.pop(self._serial - _KEPT, None)
        return self._serial

    def between(self, one: int, other: int) -> Changed:
        changed = Changed()
        for serial in range(min(one, other) + 1, max(one, other) + 1):
            if serial not in self._steps:
                return Changed(everything=True)
            changed.absorb(self._steps[serial])
        return changed
