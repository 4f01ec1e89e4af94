"""Turns each round's readings into facts, given the readings before and what the log has."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from rackward.adapters.signals.findings import GPU_MISSING, Reading
from rackward.adapters.signals.gpu_state import GAUGE_ONLY
from rackward.adapters.signals.ports.port import PORT_RULES
from rackward.events import facts as f
from rackward.state.cluster import Cluster
from rackward.state.records import Node


class NodeReadings:
    def __init__(self, source: str, silent_after: float, cluster: Cluster) -> None:
        self._source, self._silent_after, self._cluster = source, silent_after, cluster
        self._last: dict[str, Reading] = {}
        self._unread_since: dict[str, float] = {}

    def before(self, names: Sequence[str]) -> dict[str, Reading]:
        """What to compare each node's next reading with. It forgets other nodes."""
        self._last = {name: self._before(self._cluster.nodes[name]) for name in names}
        return dict(self._last)

    def facts(
        self, readings: Mapping[str, Reading], now: float, ports: Mapping[str, Reading]
    ) -> list[f.Fact]:
        self._unread_since = {
            name: self._unread_since.get(name, now) for name, reading in readings.items() if reading.unknown
        }
        # When most nodes cannot be read, the fault is the source's, and must not stop repairs in the fleet.
        nodes = self._cluster.nodes
        covered = {name for name in readings if name in nodes and self._source in nodes[name].checkers}
        if len(covered & self._unread_since.keys()) > max(len(covered) / 2, 1):
            self._unread_since = dict.fromkeys(self._unread_since, now)
        facts: list[f.Fact] = []
        for name, reading in readings.items():
            self._last[name] = reading
            if (node := nodes.get(name)) is not None:
                of_ports = ports.get(name, Reading())
                if name in ports and not of_ports.unknown:
                    facts += self._changes(node, of_ports.signals(name, self._source), of_ports=True)
                if reading.unknown:
                    facts += self._unread(node, reading, now)
                else:
                    facts += self._read(node, reading, of_ports)
        return facts

    def _before(self, node: Node) -> Reading:
        last, missing = self._last.get(node.name), node.signals.get(f"{self._source}:{GPU_MISSING}")
        if last is None:
            # Or a restart would take the GPUs that are left for all that the node ever had.
            return Reading(counters={"gpus": missing.expected_gpus} if missing else {})
        if missing is None and any(finding.rule == GPU_MISSING for finding in last.findings):
            return replace(last, counters=last.counters | {"gpus": 0})  # an operator has accepted the loss
        return last

    def _unread(self, node: Node, reading: Reading, now: float) -> Iterator[f.Fact]:
        if self._source in node.checkers and 0 < self._silent_after <= now - self._unread_since[node.name]:
            yield f.SignalRaised(node.name, f"{self._source}:silent", "silent", reading.unknown)

    def _read(self, node: Node, reading: Reading, ports: Reading) -> Iterator[f.Fact]:
        raised = reading.signals(node.name, self._source)
        yield from self._changes(node, raised, of_ports=False)
        sound = not ports.unknown and all(finding.severity in (None, "watch") for finding in ports.findings)
        if sound and not raised and all(finding.rule != GAUGE_ONLY for finding in reading.findings):
            yield f.NodeChecked(node.name, self._source)

    def _changes(self, node: Node, raised: Sequence[f.SignalRaised], *, of_ports: bool) -> Iterator[f.Fact]:
        """Ports and GPUs have their own exporters, so a reading of one ends no signal of the other."""
        yield from raised
        for name, signal in node.signals.items():
            ours = name.startswith(f"{self._source}:") and not signal.latched
            ours &= name.startswith(f"{self._source}:{PORT_RULES}") == of_ports
            if ours and all(name != fact.signal for fact in raised):
                yield f.SignalCleared(node.name, name)
