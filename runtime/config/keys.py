"""The keys of the config file that are not declared by the policy, NATS, a backend or a source."""

from typing import Annotated

from msgspec import Meta, Struct

from rackward.adapters.cloud.provider import RemedyCall
from rackward.events.jobs import NodeCount, Priority
from rackward.events.settings import Mode, ValidationSettings, about

# An account's number needs no quotes.
Text = str | bool | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Texts = Text | Annotated[list[Text], Meta(min_length=1)]
Bandwidth = Annotated[float, Meta(ge=0, le=1_000_000)]


class TopLevel(Struct, frozen=True, kw_only=True):
    cluster: Annotated[str, about("Names the log. 1 to 63 letters, digits, `-` and `_`.")] = "default"
    mode: Annotated[
        Mode | None,
        about("`observe` only logs what it would do. It is the default, except on the emulated backend."),
    ] = None
    names_in_metrics: Annotated[
        bool, about("Metrics name the jobs and nodes in trouble, to anyone who can reach `/metrics`.")
    ] = False
    console_url: Annotated[
        str, about("Where people reach the console, for links in notifications. `up` has its own by default.")
    ] = ""


class PoolTable(Struct, frozen=True, kw_only=True):
    """A pool also takes any key of `[policy]`, here or under `[pools.NAME.policy]`."""

    racks: Annotated[Texts, about("A host list, or a list of them. A rack is in one pool at most.")]
    mode: Annotated[Mode | None, about("The pool's own mode, by default the top-level one.")] = None


class RuleTable(Struct, frozen=True, kw_only=True):
    partition: Annotated[Texts | None, about("Matches this Slurm partition, or any of a list.")] = None
    account: Annotated[Texts | None, about("Matches this Slurm account, or any of a list.")] = None
    qos: Annotated[Texts | None, about("Matches this Slurm QOS, or any of a list.")] = None
    namespace: Annotated[Texts | None, about("Matches this Kubernetes namespace, or any of a list.")] = None
    labels: Annotated[dict[str, Texts], about('The same for any label: `{"example.org/team" = "a"}`.')] = {}
    slice: Annotated[NodeCount | None, about("The slice of jobs that name no slice and no class.")] = None
    priority: Annotated[Priority | None, about("Replaces the job's own priority.")] = None
    restart_safe: Annotated[bool | None, about("Replaces the job's own `restart-safe`.")] = None


class RemedyTable(Struct, frozen=True, kw_only=True):
    command: Annotated[
        tuple[str, ...], about("A program and its arguments, run with no shell. `{node}` is the node's name.")
    ] = ()
    provider: Annotated[RemedyCall | None, about("What to ask of the cloud, in place of `command`.")] = None

    def __post_init__(self) -> None:
        if self.provider and self.command:
            raise ValueError("command and provider each say how to mend a node: keep one of them.")
        if not self.provider and not _names_program(self.command):
            raise ValueError('command must start with a program, as in ["/usr/local/bin/mend", "{node}"].')


class ValidationTable(ValidationSettings, frozen=True, kw_only=True):
    """The keys that it adds stay in the process, and never reach the log."""

    tests_racks: Annotated[
        bool, about("`policy show` writes this in place of the commands: whether there is a `rack_command`.")
    ] = False
    command: Annotated[
        tuple[str, ...], about("The test of one node, run on it with no shell. `{node}` is the node's name.")
    ] = ()
    rack_command: Annotated[
        tuple[str, ...], about("The test of a rack's nodes together, after its maintenance.")
    ] = ()
    min_bandwidth: Annotated[
        Bandwidth,
        about("A `command` that measures fewer GB/s has failed, and one that measures none is inconclusive."),
    ] = 0.0
    rack_min_bandwidth: Annotated[Bandwidth, about("The same for `rack_command`.")] = 0.0

    def __post_init__(self) -> None:
        for key, words in (("command", self.command), ("rack_command", self.rack_command)):
            if words and not _names_program(words):
                raise ValueError(f'{key} must start with a program, as in ["dcgmi", "diag", "--run", "2"].')
        if self.rack_min_bandwidth and not self.rack_command:
            raise ValueError("rack_min_bandwidth judges a rack_command: add one, or remove it.")
        if not self.timeout:
            raise ValueError('timeout = 0 leaves no time to test: give a longer one, such as "30m".')

    @property
    def settings(self) -> ValidationSettings:
        return ValidationSettings(
            timeout=self.timeout,
            max_at_once=self.max_at_once,
            spares_every=self.spares_every,
            tests_racks=self.tests_racks or bool(self.rack_command),
        )


def lacking_command(logged: ValidationSettings, table: ValidationTable | None) -> str:
    """The key of a command that the log's policy needs, and that the config does not have."""
    if table is None or not table.command:
        return "command"
    return "rack_command" if logged.tests_racks and not table.rack_command else ""


def _names_program(command: tuple[str, ...]) -> bool:
    return bool(command and command[0]) and "{node}" not in command[0]
