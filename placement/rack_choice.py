"""Which rack takes a slice, and why its nearest rivals did not."""

from collections.abc import Collection, Iterator
from itertools import islice

from rackward.events.alternatives import Alternative, Code, ruled_out
from rackward.placement.fit import racks_by_shape
from rackward.placement.room import narrowed, usable
from rackward.state.index.queue import Need
from rackward.state.index.rooms import RacksByShape, Rooms

# The least wins: a rack with spares for a borrower, then the fullest, the healthiest, the most reliable for a
# large job or the riskiest for a small one, and the first by name.
_Score = tuple[bool, int, int, float, str]


class RackChoice:
    """For one more slice of a job whose other slices are in the racks `beside`."""

    def __init__(self, rooms: Rooms, need: Need, beside: Collection[str] = ()) -> None:
        self._rooms, self._need, self._avoid = rooms, need, beside if need.spread else ()
        self._by_shape = racks_by_shape(rooms, need)
        self._leaders, self._only_spares = self._scan(self._by_shape)
        best = self._leaders[0] if self._leaders else None
        if best is not None and beside:
            # A rack under the same switch as another slice wins a tie in fullness.
            switches = {rooms.by_rack[rack].switch for rack in beside if rack in rooms.by_rack} - {""}
            near = (score for each in switches for score in self._scan(racks_by_shape(rooms, need, each))[0])
            best = min((score for score in near if score[:2] == best[:2]), default=best)
        self._best = best
        self.rack = best[-1] if best else None

    def _scan(self, by_shape: RacksByShape) -> tuple[list[_Score], list[list[str]]]:
        """The two best racks, and the groups of racks that only their spares kept from being as good.

        It goes from the fullest racks up, and stops once no emptier one could be among the two.
        """
        need, avoid = self._need, self._avoid
        scores: list[_Score] = []
        only_spares = []
        for free in sorted(by_shape.by_free):
            if free < need.slice:
                continue
            unbeaten = not scores
            for shape, racks in by_shape.by_free[free].items():
                if usable(shape, need) >= need.slice:
                    unlent = need.borrower and not (shape.protected or shape.reserved)
                    in_turn = racks if need.large or len(racks) == 1 else by_shape.riskiest_first(racks)
                    for rack in islice((r for r in in_turn if r not in avoid) if avoid else in_turn, 2):
                        risk = by_shape.order[rack][0]
                        scores.append((unlent, free, -shape.healthy, risk if need.large else -risk, rack))
                elif unbeaten:
                    only_spares.append(racks)
            if len(scores) > 1:
                scores = sorted(scores)[:2]
                if not scores[1][0]:
                    break
        return scores, only_spares

    def alternatives(self) -> Iterator[Alternative]:
        """Read these before any node is taken: the groups of racks are the index's own."""
        need, rooms, best = self._need, self._rooms.by_rack, self._best
        if best is None:
            yield self._nearest_miss()
        elif (first := self._leaders[0]) != best:
            yield Alternative("next_best_rack", (first[-1],), why="other_switch")
        elif len(self._leaders) > 1:
            second = self._leaders[1]
            criteria = ("no_spares", "emptier", "less_healthy", "riskier" if need.large else "safer", "name")
            why = criteria[[ours == theirs for ours, theirs in zip(best, second, strict=True)].index(False)]
            yield Alternative("next_best_rack", (second[-1],), why=why)
        if groups := self._only_spares:
            yield ruled_out(Code.spares_kept, [min(groups)[0]], sum(map(len, groups)))
        if self._avoid:
            used = sorted(rack for rack in self._avoid if rack in rooms)
            if roomy := [r for r in used if usable(narrowed(rooms[r], need).shape, need) >= need.slice]:
                yield ruled_out(Code.spread, roomy)

    def _is_repelled(self) -> bool:
        kin = self._need.kin
        return kin is not None and any(room.repels(kin) for room in self._rooms.by_rack.values())

    def _nearest_miss(self) -> Alternative:
        need = self._need
        misses = (
            (-max(usable(shape, need), 0), rack)
            for shape, racks in self._by_shape.with_free(1)
            if (rack := next((rack for rack in racks if rack not in self._avoid), None))
        )
        least, rack = min(misses, default=(0, ""))
        why = "restricted" if need.restricted or self._is_repelled() else ""
        return ruled_out(Code.no_rack, [rack] if least else [], why=why, slice=need.slice, has=-least)
