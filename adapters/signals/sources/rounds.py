"""What the sources that poll have in common: their options, and their rounds."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from rackward.adapters.base.checkup import Check
from rackward.adapters.base.protocol import Runtime
from rackward.adapters.registry import SourceOptions
from rackward.adapters.signals.findings import Reading, unread
from rackward.adapters.signals.rules import Rules, load_rules
from rackward.adapters.signals.sources.node_readings import NodeReadings
from rackward.events.errors import InputError, RackwardError, UnreachableError, shown
from rackward.events.facts import Fact
from rackward.events.jobs import Seconds
from rackward.events.settings import about
from rackward.files.hostlist import expand

_SHORTEST = 0.1


class PollOptions(SourceOptions, frozen=True, kw_only=True):
    url: Annotated[str, about("The part before `/api/v1`. No redirect is followed and no proxy is used.")]
    nodes: Annotated[str, about("A host list of the nodes to read, by default the whole fleet.")] = ""
    interval: Annotated[Seconds, about("From the start of one round to the next.")] = 15.0
    timeout: Annotated[Seconds, about("The time limit of each request.")] = 10.0
    silent_after: Annotated[Seconds, about("How long a node may be unreadable. `0` is for ever.")] = 60.0
    rules: Annotated[str, about("A file that overrides the rule table.")] = ""
    token_file: Annotated[str, about("A file with a bearer token, read again for each round.")] = ""
    ca_file: Annotated[str, about("The certificates to trust, by default the system's.")] = ""

    def __post_init__(self) -> None:
        if min(self.interval, self.timeout) < _SHORTEST:
            raise ValueError(f"interval and timeout must be at least {_SHORTEST} s.")
        try:
            expand(self.nodes)
        except InputError as error:
            raise ValueError(f"nodes: {error}") from None


def rules_of(options: PollOptions) -> Rules:
    return load_rules(Path(options.rules) if options.rules else None)


def series_checks(name: str, lacks: Mapping[str, Sequence[str]]) -> list[Check]:
    """`lacks` has, for each host that was tried, the series that its exporter does not serve."""
    if not (hosts := sorted(host for host, series in lacks.items() if series)):
        return []
    series = dict.fromkeys(each for host in hosts for each in lacks[host])
    where = shown(hosts[0]) + (f" and {len(hosts) - 1:,} more" if len(hosts) > 1 else "")
    found = f"some faults cannot be seen on {where}, for lack of {', '.join(series)}."
    remedy = "Add them to dcgm-exporter's counters file; docs/install/sources.md has the lines."
    return [Check(f"{name} series", "warning", found, remedy)]


class Round(NamedTuple):
    readings: Mapping[str, Reading]  # one for each node that was asked for
    facts: Sequence[Fact] = ()  # those that come first
    ports: Mapping[str, Reading] = {}  # for the nodes that have network ports


# It takes the nodes to read, each with the reading to compare with.
ReadRound = Callable[[Mapping[str, Reading]], Awaitable[Round]]


class Poller:
    """A round's facts are one batch, so that the breaker sees a fleet-wide fault before any repair does."""

    def __init__(self, options: PollOptions, runtime: Runtime, read: ReadRound) -> None:
        self._options, self._runtime, self._read = options, runtime, read
        self._only = set(expand(options.nodes))
        self._readings = NodeReadings(options.name, options.silent_after, runtime.cluster)

    async def watch(self) -> AsyncGenerator[Sequence[Fact], None]:
        runtime, wakeup = self._runtime, asyncio.Event()
        while True:
            began = runtime.now()
            if not (fleet := [node.name for node in runtime.cluster.nodes.values() if node.listed_rack]):
                await runtime.wait(wakeup, began + min(self._options.interval, 1.0))
                continue
            before = self._readings.before([name for name in fleet if not self._only or name in self._only])
            if not before:
                raise InputError("`nodes` names no node of the fleet")
            try:
                readings, facts, ports = await self._read(before)
            except RackwardError as error:
                readings = {name: unread(str(error), last) for name, last in before.items()}
                facts, ports = (), {}
            yield [*facts, *self._readings.facts(readings, began, ports)]
            # A wrong URL or label would otherwise go unnoticed, as a node that was never read is not silent.
            if all(reading.unknown for reading in readings.values()):
                first = next(iter(before))
                raise UnreachableError(f"no node can be read; for {first}, {readings[first].unknown}")
            await runtime.wait(wakeup, began + self._options.interval)
