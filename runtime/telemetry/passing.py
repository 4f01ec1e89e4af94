"""Exports series that come and go.

The SDK's instruments keep each set of labels that they have ever seen, and lump together all after the first
2,000. A process that used them for jobs would stop naming any after some weeks.
"""

import time
from collections.abc import Callable, Iterator

from opentelemetry.sdk.metrics.export import Gauge, Metric, MetricProducer, NumberDataPoint, ScopeMetrics
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rackward.runtime.telemetry.named import NAMED
from rackward.runtime.telemetry.readings import Series


class Passing(MetricProducer, Collector):
    """`produce` is for OTLP, and `collect` for `/metrics`."""

    def __init__(self, read: Callable[[str], Series]) -> None:
        self._read = read

    def produce(self, timeout_millis: float = 10_000) -> Iterator[ScopeMetrics]:
        now, metrics = time.time_ns(), []
        for name, text, series in self._present():
            points = [NumberDataPoint(labels, now, now, value) for labels, value in series]
            metrics.append(Metric(f"rackward.{name}", text, "", Gauge(points)))
        if metrics:
            yield ScopeMetrics(InstrumentationScope("rackward"), metrics, "")

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, text, series in self._present():
            family = GaugeMetricFamily(f"rackward_{name.replace('.', '_')}", text)
            for labels, value in series:
                family.add_sample(family.name, labels, value)
            yield family

    def _present(self) -> Iterator[tuple[str, str, Series]]:
        return ((name, text, series) for name, text in NAMED.items() if (series := self._read(name)))
