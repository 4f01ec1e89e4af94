"""Starts `rackward` as a fork of a process that has done its imports, which cost most of a command's time.

The fork is a process of its own that enters `main()` with the arguments, variables, folder and streams given.
Only `/proc/PID/cmdline`, `/proc/PID/environ` and `sys.modules` tell it from the installed command.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, NoReturn

COMMAND = Path(sys.executable).with_name("rackward")
FORKS = os.environ.get("RACKWARD_TEST_FORK") != "0"  # if not, `COMMAND` is run

Argument = str | int | Path
Stream = IO | int | None  # a file, `subprocess.PIPE`, or the test's own


def _read_at_start(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that come too late for a fork."""
    prefixes = ("PYTHON", "LANG", "LC_", "LD_", "SSL_")
    return {name: value for name, value in env.items() if name.startswith(prefixes)}


_ENV = dict(os.environ)


def start(
    arguments: Sequence[Argument],
    cwd: Path,
    env: Mapping[str, str],
    stdout: Stream = None,
    stderr: Stream = None,
    start_new_session: bool = False,
) -> "Process":
    """As `subprocess.Popen`, with no input, and with pipes that give UTF-8 text."""
    command = [str(word) for word in (COMMAND, *arguments)]
    if FORKS and _read_at_start(env) == _read_at_start(_ENV):
        return Fork(command, cwd, env, stdout, stderr, start_new_session)
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=start_new_session,
        encoding="utf-8",
    )


def run(
    arguments: Sequence[Argument],
    cwd: Path,
    env: Mapping[str, str],
    timeout: float,
    start_new_session: bool = False,
) -> subprocess.CompletedProcess[str]:
    process = start(arguments, cwd, env, subprocess.PIPE, subprocess.PIPE, start_new_session)
    with process.stdout, process.stderr, ThreadPoolExecutor(2) as readers:
        stdout, stderr = readers.submit(process.stdout.read), readers.submit(process.stderr.read)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout.result(), stderr.result())


class Fork:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, command, cwd, env, stdout, stderr, start_new_session) -> None:
        self.args, self.returncode = command, None
        (self.stdout, out), (self.stderr, err) = _ends(stdout, 1), _ends(stderr, 2)
        self._keeper, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_server(), [b"."], [theirs.fileno(), out, err])
        os.close(out)
        os.close(err)
        self._keeper.sendall(json.dumps([command, str(cwd), dict(env), start_new_session]).encode())
        self._keeper.shutdown(socket.SHUT_WR)
        self.pid = self._next_number()

    def _next_number(self) -> int:
        number = self._keeper.recv(4, socket.MSG_WAITALL)
        assert number, "the fork server has ended"
        return int.from_bytes(number, signed=True)

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            (ended := select.poll()).register(self._keeper, select.POLLIN)  # `select` takes only 1,024 files
            if not ended.poll(None if timeout is None else max(timeout, 0) * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._keeper:
                self.returncode = self._next_number()
        return self.returncode

    def communicate(self) -> tuple[str, None]:
        printed = self.stdout.read()
        self.wait()
        return printed, None

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


Process = Fork | subprocess.Popen


def _ends(stream: Stream, own: int) -> tuple[IO[str] | None, int]:
    """What the test reads, and a new descriptor for the fork to write to."""
    if stream == subprocess.PIPE:
        reader, writer = os.pipe()
        return open(reader, encoding="utf-8"), writer
    return None, os.dup(own if stream is None else stream.fileno())


@cache
def _server() -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", __file__]
        server = subprocess.Popen(command, env=_ENV, stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


def _serve() -> NoReturn:
    atexit.register(_skip_teardown)  # first, so that it runs last
    import typer.main

    import rackward
    from rackward.cli.main import app

    slow = ("rackward.adapters.cloud.", "rackward.node.training.")  # the SDKs and torch take seconds
    for module in pkgutil.walk_packages(rackward.__path__, "rackward."):
        if not module.name.startswith(slow):
            importlib.import_module(module.name)
    typer.main.get_command = cache(typer.main.get_command)  # which reads the signature of every command
    list(typer.main.get_command(app).commands.values())
    app([], standalone_mode=False)  # for what Typer imports only when it parses
    sys.stdout.flush()
    gc.freeze()  # so that no collection makes a fork copy these pages
    signal.signal(signal.SIGCHLD, _reap)  # if ignored, the forks would be missing from what `time` counts
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            requests.detach()
            _keep(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _keep(connection: int, stdout: int, stderr: int) -> NoReturn:
    """Forks the command, and tells the test its process id and then its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    test = socket.socket(fileno=connection)
    request = json.loads(b"".join(iter(lambda: test.recv(65536), b"")))
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if not (pid := os.fork()):
        test.close()
        _become(*request)
    os.closerange(0, 3)
    with suppress(OSError):
        test.sendall(pid.to_bytes(4))
        test.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
    os._exit(0)


def _become(command: list[str], cwd: str, env: dict[str, str], start_new_session: bool) -> NoReturn:
    from rackward.cli.main import main

    if start_new_session:
        os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv = command
    for number, name in enumerate(("stdin", "stdout", "stderr")):  # a stream remembers whether it can seek
        old = getattr(sys, name)
        new = open(number, old.mode, encoding=old.encoding, errors=old.errors, closefd=False)  # noqa: SIM115
        new.reconfigure(line_buffering=name == "stderr" or new.isatty())
        setattr(sys, name, new)
    try:
        main()
    except SystemExit as ended:
        _status.append(ended.code)
        raise
    sys.exit()


_status: list[object] = []


def _skip_teardown() -> None:
    """Freeing every module would copy all the pages that the fork shares."""
    if _status and isinstance(_status[0], int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_status[0])


if __name__ == "__main__":
    _serve()
