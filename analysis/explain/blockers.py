"""Why a pool has no room for a job. It only reads, so it is safe beside a controller's draft."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec.structs import replace

from rackward.analysis.text import called, counted, host_list, is_or_are, listed, to_the_second
from rackward.controllers.scheduler.queue_pass import open_until
from rackward.events.jobs import Kin
from rackward.events.roles import slice_sizes, slice_sum
from rackward.placement.fit import (
    allowed_nodes,
    fits_hardware,
    only_spares_short,
    room_when_empty,
    slices_that_fit,
)
from rackward.placement.partners import awaits_partners, first_replicas, joint_need
from rackward.placement.role_limits import share_out
from rackward.placement.room import changed, narrowed, pressing, slices_in, usable
from rackward.placement.seats import seats_for
from rackward.state.borrowing import lend_up_to
from rackward.state.cluster import Cluster
from rackward.state.index.queue import Need, need_of
from rackward.state.index.rooms import Room, Shape
from rackward.state.records import Job, Pool
from rackward.state.views import held_nodes, host_name

Cause = Literal["nothing", "capacity", "fragmentation", "hardware", "restriction", "hold"]


class Blocking:
    """Answers once for each need, however many jobs share it."""

    def __init__(self, cluster: Cluster, pool: Pool) -> None:
        self._cluster, self._pool = cluster, pool
        self._holder = cluster.jobs[pool.hold.job] if pool.hold else None
        rooms = list(cluster.rooms[pool.name].by_rack.values())
        # As the jobs ahead of the hold see the racks, and as those behind it do.
        self._rooms = {False: rooms, True: [self._without_held_nodes(room) for room in rooms]}
        self._shapes = {behind: _by_shape(rooms) for behind, rooms in self._rooms.items()}
        racks = [cluster.racks[name] for name in sorted(cluster.windows)]
        self._windows = {rack.name: rack.window for rack in racks if rack.window and rack.pool == pool.name}
        closed = sum(len(cluster.racks[name].nodes) for name in self._windows)
        self._out = cluster.size[pool.name] - sum(room.healthy for room in rooms) - closed
        self._answers: dict[tuple[Need, bool, str, tuple[str, ...]], str] = {}

    def why(self, job: Job, need: Need) -> str:
        behind = self._is_behind_hold(job)
        if need.partner and awaits_partners(self._cluster, job):
            return self._with_partners(job, behind)
        need = self._as_of_now(job, need)
        key = (need, behind, restriction_of(self._cluster, job), job.retry.avoided)
        if key not in self._answers:
            self._answers[key] = self._describe(job, need, behind)
        answer = self._answers[key]
        if self._pool.hold is not None and job is self._holder:
            answer += f"; nodes of {host_list(self._pool.hold.racks)} are held for it as they come free"
            if more := sum((self._pool.hold.for_moves or {}).values()):
                answer += f", and {more} elsewhere for a defrag to move jobs to"
        return answer

    def _with_partners(self, job: Job, behind: bool) -> str:
        cluster = self._cluster
        others = first_replicas(cluster, job, [cluster.queues[self._pool.name]])
        team, start = [job, *filter(None, others.values())], f"it starts with {listed([*others])}"
        if absent := next((service for service, first in others.items() if not first), ""):
            asker = next(need_of(each).partner for each in team if absent in each.terms.starts_with)
            return (
                f"it starts with {absent}, but no such workload waits in its pool: create that, "
                f"or correct the annotation rackward.dev/starts-with of {asker}"
            )
        for each in team:
            if not self._fits(need := self._as_of_now(each, need_of(each))):
                role = need.partner.rpartition("/")[2]
                return f"{start}, and for role {role} {self._describe(each, need, behind)}"
        if not self._fits(need := self._as_of_now(job, joint_need(team))):
            return f"{start}, and the racks do not take them all: {slice_sum(need.mixed_roles)} nodes"
        return self._describe(job, need, behind)

    def gets_spares_at(self, job: Job, need: Need) -> float | None:
        """When spares give way to the job, if they alone are in its way."""
        due = job.overdue_at(self._pool.policy)
        need, behind = self._as_of_now(job, need), self._is_behind_hold(job)
        then = pressing(need, job, self._pool.policy, due)
        return due if then != need and not self._fits(need) and self._fits(then, behind) else None

    def waits_for_spares(self, job: Job, need: Need) -> bool:
        """Whether the job would start if no rack kept spares."""
        need = self._as_of_now(job, need)
        return not need.parts and only_spares_short(self._seen_by(need, behind=False).items(), need)

    def only_fragmented(self, need: Need) -> bool:
        """Whether the job would start if the free nodes that it may use were in fewer racks."""
        shapes = self._seen_by(need, behind=False)
        # Spares are free too, but no defrag gives them to a job that cannot borrow.
        free = sum(
            racks * (max(usable(shape, need), 0) if shape.protected or shape.reserved else shape.free)
            for shape, racks in shapes.items()
        )
        if self._fits(need) or free < need.nodes:
            return False
        return room_when_empty(self._cluster, self._pool, need, healthy_only=True) >= need.slices

    def cause(self, job: Job, need: Need) -> Cause:
        """What `why` says, in a word."""
        need = self._as_of_now(job, need)
        if self._fits(need):
            return "hold" if self._is_behind_hold(job) and not self._fits(need, behind=True) else "nothing"
        if short := self._role_without_room(job):
            return self.cause(*short)
        if self._is_shut_out(job, need) or self._is_kept_apart(need):
            return "restriction"
        if room_when_empty(self._cluster, self._pool, need, healthy_only=True) < need.slices:
            return "hardware"
        return "fragmentation" if self.only_fragmented(need) else "capacity"

    def suspects_in_the_way(self, job: Job, need: Need) -> list[str]:
        """The idle suspect or proving nodes that the job may use, if it would have room only with them."""
        cluster, rooms = self._cluster, self._cluster.rooms[self._pool.name].by_rack
        by_rack: dict[str, list[str]] = {}
        for name in sorted(cluster.signalled):
            node = cluster.nodes[name]
            idle = node.health in ("suspect", "proving") and not (node.tenant or node.planned_for)
            if idle and node.rack in rooms and not cluster.racks[node.rack].closed:
                by_rack.setdefault(node.rack, []).append(name)
        if not by_rack:
            return []
        need = self._as_of_now(job, need)
        if need.parts:
            more = [replace(r, free=(*r.free, *by_rack.get(r.rack, ()))) for r in self._open_to(need, False)]
            own = (name for rack, suspects in by_rack.items() for name in suspects if need.allows(rack, name))
            return sorted(own) if not self._fits(need) and share_out(more, need) else []
        before = self._seen_by(need, behind=False)
        after, unit = before.copy(), replace(need.alike(1), spread=False) if need.mixed_roles else need
        names: list[str] = []
        for rack, suspects in by_rack.items():
            now = narrowed(rooms[rack], need)
            then = narrowed(replace(now, free=(*now.free, *suspects)), need)
            if slices_in(usable(then.shape, need), unit) > slices_in(usable(now.shape, need), unit):
                after.update({now.shape: -1})
                after.update({then.shape: 1})
                names += then.free[len(now.free) :]
        return sorted(names) if _room(before, need) < need.slices <= _room(+after, need) else []

    def _fits(self, need: Need, behind: bool = False) -> bool:
        if need.gpus and any(any(seats_for(room, need)) for room in self._open_to(need, behind)):
            return True
        if need.parts:
            return share_out(self._open_to(need, behind), need) is not None
        return _room(self._seen_by(need, behind), need) >= need.slices

    def _role_without_room(self, job: Job) -> tuple[Job, Need] | None:
        """Of roles with limits of their own, one that does not fit even alone, or best one that never can."""
        alone = ((role, self._as_of_now(role, need_of(role))) for role in job.roles_alone())
        short = [(role, need) for role, need in alone if not self._fits(need)]
        return max(short, key=lambda each: self._is_shut_out(*each), default=None)

    def _is_behind_hold(self, job: Job) -> bool:
        return self._holder is not None and job.place_in_queue > self._holder.place_in_queue

    def _as_of_now(self, job: Job, need: Need) -> Need:
        need = pressing(need, job, self._pool.policy, self._cluster.time)
        return replace(need, time_limit=job.spec.time_limit) if self._windows else need

    def _is_shut_out(self, job: Job, need: Need) -> bool:
        """Whether its restriction alone leaves it no room, even in an empty and healthy pool."""
        if not _is_restricted(job):
            return False
        needs = (replace(_as_restricted(job), kin=None), need.anywhere())
        own, free = (room_when_empty(self._cluster, self._pool, each, healthy_only=False) for each in needs)
        return own < need.slices <= free

    def _is_kept_apart(self, need: Need) -> bool:
        """Whether it would fit now, or on an empty pool, but for the jobs that it may share no rack with."""
        if need.kin is None:
            return False
        alike, cluster, pool = replace(need, kin=None), self._cluster, self._pool
        return self._fits(alike) or fits_hardware(cluster, pool, alike) > fits_hardware(cluster, pool, need)

    def _kept_apart(self, need: Need, kin: Kin) -> str:
        rooms = [room for room in self._rooms[False] if room.repels(kin)]
        rules = (other.rule for room in rooms for other, _ in room.kin if other.clashes(kin))
        rule = kin.rule or f"other workloads have {max(rules)}, which"
        return (
            f"{_slices_short(need, self._seen_by(need, behind=False))}, since {rule} keeps "
            f"it out of {host_list(sorted(room.rack for room in rooms))} until a job there ends"
        )

    def _shut_out(self, job: Job, need: Need) -> str:
        cluster, pool, need = self._cluster, self._pool.name, _as_restricted(job)
        allowed = sum(allowed_nodes(cluster, rack, need, False) for rack in cluster.rooms[pool].by_rack)
        some = f"only {counted(allowed, 'node')}" if allowed else "no node"
        sliced = f" in slices of {slice_sizes(job.roles)}" if need.nodes <= allowed else ""
        spares = ", beside the racks' spares" if sliced and need.protected else ""
        return (
            f"it needs {counted(need.nodes, 'node')}{sliced}{spares}, and {restriction_of(cluster, job)} "
            f"allows {some} of pool {pool}; it waits for nodes that match"
        )

    def _describe(self, job: Job, need: Need, behind: bool) -> str:
        if not self._fits(need):
            if short := self._role_without_room(job):
                role = short[0].roles[0].name
                return f"its roles start together, and for role {role} {self._describe(*short, behind)}"
            if self._is_shut_out(job, need):
                return self._shut_out(job, need)
            if need.kin and self._is_kept_apart(need):
                return self._kept_apart(need, need.kin)
            shapes = self._seen_by(need, behind=False)
            kept = Counter({shape: racks for shape, racks in shapes.items() if shape.reserved})
            kept = Counter() if need.borrower else kept
            shortage = self._shortage(need, shapes - kept) + _counting_only(self._cluster, job)
            if any(shape.free for shape in kept):
                shortage += (
                    f"; the reserve, {host_list(self._pool.reserve)}, takes only borrowers and repairs"
                )
            if suspects := self.suspects_in_the_way(job, need):
                states = " or ".join(sorted({self._cluster.nodes[name].health for name in suspects}))
                shortage += (
                    f"; {host_list(suspects)} would make room, but {is_or_are(len(suspects))} {states}"
                )
            return "; ".join([shortage, *self._closed_racks(need)])
        if behind and self._holder and not self._fits(need, behind=True):
            return f"the free nodes that would take it are held for {called(self._holder.id)}, which is ahead"
        starter = host_name(self._cluster) if need.hosted else "Rackward"
        return f"it fits now, and {starter} has yet to start it"

    def _ends_before(self, need: Need) -> set[str]:
        """The racks with a window that the job may still use."""
        if need.time_limit is None:
            return set()
        return set(open_until(self._cluster, self._windows, self._cluster.time + need.time_limit))

    def _closed_racks(self, need: Need) -> Iterator[str]:
        in_time = self._ends_before(need)
        allowed = self._windows.keys() if need.racks is None else need.racks
        shut = {name: each for name, each in self._windows.items() if name in allowed and name not in in_time}
        if racks := [name for name, window in shut.items() if window.open]:
            yield f"{host_list(racks)} {is_or_are(len(racks))} in maintenance, until `rackward rack resume`"
        if coming := {name: window.opens for name, window in shut.items() if not window.open}:
            last = to_the_second(max(coming.values()))
            when = f"at {last}" if len(set(coming.values())) == 1 else f"by {last}"
            limit = "it has no time limit" if need.time_limit is None else "its time limit ends after that"
            yield f"{host_list(coming)} will close for maintenance {when}, and {limit}"

    def _shortage(self, need: Need, shapes: Counter[Shape]) -> str:
        needs = f"it needs {counted(need.nodes, 'node')}"
        if need.gpus:
            needs = f"no shared node that it may use has {counted(need.gpus, 'GPU')} free, so {needs}"
        at_best = room_when_empty(self._cluster, self._pool, need, healthy_only=True)
        if at_best < need.slices and not self._ends_before(need):
            down = (
                f"{counted(self._out, 'node')} {is_or_are(self._out)} out of service, so "
                if self._out
                else ""
            )
            pool = "outside maintenance, even an empty pool" if self._windows else "even an empty pool"
            if need.mixed_roles:
                return f"it needs {slice_sum(need.mixed_roles)} nodes; {down}{pool} has no room for them all"
            return f"{needs}; {down}{pool} has room for {at_best * need.slice or 'none'} of them"
        free = sum(racks * shape.free for shape, racks in shapes.items())
        if free < need.nodes:
            return f"{needs} and {free or 'none'} {is_or_are(free)} free"
        if need.parts:
            return _together(need)
        if slices_that_fit(((shape.free, racks) for shape, racks in shapes.items()), need) >= need.slices:
            return f"{needs} and {self._spare_rule(need)}"
        defrag = "" if self._pool.policy.defrag else ", and defrag is off"
        return f"{_slices_short(need, shapes)}; {free} nodes are free, but fragmented{defrag}"

    def _spare_rule(self, need: Need) -> str:
        policy = self._pool.policy
        if need.overdue:
            return "the spares that would make room are kept for a job that spans racks"
        if need.protected:
            return f"the racks with that many free would not keep their {counted(policy.spares, 'spare')}"
        if not lend_up_to(policy):
            setting = "max_stops_per_hour is 0" if policy.lend_spares else "lend_spares is off"
            return f"the free nodes that would take it are spares, and {setting}"
        return (
            "the free nodes that would take it are spares, which only a restart-safe, non-interactive job "
            f"of at most {counted(lend_up_to(policy), 'node')} may borrow"
        )

    def _seen_by(self, need: Need, behind: bool) -> Counter[Shape]:
        if not (need.constrained or self._ends_before(need)):
            return self._shapes[behind]
        return _by_shape(narrowed(room, need) for room in self._open_to(need, behind))

    def _open_to(self, need: Need, behind: bool) -> Iterator[Room]:
        in_time = self._ends_before(need)
        return (
            replace(each, free=each.kept, seats=each.kept_seats) if each.rack in in_time else each
            for each in self._rooms[behind]
        )

    def _without_held_nodes(self, room: Room) -> Room:
        held = held_nodes(self._cluster, self._pool, room.rack)
        if self._pool.hold and len(held) < self._pool.hold.racks.get(room.rack, 0):
            room = replace(room, seats=(), kept_seats=())
        if not held or self._holder is None:
            return room
        free = tuple(name for name in room.free if name not in held)
        for_moves = self._pool.hold is not None and room.rack not in self._pool.hold.racks
        return changed(room, free, len(held), Need(1, 1) if for_moves else need_of(self._holder))


def _is_restricted(job: Job) -> bool:
    return job.terms.racks is not None or bool(job.terms.excluded or job.terms.roles)


def restriction_of(cluster: Cluster, job: Job) -> str:
    """What limits the job's nodes, as the subject of "allows"."""
    each = (job.terms.restriction, *(own.restriction for own in job.terms.roles))
    return " or ".join(dict.fromkeys(filter(None, each))) or host_name(cluster)


def _counting_only(cluster: Cluster, job: Job) -> str:
    """What goes after a count of the nodes that are there for the job."""
    return f", counting only those that {restriction_of(cluster, job)} allows" if _is_restricted(job) else ""


def _as_restricted(job: Job) -> Need:
    return need_of(job.avoiding(()))


def _by_shape(rooms: Iterable[Room]) -> Counter[Shape]:
    return Counter(room.shape for room in rooms)


def _room(shapes: Counter[Shape], need: Need) -> int:
    return slices_that_fit(((usable(shape, need), racks) for shape, racks in shapes.items()), need)


def _slices_short(need: Need, shapes: Counter[Shape]) -> str:
    if need.mixed_roles:
        return _roles_short(need, shapes)
    room = _room(shapes, need)
    if need.spread or need.slices == 1 or 2 * need.slice > max(shape.size for shape in shapes):
        racks = f"{counted(need.slices, 'rack')} with {counted(need.slice, 'free node')}"
        return f"it needs {racks} and {room or 'none'} {'has' if room < 2 else 'have'} them"
    return f"it needs {need.slices} slices of {need.slice} nodes and there is room for {room or 'none'}"


def _roles_short(need: Need, shapes: Counter[Shape]) -> str:
    if not any(role.name for role in need.mixed_roles):  # it has none, and was cut into unequal slices
        return f"it needs {slice_sum(need.mixed_roles)} nodes and the racks do not take them all"
    for role in need.mixed_roles:
        alone = need.alike(role.slice, role.nodes // role.slice)
        if _room(shapes, alone) < alone.slices:
            return f"its roles start together, and for role {role.name} {_slices_short(alone, shapes)}"
    return _together(need)


def _together(need: Need) -> str:
    return f"its roles start together, and the racks do not take all of {slice_sum(need.mixed_roles)} nodes"
