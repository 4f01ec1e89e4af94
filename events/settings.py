"""Policy settings. They are an event, so a replay needs no config file."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from rackward.events.jobs import GpuCount, JobSpec, Name, NodeCount, Priority, Seconds

DEFAULT_POOL = "default"

Mode = Literal["observe", "enforce"]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Positive = Annotated[int, Meta(ge=1, le=1_000_000)]


def about(description: str) -> Meta:
    """A setting's entry in the reference of settings, which is generated."""
    return Meta(description=description)


class WorkloadClass(Struct, frozen=True, kw_only=True):
    """The slice of jobs that ask for none. Without `from_nodes`, only jobs that name the class get it."""

    name: Annotated[Name, about("What `submit --class` takes.")]
    slice: Annotated[
        NodeCount, about("The job's slice is the largest divisor of its nodes up to this and `max_slice`.")
    ]
    from_nodes: Annotated[NodeCount | None, about("Jobs of at least this size get the class unasked.")] = None


NAMED_CLASSES = (WorkloadClass(name="moe", slice=16), WorkloadClass(name="dense", slice=4))
CLASS_SETS: dict[str, tuple[WorkloadClass, ...]] = {
    "none": (),
    "rule-of-thumb": (
        WorkloadClass(name="large", slice=16, from_nodes=128),
        WorkloadClass(name="medium", slice=4, from_nodes=32),
        WorkloadClass(name="small", slice=1, from_nodes=1),
    ),
    "simulated": (
        WorkloadClass(name="large", slice=16, from_nodes=32),
        WorkloadClass(name="small", slice=2, from_nodes=1),
    ),
}


class Policy(Struct, frozen=True, kw_only=True):
    """One pool's policy. Every value is written to the log, so a later default cannot change a replay."""

    rack_size: Annotated[NodeCount, about("Nodes in a whole rack. A larger rack uses its own size.")] = 18
    gpus_per_node: Annotated[GpuCount, about("A job that asks for fewer GPUs shares its node.")] = 4
    max_slice: Annotated[NodeCount, about("The largest slice that a job may ask for.")] = 16
    spares: Annotated[
        Count, about("Nodes kept back in a rack with a protected slice. Below `rack_size`.")
    ] = 2
    reserve_racks: Annotated[
        Count, about("Whole racks kept for borrowers, and for protected slices that their rack cannot mend.")
    ] = 0
    protect_from: Annotated[Positive, about("A slice of this many nodes or more is protected.")] = 8
    lend_spares: Annotated[
        bool, about("Restart-safe, non-interactive jobs of at most `spares` nodes may borrow spares.")
    ] = True
    hot_swap: Annotated[bool, about("With `false`, a fault requeues the whole job.")] = True
    defrag: Annotated[bool, about("Restart-safe jobs are moved to clear racks for a blocked job.")] = True
    move_interactive: Annotated[bool, about("Interactive jobs may be stopped to make room.")] = False
    preempt: Annotated[
        bool,
        about(
            "After `hold_after`, defrag may requeue jobs of lower priority even if too few nodes are free."
        ),
    ] = False
    class_set: Annotated[
        Literal["none", "rule-of-thumb", "simulated"], about("A built-in set of workload classes.")
    ] = "none"
    hold_after: Annotated[Seconds, about("The first blocked job's wait before nodes are held for it.")] = (
        600.0
    )
    defrag_after: Annotated[Seconds, about("The first blocked job's wait before defrag starts.")] = 60.0
    degraded_timeout: Annotated[
        Seconds, about("The longest that a degraded job keeps its nodes before it queues again.")
    ] = 1800.0
    move_cooldown: Annotated[Seconds, about("The least time between two moves of a job.")] = 1800.0
    max_moves_per_day: Annotated[Count, about("The most moves of one job in a day.")] = 4
    max_stops_per_hour: Annotated[Count, about("The most stops of jobs in one pool in an hour.")] = 200
    checkpoint_time: Annotated[
        Seconds, about("What a job gets to save before it is stopped, unless it declares its own.")
    ] = 30.0
    checkpoint_wait: Annotated[
        Seconds,
        about("The longest that a defrag, drain or reclaim waits for a job's next regular checkpoint."),
    ] = 600.0
    restart_time: Annotated[
        Seconds, about("From getting nodes back to making progress. It is part of the cost of a stop.")
    ] = 300.0
    resize_time: Annotated[
        Seconds, about("What growing costs a job whose ranks carry on. Other jobs lose `restart_time`.")
    ] = 60.0
    start_timeout: Annotated[
        Seconds, about("A placement that has not started by then is withdrawn. Above 0.")
    ] = 300.0
    fault_window: Annotated[
        Seconds, about("Faults in a rack, or a fault and a job's exit, this close together are one incident.")
    ] = 60.0
    debounce: Annotated[Seconds, about("How long a signal that can flap must last to fail its node.")] = 30.0
    boot_grace: Annotated[Seconds, about("Link and fabric faults are ignored this long after a boot.")] = (
        300.0
    )
    watch_for: Annotated[Seconds, about("How long an Xid of severity `watch` keeps its node suspect.")] = (
        600.0
    )
    recurrence: Annotated[
        Positive,
        about(
            "A node that signals fail this often within `recurrence_window` stays out until `node return`."
        ),
    ] = 3
    recurrence_window: Annotated[Seconds, about("How long a failure counts for `recurrence`.")] = 86_400.0
    prefer_reliable: Annotated[
        bool,
        about("A rack's riskiest nodes are its spares, and a node that keeps failing is quarantined."),
    ] = True
    quarantine_faults: Annotated[
        Positive, about("Faults of a node in 28 days, spread over a week or more, that quarantine it.")
    ] = 4
    quarantine_for: Annotated[Seconds, about("How long a quarantine lasts, from the node's last fault.")] = (
        14 * 86_400.0
    )
    max_quarantined: Annotated[
        float, Meta(ge=0, le=1), about("The share of a pool that may be quarantined. With 0, no node is.")
    ] = 0.01
    incident_size: Annotated[
        Positive, about("Faults in one rack within `fault_window` that open an incident.")
    ] = 5
    breaker: Annotated[
        float,
        Meta(ge=0, le=1),
        about("Faults are doubted when over this share of a pool, and a rack's worth, fails in 5 minutes."),
    ] = 0.25
    fail_open_after: Annotated[
        Seconds, about("Rackward's reservations and taints lapse after this long without it. Above 0.")
    ] = 900.0
    evacuate_before: Annotated[
        Seconds,
        about("Restart-safe jobs start to leave this long, plus their checkpoint time, before maintenance."),
    ] = 900.0
    remediation: Annotated[
        Literal["site", "rackward"], about("Who fixes a failed node: the site, or Rackward with `[remedy]`.")
    ] = "site"
    max_remedies: Annotated[Positive, about("Remedies that run at a time in one pool.")] = 2
    remedy_timeout: Annotated[Seconds, about("A remedy is given up after this long.")] = 1800.0


class Rule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Opts in the jobs that have, for each key of `match`, a label with one of its values."""

    match: dict[str, tuple[str, ...]] = {}
    slice: NodeCount | None = None
    priority: Priority | None = None
    restart_safe: bool | None = None


class PoolSettings(Struct, frozen=True, kw_only=True):
    racks: tuple[str, ...] = ()
    mode: Mode = "observe"
    policy: Policy = Policy()


Patterns = Annotated[tuple[Annotated[str, Meta(min_length=1, max_length=1000)], ...], Meta(max_length=16)]


class LineFormat(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The lines of one trainer."""

    name: Annotated[str, about("The trainer's name.")]
    step: Annotated[Patterns, about("A step is finished. The group `step` has its number.")] = ()
    bar: Annotated[Patterns, about("The same, from a progress bar that may count something else.")] = ()
    saving: Annotated[Patterns, about("A save begins.")] = ()
    saved: Annotated[Patterns, about("A save is over.")] = ()
    saving_until_step: Annotated[Patterns, about("A save begins, and is over by the next step.")] = ()
    evaluating: Annotated[Patterns, about("An evaluation begins or goes on.")] = ()
    alive: Annotated[Patterns, about("Other work goes on, if the group `step` changes or is missing.")] = ()
    exiting: Annotated[Patterns, about("The training is over.")] = ()


class ValidationSettings(Struct, frozen=True, kw_only=True):
    """What the log has of `[validation]`. The commands stay in the config."""

    timeout: Annotated[Seconds, about("A test that runs for longer has failed. Above 0.")] = 1800.0
    max_at_once: Annotated[Positive, about("Tests that run at a time in one pool.")] = 3
    spares_every: Annotated[Seconds, about("How often an idle spare is tested. With 0, never.")] = 86_400.0
    tests_racks: bool = False  # the config has a `rack_command`


class Settings(Struct, frozen=True, kw_only=True):
    """`mode` and `policy` are those of the default pool, which has every rack that `pools` does not name."""

    mode: Mode = "observe"
    policy: Policy = Policy()
    pools: dict[str, PoolSettings] = {}
    classes: tuple[WorkloadClass, ...] = ()
    rules: tuple[Rule, ...] = ()
    progress: tuple[LineFormat, ...] = ()
    validation: ValidationSettings | None = None

    @property
    def all_pools(self) -> dict[str, PoolSettings]:
        """The default pool first."""
        return {DEFAULT_POOL: PoolSettings(mode=self.mode, policy=self.policy), **self.pools}

    @property
    def pool_of_rack(self) -> dict[str, str]:
        """For the racks that `pools` names."""
        return {rack: name for name, pool in self.pools.items() for rack in pool.racks}

    def rule_for(self, spec: JobSpec) -> Rule | None:
        """The first that matches the job, which opts it in."""
        for rule in () if spec.partial else self.rules:
            if all(spec.labels.get(key) in values for key, values in rule.match.items()):
                return rule
        return None

    def with_policy(self, **values: object) -> "Settings":
        """With these values in the policy of every pool."""
        pools = {name: replace(own, policy=replace(own.policy, **values)) for name, own in self.pools.items()}
        return replace(self, policy=replace(self.policy, **values), pools=pools)
