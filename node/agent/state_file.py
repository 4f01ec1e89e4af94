"""What an agent keeps on disk. It is one file, so its place in the kernel log and its facts always agree."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
import structlog
from msgspec import Meta, Struct, field

from rackward.adapters.signals.ports.history import History
from rackward.events.errors import InputError
from rackward.events.facts import NodeFact, Severity, SignalRaised
from rackward.files.messages import clipped

STATE = "state.json"
_MAX_BYTES = 4 * 1024 * 1024

logger = structlog.get_logger()


class Cursor(Struct):
    """How far the kernel log has been read."""

    new_boot: bool = True  # its start is still to be found
    record: int = -1  # in /dev/kmsg
    inode: int = 0
    offset: Annotated[int, Meta(ge=0, le=2**62)] = 0
    tail: str = ""  # a digest of the bytes before `offset`


class Parcel(Struct, frozen=True):
    """Facts that may be stored already. They keep their id, so that the server stores them once."""

    id: str
    facts: list[NodeFact]


class AgentState(Struct):
    node: str
    boot: str = ""
    cursor: Cursor = field(default_factory=Cursor)
    had_gpus: bool = False
    counters: dict[str, int] = {}  # of the last reading, to compare the next with
    ports: History = field(default_factory=History)
    imex: dict[str, int] = {}  # the counters of its last reading
    clique: str = ""
    raised: dict[str, Severity] = {}  # state signals
    latched: dict[str, Severity] = {}  # raised in this boot
    repeats: dict[str, SignalRaised] = {}  # of those, the ones that have happened again
    parcel: Parcel | None = None
    earlier: list[NodeFact] = []  # left unsent by earlier boots
    pending: list[NodeFact] = []


class Store:
    def __init__(self, folder: Path, node: str) -> None:
        self._path = folder / STATE
        self._written = b""
        self._failing = False
        self.state = self._load(node)

    def save(self) -> None:
        """A full disk must not keep a fault from being reported, so a failure is only a warning."""
        data = msgspec.json.encode(self.state)
        if data == self._written:
            return
        draft = self._path.with_suffix(".new")
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            if not self._failing:
                logger.warning("cannot save the state", file=str(self._path), why=error.strerror)
            self._failing = True
        else:
            self._written, self._failing = data, False

    def _load(self, node: str) -> AgentState:
        try:
            with self._path.open("rb") as file:
                state = msgspec.json.decode(file.read(_MAX_BYTES), type=AgentState)
        except FileNotFoundError:
            return AgentState(node)
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            logger.warning("starting without the saved state", file=str(self._path), why=str(error)[:200])
            return AgentState(node)
        if state.node != node:
            raise InputError(
                f"{self._path} belongs to node {clipped(state.node)}, not {node}. "
                "Remove it, or give another --state-dir."
            )
        return state


@contextmanager
def opened(folder: Path, node: str) -> Iterator[Store]:
    """The state in `folder`, which no other agent may use meanwhile. It is saved after the block."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "agent.lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}. Give another --state-dir.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another agent uses {folder}. Stop it, or give another --state-dir.") from None
        store = Store(folder, node)
        try:
            yield store
        finally:
            store.save()
