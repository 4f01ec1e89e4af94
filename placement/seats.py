"""Which shared node takes a job of part of a node."""

from collections.abc import Iterator

from rackward.placement.room import usable
from rackward.state.index.queue import Need
from rackward.state.index.rooms import Room, Rooms, Seat


def best_seat(rooms: Rooms, need: Need) -> Seat | None:
    """The fullest node, then one of the job's own sort (lent or not), then that of the fullest rack."""
    for gpus in sorted(rooms.with_seats):
        if gpus >= need.gpus:
            racks = (rooms.by_rack[rack] for rack in rooms.with_seats[gpus])
            offers = [
                (seat.lent != need.borrower, len(room.free), seat)
                for room in racks
                for seat in seats_for(room, need)
                if seat.gpus == gpus
            ]
            if offers:
                return min(offers)[-1]
    return None


def seats_for(room: Room, need: Need) -> Iterator[Seat]:
    """The job may join a node that the spare rule would let it have, were that node empty."""
    shape = room.shape
    for seat in () if room.repels(need.kin) else room.seats:
        if seat.gpus >= need.gpus and need.allows(room.rack, seat.node):
            emptied = shape._replace(free=shape.free + 1, headroom=shape.headroom + (not seat.lent))
            if usable(emptied, need) > 0:
                yield seat
