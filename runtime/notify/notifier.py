"""Sends what needs a person to each endpoint, at least once.

Every process watches the log, and the one that holds the lease sends. A message is stored before it is sent,
and removed after, so a crash in between repeats it with the same id.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import structlog

from rackward.adapters.base.waiting import Backoff, wait_at_most
from rackward.analysis.attention_kinds import KINDS
from rackward.analysis.attention_since import UNDONE
from rackward.events.commit import decode
from rackward.events.errors import BrokenLogError, RackwardError
from rackward.runtime.log.follower import Log
from rackward.runtime.nats.jetstream import ConflictError
from rackward.runtime.nats.lease import hold_lease
from rackward.runtime.notify.endpoint import Endpoint
from rackward.runtime.notify.message import compose
from rackward.runtime.notify.outbox import MAX_KNOWN, Outbox, read_outbox, write_outbox
from rackward.runtime.notify.watch import REMEMBERED, Watch, found_between
from rackward.runtime.tasks import tasks

BURST, REFILL = 5, 60.0  # messages of one kind to one endpoint: so many at once, and then one a minute
FIRST_RETRY, LONGEST_RETRY = 1.0, 60.0
FLUSH_SECONDS = 10.0

_GATHER = 0.5  # for the rest of a storm
_SCAN_SECONDS = 5.0
_LAST_SAVE_SECONDS = 1.0

logger = structlog.get_logger()


class Notifier:
    def __init__(self, endpoints: Sequence[Endpoint] = (), console: str = "") -> None:
        self.endpoints, self.console = endpoints, console
        self._failures: Counter[str] = Counter()
        self._shift: _Shift | None = None

    @asynccontextmanager
    async def running(self, log: Log, *, alone: bool) -> AsyncIterator[None]:
        """Enter it before the controllers start, so that a first start misses nothing that they decide."""
        if not self.endpoints:
            yield
            return
        found = asyncio.Event()
        watch, fold = _LiveWatch(log, found), log.apply
        log.apply, log.notifications = partial(watch.apply, fold), self._figures

        async def work() -> None:
            while True:
                self._shift = _Shift(self, log, watch, found, self._failures)
                try:
                    await self._shift.run()
                except ConflictError:  # the last holder has written late, or an answer was lost
                    await asyncio.sleep(_GATHER)
                except RackwardError as error:
                    logger.warning("could not keep the record of notifications", why=str(error))
                    await asyncio.sleep(_SCAN_SECONDS)
                finally:
                    self._shift = None

        with suppress(RackwardError):  # another process was first, or `work` says what is wrong
            outbox, revision = await read_outbox(log.stream)
            if outbox is None:
                await write_outbox(log.stream, watch.first_outbox(), revision)
        async with tasks() as start:
            start(watch.scan_forever())
            start(work() if alone else hold_lease(log.stream, "notify", work))
            yield
            if self._shift and log.stream.jetstream.connection.is_up:
                with suppress(RackwardError):  # it only spares the next start some reading
                    await wait_at_most(_LAST_SAVE_SECONDS, self._shift.save())

    async def flush(self) -> None:
        """For a process that ends by itself: gives each endpoint that works some time to take the rest."""
        deadline = time.monotonic() + FLUSH_SECONDS
        while self.endpoints and time.monotonic() < deadline:
            if self._shift and self._shift.hurry():
                return
            await asyncio.sleep(0.05)

    def _figures(self) -> Iterator[tuple[str, int, int]]:
        for name in (endpoint.name for endpoint in self.endpoints):
            yield name, self._shift.waiting_for(name) if self._shift else 0, self._failures[name]


class _LiveWatch(Watch):
    def __init__(self, log: Log, found: asyncio.Event) -> None:
        super().__init__(log.stream.cluster, found.set)
        self._log = log
        self.since = log.cluster.seq  # it has all that came after this commit
        self.scan(log.cluster, log.now())
        self._first = Outbox(self.since, log.cluster.ledger.commit_id, self.scanned_at)
        self._history = list(self.fresh)

    def first_outbox(self) -> Outbox:
        """What was there when this process started counts as told."""
        first = self._first
        return Outbox(first.seq, first.commit_id, first.time, dict.fromkeys(self._history, int(first.time)))

    async def scan_forever(self) -> None:
        while True:
            await asyncio.sleep(_SCAN_SECONDS)
            self.scan(self._log.cluster, self._log.now())
            while len(self.fresh) > MAX_KNOWN:  # in a process that never gets the lease
                self.since = max(self.since, self.fresh.pop(next(iter(self.fresh))).seq)


class _Shift:
    """One process's time as the sender, from a reading of the outbox until a write of it fails."""

    def __init__(
        self, notifier: Notifier, log: Log, watch: _LiveWatch, found: asyncio.Event, failures: Counter[str]
    ) -> None:
        self._notifier, self._log, self._watch, self._found = notifier, log, watch, found
        self._failures, self._failing = failures, set[str]()
        self._wanted = {endpoint.name: endpoint.kinds for endpoint in notifier.endpoints}
        self._outbox, self._revision = watch.first_outbox(), -1
        self._has_past = self._hurried = False
        self._writing = asyncio.Lock()

    def waiting_for(self, name: str) -> int:
        return self._outbox.waiting_for(name)

    def hurry(self) -> bool:
        """Lifts the limit on the rate. Returns whether only endpoints that fail have anything left."""
        if not self._hurried:
            self._hurried = True
            self._watch.scan(self._log.cluster, self._log.now())
        left = any(self.waiting_for(name) for name in self._wanted.keys() - self._failing)
        return self._has_past and not (left or self._watch.fresh)

    async def run(self) -> None:
        stored, revision = await read_outbox(self._log.stream)
        await self._log.catch_up()
        outbox = self._outbox = stored or self._outbox
        self._revision, fresh = revision, self._watch.fresh
        for key in [key for key, found in fresh.items() if found.at < outbox.time - REMEMBERED]:
            del fresh[key]  # another process has told it, and may have forgotten it
        for name in outbox.queues.keys() - self._wanted.keys():
            if count := outbox.waiting_for(name):
                logger.warning("dropped the notifications of a removed endpoint", endpoint=name, count=count)
            del outbox.queues[name]
        async with tasks() as start:
            start(self._read_past())
            for endpoint in self._notifier.endpoints:
                start(self._send_forever(endpoint))
            while True:
                if fresh or outbox.seq != self._log.cluster.seq:
                    await self.save()
                await wait_at_most(_SCAN_SECONDS, self._found.wait())
                await asyncio.sleep(_GATHER)
                self._found.clear()

    async def save(self) -> None:
        """What the watch has found is its own until NATS has it."""
        async with self._writing:
            if self._revision < 0:
                return
            outbox, watch, ledger = self._outbox, self._watch, self._log.cluster.ledger
            taken = list(watch.fresh.items())
            for key, found in taken:
                outbox.add(key, found.item, found.at, self._wanted)
            if self._has_past:
                outbox.seq, outbox.commit_id, outbox.time = ledger.seq, ledger.commit_id, watch.scanned_at
            outbox.forget(watch.seen)
            self._revision = await write_outbox(self._log.stream, outbox, self._revision)
            for key, _ in taken:
                watch.fresh.pop(key, None)

    async def _read_past(self) -> None:
        """Finds what came, and may have gone, while no process was sending."""
        outbox, stream = self._outbox, self._log.stream
        if outbox.seq < self._watch.since:
            try:
                # After a restore, the commit there is another, and what follows it is history.
                last = await stream.get(outbox.seq)
                if last and decode(last, 0, 0).commit.id == outbox.commit_id:
                    for key, found in (await found_between(stream, outbox.seq, self._watch.since)).items():
                        outbox.add(key, found.item, max(found.at, outbox.time), self._wanted)
            except (BrokenLogError, LookupError, ValueError) as error:
                logger.warning("could not read what happened while nobody was notified", why=str(error))
        self._has_past = True
        await self.save()

    async def _send_forever(self, endpoint: Endpoint) -> None:
        name, backoff, kinds = endpoint.name, Backoff(FIRST_RETRY, LONGEST_RETRY), list(KINDS)
        spent = dict.fromkeys(KINDS, 0.0)  # when each kind's allowance is whole again
        while True:
            queues, now = self._outbox.queues.get(name, {}), time.monotonic()
            allowed = {
                kind: max(int(BURST - max(spent[kind] - now, 0.0) / REFILL), self._hurried)
                for kind in kinds
                if kind in queues and queues[kind].size
            }
            kind = next((kind for kind, count in allowed.items() if count), None)
            if kind is None:
                await asyncio.sleep(_GATHER / 2)
                continue
            batch = queues[kind].next_batch(allowed[kind])
            await self.save()  # which also fails if another process has taken over
            items = [self._outbox.items[key] for key in batch.ids]
            news = self._watch.news_of(self._log.cluster, self._log.now(), zip(batch.ids, items, strict=True))
            if not batch.more and all(each == UNDONE for each in news):
                queues[kind].sending = None
                await self.save()
                continue
            message = compose(batch, items, self._log.stream.cluster, self._notifier.console, news)
            if problem := (await endpoint.send(message)).problem:
                self._failures[name] += 1
                if name not in self._failing:
                    logger.warning("could not send a notification; trying again", endpoint=name, why=problem)
                self._failing.add(name)
                kinds.append(kinds.pop(kinds.index(kind)))  # it may be this message that is refused
                await asyncio.sleep(backoff.pause())
                continue
            logger.info("sent a notification", endpoint=name, kind=kind, id=batch.id)
            self._failing.discard(name)
            queues[kind].sending, spent[kind] = None, max(spent[kind], now) + REFILL
            backoff.reset()
            await self.save()
