"""Writes an export to a cluster that has no log, after checking both."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rackward.analysis.text import counted
from rackward.events.reasons import because
from rackward.events.subjects import DEFAULT_CLUSTER
from rackward.events.times import format_time
from rackward.files.backup import Backup, empty_backup
from rackward.operations.feedback import note, progress
from rackward.runtime.embedded.server import embedded_server, has_store, sync_store
from rackward.runtime.log.high_water import read_mark
from rackward.runtime.log.requests import who
from rackward.runtime.log.restore import Restore, check_vacant
from rackward.runtime.nats.connection import connect
from rackward.runtime.nats.jetstream import REPLY_TIMEOUT, JetStream
from rackward.runtime.nats.options import NatsOptions
from rackward.runtime.nats.stream import Stream
from rackward.runtime.nats.stream_setup import only_cluster

_PATIENCE = 30.0


async def restore_log(
    file: Path, place: NatsOptions | Path, cluster: str | None, until: int | None, dry_run: bool, reason: str
) -> str:
    """Says what it restored. `place` is a server, or the data folder of an `up`."""
    async with _stream_at(place, cluster, dry_run) as stream:
        await check_vacant(stream)
        link = await stream.jetstream.connection.link(REPLY_TIMEOUT)
        with empty_backup(link.max_payload) as backup:
            await _check(backup, file, until)
            last, at = backup.cluster.seq, format_time(backup.cluster.time)
            if (mark := await read_mark(stream)) and mark.seq > last + 1:
                note(f"The cluster had reached sequence {mark.seq}. What came after {last} is not restored.")
            await check_vacant(stream)  # a long export takes minutes to check
            with progress("Restoring", last) as shown:
                restore = Restore(stream, backup, shown.reached)
                if stored := await restore.stored():
                    note(f"An earlier restore has written {counted(stored, 'commit')} of these.")
                if not dry_run:
                    await restore.write(because("restored", who=who(), seq=last, at=at, note=reason))
                    await _sync(place)
                    await restore.open()
                    await _sync(place)
    what = f"{counted(backup.events, 'event')} in {counted(last, 'commit')}, up to {at}"
    where = f"cluster {stream.cluster}" + (f" in {place}" if isinstance(place, Path) else "")
    return (
        f"{where}: would restore {what}, and pause every pool." if dry_run else f"{where}: restored {what}."
    )


async def _sync(place: NatsOptions | Path) -> None:
    """A restore's own server does not sync each write, which would take most of the time."""
    if isinstance(place, Path):
        await asyncio.to_thread(sync_store, place)


async def _check(backup: Backup, file: Path, until: int | None) -> None:
    with progress("Checking the export", until) as shown:
        for seq in backup.read(file, until):
            if seq % 100 == 0:
                shown.reached(seq)
                await asyncio.sleep(0)  # for Ctrl-C, and the server's pings
    note(*backup.warnings)


@asynccontextmanager
async def _stream_at(place: NatsOptions | Path, cluster: str | None, dry_run: bool) -> AsyncIterator[Stream]:
    """The cluster's stream, which need not exist."""
    async with AsyncExitStack() as stack:
        if isinstance(place, Path):
            if dry_run and not has_store(place):  # it must not make the folder
                place = Path(stack.enter_context(TemporaryDirectory()))
            place = NatsOptions(url=await stack.enter_async_context(embedded_server(place, synced=False)))
        connection = await connect(place)
        stack.push_async_callback(connection.close)
        jetstream = JetStream(connection, _PATIENCE)
        cluster = cluster or await jetstream.retrying(lambda: only_cluster(jetstream)) or DEFAULT_CLUSTER
        yield Stream(jetstream, cluster, place.replicas)
