"""Judges nodes' network ports by node_exporter's InfiniBand series."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, field

from rackward.adapters.signals.dcgm import Sample
from rackward.adapters.signals.findings import Reading, unread
from rackward.adapters.signals.ports.counters import LIMITS
from rackward.adapters.signals.ports.history import DOWN, Expected, History, Trouble
from rackward.adapters.signals.ports.port import MAX_PORTS, PORT_RULES, Port, is_ignored, printable
from rackward.adapters.signals.rules import Rules
from rackward.state.records import Node

STATE, RATE = "node_infiniband_state_id", "node_infiniband_rate_bytes_per_second"
COUNTERS = {f"node_infiniband_{limit.series}": name for name, limit in LIMITS.items()}
BOOT_DRIFT = 30.0  # the kernel works its boot time out from the clock, which gets adjusted
_STATES = {1.0: "down", 2.0: "init", 3.0: "armed", 4.0: "active", 5.0: "active"}
_HAD = re.compile(r"\(\d+ of (\d{1,3}) ports are up")


class _Memory(Struct):
    history: History = field(default_factory=History)
    nics: int = 0  # that the log says it had, when this process first saw it
    booted_at: float | None = None
    logged: set[str] = set()  # the rules whose signals the log had at the last round
    found: set[str] = set()  # in the last round


class NodePorts:
    def __init__(self, source: str, rules: Rules, expected: Expected, ignored: Sequence[str]) -> None:
        self._source, self._rules, self._expected, self._ignored = source, rules, expected, ignored
        self._memories: dict[str, _Memory] = {}

    def logged(self, nodes: Iterable[Node]) -> dict[str, dict[str, str]]:
        """For each node, the details of this source's signals about its ports, by rule."""
        start = f"{self._source}:"
        return {
            node.name: {
                name.removeprefix(start): signal.detail
                for name, signal in node.signals.items()
                if name.startswith(start + PORT_RULES)
            }
            for node in nodes
        }

    def read(
        self,
        logged: Mapping[str, Mapping[str, str]],
        samples: Mapping[str, Sequence[Sample]],
        boots: Mapping[str, float],
        now: float,
    ) -> dict[str, Reading]:
        """A reading for each node of `logged` that has ports, or has had. It forgets other nodes."""
        self._memories = {
            name: self._memory(name, signals, now)
            for name, signals in logged.items()
            if name in self._memories or name in samples or signals
        }
        return {
            name: self._read(memory, samples.get(name, ()), boots.get(name), now)
            for name, memory in self._memories.items()
        }

    def _memory(self, name: str, signals: Mapping[str, str], now: float) -> _Memory:
        memory = self._memories.get(name)
        if memory is None:
            # Or a restart would take the ports that are left for all that the node ever had.
            had = _HAD.search(signals.get(DOWN, ""))
            troubles = [Trouble(rule, "", "it has yet to be stable", now) for rule in signals]
            memory = _Memory(History(troubles=troubles), int(had[1]) if had else 0)
        elif (memory.logged & memory.found) - signals.keys():  # an operator has cleared it
            memory = _Memory()
        memory.logged = set(signals)
        return memory

    def _read(self, memory: _Memory, samples: Sequence[Sample], boot: float | None, now: float) -> Reading:
        history = memory.history
        if boot is not None:
            if memory.booted_at is not None and abs(boot - memory.booted_at) > BOOT_DRIFT:
                history.rebooted()
            memory.booted_at = boot
        ports = _ports(samples, history)
        if not 0 < len(ports) <= MAX_PORTS:
            return unread("Prometheus has no fresh InfiniBand series for it, or too many")
        ports = [port for port in ports if not is_ignored(port.device, self._ignored)]
        expected = self._expected._replace(nics=max(self._expected.nics, memory.nics))
        uptime = math.inf if boot is None else now - boot
        findings = history.take(ports, self._rules, expected, now, uptime)
        memory.found = {finding.rule for finding in findings}
        if not findings and not history.missing:
            memory.nics = 0
        return Reading(findings, unknown="a device is missing" if history.in_doubt and not findings else "")


def _ports(samples: Sequence[Sample], history: History) -> list[Port]:
    """Counters that stand at 0 are not asked for, so one that is absent has not risen."""
    values: dict[tuple[str, int], dict[str, float]] = {}
    for sample in samples:
        device, number = printable(sample.labels.get("device", "")), sample.labels.get("port", "")
        if number.isdecimal() and len(number) <= 3 and math.isfinite(sample.value):
            values.setdefault((device, int(number)), {})[sample.name] = sample.value
    ports = []
    for (device, index), series in values.items():
        if STATE in series:
            last = history.counters.get(Port(device, index).key)
            counters = dict.fromkeys(LIMITS, 0) | (last.values if last else {})
            counters |= {COUNTERS[name]: int(value) for name, value in series.items() if name in COUNTERS}
            state, rate = _STATES.get(series[STATE], "unknown"), series.get(RATE, 0.0) * 8 / 1e9
            ports.append(Port(device, index, state, rate=rate, counters=counters))
    return ports
