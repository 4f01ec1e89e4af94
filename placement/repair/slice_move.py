"""The third choice for a lost rank: its whole slice moves to another rack."""

from rackward.events.alternatives import Code, ruled_out
from rackward.events.decisions import Move
from rackward.events.reasons import because
from rackward.placement.rack_choice import RackChoice
from rackward.placement.repair.reserve import move_to_reserve
from rackward.placement.repair.round import BrokenSlice, Repair, RepairRound
from rackward.placement.room import pressing
from rackward.placement.services import apart, racks_of_others
from rackward.state.doubt import runs_on
from rackward.state.views import keeps_survivors


def move_slice(repairs: RepairRound, broken: BrokenSlice, idle: list[str]) -> Repair | None:
    job, cluster, draft = broken.job, repairs.cluster, repairs.draft
    if runs_on(cluster, job):
        return None  # a repair that may wait for hours keeps its spares, but no whole rack, idle
    if keeps_survivors(cluster, job):
        repairs.record(broken, [ruled_out(Code.survivors_protected, detail=job.terms.protection)])
        return None
    beside = {
        repairs.moved_to.get((job.id, first)) or cluster.rack_at(job, first)
        for first in job.slice_starts
        if first != broken.first
    }
    need = broken.need
    own = apart(cluster, need, racks_of_others(cluster, job))
    if own is None or (choice := RackChoice(draft.rooms, own, beside)).rack is None:
        choice = RackChoice(draft.rooms, need, beside)
    repairs.record(broken, choice.alternatives())
    if choice.rack is None:
        if to_reserve := move_to_reserve(repairs, broken, beside):
            return to_reserve
        need = pressing(need, job, draft.policy, repairs.now)
        choice = RackChoice(draft.rooms, need, beside)
        if choice.rack is None:
            return None
    repairs.moved_to[job.id, broken.first] = choice.rack
    move = Move("slice", job.id, broken.first, draft.take_best(choice.rack, need.slice, need))
    repairs.taken.update(move.nodes)
    why = broken.unusable or because("no_spare", rack=broken.rack, has=len(idle), needs=len(broken.ranks))
    if need is not broken.need:
        why = because("onto_spares", why=why.text, rack=choice.rack)
    return Repair("move", job, broken.ranks, broken.rack, why, moves=(move,))
