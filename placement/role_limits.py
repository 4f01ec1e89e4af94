"""Which nodes go to which role, for a job whose roles are allowed different racks or nodes.

The roles choose in turn, a slice at a time, and each takes what costs those after it least. One that is left
out goes first in the next try. That is exact where no two roles are allowed the same rack. Otherwise it can
miss a fit, and the job counts as not fitting.
"""

from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from rackward.placement.room import best_first, changed, narrowed, slices_in, usable
from rackward.state.index.queue import Need
from rackward.state.index.rooms import Room

Busy = Callable[[Room, Need], int]  # how many of the nodes that the room offers a role have yet to clear


class Share(NamedTuple):
    """One slice."""

    role: int
    rack: str
    nodes: tuple[str, ...]


def share_out(rooms: Iterable[Room], need: Need, busy: Busy = lambda *_: 0) -> list[Share] | None:
    """All the job's slices in rank order, or None."""
    parts, offered = need.parts, {room.rack: room for room in rooms if room.free}
    slack = [sum(_slices(room, part) for room in offered.values()) - part.slices for part in parts]
    if min(slack) < 0:
        return None
    order = sorted(range(len(parts)), key=lambda role: (slack[role] * parts[role].slice, -parts[role].slice))
    for _ in parts:
        left, shares = offered.copy(), list[Share]()
        for turn, role in enumerate(order):
            costs = {rack: busy(room, parts[role]) for rack, room in offered.items()}
            own = _choose(left, role, parts[role], [parts[later] for later in order[turn + 1 :]], costs)
            if len(own) < parts[role].slices:
                order.insert(0, order.pop(turn))
                break
            shares += own
        else:
            return sorted(shares)
    return None


def _slices(room: Room, part: Need) -> int:
    return slices_in(usable(narrowed(room, part).shape, part), part)


def _choose(
    left: dict[str, Room], role: int, part: Need, later: list[Need], busy: dict[str, int]
) -> list[Share]:
    """Takes from `left` as many of the role's slices as fit."""

    def offer(room: Room) -> tuple[tuple[int, int, int, float], Share, Room]:
        own, rack = narrowed(room, part), room.rack
        offered = best_first(room, part, own.free)
        by_demand = sorted(offered, key=lambda name: sum(other.allows(rack, name) for other in later))
        nodes = tuple(sorted(by_demand[: part.slice]))
        free = () if part.spread else tuple(name for name in room.free if name not in nodes)
        after = changed(room, free, part.slice, part)
        lost = sum((_slices(room, other) - _slices(after, other)) * other.slice for other in later)
        to_clear = min(max(busy[rack] + part.slice - usable(own.shape, part), 0), part.slice)
        risk = room.risk_of(nodes)
        return (to_clear, lost, len(own.free), risk if part.large else -risk), Share(role, rack, nodes), after

    offers = [offer(room) for room in left.values() if _slices(room, part)]
    heapify(offers)
    shares: list[Share] = []
    while offers and len(shares) < part.slices:
        _, share, after = heappop(offers)
        shares.append(share)
        left[share.rack] = after
        if _slices(after, part):
            heappush(offers, offer(after))
    return shares
