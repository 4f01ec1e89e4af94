"""What has been found and what is still to send, kept beside the log. It holds no URL."""

import zlib
from collections.abc import Collection, Iterator, Mapping

import msgspec
import structlog
from msgspec import Struct

from rackward.analysis.attention import Item
from rackward.analysis.attention_kinds import Kind
from rackward.runtime.nats.jetstream import NoStreamError
from rackward.runtime.nats.link import NoRespondersError
from rackward.runtime.nats.stream import Stream
from rackward.runtime.notify.message import Batch
from rackward.runtime.notify.watch import REMEMBERED

MAX_WAITING = 50  # of one kind for one endpoint. Further ones are only counted.
MAX_KNOWN = 40_000  # so that the outbox fits in one NATS message

logger = structlog.get_logger()


class Queue(Struct, omit_defaults=True):
    """Of one kind, for one endpoint."""

    sending: Batch | None = None
    waiting: list[str] = []
    more: int = 0

    @property
    def ids(self) -> Iterator[str]:
        yield from self.sending.ids if self.sending else ()
        yield from self.waiting

    @property
    def size(self) -> int:
        return len([*self.ids]) + self.more + (self.sending.more if self.sending else 0)

    def next_batch(self, allowed: int) -> Batch:
        """One alone, unless more are waiting than may be sent now."""
        if self.sending is None:
            count = 1 if self.size <= allowed and not self.more else len(self.waiting)
            self.sending = Batch(tuple(self.waiting[:count]), self.more)
            self.waiting, self.more = self.waiting[count:], 0
        return self.sending


class Outbox(Struct, omit_defaults=True):
    # All that needed a person up to this commit and time is known.
    seq: int
    commit_id: str
    time: float
    known: dict[str, int] = {}  # and when each was last seen
    items: dict[str, Item] = {}  # that some queue has
    queues: dict[str, dict[Kind, Queue]] = {}  # by endpoint

    def add(self, key: str, item: Item, at: float, wanted: Mapping[str, Collection[str]]) -> None:
        if key in self.known:
            return
        self.known[key] = int(at)
        for name in (name for name, kinds in wanted.items() if item.kind in kinds):
            queue = self.queues.setdefault(name, {}).setdefault(item.kind, Queue())
            if len(queue.waiting) < MAX_WAITING:
                queue.waiting.append(key)
                self.items[key] = item
            else:
                queue.more += 1

    def waiting_for(self, name: str) -> int:
        return sum(queue.size for queue in self.queues.get(name, {}).values())

    def forget(self, seen: Mapping[str, float]) -> None:
        """It remembers for longer than any process does, which could else bring up an old one as new."""
        known = {key: int(max(at, seen.get(key, at))) for key, at in self.known.items()}
        kept = sorted((at, key) for key, at in known.items() if at > self.time - 2 * REMEMBERED)
        self.known = {key: at for at, key in kept[-MAX_KNOWN:]}
        queued = {key for own in self.queues.values() for queue in own.values() for key in queue.ids}
        self.items = {key: item for key, item in self.items.items() if key in queued}


async def read_outbox(stream: Stream) -> tuple[Outbox | None, int]:
    """With the revision that the next write must name."""
    jetstream = stream.jetstream
    try:
        stored = await jetstream.retrying(lambda: jetstream.message(stream.bucket, last_by_subj=_key(stream)))
    except NoStreamError:
        return None, 0
    if stored is None:
        return None, 0
    try:
        return msgspec.msgpack.decode(zlib.decompress(stored.data), type=Outbox), stored.seq
    except (zlib.error, msgspec.DecodeError, RecursionError):
        logger.warning("the record of notifications is damaged, so those that waited are not sent")
        return None, stored.seq


async def write_outbox(stream: Stream, outbox: Outbox, revision: int) -> int:
    """Raises `ConflictError` if another process has written it since."""
    data = zlib.compress(msgspec.msgpack.encode(outbox), 1)

    async def attempt() -> int:
        try:
            return await stream.jetstream.append_after(_key(stream), data, revision)
        except NoRespondersError:
            await stream.create_bucket()
            return await stream.jetstream.append_after(_key(stream), data, revision)

    return await stream.jetstream.retrying(attempt)


def _key(stream: Stream) -> str:
    return f"$KV.{stream.name}.outbox"
