"""Spans for the commits that this process wrote. They are sent once folded, so a lost write leaves none."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import structlog
from msgspec.structs import replace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, StatusCode, TraceFlags, set_span_in_context

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Commit, Entry, Event, type_name
from rackward.runtime.log.tracing import Tracing
from rackward.runtime.telemetry.lineage import Lineage, Step
from rackward.state.cluster import Changes, Cluster
from rackward.state.views import job_state

_IN_FLIGHT = 1024  # commits that are written and not yet folded
_NAMED = ("node", "job", "rack", "pool", "signal", "old", "new", "test", "result")
_LOGGED = (
    d.NodeFailed
    | d.NodeSwapped
    | d.SliceMoved
    | d.JobResized
    | d.JobDegraded
    | d.IncidentOpened
    | d.BreakerTripped
    | d.NodeQuarantined
    | d.ValidationBreakerTripped
    | d.SwitchBlamed
)

logger = structlog.get_logger()


class _Ids(RandomIdGenerator):
    """The SDK takes a span's ids from nowhere else."""

    step: Step | None = None

    def generate_span_id(self) -> int:
        return self.step.span_id if self.step else super().generate_span_id()

    def generate_trace_id(self) -> int:
        return self.step.trace_id if self.step else super().generate_trace_id()


class Spans(Tracing):
    def __init__(self, resource: Resource) -> None:
        self._ids, self._lineage = _Ids(), Lineage()
        self.provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._tracer = self.provider.get_tracer("rackward")
        self._mine: deque[str] = deque(maxlen=_IN_FLIGHT)

    def writing(self, commit: Commit) -> Commit:
        self._mine.append(commit.id)
        if not (commit.events and isinstance(commit.events[0], d.BaseDecision)):
            return commit
        step = self._lineage.first_step(commit)
        return replace(commit, trace=f"00-{step.trace_id:032x}-{step.span_id:016x}-{self._flags(step):02x}")

    def folded(self, cluster: Cluster, entry: Entry, changes: Changes) -> None:
        if mine := entry.commit.id in self._mine:
            self._mine.remove(entry.commit.id)
        for step, parent in self._lineage.add(cluster, entry, changes).items():
            if parent is not None and parent.owed:
                parent.owed = False
                if mine:
                    self._send(parent, None, _name(parent))
            if mine and not step.owed:
                self._send(step, parent, "running" if _runs(cluster, step) else _name(step))

    @contextmanager
    def calling(self, backend: str, job: str) -> Iterator[None]:
        if (intent := self._lineage.intent_of(job)) is None:
            yield
            return
        span = self._tracer.start_span(
            "call to the backend",
            self._under(intent),
            attributes={"rackward.by": backend, "rackward.job": job},
        )
        # Left bound for the rest of the call's task, whose last act may be to log its failure.
        structlog.contextvars.bind_contextvars(trace_id=f"{intent.trace_id:032x}")
        try:
            yield
        except BaseException as error:
            span.set_status(StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            span.end()

    def _send(self, step: Step, parent: Step | None, name: str) -> None:
        """A span lasts from its cause to its own commit, so a trace shows where the time went."""
        first = _lead(step)
        about = {key: value for key in _NAMED if (value := getattr(first, key, ""))}
        attributes = {f"rackward.{key}": value for key, value in about.items()}
        attributes |= {"rackward.by": step.by, "rackward.seq": step.seq}
        attributes["rackward.events"] = sorted({type_name(event) for event in step.events})
        if isinstance(first, d.BaseDecision):
            attributes["rackward.reason"] = first.reason.text
        end = round(step.stamp * 1e9)
        start = min(end, round(parent.stamp * 1e9)) if parent else end
        self._ids.step = step
        try:
            context = self._under(parent) if parent else Context()
            self._tracer.start_span(name, context, attributes=attributes, start_time=start).end(end)
        finally:
            self._ids.step = None
        if isinstance(first, _LOGGED):
            logger.info(type_name(first), **about, seq=step.seq, trace_id=f"{step.trace_id:032x}")

    def _under(self, step: Step) -> Context:
        parent = SpanContext(step.trace_id, step.span_id, is_remote=True, trace_flags=self._flags(step))
        return set_span_in_context(NonRecordingSpan(parent), Context())

    def _flags(self, step: Step) -> TraceFlags:
        """A sampler goes by the trace's id, so processes agree without being told."""
        verdict = self.provider.sampler.should_sample(Context(), step.trace_id, "").decision
        return TraceFlags(TraceFlags.SAMPLED if verdict is Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT)


def _lead(step: Step) -> Event:
    """A reclaim's commit requeues the borrower first, but it is the swap that one looks for."""
    return next((event for event in step.events if isinstance(event, _LOGGED)), step.events[0])


def _name(step: Step) -> str:
    return type_name(_lead(step))


def _runs(cluster: Cluster, step: Step) -> bool:
    jobs = (cluster.jobs.get(event.job) for event in step.events if isinstance(event, f.AllocationSeen))
    return any(job is not None and job_state(job) == "running" for job in jobs)
