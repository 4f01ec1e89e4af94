"""A defrag plan in the making: slices lifted and set down in a draft, one step at a time."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rackward.controllers.defrag.openings import Slice, Tenant, just_clears
from rackward.controllers.defrag.stop_rules import bar_to_move
from rackward.events.decisions import Move
from rackward.events.roles import role_at
from rackward.placement.draft import Draft
from rackward.placement.room import admits, pressing
from rackward.placement.services import kept_out_of, racks_of_others
from rackward.placement.stop_limits import stop_cost, stops_left, with_detail
from rackward.state.index.queue import Need, need_of
from rackward.state.records import Job, Node
from rackward.state.sharing import gpus_left


class DefragPlan(Struct, frozen=True):
    moves: tuple[Move, ...]
    stops: tuple[str, ...]
    requeues: tuple[str, ...]
    cost: float  # node-seconds, doubled at equal priority
    racks: tuple[str, ...]  # where the blocked job goes


class Step(Struct, frozen=True):
    slice: Slice
    rack: str | None  # None: its job goes back to the queue
    nodes: tuple[str, ...]
    lifted: Sequence[Tenant]


class Movable(Struct, frozen=True):
    job: Job
    need: Need
    cost: float  # of its stop
    racks: list[str]


class Rearrangement:
    """For the slices of `job` that start at the ranks `firsts`.

    It keeps a copy of each job as it first saw it, since the log may go on between two steps.
    """

    def __init__(self, draft: Draft, job: Job, firsts: Sequence[int], now: float) -> None:
        self.draft, self.job = draft, _copy(job)
        # Until it is overdue, no job is stopped to start it with too few spares.
        pressed = pressing(need_of(job), job, draft.policy, now)
        self.need = pressed if pressed.overdue else need_of(job)
        self.slices = [
            Slice(self.job, self.need.of_slice(first, len(job.ranks_of(first))), first) for first in firsts
        ]
        self.slices.sort(key=lambda each: -each.need.slice)
        self.path: list[Step] = []
        self.lifted: set[Tenant] = set()
        self.stopped: dict[str, int] = {}  # lifted slices, by job
        self.movable: dict[str, Movable | None] = {}
        self.barred: dict[str, tuple[str, str]] = {}  # why each job that was looked at may not be moved
        self._cluster, self._now = draft.cluster, now
        self._max_stops = stops_left(draft.pool, now)
        self._has_replicas = bool(draft.cluster.services)
        self._tenants: dict[str, list[Tenant]] = {}
        if job.phase == "placed":
            self._lift_survivors(firsts)

    @property
    def within_limit(self) -> bool:
        """A plan stops one replica of a service at most."""
        movable = (self.movable[name] for name in self.stopped) if self._has_replicas else ()
        services = [each.job.terms.service.name for each in movable if each and each.job.terms.service]
        return len(self.stopped) <= self._max_stops and len({*services}) == len(services)

    def may_requeue(self, job: Job) -> bool:
        return not (job.protected or job.terms.service) and job.spec.priority < self.job.spec.priority

    def enter(self, wanted: Slice, rack: str | None, lifted: Sequence[Tenant]) -> None:
        for tenant in lifted:
            self.draft.give(tenant.rack, tenant.need.slice, tenant.freed, tenant.need)
            for job in tenant.jobs:
                self.stopped[job.id] = self.stopped.get(job.id, 0) + 1
            self.lifted.add(tenant)
        nodes: tuple[str, ...] = ()
        if rack is not None:
            own = wanted.job.nodes[wanted.first : wanted.first + wanted.need.slice]
            parts = self.need.parts if wanted.job is self.job else ()

            def order(name: str) -> tuple[bool, int]:
                """It keeps its own nodes, and leaves what other roles can use."""
                return name not in own, sum(part.allows(rack, name) for part in parts) if parts else 0

            chosen = sorted(self.draft.offered(rack, wanted.need), key=order)[: wanted.need.slice]
            nodes = tuple(sorted(sorted(chosen), key=order))
            self.draft.take(rack, nodes, wanted.need)
        self.path.append(Step(wanted, rack, nodes, lifted))

    def leave(self) -> None:
        """Forgets the last step. The caller undoes it in the draft."""
        for tenant in self.path.pop().lifted:
            self.lifted.remove(tenant)
            for job in tenant.jobs:
                self.stopped[job.id] -= 1
                if not self.stopped[job.id]:
                    del self.stopped[job.id]

    def replay(self, found: Sequence[Step]) -> DefragPlan | None:
        """The plan that these steps give now, if each is still allowed and needed, and they are complete."""
        unplaced = {(wanted.job.id, wanted.first): wanted for wanted in self.slices}
        for step in found:
            wanted = unplaced.pop((step.slice.job.id, step.slice.first), None)
            if wanted is None or (lifted := self._way(wanted, step)) is None:
                return None
            self.enter(wanted, step.rack, lifted)
            unplaced |= {(t.job.id, t.first): t for t in lifted}
        return self._plan() if self.within_limit and not unplaced else None

    def _way(self, wanted: Slice, step: Step) -> list[Tenant] | None:
        rack, need = step.rack, wanted.need
        if rack is None:
            return [] if self.may_requeue(wanted.job) else None
        if rack not in self.draft.rooms.by_rack or not admits(self.draft.rooms.by_rack[rack], need):
            return None
        if need.spread and rack in self.racks_beside(wanted):
            return None
        here = {(t.job.id, t.first): t for t in self.tenants_of(rack) if need.excluded.isdisjoint(t.freed)}
        lifted = [here[key] for old in step.lifted if (key := (old.job.id, old.first)) in here]
        return lifted if just_clears(self.draft.room(rack, need), need, lifted) else None

    def racks_beside(self, wanted: Slice) -> set[str]:
        """The racks of the job's other slices, as the plan stands."""
        job = wanted.job
        racks = {
            first: self._cluster.nodes[name].rack
            for first in (job.slice_starts if job.nodes else ())
            if (name := job.nodes[first]) and first != wanted.first
        }
        racks |= {step.slice.first: step.rack for step in self.path if step.slice.job is job and step.rack}
        return set(racks.values())

    def tenants_of(self, rack: str) -> list[Tenant]:
        if rack not in self._tenants:
            nodes, known = self._cluster.nodes, self._cluster.racks.get(rack)
            found = self._tenants[rack] = []
            for name in dict.fromkeys(
                nodes[name].job for name in (known.nodes if known and not known.closed else ())
            ):
                if name and (movable := self._movable(name)) and rack in movable.racks:
                    job = movable.job
                    if job.spec.gpus and (node := nodes[job.node_at(0)]).sharers:
                        found += self._as_one_tenant(node)
                        continue
                    for first in job.slice_starts:
                        if nodes[job.nodes[first] or ""].rack == rack:
                            used = [nodes[job.nodes[rank] or ""] for rank in job.ranks_of(first)]
                            if all(node.rack == rack and not node.plan for node in used):
                                freed = tuple(node.name for node in used if node.usable)
                                need = movable.need.of_slice(first, len(used))
                                found.append(Tenant(job, need, first, rack, freed, movable.cost))
        return self._tenants[rack]

    def _as_one_tenant(self, node: Node) -> list[Tenant]:
        """A shared node is cleared of all its jobs or of none. That of the highest priority leads."""
        group = [movable for job in node.jobs if (movable := self._movable(job))]
        group.sort(key=lambda each: -each.job.spec.priority)
        jobs, needs = [each.job for each in group], [each.need for each in group]
        if len(jobs) < len(node.jobs) or node.plan or gpus_left(self._cluster, node, jobs) < 0:
            return []
        racks = [need.racks for need in needs if need.racks is not None]
        need = replace(
            needs[0],
            borrower=all(each.borrower for each in needs),
            racks=frozenset.intersection(*racks) if racks else None,
            excluded=frozenset.union(*(each.excluded for each in needs)),
        )
        freed, cost = (node.name,) if node.usable else (), sum(each.cost for each in group)
        return [Tenant(jobs[0], need, 0, node.rack, freed, cost, tuple(jobs[1:]))]

    def _movable(self, name: str) -> Movable | None:
        if name not in self.movable:
            cluster, job, priority = self._cluster, self._cluster.jobs[name], self.job.spec.priority
            self.movable[name] = None
            if job.pool != self.job.pool or name == self.job.id:
                return None
            if bar := bar_to_move(cluster, job, self.job, self._now):
                self.barred[name] = with_detail(job, bar)
            else:
                cost = stop_cost(cluster, job) * (2 if job.spec.priority == priority else 1)
                racks = cluster.racks_of(job, job.slice_starts)
                need, others = need_of(job), [*racks_of_others(cluster, job)]
                if len(others) == 1 and others[0] not in racks:  # or the move would put all in one rack
                    need = kept_out_of(cluster, need, others[0])
                self.movable[name] = Movable(_copy(job), need, max(cost, 1e-6), racks)
        return self.movable[name]

    def _lift_survivors(self, firsts: Sequence[int]) -> None:
        cluster, job = self._cluster, self.job
        for rank in (rank for first in firsts for rank in job.ranks_of(first)):
            if (name := job.nodes[rank]) and (node := cluster.nodes[name]).rack in self.draft.rooms.by_rack:
                clear = node.usable and not (
                    node.plan or cluster.racks[node.rack].closed or name in cluster.contested
                )
                self.draft.give(node.rack, 1, [name] if clear else [], self.need.of_slice(rank, 1))

    def _plan(self) -> DefragPlan:
        job, cluster = self.job, self._cluster
        requeued = {each.id for step in self.path if step.rack is None for each in step.slice.jobs}
        steps = [step for step in self.path if step.slice.job.id not in requeued]
        own = [step for step in steps if step.slice.job is job]
        moves = [move for step in steps if step.slice.job.phase == "placed" for move in _moves(step)]
        if job.phase != "placed":
            own.sort(key=lambda step: (role_at(job.roles, step.slice.first)[0], step.rack or ""))
            moves.append(Move("place", job.id, 0, tuple(name for step in own for name in step.nodes)))
        stops = [other.id for other in cluster.in_order(requeued | {move.job for move in moves} - {job.id})]
        if any(cluster.nodes[name].job == job.id for move in moves for name in move.nodes):
            stops.append(job.id)  # it must leave its old nodes before others can have them
        racks = tuple(dict.fromkeys(step.rack for step in own if step.rack))
        cost = sum({tenant.job.id: tenant.cost for step in self.path for tenant in step.lifted}.values())
        return DefragPlan(
            tuple(moves), tuple(stops), tuple(name for name in stops if name in requeued), cost, racks
        )


def _copy(job: Job) -> Job:
    placed = replace(job.placement, nodes=list(job.nodes))
    return replace(job, state=placed if job.phase == "placed" else job.state)


def _moves(step: Step) -> list[Move]:
    """A slice that stays in its rack changes only the nodes that it must."""
    job, first = step.slice.job, step.slice.first
    old = job.nodes[first : first + step.slice.need.slice]
    if set(old).isdisjoint(step.nodes):
        return [Move("slice", each.id, first, step.nodes) for each in step.slice.jobs]
    new = [name for name in step.nodes if name not in old]
    ranks = [rank for rank, name in enumerate(old, first) if name not in step.nodes]
    return [Move("swap", job.id, rank, (name,)) for rank, name in zip(ranks, new, strict=True)]
