"""One rack's room, as one job sees it."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from rackward.events.jobs import Kin
from rackward.events.settings import Policy
from rackward.state.index.queue import Need
from rackward.state.index.rooms import Room, Shape
from rackward.state.records import Job


def usable(shape: Shape, need: Need) -> int:
    """How many of a rack's free nodes the spare rule leaves to this job. Below 0 if the rack is overdrawn."""
    if shape.reserved and not need.borrower:
        return 0
    if need.borrower or not (shape.protected or need.protected):
        return shape.free
    if need.priority is not None and gives_way(shape, need):
        return shape.free
    return min(shape.free, shape.headroom)


def gives_way(shape: Shape, need: Need) -> bool:
    """Whether the job may take the rack's spares, or start there without its own."""
    outranks = need.priority is not None and need.priority > shape.priority
    return outranks or (need.overdue and not shape.spanned)


def pressing(need: Need, job: Job, policy: Policy, now: float) -> Need:
    """The need of a job that lacks nodes, with what makes spares give way to it."""
    if need.borrower or not policy.spares:
        return need
    overdue = now >= job.overdue_at(policy)
    parts = tuple(pressing(part, job, policy, now) for part in need.parts)
    return replace(need, priority=job.spec.priority, overdue=overdue, parts=parts)


def slices_in(nodes: int, need: Need) -> int:
    slices = max(nodes, 0) // need.slice
    return min(slices, 1) if need.spread else slices


def admits(room: Room, need: Need) -> bool:
    """Whether the job's host lets it into the rack, beside the jobs that are there."""
    return (need.racks is None or room.rack in need.racks) and not room.repels(need.kin)


def narrowed(room: Room, need: Need) -> Room:
    """The room as a job sees it whose host forbids it some racks or nodes."""
    if not need.constrained:
        return room
    if need.parts:
        parts = [part for part in need.parts if admits(room, part)]
        free = tuple(name for name in room.free if any(name not in part.excluded for part in parts))
    else:
        free = tuple(name for name in room.free if name not in need.excluded) if admits(room, need) else ()
    return replace(room, free=free)


def best_first(room: Room, need: Need, idle: Sequence[str]) -> Sequence[str]:
    """The order in which the job takes these idle nodes, which are given with the most reliable first.

    A borrower takes the riskiest. Another small job takes the riskiest that are not spares.
    """
    if need.large or not room.risks:
        return idle
    spares = room.free[max(room.headroom, 0) :] if room.protected and not need.borrower else ()
    others = room.by_risk((name for name in idle if name not in spares), riskiest_first=True)
    return [*others, *(name for name in idle if name in spares)]


def with_kin(room: Room, kin: Kin, nodes: int) -> Room:
    return replace(room, kin=frozenset((Counter(dict(room.kin)) + Counter({kin: nodes})).items()))


def changed(room: Room, free: tuple[str, ...], taken: int, need: Need) -> Room:
    """The room once the job has `taken` more of its nodes, or with a negative count fewer."""
    headroom = room.headroom - (0 if need.borrower else taken)
    if need.kin:
        room = with_kin(room, need.kin, taken)
    if not need.protected:
        return replace(room, free=free, headroom=headroom)
    protected = room.protected + taken
    return replace(
        room, free=free, headroom=headroom, protected=protected, spanned=room.spanned and protected > 0
    )
