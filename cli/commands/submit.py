"""Queue a job on an emulated or cloud fleet.

It returns once the job is admitted or rejected. A name that starts with a dash goes last, after --.

--dry-run also works on Slurm and Kubernetes. It says whether the job would be rejected, start now or wait,
which other slice would start, and how long similar jobs have waited. It reserves nothing.
"""

import secrets
import unicodedata
from typing import Annotated

import typer
from msgspec.structs import replace
from typer import Argument, Option

from rackward.adapters.cloud.jobs import NO_LAUNCHER
from rackward.adapters.emulated.memos import with_duration
from rackward.adapters.registry import CLOUDS
from rackward.analysis.text import job_size, plain
from rackward.cli.options import DryRun, Reason, ServerFlags, seconds_of, typed
from rackward.cli.render.forecast import show_forecast, why_never_smaller
from rackward.cli.render.screen import announce
from rackward.events.decisions import JobAdmitted, JobEnded, JobPlaced
from rackward.events.errors import InputError, RackwardError, shown
from rackward.events.facts import JobSubmitted
from rackward.events.jobs import (
    MAX_GPUS,
    MAX_JOB_NODES,
    MAX_NAME_LENGTH,
    MAX_PRIORITY,
    JobSpec,
    Terms,
    job_id,
)
from rackward.events.reasons import job_called
from rackward.events.roles import one_role
from rackward.files.hostlist import compress
from rackward.files.roles import parse_roles
from rackward.operations.feedback import note
from rackward.operations.pools import unknown_pool
from rackward.runtime.log.client import changing
from rackward.runtime.log.follower import Log
from rackward.runtime.log.requests import ask
from rackward.state.views import host_name

_MAX_LABELS = 64


async def submit(
    server: ServerFlags,
    name: Annotated[str, Argument(metavar="NAME", help="The job's name.")],
    nodes: Annotated[
        int | None, Option(metavar="N", min=1, max=MAX_JOB_NODES, help="How many nodes.")
    ] = None,
    min_nodes: Annotated[
        int | None,
        Option(metavar="N", min=1, max=MAX_JOB_NODES, help="It can go on with this many, in whole slices."),
    ] = None,
    gpus: Annotated[
        int | None,
        Option(metavar="G", min=1, max=MAX_GPUS, help="With --nodes 1: only this many of the node's GPUs."),
    ] = None,
    role: Annotated[
        list[str] | None,
        Option(
            metavar="NAME:NODES[:SLICE]",
            help="In place of --nodes. It repeats, in rank order, and the roles start together.",
        ),
    ] = None,
    slice_size: Annotated[
        int | None,
        Option(
            "--slice",
            metavar="S",
            min=1,
            max=MAX_JOB_NODES,
            help="Consecutive ranks that must share a rack. It divides N, or each role that names none.",
        ),
    ] = None,
    workload_class: Annotated[
        str, Option("--class", metavar="C", help="A workload class, which sets the slice.")
    ] = "",
    spread: Annotated[bool, Option("--spread", help="Give each slice a rack of its own.")] = False,
    pool: Annotated[str, Option(metavar="P", help="The pool; by default the first that fits.")] = "",
    priority: Annotated[
        int, Option(metavar="P", min=-MAX_PRIORITY, max=MAX_PRIORITY, help="Higher goes first.")
    ] = 0,
    restart_safe: Annotated[
        bool, Option("--restart-safe", help="It may borrow spares, and be stopped and moved for another job.")
    ] = False,
    interactive: Annotated[
        bool, Option("--interactive", help="Someone is working in it, so it borrows no spare.")
    ] = False,
    duration: Annotated[
        str | None, Option(metavar="D", help="On the emulated fleet, it ends after this much progress.")
    ] = None,
    time_limit: Annotated[
        str | None,
        Option(metavar="D", help="On the emulated fleet, it ends this long after it got its nodes."),
    ] = None,
    progress: Annotated[
        bool, Option("--progress", help="On the emulated fleet, it reports its steps and checkpoints.")
    ] = False,
    hang_after: Annotated[
        str | None,
        Option(
            metavar="D", help="On the emulated fleet, this much silence is a hang. It implies --progress."
        ),
    ] = None,
    checkpoint_time: Annotated[
        str | None, Option(metavar="D", help="How long it gets to save before a stop.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="For [[rules]] to match. It may repeat.")
    ] = None,
    hosted: Annotated[
        bool, Option("--hosted", help="The emulated scheduler places it; Rackward only repairs it.")
    ] = False,
    foreign: Annotated[
        bool, Option("--foreign", help="The emulated scheduler places it; Rackward never touches it.")
    ] = False,
    dry_run: DryRun = False,
    as_json: Annotated[bool, Option("--json", help="With --dry-run, print one JSON document.")] = False,
    reason: Reason = "",
) -> None:
    if hosted and foreign:
        raise InputError("a job is either --hosted or --foreign: give one of them.")
    if as_json and not dry_run:
        raise InputError("--json is for --dry-run: give both, or neither.")
    if gpus and (nodes != 1 or role):
        raise InputError(
            "--gpus asks for part of one node: give it with --nodes 1 and no --role, "
            "or leave it out for whole nodes."
        )
    if bool(nodes) == bool(role):
        raise InputError("give the job's size either with --nodes, or with a --role for each of its roles.")
    if min_nodes and (role or min_nodes > (nodes or 0)):
        raise InputError(
            "--min-nodes is the job's least size: give it with --nodes, and no higher than that."
        )
    roles = parse_roles([typed(each) for each in role or ()])
    spec = JobSpec(
        name=_word("the job's name", name),
        nodes=nodes or sum(each.nodes for each in roles),
        min_nodes=min_nodes,
        gpus=gpus,
        roles=roles,
        slice=slice_size,
        workload_class=workload_class and _word("--class", workload_class),
        spread=spread,
        pool=pool and _word("--pool", pool),
        priority=priority,
        restart_safe=restart_safe,
        interactive=interactive,
        kind="hosted" if hosted else "foreign" if foreign else "placed",
        labels=_labels(label or []),
        checkpoint_time=seconds_of("--checkpoint-time", checkpoint_time),
        time_limit=seconds_of("--time-limit", time_limit),
        progress=progress or hang_after is not None,
        hang_after=seconds_of("--hang-after", hang_after, least=1.0),
    )
    if (seconds := seconds_of("--duration", duration)) is not None:
        spec = with_duration(spec, seconds)
    async with changing(*server.find()) as log:
        await (_dry_run(log, spec, as_json) if dry_run else _submit(log, spec, reason))


def _own_fleet(log: Log, spec: JobSpec) -> bool:
    """Whether jobs come through `submit`, and not through Slurm or Kubernetes."""
    source = log.cluster.ledger.source
    if source is not None and source.name in CLOUDS and not spec.placed_by_rackward:
        raise InputError(
            f"--{spec.kind} is for Slurm or Kubernetes, and this fleet is on {source.name}: leave it out."
        )
    if source is not None and source.name in CLOUDS and spec.progress:
        raise InputError(
            f"on {source.name}, `rackward launch` watches the steps: give it --progress and --hang-after."
        )
    return source is None or source.name in ("emulated", *CLOUDS)


def _refusal(log: Log, spec: JobSpec, own_fleet: bool) -> str:
    """Why the job is not even put to the scheduler."""
    cluster = log.cluster
    if own_fleet and (namesake := cluster.find(spec.name)) is not None and namesake.phase != "ended":
        return (
            f"the name {shown(spec.name)} is in use in cluster {log.stream.cluster}: "
            "cancel that job, or choose another name"
        )
    pools = [cluster.pools[spec.pool]] if spec.pool in cluster.pools else cluster.pools.values()
    if spec.gpus and spec.gpus > (most := max(pool.policy.gpus_per_node for pool in pools)):
        return f"a node has {most} GPUs (`gpus_per_node`), not {spec.gpus}: ask for more nodes with --nodes"
    # The scheduler rejects no hosted or foreign job, and would put this one in another pool.
    if (
        not spec.placed_by_rackward
        and spec.pool
        and cluster.ledger.settings
        and spec.pool not in cluster.pools
    ):
        return unknown_pool(log, spec.pool)
    return ""


async def _dry_run(log: Log, spec: JobSpec, as_json: bool) -> None:
    source = log.cluster.ledger.source
    if source is not None and source.name == "slurm" and spec.placed_by_rackward:
        spec = replace(spec, kind="hosted")  # Slurm starts every job itself
    if not await show_forecast(log, spec, _refusal(log, spec, _own_fleet(log, spec)), as_json):
        raise typer.Exit(1)


async def _submit(log: Log, spec: JobSpec, reason: str) -> None:
    cluster, name = log.cluster, job_called(spec.name)
    source = cluster.ledger.source
    if not _own_fleet(log, spec) and source is not None:
        raise InputError(
            f"`submit` is for emulated and cloud fleets, and cluster {log.stream.cluster} runs on "
            f"{host_name(cluster)}. Submit the job there; --dry-run works here."
        )
    if refusal := _refusal(log, spec, own_fleet=True):
        raise RackwardError(f"{refusal}.")
    # The backend would say so too late to keep a spare from a job that nothing can stop.
    terms = NO_LAUNCHER if source is not None and source.name in CLOUDS else Terms()
    request = JobSubmitted(job_id(spec.name, secrets.token_hex(4)), spec, terms, reason)
    [[answer, *later]] = await ask(log, [request], "scheduler")
    if not isinstance(answer, JobAdmitted):
        did = "cancelled" if isinstance(answer, JobEnded) else "rejected"
        raise RackwardError(plain(f"cluster {log.stream.cluster} {did} {name}: {answer.reason.text}."))
    size = job_size(answer.roles or one_role(spec.nodes, answer.slice), spec.gpus)
    pool = cluster.pools.get(answer.pool)
    if placed := next((event for event in later if isinstance(event, JobPlaced)), None):
        fate = f"placed on {compress(placed.nodes)}"
    elif answer.kind != "placed":
        by_rule = ", by a rule" if answer.kind != spec.kind else ""
        fate = f"handed to {host_name(cluster)} as a {answer.kind} job{by_rule}"
    elif pool is not None and not pool.acts:
        fate = "queued until the pool " + ("is resumed" if pool.mode == "enforce" else "is in enforce mode")
    else:
        fate = "queued; `rackward status` says what it waits for"
    announce(log, f"{name} is admitted to pool {answer.pool} ({size}) and {fate}.")
    if answer.no_spares:
        note(f"{name}: {answer.reason.text}.")
    if why := why_never_smaller(spec, answer.slice):
        note(why)


def _word(what: str, argument: str) -> str:
    text = typed(argument)
    if not text.strip():
        raise InputError(f"{what} is empty: give at least one visible character.")
    if len(text) > MAX_NAME_LENGTH:
        raise InputError(f"{what} has {len(text):,} characters: keep it to {MAX_NAME_LENGTH}.")
    if any(unicodedata.category(letter) in ("Cc", "Zl", "Zp") for letter in text):
        raise InputError(f"{what}, {shown(text)}, has a control character: leave that out.")
    return text


def _labels(items: list[str]) -> dict[str, str]:
    if len(items) > _MAX_LABELS:
        raise InputError(f"--label is given {len(items)} times: keep it to {_MAX_LABELS}.")
    labels: dict[str, str] = {}
    for item in items:
        key, equals, value = _word("--label", item).partition("=")
        if not (key and equals):
            raise InputError(f"--label {shown(item)}: write KEY=VALUE, such as partition=train.")
        if labels.setdefault(key, value) != value:
            raise InputError(f"--label gives {shown(key)} two values: keep one of them.")
    return labels
