"""The agent's loops: the kernel log, the GPUs, the network ports, IMEX and NATS. None waits for another."""

import asyncio
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import structlog

from rackward.adapters.base.waiting import Backoff, wait_at_most
from rackward.adapters.signals.findings import Finding, Reading, describe, signals_of
from rackward.adapters.signals.imex_service import read_live_imex
from rackward.adapters.signals.kernel import KernelReader
from rackward.adapters.signals.local import Reader, boot, read_machine
from rackward.adapters.signals.ports.port import excused
from rackward.adapters.signals.rules import Rules
from rackward.events.errors import InputError, RackwardError
from rackward.node.agent.kernel_log import Follower
from rackward.node.agent.outbox import Outbox
from rackward.node.agent.ports import PortDuties, PortWatch
from rackward.node.agent.readings import Readings
from rackward.node.agent.state_file import Store, opened
from rackward.node.agent.uplink import Uplink, connected
from rackward.runtime.log.client import FindServer
from rackward.runtime.loops.heartbeats import AGENT, Heartbeat
from rackward.runtime.tasks import tasks

_POLL = 0.1
_SAVE_EVERY = 1.0
_FIRST_PORTS = 2.0  # how long the kernel log waits to learn which adapters are for management
_BEAT_EVERY = 10.0
_NOTES_EVERY, _MAX_NOTES = 3600.0, 100
_FIRST_REDIAL, _LONGEST_REDIAL = 0.5, 10.0  # far below the time after which an agent counts as silent

logger = structlog.get_logger()


@dataclass(frozen=True)
class Duties:
    node: str
    kernel_log: Path
    state_dir: Path
    rules: Rules
    reader: Reader | None
    interval: float
    timeout: float
    ports: PortDuties


async def run_agent(duties: Duties, find_server: FindServer) -> None:
    with opened(duties.state_dir, duties.node) as store:
        boot_id, uptime = boot()
        state = store.state
        state.cursor.new_boot |= state.boot != boot_id
        outbox = Outbox(state, boot_id, uptime, time.monotonic())
        agent = _Agent(duties, store, outbox)
        ports = PortWatch(duties.ports, state, duties.state_dir, uptime)
        await agent.read_ports(ports, min(duties.timeout, _FIRST_PORTS))
        with closing(Follower(duties.kernel_log, state.cursor, time.time() - uptime)) as follower:
            agent.begin(follower)
            async with tasks() as start:
                start(agent.follow(follower))
                start(agent.save())
                start(agent.watch_ports(ports))
                if duties.reader is not None:
                    start(agent.read_imex())
                    start(agent.read_gpus(duties.reader))
                await agent.report(find_server)


class _Agent:
    def __init__(self, duties: Duties, store: Store, outbox: Outbox) -> None:
        self._duties, self._store, self._outbox = duties, store, outbox
        self._readings = Readings(store.state, outbox, duties.reader or "auto", ("ports", "imex"))
        self._changed = asyncio.Event()
        self._warnings: dict[str, str] = {}
        self._kernel = KernelReader(duties.rules)
        self._noted: set[str] = set()
        self._noted_since = time.monotonic()

    def begin(self, follower: Follower) -> None:
        path = self._duties.kernel_log
        try:
            self._take_lines(follower.read())
        except OSError as error:
            raise InputError(
                f"cannot read {path}: {error.strerror}. Run as root, or give another file as --kernel-log."
            ) from None
        if not follower.is_open:
            logger.warning("waiting for the kernel log to appear", file=str(path))

    async def follow(self, follower: Follower) -> None:
        while True:
            try:
                lines = follower.read()
            except OSError as error:
                self._warn_once("cannot read the kernel log", str(error))
                follower.close()
                lines = []
            self._take_lines(lines)
            await asyncio.sleep(0 if lines else _POLL)

    def _take_lines(self, lines: list[str]) -> None:
        if time.monotonic() >= self._noted_since + _NOTES_EVERY:
            self._noted, self._noted_since = set(), time.monotonic()
            self._kernel.forget_quotes()
        # Alike lines count once, but one rule can give findings of several severities.
        cards = self._store.state.ports.management
        findings = (excused(finding, cards) for line in lines for finding in self._kernel.read(line))
        for finding in dict.fromkeys(findings):
            if finding.severity is None:
                self._note(finding)
            for signal in signals_of(self._duties.node, AGENT, [finding]):
                self._outbox.happened(signal, time.monotonic())
                self._changed.set()

    def _note(self, finding: Finding, event: str = "noted in the kernel log") -> None:
        """What is no signal goes to the agent's own log, each kind once an hour."""
        if finding.what not in self._noted and len(self._noted) < _MAX_NOTES:
            self._noted.add(finding.what)
            logger.info(event, rule=finding.rule, what=describe([finding]))

    async def read_gpus(self, reader: Reader) -> None:
        duties = self._duties
        while True:
            began, before = time.monotonic(), Reading(counters=self._store.state.counters)
            reading = await read_machine(duties.rules, before, timeout=duties.timeout, reader=reader)
            self._warn_once("cannot read the GPUs", reading.unknown)
            self._readings.take(reading, began)
            self._changed.set()
            await asyncio.sleep(duties.interval)

    async def watch_ports(self, ports: PortWatch) -> None:
        while True:
            await asyncio.sleep(self._duties.interval)
            await self.read_ports(ports, self._duties.timeout)

    async def read_ports(self, ports: PortWatch, timeout: float) -> None:
        began, reading = time.monotonic(), await ports.read(self._duties.rules, timeout)
        self._warn_once("cannot read the network ports", reading.unknown)
        self._readings.take_ports(reading, began, expected=ports.expects_ports)
        self._changed.set()

    async def read_imex(self) -> None:
        duties = self._duties
        while True:
            began, before = time.monotonic(), Reading(counters=self._store.state.imex)
            reading = await read_live_imex(duties.rules, before, timeout=duties.timeout)
            for finding in reading.findings:
                if finding.severity is None:
                    self._note(finding, "noted of IMEX")
            self._readings.take_imex(reading, began)
            self._changed.set()
            await asyncio.sleep(duties.interval)

    async def save(self) -> None:
        while True:
            self._store.save()
            await asyncio.sleep(_SAVE_EVERY)

    async def report(self, find_server: FindServer) -> None:
        backoff = Backoff(_FIRST_REDIAL, _LONGEST_REDIAL, jitter=True)
        while True:
            began = time.monotonic()
            try:
                async with connected(*find_server(), self._duties.node) as uplink:
                    await self._send(uplink)
            except RackwardError as error:
                self._warn_once("cannot report, and will try again", " ".join(str(error).splitlines()))
            if time.monotonic() - began > _LONGEST_REDIAL:
                backoff.reset()
            await asyncio.sleep(backoff.pause())

    async def _send(self, uplink: Uplink) -> None:
        next_beat = 0.0
        while True:
            self._changed.clear()
            if parcel := self._outbox.parcel(time.monotonic()):
                self._store.save()  # with its id, or a restart would send it as another
                await uplink.deliver(parcel)
                self._outbox.delivered()
            if not next_beat:
                self._warnings.pop("cannot report, and will try again", None)
                logger.info("reporting", node=self._duties.node, cluster=uplink.cluster)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + min(self._duties.interval, _BEAT_EVERY)
                await uplink.beat(self._heartbeat())
            await wait_at_most(min(1.0, next_beat - time.monotonic()), self._changed.wait())

    def _heartbeat(self) -> Heartbeat:
        duties, began = self._duties, self._readings.clean_at
        age = None if began is None or self._outbox.holds_back else time.monotonic() - began
        fresh = age is not None and age <= duties.interval + 2 * duties.timeout
        return Heartbeat(duties.node, age if fresh else None, tuple(self._store.state.raised))

    def _warn_once(self, what: str, why: str) -> None:
        if why and why != self._warnings.get(what):
            logger.warning(what, why=why)
        self._warnings[what] = why
