"""Waiting jobs, grouped by what they need, so that one refusal answers for all jobs alike."""

from bisect import bisect_left, insort

from msgspec import Struct
from msgspec.structs import replace

from rackward.events.jobs import Kin
from rackward.events.roles import Roles, is_mixed, role_number
from rackward.state.records import Job

Place = tuple[bool, int, int]
Waiting = tuple[Place, str]

LARGE_JOB = 8  # nodes


class Need(Struct, frozen=True, cache_hash=True):
    nodes: int
    slice: int  # the largest, if it has `mixed_roles`
    borrower: bool = False
    protected: bool = False
    spread: bool = False
    hosted: bool = False
    racks: frozenset[str] | None = None
    excluded: frozenset[str] = frozenset()
    # It matters only before a maintenance window. `need_of` leaves it out, or few jobs would be alike.
    time_limit: float | None = None
    mixed_roles: Roles = ()  # its roles, if their slices differ in size or it has `parts`
    parts: "tuple[Need, ...]" = ()  # each role's own need, if they have limits of their own
    gpus: int = 0  # of a node that it may share
    large: bool = False  # it gets the most reliable nodes, and other jobs the riskier ones
    # What spares give way to. `need_of` leaves these out too, and `pressing` adds them for one job.
    priority: int | None = None
    overdue: bool = False
    kin: Kin | None = None
    partner: str = ""  # its service, if that starts with others

    @property
    def slices(self) -> int:
        if self.mixed_roles:
            return sum(role.nodes // role.slice for role in self.mixed_roles)
        return self.nodes // self.slice

    def alike(self, size: int, slices: int | None = None) -> "Need":
        """The need of a job like this one, all of whose slices have `size` nodes."""
        if not self.mixed_roles and size == self.slice and slices is None:
            return self
        return replace(self, nodes=size * (slices or self.slices), slice=size, mixed_roles=(), parts=())

    def of_slice(self, first: int, size: int) -> "Need":
        """The need of a job like this one, all of whose slices are like that from rank `first`."""
        if self.parts:
            return self.parts[role_number(self.mixed_roles, first)].alike(size, self.slices)
        return self.alike(size)

    def anywhere(self) -> "Need":
        return replace(self, racks=None, excluded=frozenset(), parts=(), kin=None)

    def allows(self, rack: str, node: str) -> bool:
        """Whether any of its ranks may have the node."""
        if self.parts:
            return any(part.allows(rack, node) for part in self.parts)
        return node not in self.excluded and (self.racks is None or rack in self.racks)

    @property
    def restricted(self) -> bool:
        """Whether its host forbids it some racks or nodes, whatever runs there."""
        return self.racks is not None or bool(self.excluded or self.parts)

    @property
    def constrained(self) -> bool:
        return self.kin is not None or self.restricted


def need_of(job: Job) -> Need:
    terms, spec = job.terms, job.spec
    large = job.protected or (spec.nodes >= LARGE_JOB and not job.borrower)
    parts = tuple(replace(need_of(role), large=large) for role in job.roles_alone()) if terms.roles else ()
    return Need(
        job.least if spec.min_nodes and job.may_start_small else spec.nodes,
        job.slice,
        job.borrower,
        job.protected,
        spec.spread or bool(terms.kin and terms.kin.alone_in),
        spec.hosted,
        None if terms.racks is None else frozenset(terms.racks),
        frozenset(job.excluded),
        None,
        job.roles if parts or is_mixed(job.roles) else (),
        parts,
        job.gpus,
        large,
        kin=terms.kin,
        partner=terms.service.name if terms.service and terms.starts_with else "",
    )


def need_of_slice(job: Job, first: int) -> Need:
    """What to look for when the slice that starts at rank `first` must move."""
    return need_of(job).of_slice(first, len(job.ranks_of(first)))


class Queue:
    def __init__(self) -> None:
        self.lines: dict[Need, list[Waiting]] = {}
        self.members: dict[str, tuple[Need, Waiting]] = {}

    def add(self, job: Job, need: Need) -> None:
        waiting = (job.place_in_queue, job.id)
        self.members[job.id] = (need, waiting)
        insort(self.lines.setdefault(need, []), waiting)

    def discard(self, job: str) -> None:
        if job in self.members:
            need, waiting = self.members.pop(job)
            line = self.lines[need]
            del line[bisect_left(line, waiting)]
            if not line:
                del self.lines[need]
