"""How much room each rack has, indexed so that finding a rack does not grow with the fleet."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from math import inf
from typing import NamedTuple

from msgspec import Struct

from rackward.events.jobs import Kin
from rackward.state.risk import NO_RISK, combined


class Shape(NamedTuple):
    """All that decides whether a rack takes a slice. Racks of one shape differ only in risk and name."""

    free: int
    headroom: int  # how many more nodes may go to jobs that are not borrowers, under the spare rule
    protected: bool
    healthy: int
    size: int
    reserved: bool = False
    spanned: bool = False
    priority: float = inf


class Seat(NamedTuple):
    """A node that jobs share, and that has GPUs left."""

    rack: str
    node: str
    gpus: int
    lent: bool  # it holds only borrowers


class Room(Struct, frozen=True):
    rack: str
    switch: str
    free: tuple[str, ...]  # the most reliable first, and then by name
    headroom: int
    protected: int  # nodes that serve protected slices
    healthy: int
    size: int  # `rack_size`, or more if the rack has more
    kept: tuple[str, ...] = ()  # idle before a maintenance window: for swaps, and jobs that end in time
    reserved: bool = False  # it is in the pool's reserve
    seats: tuple[Seat, ...] = ()
    kept_seats: tuple[Seat, ...] = ()  # as `kept` is to `free`
    spanned: bool = False  # its spares protect a job that has nodes in other racks too
    priority: float = inf  # the highest of the jobs that its spares protect, if there are any
    risks: tuple[tuple[str, float], ...] = ()  # each usable node that has a risk, with its level
    kin: frozenset[tuple[Kin, int]] = frozenset()  # of its jobs, each with its number of nodes

    def repels(self, kin: Kin | None) -> bool:
        """Whether it has a slice that may not share a rack with one of this kin."""
        return kin is not None and any(kin.clashes(other) for other, _ in self.kin)

    def by_risk(self, nodes: Iterable[str], riskiest_first: bool = False) -> list[str]:
        """Nodes of equal risk stay in their order."""
        if not self.risks:
            return list(nodes)
        levels = dict(self.risks)
        return sorted(nodes, key=lambda name: levels.get(name, NO_RISK), reverse=riskiest_first)

    def risk_of(self, nodes: Container[str]) -> float:
        return combined([level for name, level in self.risks if name in nodes])

    @property
    def risk(self) -> float:
        """Of its idle nodes together, but for those that a protected slice would leave as spares."""
        if self.risks and self.free and self.headroom > 0:
            return self.risk_of(self.free[: self.headroom])
        return NO_RISK

    @property
    def shape(self) -> Shape:
        free, protected = len(self.free), self.protected > 0
        # Many racks of a busy fleet are full, and their jobs' priorities would only multiply the shapes.
        priority = self.priority if protected and (free or self.seats) else inf
        return Shape(
            free, self.headroom, protected, self.healthy, self.size, self.reserved, self.spanned, priority
        )


class RacksByShape:
    """Rack names by free count, then by shape: the most reliable first, and then in name order."""

    def __init__(self) -> None:
        self.by_free: dict[int, dict[Shape, list[str]]] = {}
        self.order: dict[str, tuple[float, str]] = {}  # each rack's risk, and its name

    def copy(self) -> "RacksByShape":
        other = RacksByShape()
        other.order = self.order.copy()
        for free, shapes in self.by_free.items():
            other.by_free[free] = {shape: racks.copy() for shape, racks in shapes.items()}
        return other

    def add(self, shape: Shape, rack: str, risk: float) -> None:
        self.order[rack] = (risk, rack)
        insort(
            self.by_free.setdefault(shape.free, {}).setdefault(shape, []), rack, key=self.order.__getitem__
        )

    def remove(self, shape: Shape, rack: str) -> None:
        shapes = self.by_free[shape.free]
        racks = shapes[shape]
        del racks[bisect_left(racks, self.order[rack], key=self.order.__getitem__)]
        del self.order[rack]
        if not racks:
            del shapes[shape]
            if not shapes:
                del self.by_free[shape.free]

    def riskiest_first(self, racks: list[str]) -> Iterator[str]:
        """The racks of one shape. Those of equal risk are still in name order."""
        end = len(racks)
        while end:
            start = bisect_left(
                racks, (self.order[racks[end - 1]][0], ""), hi=end, key=self.order.__getitem__
            )
            yield from map(racks.__getitem__, range(start, end))
            end = start

    def with_free(self, least: int) -> Iterator[tuple[Shape, list[str]]]:
        for free, shapes in self.by_free.items():
            if free >= least:
                yield from shapes.items()


class Rooms:
    """The racks of one pool."""

    def __init__(self) -> None:
        self.by_rack: dict[str, Room] = {}
        self.by_shape = RacksByShape()
        self.by_switch: dict[str, RacksByShape] = {}
        self.hardware: Counter[tuple[int, int]] = Counter()  # racks by healthy nodes and size
        self.free = 0
        self.with_seats: dict[int, set[str]] = {}  # racks, by the GPUs that one of their seats has

    def copy(self) -> "Rooms":
        other = Rooms()
        other.by_rack, other.by_shape = self.by_rack.copy(), self.by_shape.copy()
        other.by_switch = {switch: by_shape.copy() for switch, by_shape in self.by_switch.items()}
        other.hardware, other.free = self.hardware.copy(), self.free
        other.with_seats = {gpus: racks.copy() for gpus, racks in self.with_seats.items()}
        return other

    def put(self, room: Room) -> None:
        if room == self.by_rack.get(room.rack):
            return
        self.drop(room.rack)
        shape, risk = room.shape, room.risk
        self.by_rack[room.rack] = room
        self.by_shape.add(shape, room.rack, risk)
        if room.switch:
            self.by_switch.setdefault(room.switch, RacksByShape()).add(shape, room.rack, risk)
        self.hardware[room.healthy, room.size] += 1
        self.free += shape.free
        for seat in room.seats:
            self.with_seats.setdefault(seat.gpus, set()).add(room.rack)

    def drop(self, rack: str) -> None:
        room = self.by_rack.pop(rack, None)
        if room is None:
            return
        shape = room.shape
        self.by_shape.remove(shape, rack)
        if room.switch:
            self.by_switch[room.switch].remove(shape, rack)
        self.hardware[room.healthy, room.size] -= 1
        self.free -= shape.free
        for seat in room.seats:
            self.with_seats[seat.gpus].discard(rack)
