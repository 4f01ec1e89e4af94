"""What a job asks for, and what its backend allows."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

MAX_JOB_NODES = 32_768
MAX_NAME_LENGTH = 512
MAX_GPUS = 1024  # of one node
MAX_ROLES = 16
MAX_ROLE_NAME = 63
MAX_SECONDS = 100 * 365 * 86_400
MAX_PRIORITY = 2**32
NO_ROOM_FOR_STANDBYS = "a lack of room for its standbys"
SLURM_REASON = "Slurm's "  # in `Terms.blocked_by`, it marks Slurm's own code. Logs hold it, so it is fixed.

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
NodeCount = Annotated[int, Meta(ge=1, le=MAX_JOB_NODES)]
GpuCount = Annotated[int, Meta(ge=1, le=MAX_GPUS)]
Moment = Annotated[float, Meta(ge=0, le=2 * MAX_SECONDS)]  # in seconds since 1970
Priority = Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
Figures = dict[str, Seconds]  # a backend's own, which the core stores and never reads

Kind = Literal["placed", "hosted", "foreign"]
Repair = Literal["rank", "requeue", "none"]
Outcome = Literal["finished", "failed", "cancelled", "rejected"]


def job_id(name: str, token: str) -> str:
    """Names can be reused; ids cannot. The name is part of the id, so an event reads without the state."""
    return f"{name}#{token}"


def job_name(job: str) -> str:
    return job.rpartition("#")[0] or job


class RoleSpec(Struct, frozen=True, omit_defaults=True):
    """A role as the job's owner asked for it."""

    name: Annotated[str, Meta(min_length=1, max_length=MAX_ROLE_NAME)]
    nodes: NodeCount
    slice: NodeCount | None = None  # None: the job's `slice`, or else that of a job of this size

    def __str__(self) -> str:
        """As `--role` takes it."""
        return f"{self.name}:{self.nodes}" + (f":{self.slice}" if self.slice else "")


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job as its owner submitted it."""

    name: Name
    nodes: NodeCount  # of all its roles
    min_nodes: NodeCount | None = None  # it can go on with this many, rounded up to whole slices
    full_nodes: NodeCount | None = None  # what it asked for, while it has shrunk to `nodes`
    gpus: GpuCount | None = None  # of its one node. None, or `gpus_per_node` or more: the whole node
    slice: NodeCount | None = None
    roles: Annotated[tuple[RoleSpec, ...], Meta(max_length=MAX_ROLES)] = ()  # in rank order, if it names any
    workload_class: str = ""
    spread: bool = False
    pool: str = ""
    priority: Priority = 0
    restart_safe: bool = False
    interactive: bool = False
    kind: Kind = "placed"
    partial: bool = False  # it is not one rank on each of its whole nodes, so no rule opts it in
    external: bool = False  # started by `launch` outside any scheduler, so only its launcher reports it
    # What rules match on: partition, account, qos, namespace, or any label.
    labels: dict[str, str] = {}
    # How the job wants to be stopped. None means the policy's `checkpoint_time`.
    signal: str = ""
    checkpoint_time: Seconds | None = None
    confirms: bool = False
    time_limit: Seconds | None = None  # of one run, as declared
    progress: bool = False  # its steps are watched
    hang_after: Seconds | None = None  # silence for this long is a hang. None: a limit is learned.
    emulated: Figures = {}  # for the emulated fleet

    def __post_init__(self) -> None:
        if self.roles and sum(role.nodes for role in self.roles) != self.nodes:
            raise ValueError("the nodes of its roles do not add up to its own")
        if self.gpus is not None and self.nodes != 1:
            raise ValueError("only a job of one node can ask for a number of GPUs")
        if self.min_nodes is not None and (self.roles or self.min_nodes > self.nodes):
            raise ValueError("its least size must not be above its nodes, and a job with roles has none")

    @property
    def asked(self) -> int:
        """The nodes that it has at its full size."""
        return self.full_nodes or self.nodes

    def resized(self, nodes: int) -> "JobSpec":
        """For a job that the host runs on this many nodes. On more or fewer than asked, it has no roles."""
        if nodes == self.nodes:
            return self
        if self.min_nodes is None:
            return replace(self, nodes=nodes, roles=(), gpus=None)
        full = self.asked if nodes < self.asked else None
        return replace(self, nodes=nodes, min_nodes=min(self.min_nodes, nodes), full_nodes=full, gpus=None)

    # Code asks these questions, and does not compare `kind`:
    #
    #                      placed  hosted  hosted, external  foreign
    # placed_by_rackward   yes     no      no                no
    # managed              yes     yes     yes               no
    # takes_intents        yes     yes     no                no
    # comes_from_host      no      yes     no                yes

    @property
    def placed_by_rackward(self) -> bool:
        """Whether Rackward chooses its nodes and when it starts."""
        return self.kind == "placed"

    @property
    def managed(self) -> bool:
        """Whether Rackward repairs it and keeps spares for it. Other jobs are only counted."""
        return self.kind != "foreign"

    @property
    def hosted(self) -> bool:
        """Whether it is managed, on nodes that Rackward did not choose."""
        return self.kind == "hosted"

    @property
    def takes_intents(self) -> bool:
        """Whether the backend can be told to start, stop or move it."""
        return self.kind != "foreign" and not self.external

    @property
    def comes_from_host(self) -> bool:
        """Whether it is in the host scheduler's own queue, so that the backend reports it unasked."""
        return self.kind != "placed" and not self.external


def shared_gpus(spec: JobSpec, gpus_per_node: int) -> int:
    """The GPUs that the job needs of a node that others may share, or 0 if it takes whole nodes."""
    return spec.gpus if spec.gpus and spec.gpus < gpus_per_node else 0


class Kin(Struct, frozen=True, omit_defaults=True):
    """The families of jobs that a job is of, where the host keeps some slices of a family apart."""

    families: tuple[str, ...]
    alone_in: str = ""  # each of its slices needs a rack with no other slice of this family
    rule: str = ""  # what asks for that, in the host's own words

    def clashes(self, other: "Kin") -> bool:
        return self.alone_in in other.families or other.alone_in in self.families


class Service(Struct, frozen=True, omit_defaults=True):
    """What a job is a replica of."""

    name: Name
    may_move: bool = True  # its budget lets this replica be stopped now
    lead_time: Seconds = 0.0  # the most that the backend takes to start one more replica before such a stop


class Limits(Struct, frozen=True, omit_defaults=True):
    """Where one role may run, within the `Terms` of its job, whose fields these are too."""

    racks: tuple[str, ...] | None = None
    excluded: tuple[str, ...] = ()
    restriction: str = ""
    kin: Kin | None = None

    def allows(self, rack: str, node: str) -> bool:
        return node not in self.excluded and (self.racks is None or rack in self.racks)


class Terms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the backend allows for one job, so that controllers never ask which backend it is."""

    racks: tuple[str, ...] | None = None  # None: any rack of its pool
    excluded: tuple[str, ...] = ()  # nodes that it must not use
    roles: Annotated[tuple[Limits, ...], Meta(max_length=MAX_ROLES)] = ()  # for each role, if they differ
    kin: Kin | None = None
    service: Service | None = None
    starts_with: tuple[Name, ...] = ()  # other services. Until one of them all has nodes, none starts alone.
    stoppable: bool = True
    repair: Repair = "rank"
    standbys: tuple[str, ...] = ()
    launcher: Literal["", "present", "lost"] = ""  # `launch` runs its ranks, and swaps them by itself
    standbys_a_slice: Annotated[int, Meta(ge=0, le=MAX_JOB_NODES)] = 0  # that its host starts it with
    min_nodes: NodeCount | None = None  # the least size that its launcher states, where its spec has none
    requeues: bool = False  # its host can start it afresh, on nodes that are kept for it
    carries_on: bool = False  # its ranks keep their state through a resize, so it is not stopped for one
    # Why the host keeps a job pending. With another word than "resources", it gets no nodes, hold or defrag.
    blocked_by: str = ""
    priority: Priority | None = None  # as the host ranks it now. Defrag stops no job that it ranks higher.
    ends_at: Moment | None = None  # when the time limit ends its present run
    # Whenever a rank starts, the host chooses its node. No defrag moves it, and a drain stops one rank.
    host_chooses: bool = False
    awaits_nodes: bool = False  # nodes may join for it, so it is not rejected for its size
    # It has its nodes, and the host does not run all its ranks, for a reason that other nodes would not mend.
    not_running: Literal["", "starting", "suspended"] = ""
    # For people, in the host's own words.
    why_not_running: str = ""  # "pod llm-3 is pulling its image"
    restriction: str = ""  # what sets `racks` and `excluded`: "its nodeSelector gpu=gb300"
    protection: str = ""  # why it cannot be stopped or repaired: "it was submitted with --no-requeue"
    fixed_size: str = ""  # why it cannot be resized, though it states a least size: "it is a StatefulSet"

    @property
    def allows_stop(self) -> bool:
        """Whether the backend can stop the job now, and start it again."""
        return self.stoppable and self.repair != "none"
