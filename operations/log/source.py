"""The entries of a log, from a server or from an export, and moments in it."""

import asyncio
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rackward.events.commit import NO_COMMIT, Entry, decode
from rackward.events.errors import BrokenLogError, InputError
from rackward.events.message import Message
from rackward.events.subjects import decision_subject, is_decision
from rackward.events.times import format_time, parse_time
from rackward.files.export import UNCHECKED, ExportReader
from rackward.files.lines import STANDARD_STREAM
from rackward.operations.feedback import Progress
from rackward.operations.server import Server, Target

if TYPE_CHECKING:
    from rackward.runtime.nats.stream import Stream

_LATELY = 7 * 86_400.0
_READING_SECONDS = 2.0
_COMMITS_A_STEP = 2000
_SEQUENCE = re.compile(r"\s*[0-9]{1,19}\s*")


class FileSource:
    def __init__(self, path: Path) -> None:
        self.last: int | None = None  # the last sequence is not known beforehand
        self.now = time.time()
        self.is_pipe = path == STANDARD_STREAM or not os.path.isfile(path)  # it can be read only once
        self._reader = ExportReader(path)

    async def batches(self, follow: bool = False) -> AsyncGenerator[list[Entry], None]:
        # One at a time, so that what comes before a damaged line can still be used.
        for entry in self._reader:
            yield [entry]
            # A file never waits, so Ctrl-C would find no moment to cancel the task.
            await asyncio.sleep(0)
        if not self._reader.place.line:
            raise InputError(
                f"{self._reader.place.path} has no events: give a file that `rackward export` wrote."
            )

    @property
    def share_read(self) -> float:
        return self._reader.lines.share_read

    @property
    def caveat(self) -> str:
        return "" if self._reader.ended else UNCHECKED

    def locate(self, problem: object) -> str:
        """A problem with the latest entry, and where that entry is."""
        return f"{self._reader.place}: {problem}"


class StreamSource:
    def __init__(self, stream: "Stream", last: int, now: float) -> None:
        self.stream = stream
        self.last = last
        self.now = now  # when it was opened, in the log's time
        self.position = 0
        self._time = self._offset = 0.0

    async def batches(self, follow: bool = False) -> AsyncGenerator[list[Entry], None]:
        """Entries from where the last call ended. What cannot be read or skipped is `unread`."""
        async with aclosing(self.stream.read(self.position, follow)) as batches:
            async for batch in batches:
                yield [self._entry(message) for message in batch]

    def locate(self, problem: object) -> str:
        return str(problem)

    def move_to(self, seq: int, at: float, offset: float) -> None:
        """Goes on after `seq`, where the log had that time and offset."""
        self.position, self._time, self._offset = seq, at, offset

    async def skip_gap(self) -> range:
        """Moves on to the next message that is stored, and returns the sequences that are missing."""
        jetstream, wanted = self.stream.jetstream, self.position + 1
        found = await jetstream.retrying(
            lambda: jetstream.message(self.stream.name, seq=wanted, next_by_subj=">")
        )
        missing = range(wanted, found.seq if found else await self.stream.last_seq() + 1)
        self.position += len(missing)
        return missing

    async def holds(self, seq: int, commit_id: str) -> bool:
        if (message := await self.stream.get(seq)) is None:
            return False
        entry = _decode(message, 0, 0)
        return entry.commit.id == commit_id or commit_id.encode() in entry.raw

    def _entry(self, message: Message) -> Entry:
        entry = _decode(message, self._time, self._offset)
        self.position, self._time = entry.seq, entry.at
        self._offset = max(self._offset, entry.commit.offset)
        return entry


LogSource = FileSource | StreamSource


def log_name(path: Path | None) -> str:
    return "live log" if path is None else "standard input" if path == STANDARD_STREAM else path.name


@asynccontextmanager
async def open_log(path: Path | None, server: Server) -> AsyncIterator[LogSource]:
    """The export at `path`, or with none the server's stream."""
    if path is not None:
        yield FileSource(path)
    else:
        async with open_stream(server.find()) as source:
            yield source


@asynccontextmanager
async def open_stream(target: Target) -> AsyncIterator[StreamSource]:
    from rackward.runtime.log.client import opened

    async with opened(*target) as stream:
        last, server_time = await stream.head()
        jetstream, subject = stream.jetstream, decision_subject(stream.cluster)
        decided = await jetstream.retrying(lambda: jetstream.message(stream.name, last_by_subj=subject))
        # Under `--speed` the log's time is ahead of the server's, by as much as its latest commits say.
        latest = [_decode(message, 0, 0) for message in (decided, await stream.get(last)) if message]
        offset = max((entry.commit.offset for entry in latest), default=0.0)
        yield StreamSource(stream, last, (server_time or time.time()) + offset)


async def read_batches(source: LogSource, take: Callable[[list[Entry]], object], shown: Progress) -> None:
    """Hands `take` what is stored, until it returns true."""
    with shown:
        async with aclosing(source.batches()) as batches:
            async for batch in batches:
                if take(batch):
                    return
                shown.reached(batch[-1].seq)


async def read_between(stream: "Stream", after: int, last: int) -> list[Entry]:
    """A stretch of a server's log, read without what comes before it."""
    source, entries = StreamSource(stream, last, 0.0), list[Entry]()
    source.position = after

    def take(batch: list[Entry]) -> bool:
        entries.extend(entry for entry in batch if entry.seq <= last)
        return source.position >= last

    await read_batches(source, take, Progress("", last, ""))
    return entries


async def latest_entries(stream: "Stream", seq: int, now: float) -> tuple[list[Entry], float]:
    """The entries up to `seq`, and since when they are complete. Newest first, so a long log is cut."""
    entries: list[Entry] = []
    deadline, since = time.monotonic() + _READING_SECONDS, now
    while seq > 0 and since > now - _LATELY and (not entries or time.monotonic() < deadline):
        after = max(seq - _COMMITS_A_STEP, 0)
        entries[:0] = await read_between(stream, after, seq)
        # Without the log before it, only a decision tells how far `--speed` had moved the time.
        seq, since = after, next((entry.at for entry in entries if entry.decision or not after), since)
    return entries, max(since, now - _LATELY)


def _decode(message: Message, reached: float, offset: float) -> Entry:
    try:
        return decode(message, reached, offset)
    except BrokenLogError as error:
        at = max(reached, round(message.stamp + offset, 6))
        decision = is_decision(message.subject)
        return Entry(message.seq, at, decision, NO_COMMIT, str(error), message.data, unread=True)


class Moment(NamedTuple):
    """A sequence or a time, as `--at` and `--since` take it."""

    seq: int | None
    at: float

    def precedes(self, entry: Entry) -> bool:
        return self.at < entry.at if self.seq is None else self.seq < entry.seq

    def is_after(self, seq: int, at: float) -> bool:
        return self.at > at if self.seq is None else self.seq > seq


def parse_moment(flag: str, text: str | None, now: float) -> Moment | None:
    if text is None:
        return None
    if _SEQUENCE.fullmatch(text):
        return Moment(int(text.strip()), 0.0)
    try:
        at = parse_time(text, now)
        format_time(at)  # messages name it in UTC, where an offset can push it off the calendar
    except InputError as error:
        raise InputError(f"{flag}: {error} A whole number is a sequence.") from None
    except OverflowError:
        raise InputError(f"{flag} {text.strip()}: give a time within the years 1 to 9999, in UTC.") from None
    return Moment(None, at)
