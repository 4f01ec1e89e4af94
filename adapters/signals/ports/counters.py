"""A port's error counters. They are narrow, stick at their limit and get reset, so only a rise is news."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct


class Limit(NamedTuple):
    rule: str
    most: int  # that is no fault, within `window`
    window: float
    series: str  # node_exporter's name, after `node_infiniband_`


LIMITS = {
    "link_downed": Limit("port-flapped", 0, 0, "link_downed_total"),
    "excessive_buffer_overrun_errors": Limit("port-errors", 0, 0, "excessive_buffer_overrun_errors_total"),
    "local_link_integrity_errors": Limit("port-errors", 0, 0, "local_link_integrity_errors_total"),
    "symbol_error": Limit("port-errors", 120, 3600, "symbol_error_total"),
    "link_error_recovery": Limit("port-noisy", 5, 60, "link_error_recovery_total"),
    "port_rcv_errors": Limit("port-noisy", 600, 60, "port_errors_received_total"),
}


class Counters(Struct, omit_defaults=True):
    at: float = 0.0
    values: dict[str, int] = {}
    rises: dict[str, list[tuple[float, float]]] = {}  # the recent ones: when, and by how much

    def take(self, values: Mapping[str, int], now: float) -> list[tuple[str, str]]:
        """The rule and the detail for each counter that has just risen past its limit."""
        news = list(self._news(values, now))
        self.at, self.values = now, dict(values)
        return news

    def _news(self, values: Mapping[str, int], now: float) -> Iterator[tuple[str, str]]:
        for name, value in values.items():
            if (rise := value - self.values.get(name, value)) <= 0:
                continue
            rule, most, window, _ = LIMITS[name]
            if not most:
                yield rule, f"{name} rose by {rise:,}"
                continue
            rises = [each for each in self.rises.get(name, ()) if each[0] > now - window]
            # Of a rise over a longer time than the window, only its share counts.
            rises.append((now, rise * window / max(now - self.at, window)))
            self.rises[name] = rises[-most - 1 :]
            if (total := sum(amount for _, amount in rises)) > most:
                del self.rises[name]  # they have been charged, and must not make a second fault
                yield rule, f"{name} rose by {total:,.0f} within {window / 60:g} min"
