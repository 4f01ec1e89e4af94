"""When a pool's hold stays, when it moves, and what it keeps for a defrag.

A move gives up the nodes that the hold has gained. So it moves early only to racks with fewer busy nodes,
which cannot go on for ever, and otherwise only after a stay as long as all its earlier ones together.
Sooner or later, then, it outstays the jobs in its way.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from rackward.controllers.scheduler.clearing import Clearing, Wait
from rackward.controllers.scheduler.hold_racks import Choice, as_held, fewest_busy
from rackward.placement.draft import Draft
from rackward.placement.fit import usable_when_empty
from rackward.placement.room import usable
from rackward.state.index.queue import Need
from rackward.state.records import Hold, Job
from rackward.state.views import flap_end

_LEAST_STAY = 60.0
_MOVED = Need(1, 1)  # stands for any job that a defrag moves
_LIKE_LIMITS = 1.25  # limits that end so close together are most likely one default, and tell no racks apart


class Kept(Struct):
    hold: Hold
    busy: int = 0  # nodes that must clear
    wake: float | None = None
    sooner: bool = False  # racks with fewer busy nodes were passed over, since these should clear sooner
    reviewed: bool = False  # it was weighed against other racks, and stays


def claim(draft: Draft, hold: Hold, need: Need) -> None:
    """Takes the free nodes that a hold keeps."""
    for rack, count in hold.all_racks.items():
        if rack in draft.rooms.by_rack:
            taker = need if rack in hold.racks else _MOVED
            nodes = draft.room(rack, taker).free[:count]
            if len(nodes) < count:
                draft.stop_sharing(rack)
            if nodes:
                draft.take(rack, nodes, taker)


def keep_hold(draft: Draft, job: Job, need: Need, hold: Hold | None, now: float, reviewed_at: float) -> Kept:
    """The hold that the job should have now. `hold` is the one that it has."""
    kept = _best_hold(draft, job, need, hold, now, reviewed_at)
    if hold and kept.hold.racks != hold.racks and (until := flap_ends(draft, need, hold, now)):
        return Kept(hold, wake=until)
    if kept.hold.for_moves is not None:
        before = hold.for_moves if hold else None
        kept.hold = replace(
            kept.hold, for_moves=_room_for_moves(draft, kept.hold.racks, kept.busy, before or {})
        )
    return kept


def _best_hold(draft: Draft, job: Job, need: Need, hold: Hold | None, now: float, reviewed_at: float) -> Kept:
    stay, clearing = max(draft.policy.hold_after, _LEAST_STAY), Clearing(draft, need, now)
    held = as_held(draft, need, hold.racks) if hold else None
    due = hold.since + max(hold.since - max(hold.began, job.queued_at), stay) if hold else now
    wake = due if now < due else None
    # A review reads many nodes, so there is one when the stay is over, and else one in each `stay`.
    if hold and held and now < reviewed_at + stay and not reviewed_at < due <= now:
        return Kept(hold, held.busy, wake)
    fewest = fewest_busy(draft, need)

    def for_moves() -> dict[str, int] | None:
        if job.id in draft.cluster.shrunk:
            return None  # no job is moved for its growth
        if not _defrags(draft) or min(draft.cluster.priorities.values(), default=inf) >= job.spec.priority:
            return None
        return {} if fewest_busy(draft, need, clearing.rooms_after_moves(job)).racks else None

    def moved(to: Choice) -> Kept:
        new = hold if hold and hold.racks == to.racks else Hold(job.id, to.racks)
        return Kept(replace(new, for_moves=for_moves()), to.busy, sooner=to.busy > fewest.busy)

    if not (hold and held):
        return moved(_soonest(draft, need, clearing, fewest, stay))
    if fewest.busy < held.busy and fewest.racks != held.racks:
        new, old = _beyond(fewest.racks, held.racks), _beyond(held.racks, fewest.racks)
        if clearing.wait_for(new).within(clearing.wait_for(old)):
            return moved(fewest)
    elif now < hold.since + stay:
        return Kept(hold, held.busy, wake)
    if now >= due and (best := _soonest(draft, need, clearing, held, stay)).racks != hold.racks:
        return moved(best)
    return Kept(replace(hold, for_moves=for_moves()), held.busy, wake, reviewed=True)


def _defrags(draft: Draft) -> bool:
    return draft.policy.defrag and not draft.pool.breaker


def _room_for_moves(
    draft: Draft, held: Collection[str], wanted: int, before: Mapping[str, int]
) -> dict[str, int] | None:
    """Up to `wanted` idle nodes of other racks: those kept `before`, and then those of the idlest racks.

    A defrag needs somewhere to put the jobs in the way. On a full fleet, later jobs would take it all.
    """
    if not _defrags(draft):
        return None
    idle = {
        rack: count
        for shape, racks in draft.by_shape(_MOVED, 1)
        if (count := usable(shape, _MOVED)) > 0
        for rack in racks
        if rack not in held
    }
    kept: Counter[str] = Counter()
    for rack, most in (*before.items(), *sorted(idle.items(), key=lambda each: (-each[1], each[0]))):
        if (count := min(most, idle.get(rack, 0) - kept[rack], wanted)) > 0:
            kept[rack], wanted = kept[rack] + count, wanted - count
    return dict(sorted(kept.items()))


def _beyond(racks: Mapping[str, int], others: Mapping[str, int]) -> dict[str, int]:
    return {rack: count for rack, count in racks.items() if count > others.get(rack, 0)}


def _soonest(draft: Draft, need: Need, clearing: Clearing, best: Choice, short: float) -> Choice:
    """`best`, unless other racks should clear in half its time. A wait of `short` is good enough."""
    wait = clearing.wait_for(best.racks)

    def improve(within: Wait) -> bool:
        nonlocal best, wait
        other = fewest_busy(draft, need, clearing.rooms_after(within))
        if not other.racks or not (its_wait := clearing.wait_for(other.racks)).within(within):
            return False
        best, wait = other, its_wait
        return True

    while wait.by_limit > short and improve(Wait(wait.by_limit / 2, inf)):
        pass
    alike = wait.by_limit * _LIKE_LIMITS
    while short < wait.by_age < wait.by_limit and improve(Wait(alike, wait.by_age / 2)):
        pass
    return best


def flap_ends(draft: Draft, need: Need, hold: Hold, now: float) -> float | None:
    """If nodes of the hold have just gone out, and it would do with them back: when one counts as gone."""
    cluster, ends = draft.cluster, []
    for name, count in hold.racks.items():
        room = draft.rooms.by_rack.get(name)
        if room is None or cluster.racks[name].window:
            return None
        nodes = [cluster.nodes[node] for node in cluster.racks[name].nodes if need.allows(name, node)]
        flaps = [end for node in nodes if not node.usable and (end := flap_end(node)) > now]
        there = sum(node.usable for node in nodes) + len(flaps)
        if usable_when_empty(there, room.size, need, draft.policy.spares) < count and not need.parts:
            return None
        if there < count or (cluster.racks[name].incident and not flaps):
            return None
        ends += flaps
    return min(ends, default=None)
