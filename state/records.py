"""What the state remembers of nodes, racks, pools, jobs and plans. Only the fold writes these."""

from typing import ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from rackward.events.decisions import JobHung, PlanStarted
from rackward.events.facts import (
    AnyRequest,
    Fabric,
    JobStalled,
    PlaceSeen,
    RanksLaunched,
    Severity,
    ValidationFinished,
)
from rackward.events.jobs import Figures, JobSpec, Kin, Limits, Outcome, Terms
from rackward.events.progress import Culprit
from rackward.events.reasons import Reason
from rackward.events.roles import Roles, limits_at, limits_of, one_role, slice_at, slices_of
from rackward.events.settings import Mode, Policy
from rackward.events.sizes import whole_slices
from rackward.events.validation import Occasion, Result

Health = Literal["healthy", "suspect", "draining", "failed", "proving", "unknown"]
Phase = Literal["submitted", "queued", "placed", "ended"]
Release = Literal["", "asked", "done", "lifting"]
# What a fault was part of, if it counts toward no risk: a failed switch, a rack's incident, a burst that
# tripped the breaker, or a broken test.
Shared = Fabric | Literal["", "rack", "burst", "test"]


class Signal(Struct, frozen=True):
    severity: Severity
    detail: str
    since: float
    ref: str
    link: bool = False
    latched: bool = False
    over: tuple[Literal["rebooted", "remedied"], str] | None = None  # how, and the fact
    due: float | None = None
    expected_gpus: int = 0
    fabric: Fabric | None = None
    switch: str = ""  # the incident, if a switch is blamed for it


class Fault(Struct, frozen=True, gc=False):
    at: float
    ref: str
    reason: str
    shared: Shared = ""


class Validation(Struct, gc=False):
    """A test that is ordered, and that no decision has ended."""

    id: str
    nodes: tuple[str, ...]
    occasion: Occasion
    at: float
    ref: str  # the order, and then the report
    report: ValidationFinished | None = None
    void: bool = False  # one of its nodes has gone out of service


class Tested(Struct, frozen=True, gc=False):
    """A test that has ended with a result."""

    at: float
    occasion: Occasion
    nodes: tuple[str, ...]
    result: Result
    detail: str
    bandwidth: float = 0.0


class Testing(Struct, omit_defaults=True):
    """What a pool's latest tests say of the test itself."""

    failed: dict[str, bool] = {}  # the nodes since the last pass, and whether each was in service
    inconclusive: dict[str, None] = {}  # the nodes since the last other result
    breaker: str = ""  # the event that tripped it
    why: str = ""
    control_at: float = 0.0  # when the test was last tried on a node in service, or the breaker tripped
    pair: Tested | None = None  # the last time that the test of racks was tried on two nodes in service
    rack_broken: str = ""  # why a rack last went on without that test
    broken_at: float = 0.0  # since when either test is not believed


class RackTest(Struct, omit_defaults=True):
    """The tests of a rack's nodes together, since its maintenance."""

    since: float
    ref: str
    tests: list[Tested] = []
    stuck: str = ""  # why its nodes stay out, though none is to blame
    not_before: float = 0.0


class Remedy(Struct):
    order: str  # the decision
    at: float
    runner: str = ""  # the process whose claim holds


class Window(Struct):
    opens: float
    ref: str
    open: bool = False


class Blame(Struct, frozen=True):
    """A hang that had a culprit."""

    job: str
    culprit: Culprit
    at: float


# No record is in a cycle, and the collector would stall a large fleet's process to find that out.
class Node(Struct, omit_defaults=True, gc=False):
    name: str
    rack: str = ""  # as decided; empty while the node is not in the fleet
    switch: str = ""
    seen_rack: str = ""  # as reported: by the backend, or else by its clique
    listed_rack: str = ""  # by the backend
    listed_switch: str = ""
    clique_wins: bool = False  # over the listed rack, once the node is idle
    place: PlaceSeen | None = None  # by the cloud provider
    clique: str = ""
    misplaced: str = ""  # the rack of its clique, where that is not its own
    flagged: str = ""  # the same, as decided
    seen_switch: str = ""
    seen_ref: str = ""
    health: Health = "healthy"
    pinned: Literal["", "draining", "failed"] = ""
    evict: bool = False
    reason: str = ""
    verdict_ref: str = ""
    out_since: float = 0.0  # when it last stopped being healthy
    signal_ref: str = ""
    signals: dict[str, Signal] = {}
    failures: tuple[float, ...] = ()  # within `recurrence_window`, those that signals caused
    faults: tuple[Fault, ...] = ()  # the latest, oldest first
    faulted: bool = False  # the last of those is why it is out of service
    pardoned: bool = False  # it has been let out of, or spared, a quarantine for that fault
    quarantined: bool = False  # that is why it is draining
    recurred: bool = False  # it is pinned for having failed again and again
    unproved: bool = False  # it has been out of service since it last passed its own test
    condemned: bool = False  # it has failed a test that is known to work, and has passed none since
    awaits_rack_test: bool = False
    test: str = ""  # that runs on it
    test_asked: str = ""  # the decision that queued one
    test_failed: bool = False  # and no decision has said so yet
    tests: tuple[Tested, ...] = ()  # the latest, oldest first
    blames: tuple[Blame, ...] = ()  # the latest hangs that count against it
    failed_at: float | None = None  # its latest fault, unless that was in planned downtime
    failed_by: str = ""  # on whose word
    confirmed: bool = False  # a tripped breaker does not doubt that fault
    boot: str = ""
    booted_at: float | None = None
    checkers: tuple[str, ...] = ()  # the sources that read its GPUs
    checked: bool = False  # since it last failed, booted or was remedied
    remedy: Remedy | None = None  # ordered, and not finished
    remedied: bool = False  # one was ordered for this fault
    open_requests: int = 0  # to fail or drain it
    job: str = ""  # that it is given to
    sharers: tuple[str, ...] = ()  # the further jobs that it is given to, each for some of its GPUs
    taken_from: str = ""  # the job that last lost it after a crash, which a verdict may yet explain
    occupants: dict[str, int] = {}  # jobs that are or may be on it, and since which sequence
    plan: str = ""
    planned_for: str = ""  # the job that `plan` gives it to

    @property
    def usable(self) -> bool:
        """Healthy, with no signal, request or change of rack that awaits a decision."""
        in_doubt = self.signals or self.open_requests or self.misplaced or self.remedy or not self.listed_rack
        return self.health == "healthy" and not (in_doubt or self.test_failed) and self.rack == self.seen_rack

    @property
    def may_change_rack(self) -> bool:
        """Whether it can go to the rack of its clique now, with no job losing a rank."""
        return (
            self.clique_wins
            and bool(self.misplaced)
            and self.rack == self.seen_rack
            and not (self.tenant or self.plan)
        )

    @property
    def due(self) -> float | None:
        """When its announced maintenance starts."""
        return min((signal.due for signal in self.signals.values() if signal.due is not None), default=None)

    @property
    def awaits_check(self) -> bool:
        """Whether all that keeps it failed is the lack of a clean reading."""
        return self.health == "failed" and bool(self.checkers) and not (self.checked or self.signals)

    @property
    def free(self) -> bool:
        return not (self.job or self.occupants or self.plan) and self.usable

    @property
    def jobs(self) -> tuple[str, ...]:
        """All the jobs that it is given to."""
        return (self.job, *self.sharers) if self.job else ()

    @property
    def contested(self) -> bool:
        """Whether a job that it is not given to may be on it, beside one that it is."""
        if self.sharers:
            return bool(self.occupants.keys() - self.jobs)
        return bool(self.job) and len(self.occupants) > (self.job in self.occupants)

    @property
    def tenant(self) -> str:
        """The job that it is given to, or else one that is still on it."""
        return self.job or next(iter(self.occupants), "")


class Rack(Struct, omit_defaults=True):
    name: str
    pool: str
    switch: str = ""
    nodes: list[str] = []  # sorted
    faults: dict[str, float] = {}  # by node, within `fault_window` of the last
    incident: str = ""  # the event that opened it
    refusal: str = ""
    window: Window | None = None
    test: RackTest | None = None

    @property
    def closed(self) -> bool:
        """Whether it takes no new job, other than one that ends before its maintenance window."""
        return bool(self.incident) or self.window is not None

    @property
    def out_of_service(self) -> bool:
        """Closed even to swaps."""
        return bool(self.incident) or self.in_maintenance

    @property
    def in_maintenance(self) -> bool:
        return self.window is not None and self.window.open


class Hold(Struct, frozen=True, omit_defaults=True):
    job: str
    racks: dict[str, int]
    began: float = 0.0  # when the job got the hold
    since: float = 0.0  # when it came to these racks
    for_moves: dict[str, int] | None = None  # idle nodes of other racks; None if a defrag could not help

    @property
    def all_racks(self) -> dict[str, int]:
        return self.racks | self.for_moves if self.for_moves else self.racks


class Pool(Struct):
    name: str
    mode: Mode
    policy: Policy
    paused: bool = False
    why_paused: str = ""
    release: Release = ""  # see `POOL_RELEASE`
    return_nodes: bool = False  # the release puts faulty nodes back in service
    breaker: str = ""  # the event that tripped it
    burst_began: float = 0.0  # the start of the faults that tripped it
    burst_sources: tuple[str, ...] = ()  # on whose word the doubted nodes failed
    hold: Hold | None = None
    opened: dict[str, tuple[str, ...]] = {}  # by waiting job of the host: its nodes, spares among them
    reserve: tuple[str, ...] = ()  # racks
    faults: dict[str, float] = {}  # recently failed nodes, for the breaker
    stops: list[float] = []  # within an hour of the last
    testing: Testing = field(default_factory=Testing)

    @property
    def writes(self) -> bool:
        """Whether intents go to the backend. A pause still finishes what is under way."""
        return self.mode == "enforce" and not self.release

    @property
    def acts(self) -> bool:
        """Whether anything new may start."""
        return self.writes and not self.paused

    @property
    def plans_repairs(self) -> bool:
        """Whether repairs are worked out, to be made or, in observe mode, advised."""
        return self.acts or (self.mode == "observe" and not self.paused)


class Loss(Struct, frozen=True):
    node: str
    rack: str
    at: float
    ref: str


class Stop(Struct):
    due: float
    force: bool
    plans: list[str]  # none if it is stopped for a hang


class Exit(Struct, frozen=True, omit_defaults=True):
    outcome: Literal["finished", "failed", "cancelled", "requeued"]
    at: float
    ref: str
    nodes: tuple[str, ...] = ()  # where it was, if it failed


class Submitted(Struct, tag=True, omit_defaults=True, gc=False):
    phase: ClassVar[Phase] = "submitted"
    front: bool = False  # it is a replica that had nodes, and comes back with another size


class Queued(Struct, tag=True, omit_defaults=True, gc=False):
    phase: ClassVar[Phase] = "queued"
    front: bool = False
    not_before: float | None = None  # after a placement that did not start
    kept: tuple[str, ...] = ()  # the nodes that it occupies until its host starts it
    ready_at: float | None = None  # since when those are enough for it


class Placed(Struct, tag=True, omit_defaults=True, gc=False):
    phase: ClassVar[Phase] = "placed"
    nodes: list[str | None] = []  # as intended, in rank order
    lost: dict[int, Loss] = {}  # by rank, for those with no node
    taken_off: tuple[str, ...] = ()  # the last few nodes that it has lost since it last ran whole
    unconfirmed: list[int] = []  # swapped ranks that the backend has yet to confirm
    fault_at: float | None = None  # the last verdict that could explain a crash
    degraded_at: float | None = None
    degraded_ranks: tuple[int, ...] = ()
    stop: Stop | None = None


class Ended(Struct, tag=True, omit_defaults=True, gc=False):
    phase: ClassVar[Phase] = "ended"
    outcome: Outcome
    at: float = 0.0
    # Of a job that failed
    nodes: tuple[str, ...] = ()  # where it was, since a verdict may come after its end
    faulty: tuple[str, ...] = ()  # those of its nodes whose faults explain that


JobPhase = Submitted | Queued | Placed | Ended


class Intent(Struct, omit_defaults=True, gc=False):
    """The last thing that the backend was told to do with a job."""

    generation: int = 0
    at: float = 0.0
    basis: int = 0  # the backend's revision at that time
    restarted: int = 0  # the generation of the last restart
    refusal: str = ""  # why the backend will not do it
    refused_by: tuple[str, ...] = ()  # the nodes that the refusal names


class Observed(Struct, omit_defaults=True, gc=False):
    """The last thing that the backend, and a launcher, reported of a job."""

    generation: int = 0  # of the last intent that was carried out
    revision: int = 0
    nodes: tuple[str | None, ...] = ()
    outcome: Literal["", "finished", "failed", "cancelled"] = ""
    at: float = 0.0
    ref: str = ""
    elsewhere: bool = False  # the host has put it on nodes of its own choice
    progress: Figures | None = None
    launch: RanksLaunched | None = None
    launch_at: float = 0.0

    @property
    def whole(self) -> bool:
        """Whether every rank is on a node."""
        return bool(self.nodes) and None not in self.nodes

    def is_older_than(self, revision: int, generation: int) -> bool:
        return revision > self.revision or (revision == self.revision and generation > self.generation)


class Run(Struct, omit_defaults=True, gc=False):
    """What the reports add up to."""

    started_at: float = 0.0
    was_whole: bool = False  # all its ranks have run, since it was last placed
    short_since: float | None = None  # a rank has been missing, and the host has given no reason


class Stall(Struct, frozen=True, gc=False):
    report: JobStalled  # the newest
    since: float
    ref: str
    at: float  # of that report


class Silence(Struct, gc=False):
    """A job's present stall, which tells whether others have stalled with it."""

    since: float
    noticed: float
    hard: bool = False  # hard evidence names one of its ranks, so it is no sign of a shared cause


class Hang(Struct, frozen=True, gc=False):
    event: JobHung
    at: float
    ref: str
    step: int | None
    saved_step: int | None
    restarts: int  # for hangs in a row at those steps, this one's too
    missing: str = ""  # why no evidence could be collected


class Training(Struct, omit_defaults=True, gc=False):
    """What its watcher has said of a job, with times by the log's clock."""

    step: int | None = None
    step_at: float = 0.0
    step_time: float = 0.0
    saved_step: int | None = None
    saved_at: float = 0.0
    save_time: float = 0.0
    save_every: float = 0.0
    stall: Stall | None = None
    began: float = 0.0  # when its ranks last changed
    mended: list[Stall] = []  # by its launcher, with no decision yet
    hang: Hang | None = None  # its latest
    blames: tuple[Blame, ...] = ()
    unseen: str = ""  # why its progress cannot be seen


class Retry(Struct, frozen=True, omit_defaults=True, gc=False):
    """What is remembered of placements that did not start."""

    attempts: int = 0  # since it last ran whole
    avoided: tuple[str, ...] = ()  # nodes that did not take it
    avoid_until: float = 0.0


class StopHistory(Struct, frozen=True, omit_defaults=True, gc=False):
    """What limits how often a job is stopped for others."""

    moves: tuple[float, ...] = ()  # by defrag, within a day of the last
    exempt_until: float = 0.0  # after it would not stop


class Job(Struct, omit_defaults=True, gc=False):
    id: str
    spec: JobSpec  # once admitted, with what classes and rules resolved
    terms: Terms
    order: int  # of arrival
    submitted_at: float
    ref: str  # the last event that queued or placed it
    state: JobPhase = field(default_factory=Submitted)  # see `JOB_LIFE`
    why: Reason | None = None  # it was requeued, is degraded or has ended
    queued_at: float = 0.0
    # From its admission
    pool: str = ""
    roles: Roles = one_role(1, 1)
    borrower: bool = False
    protected: bool = False
    no_spares: bool = False
    gpus: int = 0  # that it needs of a shared node. 0 for a job of whole nodes.
    share: float = 1.0  # of each of its nodes
    as_submitted: JobSpec | None = None  # where a rule changed it
    admitted_under: str = ""  # the event that set the rules
    # From other decisions
    intent: Intent = field(default_factory=Intent)
    plans: list[str] = []  # those made for its sake
    advised: list[str] = []
    given_spares: bool = False  # its host may start it on spares, or has
    resized_at: float = 0.0
    retry: Retry = Retry()
    stop_history: StopHistory = StopHistory()
    # From facts
    terms_revision: int = 0
    observed: Observed = field(default_factory=Observed)
    run: Run = field(default_factory=Run)
    training: Training = field(default_factory=Training)
    exit: Exit | None = None  # that no decision has answered yet
    occupied: dict[str, None] = {}  # the nodes that list it as an occupant

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def size(self) -> float:
        """In nodes, for what is counted in node-hours."""
        return self.spec.nodes * self.share

    @property
    def full_size(self) -> float:
        """The same, however far it has shrunk."""
        return self.spec.asked * self.share

    @property
    def least(self) -> int:
        """The fewest nodes that it can go on with."""
        spec = self.spec
        return min(whole_slices(spec.min_nodes, self.slice), spec.nodes) if spec.min_nodes else spec.nodes

    @property
    def resizable(self) -> bool:
        """Whether Rackward may choose its size. A launcher with standbys chooses by itself."""
        spec, terms = self.spec, self.terms
        if not (spec.min_nodes and spec.takes_intents) or self.gpus:
            return False
        return len(self.roles) == 1 and not (terms.fixed_size or terms.launcher or terms.host_chooses)

    @property
    def resizes_by_requeue(self) -> bool:
        """Whether its host can start it at a size that Rackward chooses, with any standbys."""
        spec, terms = self.spec, self.terms
        return bool(spec.min_nodes) and spec.hosted and terms.requeues and not terms.fixed_size

    @property
    def may_start_small(self) -> bool:
        return self.phase != "placed" and self.resizable and self.spec.placed_by_rackward

    @property
    def phase(self) -> Phase:
        return self.state.phase

    @property
    def reason(self) -> str:
        return self.why.text if self.why else ""

    @property
    def placement(self) -> Placed:
        """An empty one, unless it is placed."""
        return self.state if type(self.state) is Placed else Placed()

    @property
    def nodes(self) -> list[str | None]:
        return self.state.nodes if type(self.state) is Placed else []

    @property
    def lost(self) -> dict[int, Loss]:
        return self.state.lost if type(self.state) is Placed else {}

    @property
    def stop(self) -> Stop | None:
        return self.state.stop if type(self.state) is Placed else None

    @property
    def kept(self) -> tuple[str, ...]:
        return self.state.kept if type(self.state) is Queued else ()

    @property
    def not_before(self) -> float | None:
        return self.state.not_before if type(self.state) is Queued else None

    @property
    def outcome(self) -> Outcome | None:
        return self.state.outcome if type(self.state) is Ended else None

    @property
    def settled(self) -> bool:
        """Whether the backend has carried out the latest intent."""
        return self.observed.generation >= self.intent.generation

    @property
    def awaits_verdict(self) -> bool:
        """It has left its nodes, and comes back only if one of them turns out to be faulty."""
        return self.exit is not None and self.placement.fault_at is None

    @property
    def excluded(self) -> tuple[str, ...]:
        """The nodes that it must not be given."""
        return self.terms.excluded + self.retry.avoided

    def limits_at(self, rank: int) -> Limits:
        """Those of the rank's role, which hold beside the job's own."""
        return limits_at(self.terms, self.roles, rank)

    def kin_at(self, rank: int) -> Kin | None:
        return self.limits_at(rank).kin or self.terms.kin

    def roles_alone(self) -> "list[Job]":
        """If its roles have limits of their own, a copy for each, to ask whether that role would fit."""
        terms, copies = self.terms, []
        for role, own in zip(self.roles, limits_of(terms, self.roles), strict=False):
            racks = terms.racks if own.racks is None else own.racks
            if racks and terms.racks is not None:
                racks = tuple(sorted({*racks} & {*terms.racks}))
            why = " and ".join(filter(None, (terms.restriction, own.restriction)))
            excluded, kin = terms.excluded + own.excluded, own.kin or terms.kin
            both = replace(terms, racks=racks, excluded=excluded, restriction=why, kin=kin, roles=())
            copies.append(replace(self, spec=self.spec.resized(role.nodes), terms=both, roles=(role,)))
        return copies

    @property
    def is_over(self) -> bool:
        """Ended, with nothing left for the backend to do or to report."""
        return self.phase == "ended" and self.settled and not self.occupied

    @property
    def wants_nodes(self) -> bool:
        """Whether, as far as the host is concerned, a job that waits lacks nothing but nodes."""
        if self.spec.placed_by_rackward:
            return self.terms.blocked_by in ("", "resources")
        return self.spec.hosted and self.terms.blocked_by == "resources"

    @property
    def at_front(self) -> bool:
        return isinstance(self.state, Queued | Submitted) and self.state.front

    def overdue_at(self, policy: Policy) -> float:
        """When it has waited long enough for a hold, and for spares. After a fault it has already."""
        return self.queued_at + (0.0 if self.at_front or self.phase == "placed" else policy.hold_after)

    @property
    def place_in_queue(self) -> tuple[bool, int, int]:
        return (not self.at_front, -self.spec.priority, self.order)

    def avoiding(self, nodes: tuple[str, ...]) -> "Job":
        """A copy that is kept off these nodes instead, to ask whether it would fit."""
        return replace(self, retry=Retry(avoided=nodes))

    @property
    def slice(self) -> int:
        """The size of its largest slice."""
        roles = self.roles
        return roles[0].slice if len(roles) == 1 else max(role.slice for role in roles)

    @property
    def slice_starts(self) -> list[int]:
        """The first rank of each slice."""
        return [ranks.start for ranks in slices_of(self.roles, self.spec.nodes)]

    def node_at(self, rank: int) -> str:
        """The node that the rank has, or had until it was lost."""
        return self.nodes[rank] or self.lost[rank].node

    def ranks_of(self, first: int) -> range:
        """The ranks of the slice that starts at rank `first`."""
        return slice_at(self.roles, first)

    def start_of(self, rank: int) -> int:
        """The first rank of the slice that has `rank`."""
        return slice_at(self.roles, rank).start


class Plan(Struct):
    started: PlanStarted
    pool: str
    ref: str
    at: float
    racks: dict[str, str]  # where each of its nodes was when it started
    dropped: list[str] = []  # jobs that have since left the nodes they had


class OpenRequest(Struct, frozen=True):
    request: AnyRequest
    by: str


class SourceState(Struct, frozen=True):
    name: str
    lost: bool
    why: str
    ref: str
    since: float = 0.0  # when it was lost


class Skipped(Struct, frozen=True):
    seq: int
    problem: str
