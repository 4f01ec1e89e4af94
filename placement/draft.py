"""A pool's free nodes while a controller makes up its mind."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from math import inf
from typing import Self

from msgspec.structs import replace

from rackward.events.alternatives import Alternative
from rackward.events.roles import count_slices
from rackward.placement.fit import racks_by_shape, slices_that_fit
from rackward.placement.packing import Demand, pack, worth_trying
from rackward.placement.rack_choice import RackChoice
from rackward.placement.role_limits import share_out
from rackward.placement.room import best_first, changed, narrowed, slices_in, usable, with_kin
from rackward.placement.seats import best_seat
from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need
from rackward.state.index.rooms import Room, Seat, Shape
from rackward.state.records import Pool


class Draft:
    """Takes and gives nodes in the pool's own index, and on exit puts everything back.

    Working in place keeps the cost of a decision apart from the size of the fleet.
    """

    reason = "fullest_racks"  # for the nodes that `place` chooses

    def __init__(self, cluster: Cluster, pool: Pool) -> None:
        self.cluster, self.pool, self.policy = cluster, pool, pool.policy
        self.rooms = cluster.rooms[pool.name]
        self._undo: list[Room] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo(0)

    def apart(self) -> "Draft":
        """The draft as it stands, on an index of its own, for work that outlasts a decision."""
        other = Draft(self.cluster, self.pool)
        other.rooms = self.rooms.copy()
        return other

    def mark(self) -> int:
        return len(self._undo)

    def undo(self, mark: int) -> None:
        earliest = {room.rack: room for room in reversed(self._undo[mark:])}
        del self._undo[mark:]
        for room in earliest.values():
            self.rooms.put(room)

    def room(self, rack: str, need: Need) -> Room:
        return narrowed(self.rooms.by_rack[rack], need)

    def offered(self, rack: str, need: Need) -> Sequence[str]:
        """The rack's free nodes that the job may use, in the order in which it takes them."""
        return best_first(self.rooms.by_rack[rack], need, self.room(rack, need).free)

    def take(self, rack: str, nodes: Collection[str], need: Need) -> None:
        room = self.rooms.by_rack[rack]
        self._change(room, tuple([name for name in room.free if name not in nodes]), len(nodes), need, nodes)

    def give(self, rack: str, used: int, freed: Sequence[str], need: Need) -> None:
        """A job leaves `used` nodes of the rack, of which others may use `freed`."""
        room = self.rooms.by_rack[rack]
        self._change(room, tuple(room.by_risk(sorted([*room.free, *freed]))), -used, need)

    def guard(self, racks: Collection[str]) -> None:
        """These racks' spares are also for one more job, which no job after it in the queue outranks."""
        for room in filter(None, map(self.rooms.by_rack.get, racks)):
            self._undo.append(room)
            self.rooms.put(replace(room, spanned=room.spanned or len(racks) > 1, priority=inf))

    def close(self, rack: str) -> None:
        """The rack has nothing for anyone."""
        room = self.rooms.by_rack[rack]
        self._undo.append(room)
        self.rooms.put(replace(room, free=(), healthy=0, kept=(), seats=(), kept_seats=()))

    def stop_sharing(self, rack: str, node: str = "") -> None:
        """No further job joins this node, or any node of the rack, so that it empties."""
        room = self.rooms.by_rack[rack]
        if room.seats or room.kept_seats:
            self._undo.append(room)
            seats = tuple(seat for seat in room.seats if node not in ("", seat.node))
            self.rooms.put(replace(room, seats=seats, kept_seats=room.kept_seats if node else ()))

    def seat(self, need: Need) -> Seat | None:
        """The shared node that the job would join."""
        return best_seat(self.rooms, need) if need.gpus else None

    def join(self, seat: Seat, need: Need) -> None:
        if seat.lent and not need.borrower:
            self.take(seat.rack, [seat.node], need)  # it is a spare no longer
        elif need.kin:
            self._undo.append(room := self.rooms.by_rack[seat.rack])
            self.rooms.put(with_kin(room, need.kin, 1))
        self.stop_sharing(seat.rack, seat.node)
        self._offer(seat._replace(gpus=seat.gpus - need.gpus, lent=seat.lent and need.borrower))

    def offer_rest(self, node: str, need: Need) -> None:
        """Others may have the GPUs that the job leaves of an idle node that it has just taken."""
        if need.gpus:
            rack = self.cluster.nodes[node].rack
            self._offer(Seat(rack, node, self.policy.gpus_per_node - need.gpus, need.borrower))

    def _offer(self, seat: Seat) -> None:
        if seat.gpus:
            room = self.rooms.by_rack[seat.rack]
            self._undo.append(room)
            self.rooms.put(replace(room, seats=(*room.seats, seat)))

    @contextmanager
    def reopened(self, racks: Sequence[str]) -> Iterator[None]:
        """Within the block, the nodes that these racks keep for their windows are free."""

        def turn() -> None:
            for room in [self.rooms.by_rack[rack] for rack in racks]:
                self._undo.append(room)
                self.rooms.put(
                    replace(
                        room, free=room.kept, kept=room.free, seats=room.kept_seats, kept_seats=room.seats
                    )
                )

        turn()
        yield
        turn()

    def _change(
        self, room: Room, free: tuple[str, ...], taken: int, need: Need, gone: Collection[str] = ()
    ) -> None:
        self._undo.append(room)
        if room.kept:
            room = replace(room, kept=tuple(name for name in room.kept if name not in gone))
        self.rooms.put(changed(room, free, taken, need))

    def by_shape(self, need: Need, least: int) -> Iterator[tuple[Shape, list[str]]]:
        """Racks with at least `least` free nodes that the job may use, grouped by shape."""
        return racks_by_shape(self.rooms, need).with_free(least)

    def capacity(self, need: Need) -> int:
        """How many of the job's slices fit now, counted no further than needed."""
        if need.parts:
            return need.slices if share_out(self.rooms.by_rack.values(), need) else 0
        by_shape = self.by_shape(need, 1 if need.mixed_roles else need.slice)
        return slices_that_fit(((usable(shape, need), len(racks)) for shape, racks in by_shape), need)

    def seen_as(self, need: Need) -> Need:
        """The part of a waiting job's need that this way of placing heeds."""
        return need

    def fits(self, need: Need) -> bool:
        if need.gpus and self.seat(need):
            return True
        return self.rooms.free >= need.nodes and self.capacity(need) >= need.slices

    def take_best(self, rack: str, count: int, need: Need) -> tuple[str, ...]:
        """Ranks follow the nodes' names, whatever their risks."""
        nodes = tuple(sorted(self.offered(rack, need)[:count]))
        self.take(rack, nodes, need)
        return nodes

    def place(self, need: Need, ruled_out: list[Alternative]) -> tuple[str, ...]:
        """Takes nodes for a whole job that fits, and returns them in rank order.

        `ruled_out` gets the racks that lost its last slice, which stands for them all.
        """
        if need.mixed_roles:
            return self._place_roles(need, ruled_out)
        if need.gpus and (seat := self.seat(need)):
            self.join(seat, need)
            return (seat.node,)
        nodes = self._fill(need, set(), ruled_out)
        assert len(nodes) == need.nodes, "the job was to fit"
        self.offer_rest(nodes[0], need)
        return tuple(nodes)

    def _fill(self, need: Need, racks: set[str], ruled_out: list[Alternative]) -> list[str]:
        """Takes as many of the slices as fit, and adds their racks to `racks`."""
        nodes: list[str] = []
        if need.priority is not None:  # spares come last
            nodes = self._fill(replace(need, priority=None, overdue=False), racks, ruled_out)
        while len(nodes) < need.nodes and (rack := (choice := RackChoice(self.rooms, need, racks)).rack):
            # A rack that has taken one slice is the fullest for the next too.
            room = self.room(rack, need)
            count = min(slices_in(usable(room.shape, need), need) * need.slice, need.nodes - len(nodes))
            if len(nodes) + count == need.nodes:
                ruled_out[:] = choice.alternatives()
            nodes += self.take_best(rack, count, need)
            racks.add(rack)
        return nodes

    def _place_roles(self, need: Need, ruled_out: list[Alternative]) -> tuple[str, ...]:
        """The largest slices choose first. Only if that leaves one out are they packed another way."""
        mark, racks, demand = self.mark(), set[str](), count_slices(need.mixed_roles)
        # Roles with one size of slice choose as one, unless they have limits of their own.
        keys = range(len(need.parts)) if need.parts else [role.slice for role in need.mixed_roles]
        groups = dict(enumerate(need.parts)) or {size: need.alike(size, count) for size, count in demand}
        in_turn = sorted(groups, key=lambda key: -groups[key].slice)
        taken = {key: self._fill(groups[key], racks, ruled_out) for key in in_turn}
        # A rack that another of its slices went to has not lost.
        ruled_out[:] = [
            lost for lost in ruled_out if lost.code != "next_best_rack" or lost.names[0] not in racks
        ]
        if sum(map(len, taken.values())) < need.nodes:
            self.undo(mark)
            ruled_out.clear()  # packing weighs no rack against another
            if need.parts:
                return self.take_shares(need)
            taken = self._pack(need, demand)
        left = {key: iter(nodes) for key, nodes in taken.items()}
        roles = zip(keys, need.mixed_roles, strict=True)
        return tuple(name for key, role in roles for name in islice(left[key], role.nodes))

    def take_shares(self, need: Need) -> tuple[str, ...]:
        shares = share_out(self.rooms.by_rack.values(), need)
        assert shares is not None, "the job was to fit"
        for share in shares:
            self.take(share.rack, share.nodes, need.parts[share.role])
        return tuple(name for share in shares for name in share.nodes)

    def _pack(self, need: Need, demand: Demand) -> dict[int, list[str]]:
        by_shape = sorted((-usable(shape, need), racks) for shape, racks in self.by_shape(need, 1))
        rooms = worth_trying(((-room, len(racks)) for room, racks in by_shape), demand)
        loads = pack(rooms, demand, need.spread)
        assert loads is not None, "the job was to fit"
        by_size: dict[int, list[str]] = {size: [] for size, _ in demand}
        for rack, load in zip([rack for _, racks in by_shape for rack in racks], loads, strict=False):
            for (size, nodes), count in zip(by_size.items(), load, strict=True):
                nodes += self.take_best(rack, size * count, need)
        return by_size
