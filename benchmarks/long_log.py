"""A log of simulated weeks on 5,000 nodes, in a store that a real nats-server can open."""

import asyncio
from contextlib import suppress
from math import ceil
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec
import nats
from msgspec.structs import replace

from benchmarks.loopback import free_ports
from benchmarks.parts.speed import repeated
from benchmarks.scenarios import Options, scenarios
from rackward.events.commit import Entry, encode
from rackward.events.errors import UnreachableError
from rackward.events.subjects import decision_subject, fact_subject
from rackward.runtime.embedded.server_binary import find_server
from rackward.runtime.nats.options import NatsOptions
from rackward.runtime.nats.stream import Stream
from rackward.sim.simulation import Scenario, simulate

# Simulating a million events takes ten minutes, so they are kept.
CACHE = Path(__file__).resolve().parents[1] / "build" / "bench"
_EVENTS_A_WEEK = 80_000  # at least
_WINDOW = 2000


class Stored(NamedTuple):
    subject: str
    data: bytes


class _EnoughError(Exception):
    pass


def long_log(events: int, data: Path) -> list[Stored]:
    label, week = next(scenarios("week-5000", Options(data)))
    return _simulated(f"{label} {events}", repeated(week, ceil(events / _EVENTS_A_WEEK)), events)


def week_log(options: Options) -> list[Stored]:
    label, week = next(scenarios("week-5000", options))
    return _simulated(f"{label} week {options.length:g}", week, None)


def _simulated(label: str, scenario: Scenario, events: int | None) -> list[Stored]:
    cached = CACHE / f"{label.replace(', ', '-').replace(' ', '-')}.msgpack"
    if cached.exists():
        return msgspec.msgpack.decode(cached.read_bytes(), type=list[Stored])
    random, log, count, prev = Random(0), list[Stored](), 0, ""

    def record(entry: Entry) -> None:
        """As a live process writes it: with a random id, and with its time as an offset."""
        nonlocal count, prev
        commit = replace(entry.commit, id=random.randbytes(8).hex(), offset=entry.at)
        if entry.decision:
            commit, prev = replace(commit, prev=prev), commit.id
        subject = decision_subject("default") if entry.decision else fact_subject("default", commit.by)
        log.append(Stored(subject, encode(commit)))
        count += len(commit.events)
        if events and count >= events:
            raise _EnoughError

    with suppress(_EnoughError):
        simulate(scenario, on_entry=record)
    assert count >= (events or 1)
    CACHE.mkdir(parents=True, exist_ok=True)
    cached.write_bytes(msgspec.msgpack.encode(log))
    return log


async def store(log: list[Stored], data_dir: Path) -> None:
    """Through a server that does not sync each write, which would take minutes."""
    port = free_ports()
    url, flags = f"nats://127.0.0.1:{port}", ("-a", "127.0.0.1", "-p", str(port), "-js", "-sd")
    server = await asyncio.create_subprocess_exec(
        find_server(), *flags, data_dir / "nats", stderr=asyncio.subprocess.DEVNULL
    )
    try:
        await (await _opened(url)).close()
        async with await nats.connect(url) as client:
            for number, (subject, data) in enumerate(log, 1):
                if number % _WINDOW and number < len(log):
                    await client.publish(subject, data)
                else:
                    assert (await client.jetstream().publish(subject, data, timeout=60)).seq == number
    finally:
        server.terminate()
        await server.wait()


async def _opened(url: str) -> Stream:
    async with asyncio.timeout(60):
        while True:
            with suppress(UnreachableError):
                return await Stream.open(NatsOptions(url=url), "default", create=True)
            await asyncio.sleep(0.1)
