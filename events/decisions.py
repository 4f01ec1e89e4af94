"""Decisions: what the controllers resolve. Each write is conditional on the one before it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rackward.events.alternatives import Alternative
from rackward.events.facts import Fabric, snake_case
from rackward.events.jobs import Kind, NodeCount, Outcome
from rackward.events.progress import Blamed, Culprit, HangReason
from rackward.events.reasons import Reason
from rackward.events.roles import Roles
from rackward.events.settings import Settings
from rackward.events.validation import Occasion, Result

Rank = Annotated[int, Meta(ge=0)]
Purpose = Literal["reclaim", "drain", "defrag", "grow"]


class BaseDecision(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type", tag=snake_case):
    cause: str  # the event that led to it, as "SEQ.INDEX"
    reason: Reason


class Choice(BaseDecision, frozen=True, kw_only=True):
    """A decision among racks, nodes or jobs."""

    alternatives: tuple[Alternative, ...] = ()


class PolicySet(BaseDecision, frozen=True):
    """These settings are in force."""

    settings: Settings


class Paused(BaseDecision, frozen=True):
    """Nothing new starts in these pools. With `release`, what is set on the backend is undone too."""

    pools: tuple[str, ...]
    release: bool = False
    return_nodes: bool = False


class Resumed(BaseDecision, frozen=True):
    """These pools are acted on again, with the breaker reset."""

    pools: tuple[str, ...]


class RequestDeclined(BaseDecision, frozen=True):
    """The request changes nothing."""


class NodeRacked(BaseDecision, frozen=True):
    """The node counts in this rack, and no other."""

    node: str
    rack: str
    switch: str = ""


class NodeRemoved(BaseDecision, frozen=True):
    """The node has left the fleet."""

    node: str


class NodeFlagged(BaseDecision, frozen=True):
    """By its clique the node is in `rack`, and not where it is configured. With none, they agree again."""

    node: str
    rack: str = ""


class SignalDropped(BaseDecision, frozen=True):
    """The signal is over, although its source has not said so."""

    node: str
    signal: str
    raised: str  # the fact; a later one of the same signal stands
    by_operator: bool = False  # its source, if silent, is no longer awaited


class RemedyOrdered(BaseDecision, frozen=True):
    """The pool's remedy is to run on the node, once."""

    node: str


class RemedyAbandoned(BaseDecision, frozen=True):
    """The remedy is called off, or has not been heard of in time. One that has started is not run again."""

    node: str


class ValidationQueued(BaseDecision, frozen=True):
    """The node is to be tested as soon as fewer than `max_at_once` tests run."""

    node: str


class ValidationOrdered(BaseDecision, frozen=True):
    """The site's test is to run on the node, or on these nodes of one rack together."""

    test: str
    nodes: tuple[str, ...]
    occasion: Occasion


class ValidationEnded(BaseDecision, frozen=True):
    """The test is over. With no result it was called off. Its verdicts follow in the same commit."""

    test: str
    nodes: tuple[str, ...]
    result: Result | None = None


class RackTested(BaseDecision, frozen=True):
    """These nodes have passed their test together. Or else they have failed it, and no node is to blame."""

    rack: str
    nodes: tuple[str, ...]
    passed: bool
    broken: bool = False  # the rack's test fails or never runs elsewhere too, so they go on without it


class ValidationBreakerTripped(BaseDecision, frozen=True):
    """The test is broken. Its failures on these nodes count for nothing, and nodes return without it."""

    pool: str
    nodes: tuple[str, ...]


class ValidationBreakerReset(BaseDecision, frozen=True):
    """The test has passed again, so nodes are proved again."""

    pool: str


class MaintenanceSet(BaseDecision, frozen=True):
    """The rack is to be empty from `opens` on."""

    rack: str
    opens: float


class MaintenanceOpened(BaseDecision, frozen=True):
    """The window is open, and these jobs are still in the rack."""

    rack: str
    remaining: tuple[str, ...] = ()


class MaintenanceEnded(BaseDecision, frozen=True):
    """The rack's window is over, or is called off."""

    rack: str


class Verdict(BaseDecision, frozen=True):
    node: str
    # What the node stays until an operator returns it, whatever its signals say.
    pinned: Literal["", "draining", "failed"] = ""


class NodeSuspected(Verdict, frozen=True):
    """The node takes no new work while a signal is debounced."""


class NodeSilenced(Verdict, frozen=True):
    """The node's health is unknown. It takes no new work, and no job is stopped."""


class NodeDrained(Verdict, frozen=True):
    """The node takes no new work. With `evict`, restart-safe work is swapped off it."""

    evict: bool = False


class NodeFailed(Verdict, frozen=True):
    """The node is down, and its job has lost that rank."""

    by_operator: bool = False  # so it does not count toward `recurrence`
    confirmed: bool = False  # so a tripped breaker does not doubt it
    by_test: bool = False  # so it counts toward no incident, nor toward the pool's breaker


class NodeQuarantined(Verdict, frozen=True):
    """The node keeps failing, so it is drained for `quarantine_for`, or until an operator returns it."""


class ProvingStarted(Verdict, frozen=True):
    """Nothing is known to be wrong with the node, but it takes no work until the site's test has passed."""


class NodeProved(Verdict, frozen=True):
    """The site's test has passed on the node, so it is healthy."""


class NodeReturned(Verdict, frozen=True):
    """The node is healthy again."""


class SilenceNoticed(BaseDecision, frozen=True):
    """The backend is silent, so every node's health is unknown."""


class SilenceEnded(BaseDecision, frozen=True):
    """The backend reports again."""


class IncidentOpened(BaseDecision, frozen=True):
    """Many nodes of one rack have failed together. The slices that it hit move out."""

    rack: str


class IncidentClosed(BaseDecision, frozen=True):
    """The rack takes work again."""

    rack: str


class SwitchBlamed(BaseDecision, frozen=True):
    """These nodes have lost links together, so a switch has failed, and it counts against none of them.

    For NVLink, it is the switch trays of their rack. Nodes that are reported later join an `incident`, which
    is the first such event.
    """

    fabric: Fabric
    nodes: tuple[str, ...]
    incident: str = ""


class BreakerTripped(BaseDecision, frozen=True):
    """Too much of the pool has failed at once, so those verdicts are doubted, and defrag stops there."""

    pool: str


class BreakerReset(BaseDecision, frozen=True):
    """No verdict in the pool is doubted any more."""

    pool: str


class JobAdmitted(BaseDecision, frozen=True):
    """The job is taken on, as classes and rules resolve it. New rules can admit a job again."""

    job: str
    pool: str
    kind: Kind
    slice: NodeCount  # the largest, if its roles' differ
    priority: int = 0
    restart_safe: bool = False
    roles: Roles = ()  # if it names any, or its slices differ in size
    no_spares: bool = False  # it would not fit beside spares, so none are kept for it


class JobRejected(BaseDecision, frozen=True):
    """The job can never run as it was asked for."""

    job: str


class JobPlaced(Choice, frozen=True):
    """The job is to run on these nodes, in rank order."""

    job: str
    nodes: tuple[str, ...]


class JobAdopted(BaseDecision, frozen=True):
    """Rackward accepts the nodes that Slurm or Kubernetes chose for the job."""

    job: str
    nodes: tuple[str, ...]


class JobEnded(BaseDecision, frozen=True):
    """The job is over."""

    job: str
    outcome: Outcome


class PlacementWithdrawn(BaseDecision, frozen=True):
    """The job did not start. It gives up its nodes, and is not placed again before `until`."""

    job: str
    until: float
    avoid: tuple[str, ...] = ()  # the nodes that it is kept off from now on, since they did not take it


class JobRequeued(BaseDecision, frozen=True):
    """The job gives up its nodes and waits in its old place, or with `front` ahead of the queue.

    No other job gets the nodes that it `keeps`. With a `size`, its host can start so many ranks on them.
    """

    job: str
    front: bool = False
    by_host: bool = False  # the host has done it already, so the backend is told nothing
    keeps: tuple[str, ...] = ()
    size: NodeCount | None = None


class NodesHeld(BaseDecision, frozen=True):
    """In each of these racks, this many nodes are kept for the job as they come free.

    `for_moves` is set where a defrag could clear racks for it: the idle nodes kept, by rack, to move jobs to.
    """

    job: str
    pool: str
    racks: dict[str, int]
    for_moves: dict[str, int] | None = None


class HoldReleased(BaseDecision, frozen=True):
    """The pool's hold is over."""

    job: str
    pool: str


class ReserveSet(BaseDecision, frozen=True):
    """These racks, and no others, are the pool's reserve. They take only borrowers and repairs."""

    pool: str
    racks: tuple[str, ...]


class SparesOpened(BaseDecision, frozen=True):
    """Spares give way to a job that the host places: these nodes are kept for it. With none, that is over."""

    job: str
    pool: str
    nodes: tuple[str, ...]


class RankLost(BaseDecision, frozen=True):
    """One rank cannot run on its node, though the node has not failed. With `avoid`, it is kept off it."""

    job: str
    rank: Rank
    node: str
    avoid: bool = False


class NodeSwapped(Choice, frozen=True):
    """One rank gets another node of the same rack."""

    job: str
    rank: Rank
    old: str
    new: str
    rack: str
    by_launcher: bool = False  # the job's launcher has done it already, so the backend is told nothing


class SliceMoved(Choice, frozen=True):
    """The slice that starts at `rank` gets other nodes. The job keeps the rest."""

    job: str
    rank: Rank
    nodes: tuple[str, ...]
    old_rack: str
    rack: str
    by_defrag: bool = False


class JobResized(Choice, frozen=True):
    """The job goes on with fewer or more whole slices, on these nodes in rank order. It had `was` nodes.

    Its last slices take the ranks of those that it goes without, and new slices come last.
    """

    job: str
    was: NodeCount
    nodes: tuple[str | None, ...]  # None for a rank that is still lost
    by_host: bool = False  # its launcher or its host has done it already, so the backend is told nothing


class JobDegraded(Choice, frozen=True):
    """These ranks cannot be repaired now."""

    job: str
    ranks: tuple[int, ...]


class JobRestarted(BaseDecision, frozen=True):
    """The job crashed because of a fault, or was stopped for a hang, and is to run again."""

    job: str


class JobHung(BaseDecision, frozen=True):
    """The stall is a hang. The job is to stop at once, and is then restarted."""

    job: str
    why: HangReason
    culprit: Culprit | None = None
    by_launcher: bool = False  # the job's launcher has done it already, so the backend is told nothing
    blame: Blamed = ""
    in_storm: bool = False  # many jobs stalled together, so it counts against no node, nor against the job
    kept_in: str = ""  # where its owner finds the evidence


class Move(Struct, frozen=True):
    """New nodes for the ranks of a job from `rank` on."""

    how: Literal["place", "swap", "slice", "grow"]
    job: str
    rank: Rank
    nodes: tuple[str, ...]

    @property
    def ranks(self) -> range:
        return range(self.rank, self.rank + len(self.nodes))


class PlanStarted(Choice, frozen=True):
    """The nodes of `moves` are held for the sake of `job`, while the jobs in `stops` stop."""

    plan: str
    purpose: Purpose
    job: str
    moves: tuple[Move, ...]
    stops: tuple[str, ...]
    requeues: tuple[str, ...] = ()
    drops: tuple[Rank, ...] = ()  # the first ranks of the slices that `job` then goes on without


class StopOrdered(BaseDecision, frozen=True):
    """The job is to save and stop by `due`, or with `force` to stop at once."""

    job: str
    plan: str
    due: float
    force: bool = False


class PlanCompleted(BaseDecision, frozen=True):
    """The plan's moves are made, in this same commit, and its stopped jobs run again."""

    plan: str
    purpose: Purpose
    job: str


class PlanAbandoned(BaseDecision, frozen=True):
    """The plan's nodes are released, and its jobs run on where they were. `spared` would not stop."""

    plan: str
    purpose: Purpose
    job: str
    spared: tuple[str, ...] = ()


class ActionAdvised(Choice, frozen=True):
    """What enforce mode would have done for the job. `topics` keeps the advice from being repeated."""

    job: str
    action: Literal[
        "swap", "reclaim", "move", "shrink", "grow", "degrade", "requeue", "drain", "defrag", "restart"
    ]
    topics: tuple[str, ...]
    moves: tuple[Move, ...] = ()
    stops: tuple[str, ...] = ()


AnyVerdict = (
    NodeSuspected
    | NodeSilenced
    | NodeDrained
    | NodeFailed
    | NodeQuarantined
    | ProvingStarted
    | NodeProved
    | NodeReturned
)
ValidationDecision = (
    ValidationQueued
    | ValidationOrdered
    | ValidationEnded
    | RackTested
    | ValidationBreakerTripped
    | ValidationBreakerReset
)
# The steps of a job's life.
JobDecision = (
    JobAdmitted
    | JobPlaced
    | JobEnded
    | JobRejected
    | JobAdopted
    | JobRequeued
    | PlacementWithdrawn
    | RankLost
    | NodeSwapped
    | SliceMoved
    | JobResized
    | JobDegraded
    | JobRestarted
    | JobHung
    | StopOrdered
)
Decision = (
    PolicySet
    | Paused
    | Resumed
    | RequestDeclined
    | NodeRacked
    | NodeRemoved
    | NodeFlagged
    | SignalDropped
    | RemedyOrdered
    | RemedyAbandoned
    | ValidationDecision
    | MaintenanceSet
    | MaintenanceOpened
    | MaintenanceEnded
    | AnyVerdict
    | SilenceNoticed
    | SilenceEnded
    | IncidentOpened
    | IncidentClosed
    | SwitchBlamed
    | BreakerTripped
    | BreakerReset
    | JobDecision
    | NodesHeld
    | HoldReleased
    | SparesOpened
    | ReserveSet
    | PlanStarted
    | PlanCompleted
    | PlanAbandoned
    | ActionAdvised
)
