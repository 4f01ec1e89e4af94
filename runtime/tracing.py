"""A span for each decision. Unless the process sets up an OpenTelemetry provider, it costs nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rackward.events.commit import Event, type_name

_tracer = trace.get_tracer("rackward")
_propagator = TraceContextTextMapPropagator()


@contextmanager
def decision_span(controller: str, events: Sequence[Event]) -> Iterator[str]:
    """Yields the span's `traceparent` for the commit, or nothing if no provider records it."""
    with _tracer.start_as_current_span(f"{controller} decides") as span:
        carrier: dict[str, str] = {}
        if span.is_recording():
            span.set_attribute("rackward.events", sorted({type_name(event) for event in events}))
            _propagator.inject(carrier)
        yield carrier.get("traceparent", "")
