"""The documents of a log that is still being read, and the wait for its next change.

However many pages are open, each answer is made once in a round, and a round follows each change.
"""

import asyncio
import gzip
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from rackward.analysis.text import plain
from rackward.console.aim import Aim
from rackward.console.library import Library
from rackward.console.survey import Survey
from rackward.events.commit import Entry
from rackward.state.cluster import Cluster
from rackward.state.index.upkeep import index

MAX_WAIT = 20.0  # seconds, which proxies allow an answer

_UNSETTLED_WAIT = 2.0  # while the log is being read or out of reach, so that a page soon learns of the end
_ROUND_SECONDS = 0.2
_READING_ROUND_SECONDS = 1.0
_KEPT_SECONDS = 1.0  # of an answer, since the time in it passes
_KEPT_ANSWERS = 64


class Body:
    def __init__(self, plain: bytes) -> None:
        self.plain = plain

    @cached_property
    def packed(self) -> bytes:
        return gzip.compress(self.plain, 4, mtime=0)


class Feed:
    """A server's log comes through the methods of `Fold`, and an export through those named for it."""

    def __init__(self, source: str, *, live: bool) -> None:
        self._source, self._live = plain(source), live
        self.aim = Aim()
        self._damage = self._unreachable = ""
        self._share: float | None = 0.0  # of the log that has been read, until all has
        self._last = 0  # where the server's log ended when it was opened
        self._ahead = 0.0  # the log's time, less the monotonic clock
        self._lost_at = 0.0
        self._changed, self._round = asyncio.Event(), asyncio.Event()
        self._answers: dict[str | int, tuple[float, Body]] = {}
        self._spent = 0.0  # on answers, in this round
        self.begin()

    def begin(self) -> None:
        self._cluster, self._survey, self._damage = Cluster(), Survey(), ""
        index(self._cluster)
        self._library = self._new_library()
        self._answers.clear()
        self._changed.set()

    def reached(self, last: int, now: float) -> None:
        self._last, self._ahead, self._unreachable = last, now - time.monotonic(), ""
        self._advance()

    def take(self, entry: Entry) -> None:
        self._survey.apply(self._cluster, entry)
        self._ahead = max(self._ahead, entry.at - time.monotonic())  # under `--speed` the time jumps
        self._damage = ""
        self._advance()

    def damaged(self, why: str) -> None:
        if plain(why) != self._damage:
            self._damage = plain(why)
            self._changed.set()

    def lost(self, why: str) -> None:
        if (why := plain(why.replace("\n", " "))) != self._unreachable:
            self._lost_at, self._unreachable = self._now(), why
            self._changed.set()

    def take_from_export(self, cluster: Cluster, entry: Entry, share: float) -> None:
        if cluster is not self._cluster:
            self._cluster = cluster
            self._library = self._new_library()
        self._survey.apply(cluster, entry)
        self._share = share
        self._changed.set()

    def end_export(self, damage: str) -> None:
        self._share, self._damage = None, plain(damage)
        self._changed.set()

    async def publish(self) -> None:
        """Starts a round after each change. Answers get at most half of the time, and the fold the rest."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            self._answers.clear()
            self._spent, ended, self._round = 0.0, self._round, asyncio.Event()
            ended.set()
            await asyncio.sleep(_ROUND_SECONDS if self._reading is None else _READING_ROUND_SECONDS)
            await asyncio.sleep(self._spent)

    def get(self, path: str) -> Body | None:
        """Never older than an answer given before, or a page would miss the changes between the two."""
        return self._once(f"{self._cluster.seq} {path}", lambda now: self._library.get(path, now))

    async def changes(self, after: int) -> Body:
        survey, seq = self._survey, self._cluster.seq
        unsettled = self._reading is not None or self._unreachable
        # A page that is behind waits too while changes keep coming, so that all pages ask the same next.
        if after == seq or self._reading is not None or (after < seq and self._changed.is_set()):
            with suppress(TimeoutError):
                async with asyncio.timeout(_UNSETTLED_WAIT if unsettled else MAX_WAIT):
                    await self._round.wait()
        if survey is not self._survey:  # another log, which may begin as the last one did
            after = sys.maxsize
        body = self._once(after, lambda now: self._library.changes(after, now))
        assert body
        return body

    @property
    def _reading(self) -> float | None:
        return None if self._damage else self._share

    def _advance(self) -> None:
        self._share = self._cluster.seq / self._last if self._cluster.seq < self._last else None
        self._changed.set()

    def _now(self) -> float:
        """What is not known is not counted: the time stands at the last of the log that could be read."""
        if not self._live or self._damage or self._reading is not None:
            return self._cluster.time
        return max(self._cluster.time, self._lost_at if self._unreachable else time.monotonic() + self._ahead)

    def _new_library(self) -> Library:
        return Library(self._survey, self._cluster, self._source, live=self._live)

    def _once(self, key: str | int, make: Callable[[float], bytes | None]) -> Body | None:
        began = time.monotonic()
        made_at, body = self._answers.get(key, (0.0, None))
        if body and began - made_at < _KEPT_SECONDS:
            return body
        library = self._library
        library.aim = self.aim
        library.damage, library.reading, library.unreachable = self._damage, self._reading, self._unreachable
        document = make(self._now())
        self._spent += time.monotonic() - began
        if document is None:
            return None
        if len(self._answers) >= _KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]
        self._answers[key] = (time.monotonic(), body := Body(document))
        return body
