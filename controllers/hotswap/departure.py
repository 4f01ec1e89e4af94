"""Moves restart-safe jobs off nodes that are draining, and out of racks whose maintenance is near.

A job with a least size goes on without a slice that must be gone soon and has nowhere to go.
"""

from math import inf
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events.alternatives import Alternative
from rackward.events.groups import grouped
from rackward.events.reasons import Reason, because
from rackward.placement.checkpoints import awaits_checkpoint
from rackward.placement.draft import Draft
from rackward.placement.outcome import Outcome
from rackward.placement.plans import propose_plan
from rackward.placement.rack_choice import RackChoice
from rackward.placement.repair.round import RepairRound
from rackward.placement.repair.swap import Idle, idle_nodes
from rackward.placement.stop_limits import (
    ends_by,
    may_interrupt,
    running_whole,
    shrinks_unstopped,
    slices_to_spare,
)
from rackward.state.doubt import drains_in_burst
from rackward.state.index.queue import need_of, need_of_slice
from rackward.state.records import Job, Node
from rackward.state.sharing import fits_beside
from rackward.state.views import checkpoint_time, jobs_in


class _Departure(Struct):
    """One job's moves, for which it is stopped once."""

    job: Job
    stops: bool  # if not, it carries on, and can only go without slices
    moves: list[d.Move] = []
    drops: list[int] = []
    alternatives: list[Alternative] = []  # to the last of the moves

    def join_shared_node(self, draft: Draft) -> bool:
        job, cluster = self.job, draft.cluster
        if not job.gpus or (seat := draft.seat(need := need_of_slice(job, 0))) is None:
            return False
        draft.join(seat, need)
        draft.stop_sharing(seat.rack, seat.node)  # no node is in two plans
        how: Literal["swap", "slice"] = "swap" if seat.rack == cluster.rack_at(job, 0) else "slice"
        self.moves.append(d.Move(how, job.id, 0, (seat.node,)))
        return True

    def move_slices(self, draft: Draft, firsts: list[int], beside: set[str]) -> bool:
        """Finds racks for all these slices or for none, so that the job is stopped once."""
        if not self.stops:
            return False
        mark, moves, lost = draft.mark(), [], []
        firsts = sorted(firsts, key=lambda first: -len(self.job.ranks_of(first)))
        for first in firsts:
            need = need_of_slice(self.job, first)
            choice = RackChoice(draft.rooms, need, beside)
            if choice.rack is None:
                draft.undo(mark)
                return False
            lost = list(choice.alternatives()) if first == firsts[-1] else []
            beside.add(choice.rack)
            moves.append(d.Move("slice", self.job.id, first, draft.take_best(choice.rack, need.slice, need)))
        self.moves += moves
        self.alternatives = lost
        return True

    def drop_slice(self, first: int) -> bool:
        if allowed := len(self.drops) < slices_to_spare(self.job):
            self.drops.append(first)
        return allowed

    def move_or_drop_slices(self, draft: Draft, firsts: list[int], beside: set[str]) -> bool:
        """All these slices or none. It goes without only those that no rack takes."""
        if self.move_slices(draft, firsts, {*beside}):
            return True
        mark = draft.mark()
        if all(self.move_slices(draft, [first], beside) or self.drop_slice(first) for first in firsts):
            return True
        draft.undo(mark)
        return False

    def order(self, repairs: RepairRound, causes: list[str], why: Reason) -> list[d.Decision]:
        """The job saves, stops and moves, or in observe mode is advised to."""
        job, lost = self.job.id, tuple(self.alternatives)
        repairs.stopping.add(job)
        sharers = self._take_sharers_along(repairs) if self.job.gpus else []
        moves, stops = (*self.moves, *(replace(self.moves[0], job=each) for each in sharers)), (job, *sharers)
        if self.drops and self.stops:
            why = because("no_other_rack", why=why.text)
        plan = d.PlanStarted(
            "", "drain", job, moves, stops if self.stops else (), cause=causes[0], reason=why
        )
        plan = replace(plan, drops=tuple(self.drops), alternatives=lost)
        return propose_plan(repairs.cluster, plan, repairs.now, causes)

    def _take_sharers_along(self, repairs: RepairRound) -> list[str]:
        """The jobs that share its node go with it, as far as its new node has room, so they stay packed."""
        cluster, job = repairs.cluster, self.job
        target, along = cluster.nodes[self.moves[0].nodes[0]], list[str]()
        for other in cluster.in_order(cluster.nodes[job.node_at(0)].jobs):
            may_go = other.id not in repairs.stopping and may_interrupt(
                other, repairs.draft.pool, repairs.now
            )
            # One that does not borrow must not follow a borrower onto a spare.
            if not may_go or repairs.stops_left() <= 0 or (job.borrower and not other.borrower):
                continue
            beside = (*target.jobs, *target.occupants, job.id, *along)
            if need_of(other).allows(target.rack, target.name) and fits_beside(
                cluster, target, other, beside
            ):
                along.append(other.id)
                repairs.stopping.add(other.id)
        return along


def _departure_of(repairs: RepairRound, job: Job) -> _Departure | None:
    """None if the job is to be left alone now."""
    pool = repairs.draft.pool
    if job.pool != pool.name or job.id in repairs.stopping:
        return None
    if may_interrupt(job, pool, repairs.now):
        return _Departure(job, stops=True)
    undisturbed = running_whole(job) and job.exit is None and not job.observed.elsewhere
    return _Departure(job, stops=False) if undisturbed and shrinks_unstopped(job, pool) else None


def _is_near(repairs: RepairRound, job: Job, down_at: float, outcome: Outcome) -> bool:
    """Whether it is time for the job to leave nodes that go down then."""
    lead = repairs.draft.policy.evacuate_before + checkpoint_time(repairs.cluster, job)
    return not ends_by(job, down_at, repairs.now) and outcome.due(down_at - lead, repairs.now)


def empty_draining_nodes(repairs: RepairRound, outcome: Outcome) -> None:
    cluster = repairs.cluster
    evicting = map(cluster.nodes.__getitem__, sorted(cluster.evicting))
    to_empty = (node for node in evicting if not drains_in_burst(cluster, node))
    draining = grouped((job, node) for node in to_empty for job in node.jobs)
    for job in cluster.in_order(draining):
        if (departure := _departure_of(repairs, job)) is None:
            continue
        if repairs.stops_left() <= 0:
            return
        down = min((node.due for node in draining[job.id] if node.due is not None), default=inf)
        if _waits_to_save(repairs, job, down, outcome):
            continue
        if nodes := _leave(repairs, departure, draining[job.id], outcome):
            why = because("drain", node=", ".join(node.name for node in nodes))
            if job.terms.host_chooses and all(move.how == "swap" for move in departure.moves):
                # After a stop of the whole job, its host might give the healthy nodes to other work.
                repairs.stopping.add(job.id)
                ranks = ((job.nodes.index(node.name), node) for node in nodes)
                outcome.add(
                    *(d.RankLost(job.id, n, at.name, cause=at.verdict_ref, reason=why) for n, at in ranks)
                )
            else:
                outcome.add(*departure.order(repairs, [node.verdict_ref for node in nodes], why))


def _waits_to_save(repairs: RepairRound, job: Job, down_at: float, outcome: Outcome) -> bool:
    """The wait leaves the job time to be gone by `down_at`."""
    policy, now = repairs.draft.policy, repairs.now
    left = down_at - checkpoint_time(repairs.cluster, job) - policy.start_timeout - now
    return awaits_checkpoint([job], job.share, min(policy.checkpoint_wait, left), now, outcome)


def _leave(repairs: RepairRound, departure: _Departure, nodes: list[Node], outcome: Outcome) -> list[Node]:
    """Adds moves, and returns the nodes that they empty. A whole slice leaves only nodes that go down."""
    cluster, draft, job = repairs.cluster, repairs.draft, departure.job
    if departure.join_shared_node(draft):
        return nodes
    slices = grouped((job.start_of(job.nodes.index(node.name)), node) for node in nodes)
    emptied: list[Node] = []
    for first, own in slices.items():
        rack, found = own[0].rack, Idle()
        # A host can run a job across racks, on a node of another pool, or of no rack.
        whole = job.terms.host_chooses or cluster.racks_of(job, job.ranks_of(first)) == [rack]
        local = whole and rack in draft.rooms.by_rack
        if local and departure.stops and not cluster.racks[rack].out_of_service:
            found = idle_nodes(repairs, job, first, rack)
        idle = [name for name in found.nodes if not cluster.nodes[name].plan]
        own.sort(key=lambda node: inf if node.due is None else node.due)
        beside = {
            *cluster.racks_of(job, range(len(job.nodes))),
            *(cluster.nodes[move.nodes[0]].rack for move in departure.moves),
        }
        stranded = sorted(node.due for node in own if node.due is not None)[len(idle) :]
        if stranded and (
            departure.move_slices(draft, [first], beside)
            or (
                job.resizable and _is_near(repairs, job, stranded[0], outcome) and departure.drop_slice(first)
            )
        ):
            emptied += own
        elif idle:
            ranks = tuple(job.nodes.index(node.name) for node in own)
            departure.moves += repairs.take(job, rack, ranks, idle)
            departure.alternatives = list(found.near_misses())
            emptied += own[: len(idle)]
    return emptied


def empty_closing_racks(repairs: RepairRound, outcome: Outcome) -> None:
    cluster, draft = repairs.cluster, repairs.draft
    racks = (cluster.racks[name] for name in cluster.windows if name in draft.rooms.by_rack)
    windows = {rack.name: rack.window for rack in racks if rack.window}
    jobs = cluster.in_order({job.id for rack in windows for job in jobs_in(cluster, rack)})
    for job in sorted(jobs, key=lambda job: (not job.protected, -job.spec.priority)):
        if (departure := _departure_of(repairs, job)) is None:
            continue
        homes = {first: cluster.racks_of(job, job.ranks_of(first)) for first in job.slice_starts}
        due = [
            rack
            for rack in dict.fromkeys(rack for racks in homes.values() for rack in racks)
            if (window := windows.get(rack)) and _is_near(repairs, job, window.opens, outcome)
        ]
        if due and _waits_to_save(repairs, job, min(windows[rack].opens for rack in due), outcome):
            continue
        leaving = [first for first, racks in homes.items() if not {*due}.isdisjoint(racks)]
        beside = {rack for first, racks in homes.items() if first not in leaving for rack in racks}
        if leaving and (
            departure.join_shared_node(draft) or departure.move_or_drop_slices(draft, leaving, beside)
        ):
            if repairs.stops_left() <= 0:
                return
            outcome.add(*departure.order(repairs, [windows[due[0]].ref], because("maintenance", rack=due[0])))
