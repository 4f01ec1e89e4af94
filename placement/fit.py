"""Whether slices fit: in a rack as it is, on the hardware that is healthy now, or ever."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from rackward.events.roles import count_slices
from rackward.placement.packing import pack, worth_trying
from rackward.placement.role_limits import share_out
from rackward.placement.room import admits, narrowed, slices_in, usable
from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need
from rackward.state.index.rooms import RacksByShape, Room, Rooms, Shape
from rackward.state.records import Pool


def slices_that_fit(rooms: Iterable[tuple[int, int]], need: Need) -> int:
    """How many of the job's slices fit, counted no further than needed.

    `rooms` pairs a number of usable nodes with how many racks have it. Mixed slices fit all or none.
    """
    wanted = need.slices
    if need.mixed_roles:
        demand = count_slices(need.mixed_roles)
        return wanted if pack(worth_trying(rooms, demand), demand, need.spread) else 0
    total = 0
    for nodes, racks in rooms:
        total += racks * slices_in(nodes, need)
        if total >= wanted:
            return wanted
    return total


def only_spares_short(shapes: Iterable[tuple[Shape, int]], need: Need) -> bool:
    """Whether the job lacks room in so many racks of each shape, and would have it with their idle spares."""
    racks = [(shape, count) for shape, count in shapes if need.borrower or not shape.reserved]
    now = slices_that_fit(((usable(shape, need), count) for shape, count in racks), need)
    return now < need.slices <= slices_that_fit(((shape.free, count) for shape, count in racks), need)


def usable_when_empty(nodes: int, size: int, need: Need, spares: int) -> int:
    return min(nodes, size - spares) if need.protected else nodes


def allowed_nodes(cluster: Cluster, rack: str, need: Need, healthy_only: bool) -> int:
    if not admits(cluster.rooms[cluster.racks[rack].pool].by_rack[rack], need):
        return 0
    if healthy_only and cluster.racks[rack].closed:
        return 0
    if not (healthy_only or need.excluded or need.parts):
        return len(cluster.racks[rack].nodes)
    names = (name for name in cluster.racks[rack].nodes if name not in need.excluded)
    if need.parts:
        names = (name for name in names if need.allows(rack, name))
    return sum(not healthy_only or cluster.nodes[name].usable for name in names)


def emptied(cluster: Cluster, pool: Pool, healthy_only: bool) -> Iterator[Room]:
    """The pool's rooms with no job in them."""
    for name, room in cluster.rooms[pool.name].by_rack.items():
        rack = cluster.racks[name]
        if not (healthy_only and rack.closed):
            free = room.by_risk(node for node in rack.nodes if not healthy_only or cluster.nodes[node].usable)
            room = replace(room, reserved=False)  # the reserve gives way to a job that needs it
            headroom = room.size - pool.policy.spares
            yield replace(room, free=tuple(free), headroom=headroom, protected=0, spanned=False)


def room_when_empty(cluster: Cluster, pool: Pool, need: Need, healthy_only: bool) -> int:
    """How many of the job's slices the pool would take with no job in it, counted no further than needed."""
    if need.parts:
        return need.slices if share_out(emptied(cluster, pool, healthy_only), need) else 0
    rooms, spares = cluster.rooms[pool.name], pool.policy.spares
    kinds: Iterable[tuple[tuple[int, int], int]]
    if healthy_only and not need.constrained:
        kinds = rooms.hardware.items()
    else:
        kinds = (
            ((allowed_nodes(cluster, rack, need, healthy_only), room.size), 1)
            for rack, room in rooms.by_rack.items()
        )
    empty = ((usable_when_empty(nodes, size, need, spares), racks) for (nodes, size), racks in kinds)
    return slices_that_fit(empty, need)


def fits_hardware(cluster: Cluster, pool: Pool, need: Need) -> bool:
    return room_when_empty(cluster, pool, need, healthy_only=True) >= need.slices


def racks_by_shape(rooms: Rooms, need: Need, switch: str = "") -> RacksByShape:
    """The pool's racks, or those under one switch, by the free nodes that the job may use."""
    if not need.constrained:
        return rooms.by_switch[switch] if switch else rooms.by_shape
    own = RacksByShape()
    for rack in rooms.by_rack if need.racks is None else need.racks:
        room = rooms.by_rack.get(rack)
        if room is not None and switch in ("", room.switch):
            room = narrowed(room, need)
            own.add(room.shape, rack, room.risk)
    return own
