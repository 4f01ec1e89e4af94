"""Facts: what a backend, an agent or a user reports or asks. They are written with no condition."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from rackward.events.jobs import MAX_JOB_NODES, Figures, JobSpec, Moment, Name, Seconds, Terms
from rackward.events.progress import Activity, Evidence, Passed, StepAt
from rackward.events.settings import Settings
from rackward.events.validation import Result

JobId = Annotated[str, Meta(min_length=1, max_length=1024)]
Counter = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# fatal: failed at once. flaky: suspect, then failed after `debounce`. drain: work is swapped off.
# cordon: no new work, and nobody is stopped. watch: suspect, and no worse. silent: unknown.
Severity = Literal["fatal", "flaky", "drain", "cordon", "watch", "silent"]
GRAVEST_FIRST: tuple[Severity, ...] = get_args(Severity)
GRAVE: tuple[Severity, ...] = ("fatal", "flaky", "drain")  # these take work off a node
# The switches that a fault may lie in, if many nodes show it at once: a rack's trays, or the network's.
Fabric = Literal["nvlink", "network"]
Memo = dict[str, float | tuple[float, ...]]
LaunchState = Literal["running", "stopped", "finished", "failed"]


def mildness(severity: Severity | None) -> int:
    """The one order of severities, as a sort key that puts the gravest first. None is a mere note."""
    return len(GRAVEST_FIRST) if severity is None else GRAVEST_FIRST.index(severity)


def snake_case(name: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)[1:]


class BaseFact(Struct, frozen=True, omit_defaults=True, tag_field="type", tag=snake_case):
    pass


class NodeSeen(BaseFact, frozen=True):
    """The node is in this rack. A `rough` rack is a provider's, over which the node's clique wins."""

    node: Name
    rack: Name
    switch: str = ""
    rough: bool = False


class PlaceSeen(BaseFact, frozen=True):
    """Where the cloud provider has the node: its rack, and the switches above that, the nearest first."""

    node: Name
    rack: str
    switches: Annotated[tuple[Name, ...], Meta(max_length=16)] = ()


class NodeGone(BaseFact, frozen=True):
    """A complete listing no longer has the node."""

    node: Name


class SignalRaised(BaseFact, frozen=True):
    """Something is wrong with a node. A `latched` signal, such as an Xid, is not cleared by its source."""

    node: Name
    signal: Name
    severity: Severity
    detail: str = ""
    link: bool = False  # of NVLink or the fabric, which are down for a while after every boot
    # It happened, as an Xid does, and its source will not say that it is over. A reboot, a remedy or an
    # operator's return ends it, and `watch_for` ends one to watch.
    latched: bool = False
    due: Moment | None = None  # the node is to go down then, so work is moved off it only shortly before
    expected_gpus: Counter = 0  # where GPUs are missing, how many the node had
    fabric: Fabric | None = None


class SignalCleared(BaseFact, frozen=True):
    """The signal has stopped."""

    node: Name
    signal: Name


class NodeBooted(BaseFact, frozen=True):
    """The node has been up for `uptime` in this boot. A repeat of the same `boot` changes nothing."""

    node: Name
    boot: Name
    uptime: Seconds


class NodeChecked(BaseFact, frozen=True):
    """`source` has read the node's GPUs and found no fault. Once failed, the node needs that to return."""

    node: Name
    source: Name


class CliqueSeen(BaseFact, frozen=True):
    """The node's own GPUs are in this NVLink domain, named CLUSTER_UUID.CLIQUE."""

    node: Name
    clique: Name


class RemedyStarted(BaseFact, frozen=True):
    """A process claims the remedy ordered at `order`. Only the first claim holds, so it runs at most once."""

    node: Name
    order: Name
    runner: Name


class RemedyFinished(BaseFact, frozen=True):
    """The remedy has run."""

    node: Name
    order: Name
    succeeded: bool
    detail: str = ""


class ValidationFinished(BaseFact, frozen=True):
    """The test has ended, or could not run. Only the first report of a test counts."""

    test: Name
    result: Result
    detail: Annotated[str, Meta(max_length=1024)] = ""
    bandwidth: Annotated[float, Meta(ge=0, le=1e9)] = 0.0  # in GB/s, if it measured any


class SourceSynced(BaseFact, frozen=True):
    """The backend has reported all its nodes and jobs."""

    source: Name


class SourceLost(BaseFact, frozen=True):
    """The backend has stopped answering."""

    source: Name
    why: str = ""


class JobSubmitted(BaseFact, frozen=True):
    """A job has been submitted, to Rackward or to Slurm or Kubernetes."""

    job: JobId
    spec: JobSpec
    terms: Terms = Terms()
    note: str = ""


class JobReport(BaseFact, frozen=True):
    """The backend's word on a job.

    `generation` is the last intent that the backend has carried out. `revision` starts at 1 and rises with
    each change on the backend, so a report that comes late or twice is recognised.
    """

    job: JobId
    generation: Counter
    revision: Counter


class JobChanged(BaseFact, frozen=True):
    """What the backend allows for the job has changed. `revision` rises with each such change."""

    job: JobId
    revision: Counter
    terms: Terms


class AllocationSeen(JobReport, frozen=True):
    """The job is on these nodes, in rank order."""

    nodes: Annotated[tuple[Name | None, ...], Meta(min_length=1, max_length=MAX_JOB_NODES)]
    progress: Figures | None = None

    def __post_init__(self) -> None:
        if len({*self.nodes, None}) - 1 != len(self.nodes) - self.nodes.count(None):
            raise ValueError("a node has two ranks")


class JobStopped(JobReport, frozen=True):
    """The job is on no node, and can run again."""

    progress: Figures | None = None


class JobExited(JobReport, frozen=True):
    """The job has left its nodes for good, unless it is restarted."""

    outcome: Literal["finished", "failed", "cancelled"] = "finished"
    progress: Figures | None = None


class RanksLaunched(BaseFact, frozen=True):
    """`launch` has carried out this generation. The first launcher in the highest epoch has the job."""

    job: JobId
    launcher: Name
    generation: Counter
    state: LaunchState
    epoch: Counter = 0  # it rises with each takeover. In epoch 0, the last launcher to speak has the job.
    command: Annotated[str, Meta(max_length=64)] = ""  # a digest, which a launcher needs to take over
    takes_over: bool = False  # the first report of a launcher that follows another


class ProgressSeen(BaseFact, frozen=True):
    """The job has made steps without a stall, since `first` or else since the last such fact."""

    job: JobId
    last: StepAt
    first: StepAt | None = None  # where steps began again: after a start, a stall, a swap or a step back
    step_time: Seconds = 0.0  # lately, for a rise of 1 in the step
    saved: StepAt | None = None  # its newest checkpoint, if the log does not have it yet
    saving: Seconds = 0.0  # of the time since the last such fact, that in which saves held up the steps
    save_time: Seconds = 0.0  # of a usual save
    save_every: Seconds = 0.0  # the usual time between saves. 0 until there have been two.


class JobStalled(BaseFact, frozen=True):
    """The job has been silent for longer than is usual for it. This is said again when more is known."""

    job: JobId
    ago: Seconds  # since its last step, or with none since its start
    activity: Activity = "training"
    passed: Passed = ""
    evidence: Evidence | None = None  # None while it is being collected
    mended: bool = False  # its launcher has taken it for hung, and has restarted or replaced ranks


class WatchEnded(BaseFact, frozen=True):
    """The job's progress cannot be seen for now, so nothing follows from its silence."""

    job: JobId
    why: Annotated[str, Meta(max_length=1024)] = ""


class ActionRefused(BaseFact, frozen=True):
    """The backend would not act on a job, or reserve a rack's nodes. An empty `why` takes that back."""

    why: str
    job: str = ""
    generation: Counter = 0
    rack: str = ""
    nodes: Annotated[tuple[Name, ...], Meta(max_length=MAX_JOB_NODES)] = ()  # those that do not take the job


class BackendReleased(BaseFact, frozen=True):
    """All that Rackward had set on the backend for this pool is undone."""

    pool: Name


class BackendResumed(BaseFact, frozen=True):
    """The marker that a release left on the backend for this pool is gone."""

    pool: Name


class MemoKept(BaseFact, frozen=True):
    """A source keeps these figures for itself, to go on after a restart. Only the last of a key is kept."""

    key: Annotated[str, Meta(min_length=1, max_length=1024)]
    figures: Memo


class Request(BaseFact, frozen=True, kw_only=True):
    """Stays in its owner's inbox until a decision names it as its cause."""

    note: str = ""  # the user's `--reason`


class CancelRequested(Request, frozen=True):
    """A user asks to end a job."""

    job: JobId


class VerdictRequested(Request, frozen=True):
    """An operator judges a node."""

    node: Name
    verdict: Literal["fail", "drain", "return"]
    untested: bool = False  # the return skips the site's test
    repaired: bool = False  # the return only says that the fault is over, so it overrules no quarantine


class ValidationRequested(Request, frozen=True):
    """An operator wants the site's test run on an idle node."""

    node: Name


class MaintenanceRequested(Request, frozen=True):
    """An operator wants the rack empty from `opens` on, or else at once."""

    rack: Name
    opens: Moment | None = None


class RackResumeRequested(Request, frozen=True):
    """An operator ends the rack's maintenance window, or calls it off."""

    rack: Name


class PauseRequested(Request, frozen=True):
    """An operator stops all action in a pool, or in every pool. `release` also undoes what is set."""

    pool: str = ""
    release: bool = False
    return_nodes: bool = False  # the release also puts faulty nodes back in service


class ResumeRequested(Request, frozen=True):
    """An operator ends a pause or a release, and resets the breaker."""

    pool: str = ""


class PolicyRequested(Request, frozen=True):
    """An operator asks for these settings."""

    settings: Settings


# All that may come on a node's own subject.
NodeFact = SignalRaised | SignalCleared | NodeBooted | NodeChecked | CliqueSeen
ProgressFact = ProgressSeen | JobStalled | WatchEnded
AnyRequest = (
    CancelRequested
    | VerdictRequested
    | ValidationRequested
    | MaintenanceRequested
    | RackResumeRequested
    | PauseRequested
    | ResumeRequested
    | PolicyRequested
)
Fact = (
    NodeSeen
    | NodeGone
    | PlaceSeen
    | RanksLaunched
    | ProgressFact
    | NodeFact
    | RemedyStarted
    | RemedyFinished
    | ValidationFinished
    | SourceSynced
    | SourceLost
    | JobSubmitted
    | JobChanged
    | AllocationSeen
    | JobStopped
    | JobExited
    | ActionRefused
    | BackendReleased
    | BackendResumed
    | MemoKept
    | AnyRequest
)
