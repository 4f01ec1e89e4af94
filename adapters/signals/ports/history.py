"""Judges each reading of a node's ports against what the node had when it was last healthy."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rackward.adapters.signals.findings import Finding
from rackward.adapters.signals.ports.check import too_few
from rackward.adapters.signals.ports.counters import Counters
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
        pairs = _paired(self.known, ports, keep_gone=expected.sees_pods)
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


def _paired(
    known: Sequence[Port], ports: Sequence[Port], *, keep_gone: bool
) -> list[tuple[Port, Port | None]]:
    """Each port that has been up, at its best, and what it is now.

    A port may be back under another name, or its cable may be in another port, so a like one stands for it.
    """
    tests: tuple[Callable[[Port, Port], bool], ...] = (
        lambda old, new: _is_same(old, new) and (new.lent or (new.up and new.rate == old.rate)),
        lambda old, new: old.is_like(new) and new.up and new.rate == old.rate,
        _is_same,
    )
    left, found = list(ports), dict[int, Port]()
    for fits in tests:
        for index, old in enumerate(known):
            if index not in found and (new := next((each for each in left if fits(old, each)), None)):
                found[index] = new
                left.remove(new)
    pairs = [(_best(old, found.get(index)), found.get(index)) for index, old in enumerate(known)]
    pairs += [(replace(port, counters={}), port) for port in left if port.up and not port.lent]
    return [(best, port) for best, port in pairs if port or keep_gone][:MAX_PORTS]


def _is_same(old: Port, new: Port) -> bool:
    return old.key == new.key and (bool(old.address) or old.is_like(new))


def _best(old: Port, new: Port | None) -> Port:
    if new is None or new.lent or not new.up:
        return old
    if not old.is_like(new):  # another adapter in its slot
        return replace(new, counters={})
    width = max(old.width, new.width) if old.key == new.key else new.width
    return replace(new, counters={}, rate=max(old.rate, new.rate), width=width)


def _lost(pairs: Sequence[tuple[Port, Port | None]], rules: Rules) -> Iterator[Finding]:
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
