"""The nats-server that `up` runs on a data folder."""

import asyncio
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO

import structlog

from rackward.events.errors import NO_ROOM, InputError, UnreachableError
from rackward.runtime.config.folders import URL_FILE, open_private, sync_paths, write_private
from rackward.runtime.embedded.salvage import SALVAGED, STORE, repair_store
from rackward.runtime.embedded.server_binary import find_server
from rackward.runtime.tasks import tasks

_START_SECONDS = 300.0  # after a crash, the server checks its whole store before it listens
_STOP_SECONDS = 15.0
_TOKEN_BYTES = 24
_POLL_SECONDS = 0.01
_LEAST_ROOM = 256 << 10  # bytes. With none, the server cannot even say that it has started
_STEADY_SECONDS = 10.0  # a restarted server that dies again sooner than this is given up

# The shell becomes the server, and leaves behind a watcher on a pipe from us. However we die, the kernel
# closes the pipe. A line on it dismisses the watcher. Linux's parent-death signal would not do: it follows
# the thread that started the child, and other systems lack it.
TIED_TO_PARENT = 'exec 3<&0; (read -r _ <&3 || kill $$) & exec "$@" </dev/null 3<&-'

# Paths are relative to the server's folder, so that no folder name needs quoting. By default the store
# may take 3/4 of what is free at the start, and would stay limited to that after room is made.
_CONFIG = """\
host: "127.0.0.1"
port: {port}
max_payload: 8MB
pid_file: "server.pid"
ports_file_dir: "."
authorization {{ token: "{token}" }}
jetstream {{ store_dir: ".", sync_interval: {sync}, max_file_store: 1000000000000000 }}
"""

log = structlog.get_logger()


@asynccontextmanager
async def embedded_server(data_dir: Path, *, fresh: bool = False, synced: bool = True) -> AsyncIterator[str]:
    """Runs a server on `data_dir`, and gives its URL with its token. `fresh` first erases the store.

    A damaged store is first set aside, and replaced by what is sound of it.
    A server that dies is started again at the same URL. If that fails, the body ends with the error.
    Unless `synced`, a write is on disk only after `sync_store`.
    """
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(_claim(data_dir))
            (data_dir / URL_FILE).unlink(missing_ok=True)
            (data_dir / "nats").mkdir(mode=0o700, exist_ok=True)
            store_lock = cleanup.enter_context(open_private(data_dir / "nats" / "store.lock", "a"))
        except OSError as error:
            raise _unusable(data_dir, error) from None
        server = _Server(await asyncio.to_thread(find_server), data_dir / "nats", store_lock, synced)
        try:
            if fresh:
                await server.erase()
            await server.start()
            async with tasks() as start:
                start(server.restart_when_dead())
                yield server.url
        finally:
            (data_dir / URL_FILE).unlink(missing_ok=True)
            await server.stop()


def is_embedded(url: str) -> bool:
    """Whether the URL has the form that `up` gives its server."""
    return re.fullmatch(rf"nats://[0-9a-f]{{{2 * _TOKEN_BYTES}}}@127\.0\.0\.1:[0-9]+", url) is not None


def has_store(data_dir: Path) -> bool:
    return os.path.exists(data_dir / "nats")


def sync_store(data_dir: Path) -> None:
    try:
        sync_paths((data_dir, *data_dir.glob("nats"), *data_dir.glob("nats/**/*")))
    except OSError as error:
        raise _unusable(data_dir, error) from None


def publish_url(data_dir: Path, url: str) -> None:
    """Tells this user's clients that `up` is ready. `embedded_server` removes the file."""
    try:
        write_private(data_dir / URL_FILE, f"{url}\n")
    except OSError as error:
        raise _unusable(data_dir, error) from None


def _unusable(data_dir: Path, error: OSError) -> InputError:
    remedy = "Make room on its disk, and start again" if error.errno in NO_ROOM else "Pass another --data-dir"
    return InputError(f"cannot use {data_dir} as the data folder: {error.strerror}. {remedy}.")


@contextmanager
def _claim(data_dir: Path) -> Iterator[None]:
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open_private(data_dir / "up.lock", "a+") as file:
        if not _try_lock(file):
            file.seek(0)
            raise InputError(
                f"another `rackward up` (process {file.read().strip() or 'unknown'}) is using {data_dir}. "
                "Stop it, or pass another --data-dir."
            )
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        yield


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _Server:
    def __init__(self, binary: Path, folder: Path, store_lock: IO[str], synced: bool) -> None:
        self._sync = "always" if synced else '"2m"'
        self._binary = binary
        self._folder = folder
        self._store_lock = store_lock
        self._log = folder / "server.log"
        self._token = secrets.token_hex(_TOKEN_BYTES)
        self._port = -1  # the server picks a free one
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"nats://{self._token}@127.0.0.1:{self._port}"

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def erase(self) -> None:
        await self._lock_store()
        for store in (SALVAGED, STORE):
            shutil.rmtree(self._folder / store, ignore_errors=True)

    async def start(self) -> None:
        await self._lock_store()
        try:
            if shutil.disk_usage(self._folder).free < _LEAST_ROOM:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            await repair_store(self._folder, self._scratch_server)
            await self._launch()
        except OSError as error:
            if error.errno in NO_ROOM:
                raise _unusable(self._folder.parent, error) from None
            why = error.strerror or repr(error)  # shutil's errors and timeouts have none
            raise InputError(
                f"cannot start nats-server in {self._folder}: {why}. Check the folder."
            ) from None

    @asynccontextmanager
    async def _scratch_server(self, folder: Path) -> AsyncIterator[str]:
        server = _Server(self._binary, folder, self._store_lock, synced=False)
        server._log = self._log  # its own folder does not last
        try:
            await server._launch()
            yield server.url
        finally:
            await server.stop()

    async def _launch(self) -> None:
        self._spawn()
        deadline = time.monotonic() + _START_SECONDS
        while (port := self._announced_port()) is None:
            if not self.running or time.monotonic() > deadline:
                raise self.failure("did not start")
            await asyncio.sleep(_POLL_SECONDS)
        self._port = port

    async def restart_when_dead(self) -> None:
        restarted = -_STEADY_SECONDS
        while True:
            await asyncio.sleep(0.2)
            if not self.running:
                if time.monotonic() - restarted < _STEADY_SECONDS:
                    raise self.failure("keeps stopping")
                log.warning("the embedded nats-server stopped; starting it again")
                await self.stop()
                await self.start()
                restarted = time.monotonic()

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        assert process.stdin
        process.terminate()
        try:
            deadline = time.monotonic() + _STOP_SECONDS
            while process.poll() is None and time.monotonic() < deadline:  # noqa: ASYNC110 (Popen has no event)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            process.kill()
            process.wait()
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(b"\n")

    def failure(self, what: str) -> UnreachableError:
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2].replace(self._token, "***")
        return UnreachableError(
            f"the embedded nats-server {what}: {last or 'it logged nothing'}\nSee {self._log}."
        )

    async def _lock_store(self) -> None:
        """The server inherits this lock, so the server of a killed `up` holds it until it has gone."""
        deadline = time.monotonic() + _STOP_SECONDS
        while not _try_lock(self._store_lock):
            if time.monotonic() > deadline:
                raise InputError(
                    f"an earlier nats-server still uses {self._folder}. "
                    f"Stop it; its process id is in {self._folder / 'server.pid'}."
                )
            await asyncio.sleep(_POLL_SECONDS)

    def _spawn(self) -> None:
        for stale in self._folder.glob("*.ports"):
            stale.unlink()
        with open_private(self._folder / "server.conf", "w") as config:
            config.write(_CONFIG.format(port=self._port, token=self._token, sync=self._sync))
        with open_private(self._log, "a") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", TIED_TO_PARENT, "nats-server-watcher", self._binary, "-c", "server.conf"],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[self._store_lock.fileno()],  # never 3, since the folder's lock was opened first
                start_new_session=True,  # Ctrl-C must not stop the server before its clients have finished
            )

    def _announced_port(self) -> int | None:
        for path in self._folder.glob("*.ports"):
            with suppress(OSError, ValueError):  # it may be half written
                return int(json.loads(path.read_bytes())["nats"][0].rpartition(":")[2])
        return None
