"""Runs a command of the operator's, such as a remedy or a test, in a process group of its own."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL, PIPE

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.waiting import wait_at_most
from rackward.files.hostlist import is_plain_host

_REAP_SECONDS = 1.0


def for_nodes(command: Sequence[str], *nodes: str) -> tuple[str, ...]:
    """`command` with the first node for `{node}`. It may well hand their names on to ssh or a shell."""
    if not all(map(is_plain_host, nodes)):
        raise RefusedError("not run: the node's name could be taken for an option or for shell syntax")
    return tuple(word.replace("{node}", nodes[0]) for word in command)


class Child(asyncio.SubprocessProtocol):
    transport: asyncio.SubprocessTransport

    def __init__(self, printed: Callable[[int, bytes], None] | None) -> None:
        self._printed = printed
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()  # it has exited, and all that it printed is read

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if self._printed:
            self._printed(fd, data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()

    @property
    def stdin(self) -> asyncio.WriteTransport:
        pipe = self.transport.get_pipe_transport(0)
        assert isinstance(pipe, asyncio.WriteTransport)
        return pipe


@asynccontextmanager
async def running(
    command: Sequence[str],
    title: str,
    variables: Mapping[str, str] = {},
    printed: Callable[[int, bytes], None] | None = None,
) -> AsyncIterator[Child]:
    """Its group is killed if it outlasts the block. With no `printed`, it has no input and no output.

    A message names it by its `title`, since the command may hold a secret.
    """
    env = {key.encode(): text.replace("\0", " ").encode() for key, text in variables.items()}
    ends = PIPE if printed else DEVNULL
    try:
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            lambda: Child(printed),
            *command,
            env={**os.environb, **env},
            stdin=ends,
            stdout=ends,
            stderr=ends,
            start_new_session=True,
        )
    except OSError as error:
        raise RefusedError(f"{title} could not start: {error.strerror}") from None
    child.transport = transport
    try:
        yield child
    finally:
        try:
            if not child.exited.is_set():
                with suppress(ProcessLookupError, PermissionError):  # what sudo started is not ours to kill
                    os.killpg(transport.get_pid(), signal.SIGKILL)
                await wait_at_most(_REAP_SECONDS, child.exited.wait())
        finally:
            with suppress(PermissionError):
                transport.close()
