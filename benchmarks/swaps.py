"""Faults on a site, and the time from each in the log to its swap in the log."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from statistics import median
from typing import NamedTuple

import nats
from nats.aio.msg import Msg

from benchmarks.figures import percentile
from benchmarks.lab import LabError
from benchmarks.site import Site, submissions
from rackward.events.decisions import NodeSwapped
from rackward.events.facts import SignalCleared, SignalRaised
from rackward.events.jobs import JobSpec

SLICE = 16
JOB_RACKS = 8
PAUSE = 0.025  # between two writes, so that each finds the processes idle
_SIGNAL = "bench:xid"


class Delay(NamedTuple):
    at: float
    seconds: float


class Spread(NamedTuple):
    median: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Spread":
        return cls(median(seconds), percentile(seconds, 99))

    def __str__(self) -> str:
        return f"{1000 * self.median:.2f} ms (p99 {1000 * self.p99:.1f})"


async def fill(site: Site, racks: int) -> None:
    """Runs a 16-node slice in that many racks."""
    nodes = JOB_RACKS * SLICE
    specs = (JobSpec(name=f"train-{n}", nodes=nodes, slice=SLICE) for n in range(racks // JOB_RACKS))
    await site.send(*submissions(specs))
    await site.settle()


async def swap_round(
    site: Site, rank: int, count: int, around: Callable[[Awaitable[int]], Awaitable[object]]
) -> list[Delay]:
    """Fails that rank of `count` slices, one by one and whether or not the last has been swapped yet.

    `around` awaits the write of each fault, with whatever goes before and after it.
    """
    jobs = [job for job in site.log.cluster.jobs.values() if job.name.startswith("train-")]
    victims = [name for job in jobs for name in job.nodes[rank::SLICE] if name][:count]
    site.forget()
    for name in victims:
        await around(site.send(SignalRaised(name, _SIGNAL, "fatal")))
    await site.settle(lambda: all(site.log.cluster.nodes[name].health == "failed" for name in victims))
    failed = {fault.node: at for at, fault in site.events(SignalRaised)}
    swapped = {swap.old: at for at, swap in site.events(NodeSwapped)}
    if swapped.keys() != set(victims):
        raise LabError(f"{len(victims)} faults led to {len(swapped)} swaps")
    await site.send(*(SignalCleared(name, _SIGNAL) for name in victims))
    await site.settle(lambda: all(site.log.cluster.nodes[name].health == "healthy" for name in victims))
    return [Delay(failed[name], swapped[name] - failed[name]) for name in victims]


async def paced(write: Awaitable[object]) -> None:
    await write
    await asyncio.sleep(PAUSE)


@asynccontextmanager
async def bare_writer(url: str) -> AsyncIterator[Callable[[], Awaitable[float]]]:
    """Times one write of a fault's size until its delivery, with nats-py alone and a stream of its own."""
    async with await nats.connect(url) as client:
        jetstream, delivered = client.jetstream(), asyncio.Queue[float]()

        async def receive(_: Msg) -> None:
            delivered.put_nowait(time.perf_counter())

        async def write() -> float:
            began = time.perf_counter()
            await jetstream.publish("bare", b"x" * 150)
            return await delivered.get() - began

        await jetstream.add_stream(name="bare", subjects=["bare"])
        await jetstream.subscribe("bare", cb=receive, ordered_consumer=True)
        yield write
