"""The console of `up`: a process of its own, so that no page can hold up a repair."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

import structlog

from rackward.events.errors import InputError
from rackward.operations.feedback import note
from rackward.operations.serving.console_access import (
    TOKEN_VARIABLE,
    Access,
    fixed_token,
    open_access,
    publish,
)
from rackward.runtime.config.folders import CONSOLE_FILE, open_private
from rackward.runtime.embedded.server import TIED_TO_PARENT

NICENESS = 10

_SOCKET_VARIABLE = "CONSOLE_SOCKET_OF_UP"  # between `up` and its child only
_UNASKED_SECONDS = 30.0  # after which it starts with no visitor, so that the first finds the log read
_POLL_SECONDS = 0.2
_LONGEST_PAUSE = 60.0  # between two starts of a console that keeps stopping
_MAIN = "from rackward.cli.main import main; main()"

log = structlog.get_logger()


@asynccontextmanager
async def console_access(data_dir: Path) -> AsyncIterator[Access | None]:
    """Listens, and publishes the address. The file stays, for the next start. None: there is no console."""
    access = None
    try:
        access = open_access(None, data_dir / CONSOLE_FILE)
        publish(access, data_dir / CONSOLE_FILE)
    except InputError as error:
        note(f"There is no console: {error}")
        if access:
            access.listener.close()
        access = None
    with access.listener if access else nullcontext():
        yield access


async def keep_console(access: Access, data_dir: Path, cluster: str) -> None:
    """Visitors wait in the socket's queue while it starts."""
    await _first_visitor(access.listener)
    pause, output = _POLL_SECONDS, data_dir / "console.log"
    while True:
        began = time.monotonic()
        try:
            status = await _run(access, ["--data-dir", str(data_dir), "--cluster", cluster], output)
            log.warning("the console stopped; starting it again", status=status, see=str(output))
        except OSError as error:
            log.warning("cannot start the console; trying again", cause=error.strerror)
        steady = time.monotonic() - began > _LONGEST_PAUSE
        pause = _POLL_SECONDS if steady else min(2 * pause, _LONGEST_PAUSE)
        await asyncio.sleep(pause)


def inherited_access() -> Access | None:
    """In the child, what `up` has handed it."""
    descriptor, token = os.environ.get(_SOCKET_VARIABLE), fixed_token()
    return Access(socket.socket(fileno=int(descriptor)), token) if descriptor and token else None


def lower_priority(pid: int = 0) -> None:
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, max(NICENESS, os.getpriority(os.PRIO_PROCESS, pid)))


async def _first_visitor(listener: socket.socket) -> None:
    loop, came = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, came.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_UNASKED_SECONDS):
                await came.wait()
    finally:
        loop.remove_reader(listener)


async def _run(access: Access, flags: list[str], output: Path) -> int:
    command = [sys.executable, "-P", "-c", _MAIN, "console", *flags]
    descriptor = access.listener.fileno()  # never 3, which the shell uses: the folder's lock was opened first
    with suppress(FileNotFoundError):
        os.replace(output, f"{output}.1")  # it says why the last one stopped
    with open_private(output, "w") as file:
        process = subprocess.Popen(  # noqa: ASYNC220 (it does not wait)
            ["/bin/sh", "-c", TIED_TO_PARENT, "console-watcher", *command],
            env=os.environ | {TOKEN_VARIABLE: access.token, _SOCKET_VARIABLE: str(descriptor)},
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            pass_fds=[descriptor],
            # Out of the reach of Ctrl-C. In a session of its own, Linux would give it a full share of CPU.
            process_group=0,
        )
    assert process.stdin
    try:
        lower_priority(process.pid)
        while (status := process.poll()) is None:  # noqa: ASYNC110 (Popen has no event)
            await asyncio.sleep(_POLL_SECONDS)
        return status
    finally:
        process.kill()  # it has nothing to save
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(b"\n")
        await asyncio.to_thread(process.wait)
