"""The SDK's providers and exporters. All that touches a collector runs on threads that nothing waits for."""

import asyncio
import logging
import math
import os
import re
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from http import HTTPStatus
from importlib.metadata import version

import structlog
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CollectorRegistry, generate_latest

from rackward.runtime.log.follower import Log
from rackward.runtime.tasks import tasks
from rackward.runtime.telemetry.meters import Meters
from rackward.runtime.telemetry.pages import STARTING, Page
from rackward.runtime.telemetry.passing import Passing
from rackward.runtime.telemetry.spans import Spans

_FLUSH_SECONDS = 0.5  # the most that a stop gives a collector
_REFRESH_SECONDS = 5.0  # how old the state that OTLP sends may be
_QUIET_SECONDS = 600.0  # between two warnings
_PAGE_SECONDS = 1.0  # a page is served again for this long, so that scrapes cannot crowd out decisions

logger = structlog.get_logger()


class _SdkWarnings(logging.Handler):
    """The SDK warns at each retry and each dropped span."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.quiet_until = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self.quiet_until:
            self.quiet_until = time.monotonic() + _QUIET_SECONDS
            # Its arguments can hold a URL or a header, and so a secret. Only a status code is kept.
            codes = [each for each in record.args or () if isinstance(each, int)]
            logger.warning(
                "telemetry is being lost; check the collector and the OTEL_ variables",
                why=re.sub(r"%[.\d]*[a-z]", "_", str(record.msg))[:200],
                **({"status": codes[0]} if codes else {}),
            )


class Exporters:
    def __init__(self, traces: bool, metrics: bool, scraped: bool) -> None:
        self._warnings = _SdkWarnings()
        sdk_logger = logging.getLogger("opentelemetry")
        sdk_logger.handlers, sdk_logger.propagate = [self._warnings], False
        resource = _resource()
        self.spans = Spans(resource) if traces else None
        self.meters: Meters | None = None
        self._pushes = metrics
        self._page, self._page_at = STARTING, -math.inf
        readers: list[MetricReader] = []
        passing = Passing(lambda name: self.meters.series(name) if self.meters else [])
        if self.spans:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

            self.spans.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        if metrics:
            from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

            readers.append(PeriodicExportingMetricReader(OTLPMetricExporter(), metric_producers=[passing]))
        if scraped:
            from opentelemetry.exporter.prometheus import PrometheusMetricReader

            self._registry = CollectorRegistry()
            self._registry.register(passing)
            readers.append(PrometheusMetricReader(scope_info_enabled=False, registry=self._registry))
        self._provider = None
        if readers:
            self._provider = MeterProvider(
                readers, resource, exemplar_filter=AlwaysOffExemplarFilter(), shutdown_on_exit=False
            )

    @asynccontextmanager
    async def measuring(self, log: Log, parts: Collection[str], names: bool) -> AsyncIterator[None]:
        """Measures a loaded log while the block lasts, and then sends what is left."""
        if self._provider is not None:
            self.meters = Meters(self._provider.get_meter("rackward"), log, parts, names)
        try:
            async with tasks() as start:
                start(self._refresh_for_otlp())
                yield
        finally:
            self._close()

    def page(self) -> Page:
        if self.meters is not None and time.monotonic() - self._page_at >= _PAGE_SECONDS:
            self.meters.refresh()
            text = generate_latest(self._registry).decode()
            self._page = Page(HTTPStatus.OK, text, "text/plain; version=0.0.4; charset=utf-8")
            self._page_at = time.monotonic()
        return self._page

    async def _refresh_for_otlp(self) -> None:
        while self._pushes and self.meters is not None:
            await asyncio.sleep(_REFRESH_SECONDS)
            self.meters.refresh()

    def _close(self) -> None:
        if self.meters is not None:
            self.meters.refresh()
        providers = (self.spans and self.spans.provider, self._provider)
        threads = [_in_background(provider.shutdown) for provider in providers if provider]
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        # A thread that writes to stderr while Python exits can abort the process.
        self._warnings.quiet_until = math.inf


def _in_background(work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        try:
            work()
        except Exception:  # the SDK raises nothing narrower
            logging.getLogger("opentelemetry").warning("The last export failed.")

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _resource() -> Resource:
    defaults = {
        "service.name": "rackward",
        "service.version": version("rackward"),
        "service.instance.id": f"{socket.gethostname()}-{os.getpid()}",
    }
    return Resource.create(defaults).merge(OTELResourceDetector().detect())
