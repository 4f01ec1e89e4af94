"""`Log`: a process's copy of the cluster's state, which follows the stream and writes to it."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, aclosing

import msgspec
import structlog

from rackward.events.commit import FORMAT, Commit, Entry, Event, decode, encode, first_commit
from rackward.events.decisions import PolicySet
from rackward.events.facts import Fact
from rackward.events.message import Message
from rackward.events.reasons import because
from rackward.events.settings import Settings
from rackward.events.subjects import fact_subject
from rackward.runtime.log.clock import Clock
from rackward.runtime.log.garbage import no_collection
from rackward.runtime.log.snapshots import Snapshot, load_snapshot, save_snapshot
from rackward.runtime.log.tracing import Tracing
from rackward.runtime.nats.jetstream import ConflictError
from rackward.runtime.nats.stream import Stream
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold.entries import fold, fold_records
from rackward.state.index.upkeep import index
from rackward.state.snapshot import FOLD_VERSION, dump, restore_records

TOLERATED_SKEW = 5.0

logger = structlog.get_logger()


class Log:
    """Call `load`, then keep `follow` running for as long as anything writes or waits."""

    def __init__(self, stream: Stream, tracing: Tracing | None = None) -> None:
        self.stream = stream
        self.tracing = tracing or Tracing()
        # For metrics: what folds each commit, and who hears of a controller's write, its fate and its lag.
        self.apply: Callable[[Cluster, Entry], Changes] = fold
        self.on_decision: Callable[[str, bool, float], None] = lambda controller, won, lag: None
        # By endpoint, how many wait and how many tries have failed.
        self.notifications: Callable[[], Iterable[tuple[str, int, int]]] = tuple
        self.in_charge: Callable[[], bool] = lambda: True  # of the backend; `serving` knows
        self.cluster = Cluster()
        self.clock = Clock()
        self.snapshot_seq = 0
        self.unsaved = 0  # events since the snapshot that was loaded, or the last try to save one
        self.last_entry: Entry | None = None  # for listeners: the one that was just folded
        self._listeners: list[Callable[[Changes], None]] = []
        self._own: dict[str, set[str]] = {}  # by source in `wait_for_other_writer`: its commits on their way
        self._folded = asyncio.Event()
        self._skewed = False

    def now(self) -> float:
        return self.clock.now()

    async def wait(self, wakeup: asyncio.Event, until: float | None) -> None:
        await self.clock.wait(wakeup, until)

    def listen(self, listener: Callable[[Changes], None]) -> ExitStack:
        self._listeners.append(listener)
        listening = ExitStack()
        listening.callback(self._listeners.remove, listener)
        return listening

    async def load(
        self, progress: Callable[[int], None] = lambda seq: None, *, from_snapshot: bool = True
    ) -> None:
        """Starts from the snapshot, if that belongs to this log, and folds all that is stored.

        No listener hears of these commits.
        """
        snapshot = await load_snapshot(self.stream) if from_snapshot else None
        with no_collection():
            if snapshot is not None and snapshot.fold_version == FOLD_VERSION:
                await self._restore(snapshot)
            try:
                await self._read_the_rest(progress)
            except (LookupError, ValueError) as error:
                if not self.snapshot_seq:
                    raise
                _warn_of_snapshot(error)
                self.cluster, self.snapshot_seq = Cluster(), 0
                await self._read_the_rest(progress)

    async def follow(self) -> None:
        async with aclosing(self.stream.read(self.cluster.seq, follow=True)) as batches:
            async for batch in batches:
                for message in batch:
                    self._fold(message)
                self._folded.set()
                self._folded = asyncio.Event()

    async def catch_up(self) -> None:
        """Returns once all that was stored before the call is folded. So it waits while NATS is down."""
        last, server_time = await self.stream.head()
        if server_time:
            self.clock.set_server_time(server_time)
            self._warn_of_skew()
        await self.reach(last)

    async def reach(self, seq: int) -> None:
        while self.cluster.seq < seq:
            await self._folded.wait()

    async def report(self, source: str, facts: Sequence[Fact], by: str = "") -> int:
        """Writes facts, and returns once they are folded, with the sequence of their last commit."""
        seq = await self.append(source, facts, by)
        await self.reach(seq)
        return seq

    async def append(self, source: str, facts: Sequence[Fact], by: str = "") -> int:
        """Writes facts, in as many commits as their size needs. It needs no `load` and no `follow`."""
        seq, subject = 0, fact_subject(self.stream.cluster, source)
        while facts:
            commit = self._commit(first_commit((fact,) for fact in facts), by or source, "")
            if commit.by in self._own:
                self._own[commit.by].add(commit.id)
            seq = await self.stream.append_fact(subject, encode(commit), commit.id)
            facts = facts[len(commit.events) :]
        return seq

    async def wait_for_other_writer(self, source: str) -> None:
        """Returns once facts of `source` are folded that this process has not written since the call."""
        own = self._own[source] = set()
        heard = asyncio.Event()

        def check(_: Changes) -> None:
            assert self.last_entry
            commit = self.last_entry.commit
            if commit.id in own:
                own.remove(commit.id)
            elif commit.by == source:
                heard.set()

        try:
            with self.listen(check):
                await heard.wait()
        finally:
            del self._own[source]

    async def decide(self, by: str, events: Sequence[Event]) -> bool:
        """Writes decisions made on the state as it is now. False if they may have lost to another's.

        Either way the state has caught up afterwards, so deciding again is all that a retry needs.
        """
        ledger = self.cluster.ledger
        commit = self._commit(events, by, ledger.decision_id)
        try:
            seq = await self.stream.append_decision(encode(commit), commit.id, ledger.decision_seq)
        except ConflictError:
            await self.catch_up()
            return False
        await self.reach(seq)
        return True

    async def save(self) -> None:
        ledger = self.cluster.ledger
        snapshot = Snapshot(ledger.seq, ledger.commit_id, FOLD_VERSION, dump(self.cluster))
        self.unsaved = 0
        await save_snapshot(self.stream, snapshot)
        self.snapshot_seq = snapshot.seq

    def _warn_of_skew(self) -> None:
        lead, knew = self.clock.lead, self._skewed
        self._skewed = lead > TOLERATED_SKEW
        if self._skewed and not knew:
            logger.warning(
                "the log's time is ahead of the NATS leader's clock, and every timer waits for that to catch "
                "up; set the clocks of the NATS servers",
                seconds=round(lead),
            )

    def _commit(self, events: Sequence[Event], by: str, prev: str) -> Commit:
        commit = Commit(FORMAT, secrets.token_hex(8), events, prev, self.cluster.seq, self.clock.offset, by)
        return self.tracing.writing(commit)

    async def _restore(self, snapshot: Snapshot) -> None:
        # A store that lost its tail reuses sequence numbers, so the commit there must be the same one.
        message = await self.stream.get(snapshot.seq)
        if message is None or not snapshot.commit_id or decode(message, 0, 0).commit.id != snapshot.commit_id:
            return
        try:
            self.cluster = restore_records(snapshot.data)
        except msgspec.MsgspecError as error:
            _warn_of_snapshot(error)
            return
        self.snapshot_seq = snapshot.seq
        self.clock.observe(message.stamp, self.cluster.time, self.cluster.ledger.offset)

    async def _read_the_rest(self, progress: Callable[[int], None]) -> None:
        async with aclosing(self.stream.read(self.cluster.seq, follow=False)) as batches:
            async for batch in batches:
                self._rebuild(batch)
                progress(self.cluster.seq)
        index(self.cluster)

    def _rebuild(self, batch: Sequence[Message]) -> None:
        cluster, ledger, traced = self.cluster, self.cluster.ledger, self.tracing.folded
        for message in batch:
            entry = decode(message, ledger.time, ledger.offset)
            fold_records(cluster, entry)
            self.unsaved += len(entry.commit.events) or 1
            traced(cluster, entry, cluster.changes)
        self.last_entry = entry
        self.clock.observe(message.stamp, entry.at, ledger.offset)

    def _fold(self, message: Message) -> None:
        ledger = self.cluster.ledger
        entry = self.last_entry = decode(message, ledger.time, ledger.offset)
        changes = self.apply(self.cluster, entry)
        self.unsaved += len(entry.commit.events) or 1
        self.tracing.folded(self.cluster, entry, changes)
        self.clock.observe(message.stamp, entry.at, ledger.offset)
        for listener in self._listeners:
            listener(changes)


async def seed(log: Log, settings: Settings) -> None:
    """Gives an empty log its settings. Of several processes that start at once, one wins."""
    while log.cluster.ledger.settings is None:
        await log.decide("topology", [PolicySet(settings, cause="", reason=because("seeded"))])


async def until(log: Log, condition: Callable[[], object]) -> None:
    """Returns once `condition` holds after some commit."""
    while not condition():
        await log.reach(log.cluster.seq + 1)


def _warn_of_snapshot(error: Exception) -> None:
    logger.warning("the snapshot is damaged, so the state is rebuilt from the log", why=repr(error)[:200])
