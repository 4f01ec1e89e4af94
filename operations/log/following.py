"""Keeps a fold of the whole log up to date, through outages, restarts and a log that is replaced."""

import asyncio
import time
from contextlib import aclosing
from typing import NoReturn, Protocol

from rackward.events.commit import Entry
from rackward.events.errors import BrokenLogError, RackwardError, UnreachableError
from rackward.operations.log.source import StreamSource, open_stream
from rackward.operations.server import Server
from rackward.runtime.tasks import tasks
from rackward.state.fold.entries import folding

_RETRY_SECONDS = 0.5
_LOOK_SECONDS = 2.0
_PATIENCE = 10.0  # with a server that keeps its connection, and does not answer
_TURN_SECONDS = 0.05  # of folding, after which other tasks run


class Fold(Protocol):
    def begin(self) -> None:
        """Forgets every entry so far."""

    def reached(self, last: int, now: float) -> None:
        """The server answers. Its log ends at `last`, and is at the time `now`."""

    def take(self, entry: Entry) -> None: ...

    def damaged(self, why: str) -> None:
        """No entry follows those taken, unless the log is mended."""

    def lost(self, why: str) -> None:
        """The log is out of reach until the next `reached`."""


class Following:
    """Only reads. `run` raises only if it cannot open the log a first time."""

    def __init__(self, server: Server, fold: Fold) -> None:
        self.opened = asyncio.Event()
        self._server, self._fold = server, fold
        self.cluster: str | None = None  # its name, once the log is opened
        self._last: Entry | None = None
        self._offset = 0.0
        self._misfit: tuple[Entry, str] | None = None  # a commit that cannot be folded, and why

    async def run(self) -> NoReturn:
        while True:
            try:
                target = self._server.find()  # `up` has a new URL at each start
                async with open_stream(target._replace(cluster=self.cluster or target.cluster)) as source:
                    await self._follow(source)
            except RackwardError as error:
                if not self.opened.is_set():
                    raise
                self._fold.lost(str(error))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, source: StreamSource) -> None:
        self.cluster = source.stream.cluster
        if self._misfit and not await _holds(source, self._misfit[0]):
            self._misfit = self._last = None
        if self._last and await _holds(source, self._last):
            source.move_to(self._last.seq, self._last.at, self._offset)
        else:
            self._last, self._offset = None, 0.0
            self._fold.begin()
        self._fold.reached(source.last, source.now)
        self.opened.set()
        async with tasks() as start:
            start(_notice_loss(source))
            await self._read(source)

    async def _read(self, source: StreamSource) -> None:
        turn = time.monotonic()
        try:
            async with aclosing(source.batches(follow=True)) as batches:
                async for batch in batches:
                    for entry in batch:
                        if not self._take(entry):
                            return
                        if time.monotonic() - turn > _TURN_SECONDS:
                            await asyncio.sleep(0)
                            turn = time.monotonic()
        except BrokenLogError as error:
            if self._last is None or await _holds(source, self._last):  # or else it has been replaced
                self._fold.damaged(str(error))
                await asyncio.sleep(_LOOK_SECONDS)

    def _take(self, entry: Entry) -> bool:
        """Returns whether the reading can go on."""
        if self._misfit and entry.seq == self._misfit[0].seq:
            raise BrokenLogError(self._misfit[1])
        try:
            with folding(entry):
                self._fold.take(entry)
        except BrokenLogError as error:
            # The state is half changed, so the log is read again, up to this commit.
            self._misfit, self._last = (entry, str(error)), None
            self._fold.begin()
            return False
        self._last, self._offset = entry, max(self._offset, entry.commit.offset)
        return True


async def _holds(source: StreamSource, entry: Entry) -> bool:
    return await source.holds(entry.seq, entry.commit.id)


async def _notice_loss(source: StreamSource) -> NoReturn:
    """A reader that follows waits out any outage in silence, and at the old URL."""
    connection = source.stream.jetstream.connection
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        if not connection.is_up:
            raise UnreachableError(f"the connection to NATS at {connection.address} is lost.")
        try:
            async with asyncio.timeout(_PATIENCE):
                await source.stream.head()
        except TimeoutError:
            raise UnreachableError(f"NATS at {connection.address} does not answer.") from None
