"""Asks this machine's IMEX daemon how it is, if it is set up to run all the time."""

import asyncio
import os
import re
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from rackward.adapters.signals.findings import Reading
from rackward.adapters.signals.imex import DOWN, PEERS_LOST, READY, Member, daemon_state, note, read_imex
from rackward.adapters.signals.rules import Rules

_UNIT = "nvidia-imex.service"
_SETTING = re.compile(r"^[ \t]*(\w+)=[ \t]*(\S*)", re.MULTILINE)
_ADDRESS = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
_SET_UP_WITHIN = 600.0  # of a boot, by cloud-init or the like
_PER_JOB, _LOST = "imex/per-job", "imex/lost"


async def read_live_imex(
    rules: Rules, before: Reading | None = None, *, timeout: float, root: Path = Path("/")
) -> Reading:
    """Never unknown, since a node may well have no IMEX. Its counters are those of `before`, and ours."""
    counters = dict(before.counters) if before else {}
    try:
        reading = await _read(rules, counters, asyncio.get_running_loop().time() + timeout, root)
    except FileNotFoundError:
        reading = Reading()
    except OSError as error:
        reading = note(f"IMEX was not checked ({error.strerror})")
    return Reading(reading.findings, counters=counters)


async def _read(rules: Rules, counters: dict[str, int], deadline: float, root: Path) -> Reading:
    units = root / "etc/systemd/system"
    enabled = any((wants / _UNIT).is_symlink() for wants in units.glob("*.wants"))
    if not enabled or (units / _UNIT).is_char_device():  # masked, as NVIDIA's DRA driver wants it
        return Reading()
    settings = dict(_SETTING.findall((root / "etc/nvidia-imex/config.cfg").read_text(errors="replace")))
    members = root / settings.get("IMEX_NODE_CONFIG_FILE", "/etc/nvidia-imex/nodes_config.cfg").lstrip("/")
    # The package enables the service, so that alone does not say that no prolog starts it for each job.
    if members.stat().st_mtime > time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + _SET_UP_WITHIN:
        counters[_PER_JOB] = 1
        return note("IMEX was not checked: its list of nodes has changed since the boot, as a job's does")
    if len(_ADDRESS.findall(members.read_text(errors="replace"))) < 2:
        return Reading()
    if settings.get("IMEX_CMD_ENABLED") != "1":
        return note("IMEX was not checked: its config.cfg lacks IMEX_CMD_ENABLED=1")
    reading = await _ask(rules, deadline)
    if reading.unknown:  # as when the question waits for a dead peer, which changes nothing here
        lost = Reading([rules.finding(PEERS_LOST)])
        return lost if _LOST in counters else note(f"IMEX is up, but {reading.unknown}")
    found = {finding.rule for finding in reading.findings} & {DOWN, PEERS_LOST}
    counters.pop(_LOST, None)
    if not found:
        counters.pop(_PER_JOB, None)
    elif _PER_JOB in counters:
        return note("IMEX was not checked: its list of nodes may be that of a job before the boot")
    elif PEERS_LOST in found:
        counters[_LOST] = 1
    return reading


async def _ask(rules: Rules, deadline: float) -> Reading:
    answer = await _ctl(deadline, "-q")
    if answer and "permission denied" in answer.lower():
        raise PermissionError(0, "only root may ask it")
    if not answer or not daemon_state(answer):
        return Reading([rules.finding(DOWN, detail="it does not answer")])
    if daemon_state(answer) != READY:
        return read_imex(answer, rules)
    if not (table := await _ctl(deadline, "-N")):
        return Reading(unknown="nvidia-imex-ctl -N gave no answer in time")
    return read_imex(f"{READY}\n{table}", rules, is_here=_is_here)


async def _ctl(deadline: float, option: str) -> str | None:
    """None if it took too long."""
    pipes = asyncio.subprocess
    child = await asyncio.create_subprocess_exec(
        "nvidia-imex-ctl",
        option,
        stdin=pipes.DEVNULL,
        stdout=pipes.PIPE,
        stderr=pipes.STDOUT,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout_at(deadline):
            return (await child.communicate())[0].decode(errors="replace")
    except TimeoutError:
        return None
    finally:
        if child.returncode is None:
            with suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            await child.wait()


def _is_here(member: Member) -> bool:
    """For versions that do not mark the node that asked. Only an address of this machine can be bound."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            member.host, 0, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST
        )[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return member.host.partition(".")[0] == socket.gethostname().partition(".")[0]
    return True
