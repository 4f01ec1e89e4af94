"""Finds each new thing that needs a person, commit by commit: as the log grows, or in a part of its past."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from typing import NamedTuple

import msgspec
import structlog

from rackward.analysis.attention import Finding, Item, failed_remedies, findings
from rackward.analysis.attention_since import since_then
from rackward.events.commit import Entry, decode
from rackward.runtime.log.snapshots import list_old_snapshots, load_snapshot, time_in_log
from rackward.runtime.nats.stream import Stream
from rackward.runtime.notify.message import digest, fit_to_send
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold.entries import fold
from rackward.state.snapshot import FOLD_VERSION, restore

REMEMBERED = 86_400.0  # after it was last seen

_SCAN_EVERY = 60.0  # by the log's clock, for what only time brings about
_TURN = 0.002  # of reading the past, after which a repair goes first

logger = structlog.get_logger()


class Found(NamedTuple):
    seq: int
    at: float
    item: Item


class Watch:
    def __init__(self, cluster_name: str, on_found: Callable[[], None] = lambda: None) -> None:
        self.fresh: dict[str, Found] = {}  # by the id that is sent, until the outbox has them
        self.seen: dict[str, float] = {}  # and when last
        self.scanned_at = -math.inf
        self._listed: set[str] = set()  # at the last scan
        self._name, self._on_found, self._failed = cluster_name, on_found, False

    def apply(self, fold: Callable[[Cluster, Entry], Changes], cluster: Cluster, entry: Entry) -> Changes:
        if entry.at >= self.scanned_at + _SCAN_EVERY:  # the commit may end what has come due since the last
            self.scan(cluster, entry.at)
        changes = fold(cluster, entry)
        if not changes.routine:
            self._look(cluster, cluster.time, failed_remedies(cluster, entry.commit.events))
            self._look(cluster, cluster.time, findings(cluster, cluster.time, changes))
        return changes

    def scan(self, cluster: Cluster, now: float) -> None:
        now = self.scanned_at = max(now, cluster.time, self.scanned_at)
        self._listed = self._look(cluster, now, findings(cluster, now))
        self.seen = {key: at for key, at in self.seen.items() if at > now - REMEMBERED}

    def news_of(self, cluster: Cluster, now: float, items: Iterable[tuple[str, Item]]) -> list[str]:
        """What has become of each, as of this moment."""
        self.scan(cluster, now)
        return ["" if key in self._listed else since_then(cluster, item) for key, item in items]

    def _look(self, cluster: Cluster, now: float, found: Iterable[Finding]) -> set[str]:
        keys = set()
        try:
            for finding in found:
                keys.add(key := digest(self._name, finding.id))
                is_new, self.seen[key] = key not in self.seen, max(now, self.scanned_at)
                if is_new:
                    self.fresh[key] = Found(cluster.seq, now, fit_to_send(finding.item()))
                    self._on_found()
        except Exception:  # this runs inside the fold, and a fault in a sentence must stop no repair
            if not self._failed:
                logger.exception("could not tell what needs a person, so a notification may be missing")
            self._failed = True
        return keys


async def found_between(stream: Stream, after: int, last: int) -> dict[str, Found]:
    """What needed a person at some time from the commit `after` to the commit `last`."""
    cluster, watch, turn = await _state_before(stream, after), Watch(stream.cluster), time.monotonic()
    async with aclosing(stream.read(cluster.seq, follow=False)) as batches:
        async for batch in batches:
            for message in batch:
                if message.seq > last:
                    return watch.fresh
                entry = decode(message, cluster.time, cluster.ledger.offset)
                if entry.seq > after:
                    watch.apply(fold, cluster, entry)
                else:
                    fold(cluster, entry)
                if time.monotonic() - turn > _TURN:
                    await asyncio.sleep(_TURN)
                    turn = time.monotonic()
    return watch.fresh


async def _state_before(stream: Stream, seq: int) -> Cluster:
    older = [each.name for each in await list_old_snapshots(stream, FOLD_VERSION) if each.seq <= seq]
    for name in (None, *older):
        taken = await (load_snapshot(stream) if name is None else load_snapshot(stream, name))
        usable = taken and taken.seq <= seq and taken.fold_version == FOLD_VERSION
        if taken and usable and await time_in_log(stream, taken) is not None:
            with suppress(msgspec.MsgspecError, LookupError):
                return restore(taken.data)
    return Cluster()
