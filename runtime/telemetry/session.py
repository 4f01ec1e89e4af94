"""What a process shows of itself: its probes, and what the standard OTEL_ variables turn on."""

import os
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from http import HTTPStatus

from rackward.adapters.base.http import is_http_url
from rackward.events.errors import InputError, shown
from rackward.runtime.log.follower import Log
from rackward.runtime.log.tracing import Tracing
from rackward.runtime.telemetry.pages import STARTING, Address, Page, listening

_OK = Page(HTTPStatus.OK, "ok\n")


class Telemetry:
    def __init__(self, scraped: bool) -> None:
        self.tracing = Tracing()
        self.serves: Log | None = None  # set once the process is ready
        self.pages: dict[str, Callable[[], Page]] = {"/healthz": lambda: _OK, "/readyz": self._readiness}
        self._exporters = None
        if _variable("OTEL_SDK_DISABLED").lower() == "true":
            return
        traces, metrics = _is_sent("TRACES"), _is_sent("METRICS")
        if not (traces or metrics or scraped):
            return
        from rackward.runtime.telemetry.exporting import Exporters

        try:
            self._exporters = Exporters(traces, metrics, scraped)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"OpenTelemetry does not start: {error} Correct the OTEL_ variables.") from None
        self.tracing = self._exporters.spans or self.tracing
        if scraped:
            self.pages["/metrics"] = self._exporters.page

    def measuring(self, log: Log, parts: Collection[str], names: bool) -> AbstractAsyncContextManager[None]:
        """With `names`, metrics name jobs and nodes."""
        return self._exporters.measuring(log, parts, names) if self._exporters else nullcontext()

    def _readiness(self) -> Page:
        """The backend has no say: a spare copy never hears from it, and would block a rolling update."""
        if self.serves is None:
            return STARTING
        if not self.serves.stream.jetstream.connection.is_up:
            return Page(HTTPStatus.SERVICE_UNAVAILABLE, "NATS is unreachable\n")
        return _OK


@asynccontextmanager
async def monitored(address: Address | None) -> AsyncIterator[Telemetry]:
    telemetry = Telemetry(scraped=address is not None)
    async with nullcontext() if address is None else listening(address, telemetry.pages):
        yield telemetry


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _setting(signal: str, what: str) -> tuple[str, str]:
    """The variable that decides it, and its value."""
    name = f"OTEL_EXPORTER_OTLP_{signal}_{what}"
    name = name if _variable(name) else f"OTEL_EXPORTER_OTLP_{what}"
    return name, _variable(name)


def _is_sent(signal: str) -> bool:
    exporter = _variable(f"OTEL_{signal}_EXPORTER").lower()
    if exporter == "none" or (signal, exporter) == ("METRICS", "prometheus"):
        return False
    if exporter not in ("", "otlp"):
        raise InputError(f"OTEL_{signal}_EXPORTER is {shown(exporter)}: use otlp or none.")
    name, endpoint = _setting(signal, "ENDPOINT")
    if not (endpoint or exporter):
        return False
    if endpoint and not is_http_url(endpoint):  # not shown, since it may hold a password
        raise InputError(f"{name} is not an HTTP URL: give one such as http://collector:4318.")
    name, protocol = _setting(signal, "PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise InputError(
            f"{name} is {shown(protocol)}: use http/protobuf, which collectors take on port 4318."
        )
    return True
