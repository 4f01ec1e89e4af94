"""For a program that `rackward launch` runs, and that can go on after a swap. See docs/run-jobs/training.md.

It needs only the standard library.
"""

import atexit
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rackward.node import stack_dump

__all__ = [
    "Generation",
    "checkpoint_requested",
    "checkpointed",
    "computing",
    "confirm_checkpoint",
    "current",
    "join",
    "progress",
]

_POLL = 0.005
_SLOW_POLL = 0.05
_LINES_PER_SECOND = 20  # a shell reads them
_BURST = 20


@dataclass(frozen=True)
class Generation:
    """The job between two swaps or resizes."""

    number: int
    rank: int  # of this node
    hosts: tuple[str, ...]  # in rank order
    master_addr: str
    master_port: int  # a new one for each generation
    slice: int = 1  # the nodes in a slice; each slice is a run of `hosts`


class _Reporter:
    """What one process has yet to say of its steps."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.computed = 0.0  # seconds, in the step under way
        self.began: float | None = None  # the `computing` block that it is in
        self._step, self._steps, self._seconds = 0, 0, 0.0
        self._due, self.has_stepped = 0.0, False
        with suppress(OSError, RuntimeError):
            stack_dump.offer(lambda: time.perf_counter() - began if (began := self.began) is not None else 0)

    def stepped(self, step: int) -> None:
        self._step, self._steps, self._seconds = step, self._steps + 1, self._seconds + self.computed
        self.computed, self.has_stepped, now = 0.0, True, time.monotonic()
        if now >= self._due:
            self._due = max(self._due, now - _BURST / _LINES_PER_SECOND) + 1 / _LINES_PER_SECOND
            self.flush()

    def begin_again(self) -> None:
        self.flush()
        self.computed = 0.0  # of the step that broke off

    def flush(self) -> None:
        steps, seconds, self._steps, self._seconds = self._steps, self._seconds, 0, 0.0
        if steps:
            with suppress(OSError, RuntimeError):
                _say("progress", f"step {self._step} {self.pid} {round(seconds / steps * 1e6)}")


_reporters: dict[int, _Reporter] = {}  # by process, since a fork inherits this and not the thread


def _reporter() -> _Reporter:
    pid = os.getpid()
    if pid not in _reporters:
        _reporters[pid] = _Reporter()
    return _reporters[pid]


@atexit.register
def _leave() -> None:
    """Python can take seconds to unload torch, which would look like a hang. After a crash it may be one."""
    if reporter := _reporters.get(os.getpid()):
        reporter.flush()
        if reporter.has_stepped and not hasattr(sys, "last_value"):
            with suppress(OSError, RuntimeError):
                _say("progress", "exiting")


def _say(fifo: str, line: str) -> None:
    """One short write, so the lines of several processes never mix. Opened to read too, for no SIGPIPE."""
    descriptor = os.open(f"{_folder()}/{fifo}", os.O_RDWR | os.O_NONBLOCK)
    try:
        os.write(descriptor, f"{line}\n".encode())
    finally:
        os.close(descriptor)


def _number(step: int) -> int | None:
    try:
        number = int(step)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last from a tensor of several numbers
        return None
    return number if 0 <= number < 2**63 else None


def _folder() -> Path:
    try:
        return Path(os.environ["RACKWARD_CONTROL"])
    except KeyError:
        raise RuntimeError("this process was not started by `rackward launch`") from None


def _await_lease(until: float = math.inf) -> None:
    """Past its lease, this rank may have a successor. Only a job that was suspended gets a new one."""
    while True:
        try:
            lease = (_folder() / "until").read_bytes()  # empty while it is written
        except FileNotFoundError:  # an older launcher
            return
        if lease == b"0\n":
            raise PermissionError("`rackward launch` has ended this rank, so it must not act")
        if lease and float(Path("/proc/uptime").read_bytes().split()[0]) * 100 <= int(lease):
            return
        if lease and time.monotonic() >= until:
            raise TimeoutError("this rank's lease has run out, and no launcher has renewed it")
        time.sleep(_POLL)


def _state(until: float = math.inf) -> dict[str, Any]:
    _await_lease(until)
    state: dict[str, Any] = json.loads((_folder() / "state").read_bytes())
    return state


def current() -> Generation | None:
    """The newest generation, or None on a standby. Past the lease it waits for a new one."""
    return _generation(_state())


def _generation(state: dict[str, Any]) -> Generation | None:
    node, hosts = os.environ["RACKWARD_NODE"], tuple(state["hosts"])
    if node not in hosts:
        return None
    master = state["master_addr"], state["master_port"]
    return Generation(state["generation"], hosts.index(node), hosts, *master, state.get("slice", 1))


def join(after: int | None = None, timeout: float | None = None) -> Generation:
    """Waits until this node has a rank, in a generation whose number is above `after`."""
    began = time.monotonic()
    _reporter().begin_again()
    with suppress(OSError):
        _say("progress", "joined")  # so `launch` knows that the program rejoins, and that a standby is ready
    until = math.inf if timeout is None else began + timeout
    while not (generation := _generation(_state(until))) or (
        after is not None and generation.number <= after
    ):
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise TimeoutError(f"no new generation has come within {timeout:g} s")
        time.sleep(_POLL if waited < 10 else _SLOW_POLL)
    return generation


def checkpoint_requested() -> bool:
    """Whether the job is about to be stopped or moved, and should save now."""
    return bool(_state()["save"])


def confirm_checkpoint() -> None:
    """Says that this node has saved. Once every rank has, a requested stop goes ahead."""
    _await_lease()
    _say("in", "saved")


def progress(step: int) -> None:
    """Says that this step is finished. Like the next two, it never blocks or raises."""
    if (number := _number(step)) is not None:
        _reporter().stepped(number)


def checkpointed(step: int) -> None:
    """Says that the checkpoint of this step is complete, so that a restart would begin there."""
    if (number := _number(step)) is not None:
        _reporter().flush()
        with suppress(OSError, RuntimeError):
            _say("progress", f"checkpointed {number}")


@contextmanager
def computing() -> Iterator[None]:
    """Times this process's own work, which must wait for no other rank. A step's blocks are added up."""
    reporter = _reporter()
    if reporter.began is not None:  # the block around it counts this time
        yield
        return
    began = reporter.began = time.perf_counter()
    try:
        yield
    finally:
        reporter.began = None
        reporter.computed += time.perf_counter() - began
