"""Runs Slurm's client commands, as argument lists and with a time-out."""

import asyncio
import os
import re
import secrets
import shlex
from collections.abc import Sequence
from contextlib import suppress

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.waiting import wait_at_most
from rackward.events.errors import InputError, shown

OLDEST = (24, 5)
TIMEOUT = 30.0
# These would filter or reshape a listing, and a filtered listing looks like jobs that have ended.
_USERS_DEFAULTS = (
    "SQUEUE_",
    "SINFO_",
    "SBATCH_",
    "SCANCEL_",
    "SCONTROL_",
    "SLURM_BITSTR_LEN",
    "SLURM_CLUSTERS",
    "SLURM_JSON",
    "SLURM_TOPO_LEN",
    "SLURM_YAML",
)
# Slurm takes `now+N` through local time, which is an hour out in the hour that the clocks repeat.
_TIMES = {"TZ": "UTC0", "SLURM_TIME_FORMAT": "%s"}


async def run(*arguments: str) -> str:
    """The command's output. Anything but success is a refusal, with Slurm's own words."""
    return await _run(arguments, " ".join(arguments[:3]), interruptible=True)


async def submit(script: str, *options: str) -> None:
    """The script goes through a pipe, so that no other user sees it in a file or a list of processes."""
    await _run(("sbatch", *options), "sbatch", interruptible=True, given=script.encode())


async def run_together(first: Sequence[str], second: Sequence[str]) -> None:
    """Runs `second` if `first` succeeds, also if Rackward is stopped or killed between the two."""
    script = f"trap '' HUP INT PIPE TERM; {shlex.join(first)} && exec {shlex.join(second)}"
    await _run(("/bin/sh", "-c", script), " ".join(first), interruptible=False)


async def _run(arguments: Sequence[str], title: str, interruptible: bool, given: bytes | None = None) -> str:
    env = {key: value for key, value in os.environ.items() if not key.startswith(_USERS_DEFAULTS)} | _TIMES
    pipe = asyncio.subprocess.PIPE
    stdin = asyncio.subprocess.DEVNULL if given is None else pipe
    try:
        process = await asyncio.create_subprocess_exec(
            *arguments, stdin=stdin, stdout=pipe, stderr=pipe, env=env
        )
    except FileNotFoundError:
        raise InputError(f"{arguments[0]} is not on PATH: run Rackward where Slurm's commands are.") from None
    try:
        async with asyncio.timeout(TIMEOUT):
            out, err = await process.communicate(given)
    except TimeoutError:
        raise RefusedError(f"{title.split()[0]} gave no answer within {TIMEOUT:.0f} s") from None
    except asyncio.CancelledError:
        if not interruptible:
            await wait_at_most(TIMEOUT, process.wait())
        raise
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if process.returncode:
        said = " ".join((err or out).decode(errors="replace").split())
        raise RefusedError(f"{title}: {said or f'exit status {process.returncode}'}")
    return out.decode(errors="replace")


async def listing(command: Sequence[str], fields: Sequence[str]) -> list[list[str]]:
    """The rows of `squeue` or `sinfo`.

    A comment can hold any character, so the separator is one that no user could have known.
    """
    separator = f"|{secrets.token_hex(6)}|"
    columns = ",".join(f"{field}:{separator}" for field in fields)
    # Without --local, FederationParameters=fed_display adds the nodes and jobs of other clusters.
    out = await run(*command, "--local", "--noheader", "--Format", columns)
    *cells, rest = out.split(separator)
    if rest.strip() or len(cells) % len(fields):
        raise RefusedError(f"{command[0]} printed only part of its listing")
    cells = ["" if (text := cell.strip()) in ("(null)", "N/A") else text for cell in cells]
    return [cells[at : at + len(fields)] for at in range(0, len(cells), len(fields))]


async def version() -> tuple[int, int]:
    """The version of the client commands, if it is supported."""
    said = await run("sinfo", "--version")
    found = re.search(r"([0-9]{1,4})\.([0-9]{1,4})", said)
    if found is None or (int(found[1]), int(found[2])) < OLDEST:
        raise InputError(
            f"this is {shown(said.strip())}, and Rackward needs Slurm 24.05 or later, which has --segment. "
            "Upgrade Slurm; `rackward simulate` works from the sacct output of any version."
        )
    return int(found[1]), int(found[2])
