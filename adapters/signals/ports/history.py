"""Judges each reading of a node's ports against what the node had when it was last healthy."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.signals.findings import Finding
from rackward.adapters.signals.ports.check import too_few
from rackward.adapters.signals.ports.counters import Counters
from rackward.adapters.signals.ports.pairing import Pair, paired
from rackward.adapters.signals.ports.port import MAX_PORTS, Port, for_jobs, management_cards
from rackward.adapters.signals.rules import Rules

STABLE_FOR = 300.0
DOWN = "port-down"
_FLAPPED, _MISSING = "port-flapped", "port-missing"
_BOOTING = 300.0  # links come and go for a while after a boot
_TRIES = 3  # readings in a row that must lack a device


class Expected(NamedTuple):
    nics: int = 0
    stable_for: float = STABLE_FOR  # how long a fault outlasts its last sign
    sees_pods: bool = True  # the reader can tell a device that a pod has taken from one that is gone


class Trouble(Struct, frozen=True):
    rule: str
    port: str
    detail: str
    at: float = 0.0  # its last sign


class History(Struct, omit_defaults=True):
    """It does no I/O, and can be saved. Its clock need only last until the next boot."""

    known: list[Port] = []  # each port that has been up, at its best
    idle: set[str] = set()  # the keys of the other ports that it has had
    management: set[str] = set()  # the addresses of cards that jobs do not use
    counters: dict[str, Counters] = {}  # of the ports that were up at the last reading
    troubles: list[Trouble] = []
    missing: int = 0  # readings in a row that lacked a device

    @property
    def in_doubt(self) -> bool:
        """A device is missing, but not yet for long enough to say so."""
        return 0 < self.missing < _TRIES

    def rebooted(self) -> None:
        self.counters, self.troubles = {}, []

    def take(
        self, ports: Sequence[Port], rules: Rules, expected: Expected, now: float, uptime: float
    ) -> list[Finding]:
        pairs, rest = paired(self.known, ports, self.idle, keep_gone=expected.sees_pods)
        ports = [*(port for _, port in pairs if port), *rest]
        idle = (self.idle - {port.key for port in ports}) | {port.key for port in rest}
        self.idle = set(sorted(idle)[:MAX_PORTS])
        self.known = [best for best, _ in pairs]
        needed = for_jobs(self.known)
        pairs = [(best, port) for best, port in pairs if best in needed]
        self.management = management_cards([*self.known, *ports], needed or for_jobs(ports))

        lost = list(_lost(pairs, rules)) or list(too_few(ports, for_jobs(ports), rules, expected.nics))
        self.missing = min(self.missing + 1, _TRIES) if any(each.rule == _MISSING for each in lost) else 0
        findings = [each for each in lost if each.rule != _MISSING or self.missing == _TRIES]

        working = [(best, port) for best, port in pairs if port and port.up and not port.lent]
        signs = [Trouble(each.rule, each.gpu, "it has yet to be stable") for each in findings]
        signs += self._counted([port for _, port in working], now)
        held = {(each.rule, each.port): each for each in self.troubles if now < each.at + expected.stable_for}
        if uptime >= _BOOTING:
            held |= {(each.rule, each.port): replace(each, at=now) for each in signs}
        self.troubles = list(held.values())[-MAX_PORTS:]
        current = {each.rule for each in findings}
        findings += [
            rules.finding(each.rule, each.port, each.detail)
            for each in self.troubles
            if each.rule not in current and each.rule in rules.entries
        ]
        return findings + [finding for best, port in working for finding in _degraded(best, port, rules)]

    def _counted(self, ports: Sequence[Port], now: float) -> Iterator[Trouble]:
        """A link makes errors as it goes down and comes up, and those are no further fault."""
        self.counters = {port.key: self.counters.get(port.key) or Counters() for port in ports}
        was_down = {each.port for each in self.troubles if each.rule == DOWN}
        for port in ports:
            news = dict(self.counters[port.key].take(port.counters, now))
            if _FLAPPED in news:
                # One signal, so that the debounce and a switch's incident go on.
                news = {DOWN if port.name in was_down else _FLAPPED: news[_FLAPPED]}
            yield from (Trouble(rule, port.name, detail) for rule, detail in news.items())


def _lost(pairs: Sequence[Pair], rules: Rules) -> Iterator[Finding]:
    lost = [(best, port) for best, port in pairs if port is None or not (port.up or port.lent)]
    detail = f"{len(pairs) - len(lost)} of {len(pairs)} ports are up"
    for best, port in lost:
        if port is None:
            yield rules.finding(_MISSING, best.name, detail)
        else:
            yield rules.finding(DOWN, port.name, f"{detail}; this is {port.state}")


def _degraded(best: Port, port: Port, rules: Rules) -> Iterator[Finding]:
    if 0 < port.rate < best.rate:
        yield rules.finding("port-slow", port.name, f"{port.rate:g} Gb/s, and it had {best.rate:g}")
    if 0 < port.width < best.width:
        yield rules.finding("port-pcie-narrow", port.name, f"x{port.width}, and it had x{best.width}")
