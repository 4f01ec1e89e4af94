"""The documents that the page reads, live and saved. `library.py` says which path gives which.

Times are epoch seconds, a moment is a commit's `seq`, and a job is referred to by its id unless a field says
otherwise. Text is safe to show through `textContent`: invisible characters are escaped. Every field is
present, but in a `Frame`. The records taken over from `node history --json` keep its ISO 8601 times.
"""

from typing import Generic, Literal, TypeVar

from msgspec import Raw, Struct

from rackward.analysis.attention import Item
from rackward.analysis.incidents.incident import Kind
from rackward.analysis.measures.log_measures import Spread
from rackward.analysis.node_history import NodeHistory
from rackward.state.views import JobState

RepairKind = Literal["swap", "move", "shrink", "grow", "requeue", "restart", "placement"]
TIMES_IN_BLOCK = 4096  # as in 15-tape.js
_Row = TypeVar("_Row")


class Some(Struct, Generic[_Row]):
    """A bounded list."""

    rows: list[_Row]
    more: int  # how many are left out


class Command(Struct):
    why: str  # such as "Return it to service"
    line: str  # quoted for a shell


class Figure(Struct):
    label: str  # "Goodput"
    value: str  # "93.1%"
    detail: str


class TimeClass(Struct):
    """One class of goodput. A list of them has all eight, `productive` first."""

    name: str
    meaning: str
    gpu_hours: float
    share: float  # from 0 to 1
    seconds: float  # of a job, its own time; of the fleet, node-seconds


# The tape: `tape`, `tape/N`, `times/N` and `changes`.


class Layout(Struct, frozen=True):
    pool: str
    nodes: tuple[str, ...]
    hosts: str  # the same, as a host list


class RackView(Struct, frozen=True, gc=False):
    # One character for each of its layout's nodes, as `status` draws them, with J for any job's letter:
    # J job, j lent spare, * foreign job, % shared by jobs, : shared lent spare, + spare, = standby, . idle,
    # # held, - unusable, ! failed, ~ draining, ? suspect or unknown, ^ proving
    cells: str
    jobs: dict[str, tuple[int, ...]]  # each job's positions in `cells`
    why: dict[int, str]  # by position, why a node is out of service, unusable or held
    note: str  # such as "incident" or "in maintenance"


class JobView(Struct, frozen=True, gc=False):
    name: str
    state: JobState
    size: int  # in nodes


class Frame(Struct, omit_defaults=True, gc=False):
    """What one commit changed. Set each key, and delete those that are null. An empty map is left out."""

    seq: int
    at: float
    layouts: dict[str, Layout | None] = {}  # by rack
    racks: dict[str, RackView | None] = {}
    jobs: dict[str, JobView | None] = {}  # null once it has ended and left its nodes


class Mark(Struct, frozen=True):
    seq: int
    at: float


class TapeIndex(Struct):
    """`tape`. The moment SEQ is in the last chunk whose `seq` is at most SEQ."""

    chunks: list[Mark]  # of `tape/0`, `tape/1`, ... Never empty: the first is the empty fleet, at seq 0.
    seq: int  # the log's last
    at: float


class Chunk(Struct):
    """`tape/N`. For the moment SEQ, apply `start` to nothing, and then each of `frames` up to SEQ."""

    number: int
    start: Raw  # a `Frame` with everything, as it is after the commit `start.seq`
    frames: list[Raw]  # of `Frame`s. A commit that changes nothing on the map has none.
    seq: int  # it is complete up to here. For the newest chunk, go on with `changes?after=` this.
    closed: bool  # it will never change


class Times(Struct):
    """`times/N`: the times of the commits from N * `TIMES_IN_BLOCK` on. Commit 0 is the empty fleet."""

    at: list[float]


# `now`


class Need(Item, frozen=True, kw_only=True):
    """In the words of a notification, though it may be listed before one is sent."""

    deadline: str  # a sentence: when Rackward stops waiting for the job, and what it does then
    mended: bool  # a hang after which the job runs again


class JobRow(Struct):
    id: str
    name: str
    state: JobState
    pool: str
    nodes: int
    size: str  # "32 nodes in slices of 16"
    submitted_at: float
    racks: str  # a host list; empty in the queue
    reason: str  # why it waits, or is not running
    step: int | None


class PoolRow(Struct):
    name: str
    mode: str
    racks: int
    nodes: int
    note: str  # sentences: why Rackward does not act in it, if it does not, and who paused it
    warnings: list[str]  # those of `status`, such as racks with no spare


class Now(Struct):
    cluster: str  # what its users call the backend, such as "Slurm"
    source: str  # the log's name
    live: bool
    seq: int
    at: float  # the present; in a saved report, the end
    first_at: float  # of the log's first commit. If it changes, this is another log.
    chunk: int  # the newest
    damage: str  # why the log ends early
    reading: float | None  # from 0 to 1 while the console has yet to reach the log's end
    gpus_per_node: int
    goodput: float | None  # of the watched jobs, as `rackward goodput` has it
    unmeasured_goodput: float | None  # of the others, by assumption
    incidents: int  # how many the log has
    attention: Some[Need]  # what needs a person, the gravest first; and then what is mended
    acute: int  # how many of these are not mended
    queue: Some[JobRow]  # in order
    running: Some[JobRow]  # all that are on nodes: those in trouble first, and then the largest
    pools: list[PoolRow]
    unreachable: str = ""  # why the console cannot reach the log, if so. All else is as it last saw it.


class Changes(Struct):
    """`changes?after=SEQ`. Ask next after `now.seq`."""

    afresh: bool  # SEQ is too far back, or ahead of the log: load `tape/{now.chunk}` instead
    frames: list[Raw]  # of `Frame`s
    now: Now


# `incidents` and `incident/ID`


class Named(Struct, frozen=True):
    id: str
    name: str


class IncidentRow(Struct):
    id: str
    kind: Kind
    headline: str
    reason: str
    rack: str  # empty if it is of several, or of none
    hosts: str  # its nodes, as a host list
    began_at: float
    over_at: float | None  # when its nodes were back, or a hung job ran again
    jobs: list[Named]  # those that it hit
    fates: list[str]  # for each of these, "llm (swapped, down for 30 s)"
    recovery: str  # until the jobs that lost a node ran again: "30 s", "not yet", "no job was hit"
    recovery_seconds: float | None
    longest_down_seconds: float  # of any job, also one that gave way
    lost_gpu_hours: float  # by jobs
    down_gpu_hours: float  # of nodes out of service


class IncidentList(Struct):
    """`incidents`. The totals are those of `rackward incidents --all`, and the sums of the rows."""

    rows: list[IncidentRow]  # all, the costliest first
    lost_gpu_hours: float
    down_gpu_hours: float
    method: str


class Moments(Struct):
    before: Mark  # the last commit before its first sign
    at: Mark  # the verdict, the hang, or what else shows the fault, before any repair
    after: Mark  # the jobs run again, or else the last that was done about it
    settled: bool  # if not, `after` is the log's end


class Repair(Struct):
    kind: RepairKind
    job: str
    seq: int
    at: float
    old: list[str]  # the nodes that the job left
    new: list[str]  # and those that it got
    text: str


class FaultRow(Struct):
    node: str
    rack: str
    reason: str
    signal_at: float | None
    verdict_at: float | None
    returned_at: float | None
    quarantined: bool


class HitRow(Struct):
    id: str
    name: str
    part: Literal["lost a node", "hung", "gave way"]
    nodes: int
    outcome: str
    interrupted: bool
    down_seconds: float  # its own
    redone_seconds: float | None  # None: its steps were not seen
    lost_gpu_hours: float
    loss: str  # the same in words, with what is assumed


class TimelineRow(Struct):
    seq: int
    at: float
    after: str  # "+0.250 s"
    type: str
    text: str


class IncidentPage(Struct):
    summary: IncidentRow
    moments: Moments
    racks: list[str]  # to draw: those of the fault, and then those of the replacements
    failed: list[str]  # nodes to mark
    replacements: list[str]
    repair: str  # "swap", "move", "requeue", "swap and requeue", ...; empty if there was none
    repairs: list[Repair]  # not those of its jobs' other faults
    faults: list[FaultRow]
    jobs: list[HitRow]
    timeline: Some[TimelineRow]
    evidence: list[str]  # sentences: signals, the rank to blame, where stacks are kept
    loss: str  # of all its jobs, in words
    commands: list[Command]


# `job/ID` and `node/NAME`


class Happening(Struct, frozen=True, gc=False):
    """A line of `rackward explain`."""

    seq: int
    at: float
    type: str
    text: str
    alternatives: tuple[str, ...]  # those that lost, and why


class Place(Struct, frozen=True, gc=False):
    rack: str
    nodes: tuple[str, ...]
    hosts: str


class Stint(Struct):
    """A time in which a job's state and nodes stayed the same."""

    seq: int
    since: float
    until: float | None  # None: still
    state: JobState
    places: tuple[Place, ...]  # none while it has no nodes


class JobPage(Struct):
    id: str
    name: str
    state: JobState
    summary: str  # how it stands, or why it waits, as `rackward explain` says
    would_change: list[str]
    kind: str  # placed (by Rackward), hosted or foreign
    pool: str
    user: str
    account: str
    size: str
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    stints: Some[Stint]  # oldest first; of very many, the latest
    steps: list[tuple[float, int]]  # time and step, thinned out; a step back is work that is redone
    checkpoints: list[tuple[float, int]]
    unseen: str  # why its progress cannot be seen
    goodput: float | None  # None if it has not run
    measured: bool  # if not, its classes are assumed
    classes: list[TimeClass]  # empty if it has not run
    incidents: list[IncidentRow]  # oldest first
    history: Some[Happening]  # oldest first; of very many, the latest
    namesakes: Some[Named]  # other jobs of its name, the latest first
    commands: list[Command]


class Stay(Struct):
    id: str
    name: str
    seq: int
    since: float
    until: float | None


class SignalRow(Struct):
    signal: str
    severity: str
    detail: str
    since: float


class KeptOff(Struct):
    """A job that is not given a node, since it hung or did not start there."""

    id: str
    name: str
    until: float


class NodePage(Struct):
    name: str
    rack: str  # empty if it has left the fleet
    state: str
    summary: str  # as `rackward explain` says
    would_change: list[str]
    hangs: list[IncidentRow]  # those that a rank on it was blamed for, oldest first
    kept_off: list[KeptOff]
    signals: list[SignalRow]  # those that it has now
    record: NodeHistory  # its entry in `rackward node history --json`: risk, faults, tests, remedies, ...
    jobs: Some[Stay]  # the latest first
    incidents: list[IncidentRow]  # oldest first
    commands: list[Command]


# `names`


class Names(Struct):
    """For the search. Rows are arrays, since there are many."""

    jobs: list[tuple[str, str, JobState, float]]  # id, name, state, when submitted; the latest first
    racks: dict[str, tuple[str, ...]]  # with their nodes. Those that have left the fleet are under "".
    incidents: list[tuple[str, str, float]]  # id, headline, when it began; the latest first


# `trends`


class Series(Struct):
    """Means, in nodes, between `times[i]` and `times[i + 1]`. So each list is one shorter than `times`."""

    times: list[float]
    allocated: list[float]
    healthy: list[float]
    stranded: list[float]  # idle while a job waited that the pool had enough idle nodes for
    down: list[float]
    waiting: list[float]  # in jobs


class StrandedRack(Struct):
    rack: str
    share: float  # of its healthy time
    gpu_hours: float


class WaitRow(Struct):
    slice: int
    waits: Spread  # in seconds, from submission to first placement


class SliceRow(Struct):
    slice: int
    racks: tuple[int, int, int]  # how many slices ran in one rack, in two, and in more


class RunRow(Struct):
    label: str  # "Slices whole", "A slice split" or "No rack asked"
    jobs: int
    times: Spread  # of finished jobs, from first start to end; of at most 2,000, evenly through the log
    stretch: float | None  # the median of run time over stated duration


class RiskRow(Struct):
    node: str
    state: str
    risk: float
    faults: str
    out_seconds: float
    last_test: str
    last_fault: str


class Trends(Struct):
    figures: list[Figure]
    warnings: list[str]  # of broken tests
    measured: list[TimeClass]  # of the watched jobs; empty if there are none
    unmeasured: list[TimeClass]
    series: Series
    stranded: list[StrandedRack]  # only racks that had any, the worst first
    waits: Some[WaitRow]  # the commonest sizes, in order of size
    slices: Some[SliceRow]
    runs: list[RunRow]
    riskiest: Some[RiskRow]
