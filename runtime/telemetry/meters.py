"""The instruments. The state is read on the event loop's thread, and exporters see only a finished copy."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import product
from typing import get_args

from opentelemetry.metrics import CallbackOptions, Histogram, Meter, Observation

from rackward.analysis.goodput.account import Goodput
from rackward.analysis.measures.log_measures import Measures
from rackward.controllers.roster import CONTROLLERS
from rackward.events.commit import Entry
from rackward.events.decisions import ValidationEnded
from rackward.events.validation import Result
from rackward.runtime.log.follower import Log
from rackward.runtime.telemetry.goodput import read_goodput
from rackward.runtime.telemetry.named import read_named
from rackward.runtime.telemetry.readings import COUNTERS, GAUGES, Sample, Series, read_state, slice_label
from rackward.state.cluster import Changes, Cluster

_STALE_SECONDS = 60.0  # an event loop that hangs must not go on looking healthy by OTLP
_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_LONG = (0.1, 1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14_400, 43_200, 86_400, 259_200)


class Meters:
    """Measures a loaded log from now on."""

    def __init__(self, meter: Meter, log: Log, parts: Collection[str], names: bool = False) -> None:
        self._log, self._parts, self._names = log, parts, names
        self._cluster = {"cluster": log.stream.cluster}
        self._measures = Measures()
        self._measures.take_up(log.cluster)
        self._goodput = Goodput(log.cluster, kept=0)
        self._turns: Counter[tuple[str, bool]] = Counter()
        self._tests: Counter[tuple[str, Result]] = Counter()
        self._state: tuple[int, list[Sample]] = (-1, [])
        self._copy: dict[str, Series] = {}
        self._copied_at = 0.0

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return meter.create_histogram(
                f"rackward.{name}", "s", text, explicit_bucket_boundaries_advisory=buckets
            )

        self._delay = histogram("queue.delay", "From a job's submission to its first placement.", _LONG)
        self._recovery = histogram("recovery", "From a node's failure until its job runs again.", _LONG)
        self._lag = histogram("controller.lag", "From a commit to the decision that answers it.", _SHORT)
        for name, text in GAUGES.items():
            meter.create_observable_gauge(f"rackward.{name}", [partial(self._observe, name)], "", text)
        for name, text in COUNTERS.items():
            meter.create_observable_counter(f"rackward.{name}", [partial(self._observe, name)], "", text)
        log.apply, log.on_decision = self._apply, self._count_decision
        self.refresh()

    def refresh(self) -> None:
        cluster, now = self._log.cluster, self._log.now()
        # A recovery counts once time moves on, which on a quiet cluster no commit shows.
        self._measures.pass_time(cluster, max(now, cluster.time))
        self._record_durations()
        if self._state[0] != cluster.seq:
            self._state = (cluster.seq, list(read_state(cluster)))
        copy = defaultdict(list)
        named = read_named(cluster, self._goodput, now) if self._names else ()
        for name, labels, value in (*self._state[1], *self._read_process(now), *named):
            copy[name].append((self._cluster | labels, value))
        self._copy, self._copied_at = copy, time.monotonic()

    def series(self, name: str) -> Series:
        return self._copy.get(name, []) if time.monotonic() - self._copied_at < _STALE_SECONDS else []

    def _observe(self, name: str, options: CallbackOptions) -> Iterable[Observation]:
        return [Observation(value, labels) for labels, value in self.series(name)]

    def _read_process(self, now: float) -> Iterator[Sample]:
        log = self._log
        yield "nats.connected", {}, int(log.stream.jetstream.connection.is_up)
        yield "split_slices", {}, self._measures.splits
        yield from read_goodput(self._goodput, log.cluster.pools, now)
        for pool, result in product(log.cluster.pools, get_args(Result)):
            yield "pool.tests", {"pool": pool, "result": result}, self._tests[pool, result]
        if (last := log.cluster.ledger.last_fact_at) is not None:
            yield "facts.age_seconds", {}, max(0.0, now - last)
        # Youngest first, so that of the sizes that share a label the oldest stays.
        oldest = sorted(self._measures.oldest_waits().items(), key=lambda wait: -wait[1])
        for size, since in {slice_label(size): since for size, since in oldest}.items():
            yield "queue.oldest_seconds", {"slice": size}, max(0.0, now - since)
        for endpoint, waiting, failures in log.notifications():
            yield "notifications.waiting", {"endpoint": endpoint}, waiting
            yield "notifications.failures", {"endpoint": endpoint}, failures
        for part in self._parts:
            yield "part.running", {"part": part}, 1
            if part in CONTROLLERS:
                yield "controller.decisions", {"controller": part}, self._turns[part, True]
                yield "controller.conflicts", {"controller": part}, self._turns[part, False]

    def _apply(self, cluster: Cluster, entry: Entry) -> Changes:
        changes = self._measures.apply(cluster, entry)
        self._goodput.after(cluster, entry)
        for event in entry.commit.events:
            if isinstance(event, ValidationEnded) and event.result:
                self._tests[cluster.pool_at(cluster.nodes[event.nodes[0]]).name, event.result] += 1
        self._record_durations()
        return changes

    def _record_durations(self) -> None:
        for size, wait in self._measures.take_waits():
            self._delay.record(max(0.0, wait), self._cluster | {"slice": slice_label(size)})
        for seconds in self._measures.take_recoveries():
            self._recovery.record(max(0.0, seconds), self._cluster)

    def _count_decision(self, controller: str, won: bool, lag: float) -> None:
        self._turns[controller, won] += 1
        if won:
            self._lag.record(max(0.0, lag), self._cluster | {"controller": controller})
