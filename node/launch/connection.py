"""Runs a shell line on a node."""

import asyncio
import os
import signal
from contextlib import suppress

from rackward.events.errors import InputError

TURNED_AWAY = b"kex_exchange_identification"  # what OpenSSH says when sshd is past MaxStartups

_PIPE = asyncio.subprocess.PIPE


async def spawn(arguments: list[str]) -> asyncio.subprocess.Process:
    """In a session of its own, so that a terminal's Ctrl-C reaches the ranks and not their connections."""
    try:
        return await asyncio.create_subprocess_exec(
            *arguments, stdin=_PIPE, stdout=_PIPE, stderr=_PIPE, start_new_session=True
        )
    except OSError as error:
        raise InputError(f"cannot run {arguments[0]}: {error.strerror}. Check --via and PATH.") from None


def kill(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


async def ask(arguments: list[str]) -> tuple[bytes, bytes]:
    """Its output and its errors."""
    process = await spawn(arguments)
    try:
        return await process.communicate(b"")
    finally:
        kill(process)
        with suppress(TimeoutError):  # asyncio complains of a child that is reaped after its loop has closed
            async with asyncio.timeout(0.2):
                await process.wait()
