"""Where the ranks of a launch go when nodes are lost or come back. It is pure."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from rackward.adapters.base.rank_layout import by_rack
from rackward.events.sizes import without_slices
from rackward.files.hostlist import compress


class Shape(Struct, frozen=True):
    """Sizes are in nodes. In both rules, `standbys` are those that can take a rank, the best first."""

    slice: int
    full: int
    least: int | None = None  # None: each rank stays in its rack, and the job keeps its size
    standby: int = 0  # asked for in each rack

    def repaired(
        self, ranks: Sequence[str], lost: Collection[int], standbys: Sequence[str], rack_of: Mapping[str, str]
    ) -> list[str] | None:
        """A slice takes standbys of its rack, or else moves whole, or else is dropped. None: too few left."""
        new, size, free = list(ranks), self.slice, by_rack(standbys, rack_of)
        holes: dict[int, list[int]] = {}
        for rank in sorted(lost):
            holes.setdefault(rank - rank % size, []).append(rank)
        hurt, homeless = sorted(holes, key=lambda first: len(holes[first])), list[int]()
        while hurt:
            left = free.setdefault(rack_of.get(ranks[hurt[0]], ""), [])
            if len(left) >= len(holes[hurt[0]]):
                for rank in holes[hurt.pop(0)]:
                    new[rank] = left.pop(0)
            else:  # the worst hit slice of that rack gives way, and its sound nodes may mend the others
                first = [each for each in hurt if rack_of.get(ranks[each]) == rack_of.get(ranks[hurt[0]])][-1]
                hurt.remove(first)
                homeless.append(first)
                left += [ranks[rank] for rank in range(first, first + size) if rank not in lost]
        if self.least is None:
            return None if homeless else new
        room = self._slices_in(free)
        for first, nodes in zip(homeless, room, strict=False):
            new[first : first + size] = nodes
        new = without_slices(new, size, homeless[len(room) :])
        return new if len(new) >= self.least else None

    def newcomers(self, nodes: int, standbys: Sequence[str], rack_of: Mapping[str, str]) -> list[str]:
        """The whole slices by which a job of this many `nodes` can grow."""
        room = self._slices_in(by_rack(standbys, rack_of))
        return [node for each in room for node in each][: self.full - nodes]

    def quotas(
        self,
        ranks: Sequence[str],
        standbys: Sequence[str],
        offers: Sequence[str],
        rack_of: Mapping[str, str],
        grows: bool,
    ) -> dict[str, int]:
        """How many standbys it has a use for, by rack. If it `grows`, that includes its missing slices."""
        quotas = dict.fromkeys((rack_of.get(node, "") for node in ranks), self.standby)
        had = Counter(rack_of.get(node, "") for node in standbys)
        room = had + Counter(rack_of[node] for node in offers)
        # Where it has to take the fewest nodes, and so where it has begun to.
        slices = sorted(
            (size - had[rack], rack)
            for rack, count in room.items()
            for size in range(self.slice, count + 1, self.slice)
        )
        for _, rack in slices[: (self.full - len(ranks)) // self.slice if grows else 0]:
            quotas[rack] = quotas.get(rack, self.standby) + self.slice
        return quotas

    def news(self, old: Sequence[str], new: Sequence[str], lost: Mapping[int, str]) -> Iterator[str]:
        """What the change means, for the job's owner."""
        before, size = set(old), self.slice
        for rank, why in sorted(lost.items()):
            if rank < len(new) and new[rank] not in before:
                yield f"rank {rank} moves from {old[rank]} to {new[rank]}: {why}"
            else:
                yield f"rank {rank} has lost {old[rank]}: {why}"
        sizes = f"{len(new) // size} of its {self.full // size} slices"
        if len(new) < len(old):
            yield f"the job goes on with {sizes}, since no rack has enough standbys"
        elif len(new) > len(old):
            yield f"the job grows onto {compress(new[len(old) :])}, and has {sizes}"
        else:
            for first in range(0, len(new), size):
                nodes = new[first : first + size]
                if before.isdisjoint(nodes) and any(rank not in lost for rank in range(first, first + size)):
                    yield f"its whole slice moves to {compress(nodes)}, since its rack has too few standbys"

    def _slices_in(self, free: Mapping[str, list[str]]) -> list[list[str]]:
        """First those that leave their rack the most standbys."""
        found = [
            (len(nodes) - at, nodes[at : at + self.slice])
            for nodes in free.values()
            for at in range(0, len(nodes) - self.slice + 1, self.slice)
        ]
        return [nodes for _, nodes in sorted(found, key=lambda each: -each[0])]


def uprooted(old: Sequence[str], new: Sequence[str], slice: int) -> set[int]:
    """The old ranks whose processes must end. One may only go on from a number that nobody has any more."""
    rank_of = {node: rank for rank, node in enumerate(new)}
    moved = ((rank, rank_of.get(node)) for rank, node in enumerate(old) if rank_of.get(node) != rank)
    return {rank for rank, to in moved if to is None or rank < len(new) or to % slice != rank % slice}
