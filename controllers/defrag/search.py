"""The cheapest set of jobs whose stop lets a blocked job start: a depth-first search with a step budget.

Each level finds a rack for one slice that has none, largest first. Making room there can leave other
slices without a rack, and they join the list. The first descent is greedy; the rest improves on it.

A search is slow beside a swap, so it yields often, and the log may go on meanwhile. The steps that it finds
are checked against the newest state before they become a plan.
"""

from collections.abc import Generator, Iterator, Sequence

from rackward.controllers.defrag.arrangement import DefragPlan, Rearrangement, Step
from rackward.controllers.defrag.openings import Slice, Tenant, could_rearrange, ways_to_clear, without
from rackward.events.alternatives import Alternative, Code, by_cause, ruled_out
from rackward.events.groups import grouped
from rackward.placement.draft import Draft
from rackward.placement.rack_choice import RackChoice
from rackward.placement.room import admits, slices_in, usable
from rackward.state.index.queue import Need
from rackward.state.index.rooms import Room, Shape
from rackward.state.records import Job
from rackward.state.risk import combined

STEP_BUDGET = 4000
BRIEF_BUDGET = 100  # a brief search only finds out whether a plan is near at hand
RACKS_TRIED = 12  # for each slice, beyond as many as the job has slices
MAX_DEPTH = 400
_STEPS_A_SLICE = 100  # beyond the budget, so that the first descent of a large job ends

_Choice = tuple[float, str | None, Sequence[Tenant]]


class Search:
    """Exhaust `work`, at once or a little at a time, and then ask for the `plan`."""

    def __init__(
        self, draft: Draft, job: Job, firsts: Sequence[int], now: float, brief: bool = False
    ) -> None:
        self.done, self.brief = False, brief
        self.found: tuple[Step, ...] | None = None
        self.gave_up = False  # so a longer search might find more
        self.work = self._work()
        self._draft = draft.apart()
        self._plan = Rearrangement(self._draft, job, firsts, now)
        self.job = self._plan.job  # as it was when the search began
        self._ways: dict[tuple[Room, Need, bool, tuple[Tenant, ...]], list[list[Tenant]]] = {}
        self._shortlists: dict[tuple[Need, bool], list[str]] = {}
        self._cost = float("inf")  # of `found`
        self._requeue = False
        self._steps = 0
        self._room = draft.capacity(self._plan.need)  # for slices, with no job stopped
        self._costlier: dict[str, tuple[float, list[str]]] = {}  # by rack: the cost, and the jobs in the way

    @property
    def cut_short(self) -> bool:
        return self._steps > (BRIEF_BUDGET if self.brief else STEP_BUDGET)

    def finish(self) -> None:
        for _ in self.work:
            pass

    def plan(self, draft: Draft, job: Job, firsts: Sequence[int], now: float) -> DefragPlan | None:
        """None if the search found nothing, or the state has since changed under what it found."""
        if self.found is None:
            return None
        mark = draft.mark()
        try:
            return Rearrangement(draft, job, firsts, now).replay(self.found)
        finally:
            draft.undo(mark)

    def alternatives(self, plan: DefragPlan) -> Iterator[Alternative]:
        need = self._plan.need
        if self.job.phase == "queued" and not need.mixed_roles:
            yield ruled_out(Code.too_little_room, has=self._room, needs=need.slices, slice=need.slice)
        if others := [(*lost, rack) for rack, lost in self._costlier.items() if rack not in plan.racks]:
            cost, jobs, rack = min(others)
            yield ruled_out(Code.costlier_plan, jobs, rack=rack, cost=round(cost / 60))
        yield from by_cause(Code.not_moved, self._plan.barred)
        if self.cut_short:
            yield ruled_out(Code.search_cut_short)

    def _work(self) -> Iterator[None]:
        yield from self._move_or_requeue()
        if self.brief and self.found is not None:
            # There is a plan, so a full search is worth it. It must beat that plan, unless that requeues.
            first = self.found
            if self._requeue:
                self.found, self._cost = None, float("inf")
            self.brief = self._requeue = False
            self._shortlists.clear()
            yield from self._move_or_requeue()
            self.found = self.found or first
        self.done = True

    def _move_or_requeue(self) -> Iterator[None]:
        draft, nodes = self._draft, sum(each.need.slice for each in self._plan.slices)
        if draft.rooms.free >= nodes and (yield from could_rearrange(draft, self._plan.need, nodes)):
            yield from self._run()
        priority = self.job.spec.priority
        if self.found is None and min(draft.cluster.priorities.values(), default=priority) < priority:
            self._requeue = True
            yield from self._run()

    def _run(self) -> Iterator[None]:
        slices = self._plan.slices
        if (yield from self._could_clear(slices)):
            self._steps = -len(slices) * _STEPS_A_SLICE
            yield from self._descend(slices, 0.0)
            self.gave_up |= self.cut_short

    def _could_clear(self, slices: list[Slice]) -> Generator[None, None, bool]:
        """Whether the racks worth trying would take these slices if all that may leave them did."""
        need = slices[0].need  # the largest. Smaller ones are left to the search.
        total = self._draft.capacity(need)
        for rack in (yield from self._shortlist(need, True)):
            room = self._draft.room(rack, need)
            cleared = usable(without(room, self._plan.tenants_of(rack)), need)
            total += slices_in(cleared, need) - slices_in(usable(room.shape, need), need)
        return total >= sum(each.need == need for each in slices)

    def _descend(self, unplaced: list[Slice], cost: float) -> Iterator[None]:
        plan = self._plan
        if not unplaced:
            self.found, self._cost = tuple(plan.path), cost
            return
        if len(plan.path) > MAX_DEPTH:
            return
        wanted, rest = unplaced[0], unplaced[1:]
        for choice in self._choices(wanted):
            yield
            if choice is None:
                continue
            extra, rack, lifted = choice
            self._steps += 1
            if self.cut_short:
                return
            if cost + extra >= self._cost:
                if rack and lifted and wanted.job is self.job:
                    lost = cost + extra, list(dict.fromkeys(tenant.job.id for tenant in lifted))
                    self._costlier[rack] = min(lost, self._costlier.get(rack, lost))
                return
            mark = self._draft.mark()
            plan.enter(wanted, rack, lifted)
            if plan.within_limit:
                following = sorted([*rest, *lifted], key=self._placing_order) if lifted else rest
                yield from self._descend(following, cost + extra)
            plan.leave()
            self._draft.undo(mark)

    def _placing_order(self, wanted: Slice) -> tuple[bool, bool, int, bool]:
        last = self._requeue and self._plan.may_requeue(wanted.job)
        return (wanted.job is not self.job, last, -wanted.need.slice, wanted.need.borrower)

    def _choices(self, wanted: Slice) -> Iterator[_Choice | None]:
        """Where the slice could go, what must leave for that, and what that adds: the cheapest first.

        None is a place to pause.
        """
        plan, need, own = self._plan, wanted.need, wanted.job is self.job
        beside = plan.racks_beside(wanted) if need.spread or need.slices > 1 else set()
        best = RackChoice(self._draft.rooms, need, beside).rack
        if best is not None:
            yield 0.0, best, ()
        if self._requeue and not own and plan.may_requeue(wanted.job):
            if best is None:
                yield 0.0, None, ()
            return
        avoid = beside if need.spread else set()
        if best is not None and (need.slice > 1 or (own and plan.need.parts)):
            others = [
                (shape, next((rack for rack in racks if rack not in avoid), best), best in racks)
                for shape, racks in self._alike(need, own)
                if usable(shape, need) >= need.slice
            ]
            yield from ((0.0, rack, ()) for _, rack, alike in sorted(others) if not alike and rack != best)
        if (not own and need.slice == 1 and need.borrower) or self.cut_short:
            return  # it could only displace another one-node borrower
        priced: list[tuple[float, int, int, str, list[Tenant]]] = []
        for rack in (yield from self._shortlist(need, own)):
            if rack not in avoid:
                for way in self._ways_in(rack, need, own):
                    added = {t.job.id: t.cost for t in way if t.job.id not in plan.stopped}
                    priced.append(
                        (sum(added.values()), sum(t.need.slice for t in way), len(priced), rack, way)
                    )
                yield None
        yield from ((extra, rack, way) for extra, _, _, rack, way in sorted(priced) if way)

    def _alike(self, need: Need, own: bool) -> Iterator[tuple[Shape, list[str]]]:
        """Racks with room, grouped by shape, and by what they offer each role if those have limits."""
        parts = self._plan.need.parts if own else ()
        for shape, racks in self._draft.by_shape(need, need.slice):
            if not parts:
                yield shape, racks
                continue
            offers = ((tuple(len(self._draft.room(r, part).free) for part in parts), r) for r in racks)
            yield from ((shape, group) for group in grouped(offers).values())

    def _shortlist(self, need: Need, own: bool) -> Generator[None, None, list[str]]:
        """The racks in which room is cheapest to make, and those that the plan has changed."""
        plan = self._plan
        changed = [step.rack for step in plan.path if step.rack]
        if (need, own) not in self._shortlists:
            nearest = sorted(
                (-usable(shape, need), racks)
                for shape, racks in self._draft.by_shape(need, 0)
                if shape.healthy >= need.slice
            )
            found: list[tuple[float, float, str]] = []
            wanted = RACKS_TRIED + (need.slices if own else 0)
            for seen, rack in enumerate(rack for _, racks in nearest for rack in racks):
                if self.brief and seen >= 2 * wanted:
                    self.gave_up = True
                    break
                ways = self._ways_in(rack, need, own)
                if ways:
                    cost = min(sum({t.job.id: t.cost for t in way}.values()) for way in ways)
                    risk = combined([level for _, level in self._draft.rooms.by_rack[rack].risks])
                    found.append((cost, risk if need.large else -risk, rack))
                if len(found) >= 3 * wanted:
                    break
                yield
            # The list outlives this branch, so the racks that the branch has changed cannot be ruled out.
            cheapest = [rack for _, _, rack in sorted(found)[:wanted]]
            self._shortlists[need, own] = cheapest + changed[:RACKS_TRIED]
        # A job that is stopped already gives up its other slices for nothing.
        racks = [rack for job in plan.stopped if (movable := plan.movable[job]) for rack in movable.racks]
        again = changed if own else ()
        return list(dict.fromkeys([*self._shortlists[need, own], *again, *racks[:RACKS_TRIED]]))

    def _ways_in(self, rack: str, need: Need, own: bool) -> list[list[Tenant]]:
        if rack not in self._draft.rooms.by_rack or not admits(self._draft.rooms.by_rack[rack], need):
            return []
        # Displacing a slice of the same size gains nothing. Chains end, since no slice is lifted twice.
        plan = self._plan
        tenants = tuple(
            tenant
            for tenant in plan.tenants_of(rack)
            if tenant not in plan.lifted
            and (
                own
                or tenant.need.slice != need.slice
                or tenant.need.borrower > need.borrower
                or (self._requeue and plan.may_requeue(tenant.job))
            )
        )
        room = self._draft.room(rack, need)
        key = (room, need, own, tenants)
        self._steps += 1
        if key not in self._ways:
            self._ways[key] = self._find_ways(room, need, tenants)
        return self._ways[key]

    def _find_ways(self, room: Room, need: Need, tenants: Sequence[Tenant]) -> list[list[Tenant]]:
        tenants = [tenant for tenant in tenants if need.excluded.isdisjoint(tenant.freed)]
        kinds = [
            (t.job.id, t.need.slice)
            if t.need.slices > 1
            else (t.need, len(t.freed), self._plan.may_requeue(t.job))
            for t in tenants
        ]
        return ways_to_clear(room, need, tenants, kinds)
