"""Asks a Prometheus for what dcgm-exporter and node_exporter have told it."""

import asyncio
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Meta, Struct

from rackward.adapters.base.checkup import Check
from rackward.adapters.base.protocol import Runtime, Source
from rackward.adapters.signals.dcgm import HEALTH_STATUS, SERIES_NAMES, Sample, lacking, read_samples
from rackward.adapters.signals.dcgm_health import LINK_WATCH
from rackward.adapters.signals.findings import Reading, unread
from rackward.adapters.signals.ports.history import STABLE_FOR, Expected
from rackward.adapters.signals.ports.port import MAX_PORTS
from rackward.adapters.signals.rules import Rules
from rackward.adapters.signals.sources.http import Fetch, check_url, fetching
from rackward.adapters.signals.sources.node_ports import BOOT_DRIFT, COUNTERS, RATE, STATE, NodePorts
from rackward.adapters.signals.sources.rounds import Poller, PollOptions, Round, rules_of, series_checks
from rackward.events.errors import UnreachableError, shown
from rackward.events.facts import NodeBooted
from rackward.events.jobs import MAX_SECONDS, Seconds
from rackward.events.settings import Settings, about
from rackward.files.text import MIB

T = TypeVar("T")

MAX_BYTES = 64 * MIB
_BOOT_TIME = "node_boot_time_seconds"
_LABEL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PORT = re.compile(r":\d+$")


class Options(PollOptions, frozen=True, kw_only=True):
    node_label: Annotated[
        str, about("The label that names the node, less any `:PORT`. By default `Hostname`, else `hostname`.")
    ] = ""
    boot_label: Annotated[
        str, about("The same for node_exporter's series. By default `node_label`, else `instance`.")
    ] = ""
    short_names: Annotated[
        bool, about("Compare names up to their first dot. One that two nodes share matches neither.")
    ] = False
    rename: Annotated[
        Mapping[str, str],
        about('From a label\'s value to a node\'s name, such as `{ "10.0.0.7" = "r001-n07" }`.'),
    ] = {}
    labels: Annotated[Mapping[str, str], about('Only series with these labels, as in `{ site = "a" }`.')] = {}
    max_age: Annotated[Seconds, about("An older sample is unknown. Keep it above the scrape interval.")] = (
        120.0
    )
    ports: Annotated[bool, about("Judge network ports by node_exporter's InfiniBand series.")] = True
    nics: Annotated[
        int, Meta(ge=0, le=MAX_PORTS), about("How many ports must be up on each node that has any.")
    ] = 0
    ignore_nics: Annotated[tuple[str, ...], about('Devices not to judge, such as `["mlx5_bond_*"]`.')] = ()
    stable_for: Annotated[Seconds, about("How long a port must be well again before its fault ends.")] = (
        STABLE_FOR
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_url(self.url)
        if "?" in self.url or "#" in self.url or "/api/v1" in self.url:
            raise ValueError("url must end before /api/v1, as in http://prometheus:9090.")
        for label in (*self.labels, *filter(None, (self.node_label, self.boot_label))):
            if not _LABEL.fullmatch(label):
                raise ValueError(f"{shown(label)} is not a label name: use letters, digits and '_'.")
        if not self.max_age:
            raise ValueError("with a max_age of 0 every sample is stale: set it above the scrape interval.")

    @property
    def node_labels(self) -> tuple[str, ...]:
        return (self.node_label,) if self.node_label else ("Hostname", "hostname")


class _Series(Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, str]  # the first is the time of the query, not of the sample


class _Data(Struct, Generic[T]):
    result: T


class _Answer(Struct, Generic[T]):
    data: _Data[T]
    warnings: list[str] | None = None


class _Metrics(Struct):
    """By the name that Prometheus has for each node."""

    at: float
    samples: defaultdict[str, list[Sample]]
    boots: dict[str, float]
    ports: defaultdict[str, list[Sample]]


def open_source(options: Options, runtime: Runtime) -> Source:
    rules, expected = rules_of(options), Expected(options.nics, options.stable_for, sees_pods=False)
    ports = NodePorts(options.name, rules, expected, options.ignore_nics)
    return Poller(options, runtime, partial(_read, options, rules, ports, runtime))


async def check_setup(options: Options, settings: Settings) -> Sequence[Check]:
    name = f"source {options.name}"
    rules_of(options)
    metrics = await _fetch_metrics(options)
    if not (hosts := sorted(filter(None, metrics.samples))):
        found = f"Prometheus has no fresh DCGM series with the label {' or '.join(options.node_labels)}."
        return [Check(name, "failed", found, "Check `node_label`, `labels` and `max_age`.")]
    readable = Check(name, "ok", f"Prometheus has the GPUs of {len(hosts):,} hosts, from {shown(hosts[0])}.")
    return [readable, *series_checks(name, {host: lacking(metrics.samples[host]) for host in hosts})]


async def _read(
    options: Options, rules: Rules, ports: NodePorts, runtime: Runtime, before: Mapping[str, Reading]
) -> Round:
    metrics = await _fetch_metrics(options)
    fleet = {node.name for node in runtime.cluster.nodes.values() if node.listed_rack}
    counts = Counter(map(_short, fleet if options.short_names else ()))
    by_short = {_short(name): name for name in fleet if counts[_short(name)] == 1}

    def node_of(host: str) -> str:
        host = options.rename.get(host, host)
        return host if host in fleet else by_short.get(_short(host), "")

    hosts: defaultdict[str, list[str]] = defaultdict(list)
    for host in metrics.samples:
        hosts[node_of(host)].append(host)

    def read_node(name: str) -> Reading:
        match hosts.get(name):
            case [host]:
                return read_samples(metrics.samples[host], rules, before[name])
            case None:
                return unread("Prometheus has no fresh DCGM series under its name", before[name])
            case _:
                return unread("several hosts in Prometheus have its name", before[name])

    readings = await asyncio.to_thread(lambda: {name: read_node(name) for name in before})
    boots = {name: at for host, at in metrics.boots.items() if (name := node_of(host)) in before}
    logged = ports.logged(node for node in runtime.cluster.nodes.values() if node.name in before)
    if options.ports:
        named = Counter(map(node_of, metrics.ports))
        samples = {name: each for host, each in metrics.ports.items() if named[name := node_of(host)] == 1}
        of_ports = await asyncio.to_thread(ports.read, logged, samples, boots, metrics.at)
    else:
        of_ports = {name: Reading() for name, signals in logged.items() if signals}
    return Round(readings, list(_new_boots(boots, metrics.at, runtime)), of_ports)


def _new_boots(boots: Mapping[str, float], asked_at: float, runtime: Runtime) -> Iterator[NodeBooted]:
    for name, at in boots.items():
        node, uptime = runtime.cluster.nodes.get(name), asked_at - at
        if node is None or not 0 <= uptime <= MAX_SECONDS:
            continue
        # An agent may have told of a boot that Prometheus has yet to see.
        if node.booted_at is None or runtime.now() - uptime > node.booted_at + BOOT_DRIFT:
            yield NodeBooted(name, f"at-{at:.0f}", uptime)


def _short(name: str) -> str:
    return name.partition(".")[0]


async def _fetch_metrics(options: Options) -> _Metrics:
    async with fetching(options.timeout, MAX_BYTES, options.token_file, options.ca_file) as fetch:
        # All by Prometheus' own clock, and for one moment, so that a node's fields are of one scrape.
        at, _ = await _query(fetch, options, tuple[float, str], query="time()")
        metrics = _Metrics(at, defaultdict(list), {}, defaultdict(list))

        async def fresh(name: str) -> list[_Series]:
            only = ",".join(f"{key}={msgspec.json.encode(v).decode()}" for key, v in options.labels.items())
            wanted = f"{name}{{{only}}}"
            if name == HEALTH_STATUS:  # a GPU has eleven, and one of those that pass is enough
                wanted = f'({wanted} != 0 or {name}{{health_watch="{LINK_WATCH}",{only}}})'
            elif name in COUNTERS:  # most are 0
                wanted += " > 0"
            # A series that has stopped is served for five minutes more, unless it was marked stale.
            query = f"{wanted} and time() - timestamp({name}{{{only}}}) <= {options.max_age}"
            found: list[_Series] = await _query(fetch, options, list[_Series], query=query, time=f"{at:.3f}")
            return found

        def note(
            name: str, found: list[_Series], labels: Sequence[str], hosts: dict[str, list[Sample]]
        ) -> None:
            for series in found:
                hosts[_host(series, labels)].append(Sample(name, series.metric, _number(series)))

        # A node's first scrape can be stored between two queries. Were its Xid gauge missed and the rest
        # seen, the gauge's old value would count as a new Xid in the next round.
        for name in sorted(SERIES_NAMES, key=lambda name: "XID" in name):
            await asyncio.to_thread(note, name, await fresh(name), options.node_labels, metrics.samples)
        labels = (options.boot_label,) if options.boot_label else (*options.node_labels, "instance")
        metrics.boots = {_host(series, labels): _number(series) for series in await fresh(_BOOT_TIME)}
        # The states come first, for the same reason: an old count must not look like a rise from 0.
        for name in (STATE, RATE, *COUNTERS) if options.ports else ():
            await asyncio.to_thread(note, name, await fresh(name), labels, metrics.ports)
            if not metrics.ports:
                break
    return metrics


def _number(series: _Series) -> float:
    try:
        return float(series.value[1])  # "NaN" and "+Inf" too
    except ValueError:
        return math.nan


def _host(series: _Series, labels: Sequence[str]) -> str:
    return _PORT.sub("", next(filter(None, map(series.metric.get, labels)), ""))


async def _query(fetch: Fetch, options: Options, shape: Any, **parameters: str) -> Any:
    try:
        body = await fetch(f"{options.url.rstrip('/')}/api/v1/query?{urlencode(parameters)}")
        answer = await asyncio.to_thread(msgspec.json.decode, body, type=_Answer[shape])
    except UnreachableError as error:
        raise UnreachableError(f"cannot query Prometheus: {error}") from None
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise UnreachableError("the answer is not what Prometheus sends: check `url`") from None
    if answer.warnings:  # a part of the series would look like GPUs that have gone
        raise UnreachableError("Prometheus warns that its answer may be partial")
    return answer.data.result
