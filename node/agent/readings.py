"""Turns each reading of the GPUs, the network ports and IMEX into signals for the outbox."""

import shutil
import time
from collections.abc import Sequence
from typing import Literal

from rackward.adapters.signals.findings import Reading
from rackward.adapters.signals.local import Reader
from rackward.adapters.signals.ports.port import PORT_RULES
from rackward.events.facts import SignalRaised
from rackward.node.agent.outbox import Outbox
from rackward.node.agent.state_file import AgentState
from rackward.runtime.loops.heartbeats import AGENT

Part = Literal["gpus", "ports", "imex"]

_TRIES = 3  # unknown readings in a row that make a signal
_PORTS, _IMEX = f"{AGENT}:{PORT_RULES}", f"{AGENT}:imex-"


class Readings:
    """A node is checked once its GPUs and all the `others` have been read, and found clean."""

    def __init__(
        self, state: AgentState, outbox: Outbox, reader: Reader, others: Sequence[Part] = ()
    ) -> None:
        self._state, self._outbox, self._reader = state, outbox, reader
        self._unknown = self._hung = self._ports_unknown = 0
        self._clean: dict[Part, float | None] = dict.fromkeys(("gpus", *others))

    @property
    def clean_at(self) -> float | None:
        """When the oldest of the latest readings began, if all were clean."""
        times = [at for at in self._clean.values() if at is not None]
        return min(times) if len(times) == len(self._clean) else None

    def take(self, reading: Reading, began: float) -> None:
        state, outbox = self._state, self._outbox
        signals = reading.signals(state.node, AGENT)
        for signal in signals:
            if signal.latched:
                outbox.happened(signal, time.monotonic())
        states = [signal for signal in signals if not signal.latched]
        states += self._silence(reading)
        outbox.hold(states, not reading.unknown, lambda name: not name.startswith((_PORTS, _IMEX)))
        state.counters, state.had_gpus = reading.counters, state.had_gpus or reading.gpus > 0
        if reading.rack:
            outbox.in_clique(reading.rack)
        self._note("gpus", began, clean=not reading.unknown and _are_mild(signals))

    def take_ports(self, reading: Reading, began: float, *, expected: bool) -> None:
        """A node that is not `expected` to have ports is none the worse if they cannot be read."""
        signals, unknown = reading.signals(self._state.node, AGENT), expected and bool(reading.unknown)
        self._ports_unknown = self._ports_unknown + 1 if unknown else 0
        if self._ports_unknown >= _TRIES:
            signals.append(SignalRaised(self._state.node, f"{_PORTS}unreadable", "silent", reading.unknown))
        self._outbox.hold(signals, not unknown, lambda name: name.startswith(_PORTS))
        unsure = unknown or self._state.ports.in_doubt
        self._note("ports", began, clean=not unsure and _are_mild(signals))

    def take_imex(self, reading: Reading, began: float) -> None:
        """Its signals keep new work off the node by themselves, so they do not keep it failed."""
        self._state.imex = reading.counters
        self._outbox.hold(reading.signals(self._state.node, AGENT), True, lambda name: name.startswith(_IMEX))
        self._note("imex", began, clean=True)

    def _note(self, part: Part, began: float, *, clean: bool) -> None:
        was_clean = self.clean_at is not None
        self._clean[part] = began if clean else None
        if self.clean_at is not None and not was_clean:
            self._outbox.checked()

    def _silence(self, reading: Reading) -> list[SignalRaised]:
        self._unknown = self._unknown + 1 if reading.unknown else 0
        self._hung = self._hung + 1 if reading.hung else 0
        if self._hung >= _TRIES:
            return [SignalRaised(self._state.node, f"{AGENT}:hung", "silent", reading.unknown)]
        expects_gpus = self._state.had_gpus or self._reader != "auto" or shutil.which("nvidia-smi")
        if self._unknown >= _TRIES and expects_gpus:
            return [SignalRaised(self._state.node, f"{AGENT}:unreadable", "silent", reading.unknown)]
        return []


def _are_mild(signals: Sequence[SignalRaised]) -> bool:
    return all(signal.severity == "watch" for signal in signals)
