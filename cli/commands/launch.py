"""Run COMMAND once for each rank, with standbys in each rack.

A rank that is lost restarts alone on a standby of its rack. With none left, --min-slices lets the job go on
without that slice. It watches the job's steps, and mends a hang. It exits with the program's status, with 75
when too few nodes are left, or with 76 when restarts bring no new step. In a Slurm allocation, --hosts and
--via are not needed. --fault-window is by default the server's fault_window, or a minute.
"""

import asyncio
import os
import re
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rackward.adapters.base.opt_in import SIGNALS
from rackward.cli.options import ServerFlags, seconds_of
from rackward.events.errors import InputError, UnreachableError, shown
from rackward.events.jobs import MAX_JOB_NODES, MAX_NAME_LENGTH
from rackward.events.settings import Policy
from rackward.files import hostlist
from rackward.files.topology import read_topology
from rackward.node.launch import setup
from rackward.node.launch.launcher import Rules
from rackward.node.launch.step import Work
from rackward.operations.server import Server
from rackward.progress.formats import own_format

_SHORTEST_LEASE = 2.0
_SHORTEST_HANG = 1.0


def launch(
    server: ServerFlags,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="What each rank runs.")],
    slice: Annotated[
        int | None, Option(metavar="S", min=1, max=MAX_JOB_NODES, help="Ranks that must share a rack.")
    ] = None,
    standby: Annotated[
        int | None, Option(metavar="N", min=0, max=MAX_JOB_NODES, help="Standbys in each rack.")
    ] = None,
    min_slices: Annotated[
        int | None,
        Option(
            metavar="N", min=1, max=MAX_JOB_NODES, help="Go on with this many slices or more, and grow back."
        ),
    ] = None,
    hosts: Annotated[str | None, Option(metavar="LIST", help="The nodes, outside Slurm.")] = None,
    via: Annotated[str | None, Option(metavar="TEMPLATE", help="Reaches a node, as in 'ssh {node}'.")] = None,
    job: Annotated[
        str | None, Option(metavar="NAME", help="Run this job of a cloud fleet, on its nodes.")
    ] = None,
    topology: Annotated[Path | None, Option(metavar="FILE", help="The racks of the hosts.")] = None,
    warm: Annotated[bool, Option("--warm", help="Start COMMAND on the standbys too, to wait.")] = False,
    restart_all: Annotated[
        bool, Option("--restart-all", help="On a loss, restart every rank at once.")
    ] = False,
    lease: Annotated[str, Option(metavar="D", help="A node that is silent this long is lost.")] = "30s",
    fault_window: Annotated[
        str | None,
        Option(metavar="D", help="A crash this close to a fault is part of it."),
    ] = None,
    master_port: Annotated[
        int, Option(metavar="P", min=1, max=64_536, help="MASTER_PORT is this plus the generation.")
    ] = 29500,
    address: Annotated[str, Option(metavar="TEMPLATE", help="MASTER_ADDR, from rank 0's node.")] = "{node}",
    env: Annotated[
        list[str] | None, Option(metavar="NAME[=VALUE]", help="A variable to pass on. It may repeat.")
    ] = None,
    label: Annotated[bool, Option("--label", help="Start each line with its rank.")] = False,
    checkpoint_signal: Annotated[
        str | None, Option(metavar="SIG", help="The signal on which the program saves.")
    ] = None,
    checkpoint_time: Annotated[
        str | None, Option(metavar="D", help="How long it gets to save before it leaves a draining node.")
    ] = None,
    progress: Annotated[
        str | None,
        Option(
            metavar="REGEX|none",
            help="A line that shows a step, in the group 'step'. By default, those of known trainers.",
        ),
    ] = None,
    hang_after: Annotated[
        str | None,
        Option(metavar="D", help="No step for this long is a hang. By default, a limit is learned."),
    ] = None,
    max_restarts: Annotated[
        int, Option(metavar="N", min=0, help="Restarts for a hang that may bring no new step.")
    ] = 3,
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            help="The job's name in the log, by default launch-PID. Run it twice for a backup.",
        ),
    ] = None,
    no_server: Annotated[bool, Option("--no-server", help="Do not look for a Rackward server.")] = False,
) -> None:
    if job is not None and (hosts or slice or standby or min_slices or topology or warm or name or no_server):
        raise InputError(
            "--job takes its nodes from Rackward: leave out the flags that name or arrange them."
        )
    if (hosts is not None or job is not None) and via is None:
        raise InputError(
            f"{'--job' if job else '--hosts'} needs --via, "
            "the command that reaches a node, such as 'ssh {node}'."
        )
    if name is not None and not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InputError(f"--name: give 1 to {MAX_NAME_LENGTH} printable characters.")
    leased = seconds_of("--lease", lease, least=_SHORTEST_LEASE)
    saves_on, saves_in = _signal(checkpoint_signal), seconds_of("--checkpoint-time", checkpoint_time)
    racks = read_topology(topology).racks if topology else {}
    request = setup.Request(
        work=Work(
            command=command,
            via=None if via is None else _via(via),
            lease=leased,
            exports=dict(map(_variable, env or ())),
            labelled=label,
            master_address=address,
            master_port=master_port,
        ),
        name=job or name or f"launch-{os.getpid()}",
        hosts=None if hosts is None else _hosts(hosts),
        rack_of={node: rack for rack, nodes in racks.items() for node in nodes},
        slice=slice,
        standby=standby,
        min_slices=min_slices,
        rules=Rules(
            fault_window=seconds_of("--fault-window", fault_window),
            warm=warm,
            restart_all=restart_all,
            checkpoint_signal=saves_on,
            checkpoint_time=Policy().checkpoint_time if saves_on and saves_in is None else saves_in,
        ),
        watch=_watch(progress, hang_after, max_restarts),
        named=name is not None,
    )
    if job is not None:
        raise typer.Exit(asyncio.run(setup.follow(request, server.find)))
    find = server.find if not no_server and _has_server(server) else None
    raise typer.Exit(asyncio.run(setup.launch(request, find)))


def _watch(progress: str | None, hang_after: str | None, max_restarts: int) -> setup.WatchFlags | None:
    limit = seconds_of("--hang-after", hang_after, least=_SHORTEST_HANG)
    if progress != "none":
        return setup.WatchFlags(None if progress is None else own_format(progress), limit, max_restarts)
    if limit is not None:
        raise InputError("--hang-after needs the job's steps, which --progress none leaves unread: give one.")
    return None


def _has_server(server: Server) -> bool:
    """One that is named may come later. With none named and none running, none is looked for."""
    try:
        server.find()
    except UnreachableError:
        return server.data_dir is not None
    return True


def _hosts(text: str) -> list[str]:
    if not 0 < hostlist.count(text) <= MAX_JOB_NODES:
        raise InputError(f"--hosts: give 1 to {MAX_JOB_NODES:,} nodes, such as 'gpu[01-18]'.")
    names, seen = hostlist.expand(text), set()
    for name in names:
        if not hostlist.is_plain_host(name):
            raise InputError(f"--hosts: {shown(name)} is no host name. Put a user or a port in --via.")
        if name in seen:
            raise InputError(f"--hosts has {name} twice, and a node takes one rank: name it once.")
        seen.add(name)
    return names


def _via(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--via {shown(text)}: {str(error).lower()}.") from None
    if not words:
        raise InputError("--via is empty: give the command that reaches a node, such as 'ssh {node}'.")
    return words


def _variable(text: str) -> tuple[str, str]:
    """The value is never shown, since it may be a secret."""
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise InputError("--env: write NAME or NAME=VALUE, with a name of letters, digits and '_'.")
    if not equals and name not in os.environ:
        raise InputError(f"--env {name}: it is not set here. Export it, or write {name}=VALUE.")
    if "\n" in (value := value if equals else os.environ[name]):
        raise InputError(f"--env {name}: the value has a line break. Pass it in a file.")
    return name, value


def _signal(text: str | None) -> int | None:
    if text is None:
        return None
    if (name := text.upper().removeprefix("SIG")) not in SIGNALS:
        raise InputError(f"--checkpoint-signal {shown(text)}: choose from {', '.join(SIGNALS)}.")
    return signal.Signals[f"SIG{name}"]
