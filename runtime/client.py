"""A command's short-lived view of a cluster that something else runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rackward.runtime.log import Log
from rackward.runtime.nats_options import NatsOptions
from rackward.runtime.stream import Stream
from rackward.runtime.tasks import tasks


@asynccontextmanager
async def opened(options: NatsOptions, cluster: str | None) -> AsyncIterator[Stream]:
    """The stream of `cluster`, or with None the server's only one. It is never created."""
    stream = await Stream.open(options, cluster, create=False)
    try:
        yield stream
    finally:
        await stream.close()


@asynccontextmanager
async def following(options: NatsOptions, cluster: str | None) -> AsyncIterator[Log]:
    """A loaded log that keeps up with the stream, and whose clock is the server's."""
    async with opened(options, cluster) as stream, tasks() as start:
        log = Log(stream)
        await log.load()
        start(log.follow())
        await log.catch_up()
        yield log
