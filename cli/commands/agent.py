"""Watch this node's kernel log, GPUs and ports, and report faults.

It runs on each GPU node, and keeps what it cannot send until the server is back. By default that is kept in
$XDG_DATA_HOME/rackward/agent/NODE.
"""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated, get_args

from typer import Option

from rackward.adapters.signals.local import Reader
from rackward.adapters.signals.ports.history import Expected
from rackward.adapters.signals.ports.port import MAX_PORTS
from rackward.adapters.signals.ports.sysfs import SYSFS
from rackward.adapters.signals.rules import load_rules
from rackward.cli.options import RulesFile, ServerFlags, one_of, seconds_of
from rackward.cli.render.screen import say
from rackward.events.errors import InputError, UnreachableError
from rackward.events.subjects import check_cluster, escape
from rackward.node.agent.loops import Duties, run_agent
from rackward.node.agent.ports import PortDuties, accept_ports
from rackward.operations.lifetime import run_until_stopped
from rackward.runtime.config.folders import default_data_dir
from rackward.runtime.nats.credentials import connect_arguments, server_addresses

_LEAST_SECONDS = 0.1
_MAX_NAME = 253  # of a host


def agent(
    server: ServerFlags,
    node: Annotated[
        str | None,
        Option(metavar="NAME", help="The backend's name for this node. By default, the host name."),
    ] = None,
    kernel_log: Annotated[Path, Option(metavar="FILE", help="The log to follow.")] = Path("/dev/kmsg"),
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keeps its place in the log, and what is unsent.")
    ] = None,
    interval: Annotated[str, Option(metavar="D", help="The pause between readings.")] = "30s",
    timeout: Annotated[str, Option(metavar="D", help="How long one reading may take.")] = "30s",
    rules: RulesFile = None,
    reader: Annotated[
        str, Option(metavar="NAME", help="auto, nvidia-smi, nvml, or none to leave GPUs and IMEX unread.")
    ] = "auto",
    sysfs: Annotated[Path | None, Option(metavar="DIR", help=f"Stands for {SYSFS}.")] = None,
    nics: Annotated[
        int | None,
        Option(metavar="N", min=1, max=MAX_PORTS, help="Fewer network ports up than this is a fault."),
    ] = None,
    ignore_nic: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A device not to judge, such as 'mlx5_bond_*'. Repeatable."),
    ] = None,
    stable_for: Annotated[
        str, Option(metavar="D", help="How long a port must be well again before its fault ends.")
    ] = "5m",
    accept: Annotated[
        bool,
        Option(
            "--accept-ports", help="Tell this node's agent that its ports are as they should be, and exit."
        ),
    ] = False,
) -> None:
    readers: dict[str, Reader | None] = {each: each for each in get_args(Reader)} | {"none": None}
    name = socket.gethostname() if node is None else node
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise InputError(f"--node: give a name of 1 to {_MAX_NAME} printable characters.")
    state_dir = state_dir or default_data_dir() / "agent" / escape(name)
    if accept:
        accept_ports(state_dir)
        say(["From its next reading on, the agent expects the ports that are up then."])
        return
    if sysfs is not None and not sysfs.is_dir():
        raise InputError(f"--sysfs: {sysfs} is not a folder. Give one like {SYSFS}.")
    expected = Expected(nics or 0, seconds_of("--stable-for", stable_for))
    duties = Duties(
        name,
        kernel_log,
        state_dir,
        load_rules(rules),
        readers[one_of("--reader", reader, readers)],
        seconds_of("--interval", interval, least=_LEAST_SECONDS),
        seconds_of("--timeout", timeout, least=_LEAST_SECONDS),
        PortDuties(sysfs or SYSFS, expected, tuple(ignore_nic or ())),
    )
    if server.cluster is not None:
        check_cluster(server.cluster)
    # Bad settings end it now. A server that is down does not.
    with suppress(UnreachableError):
        options, _ = server.find()
        server_addresses(options)
        connect_arguments(options)
    run_until_stopped(lambda _: run_agent(duties, server.find))
