"""The public surface as lines of text, and which differences from the last release's break the promise."""

import asyncio
import dataclasses
import inspect
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from enum import Enum, EnumType
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import get_args
from unittest.mock import AsyncMock, Mock, patch

import typer

from frozen.fixtures import HERE, fixture_of
from frozen.shapes import Shape
from rackward.adapters import registry
from rackward.adapters.base import opt_in
from rackward.adapters.base.validation import NodeTest
from rackward.adapters.cloud import tags
from rackward.adapters.cloud.provider import RemedyCall
from rackward.adapters.kubernetes import names
from rackward.adapters.slurm import marks
from rackward.adapters.slurm.observe.comment import read_comment
from rackward.analysis.goodput.account import Goodput
from rackward.cli.main import app
from rackward.controllers.roster import CONTROLLERS
from rackward.events import errors, reasons, subjects
from rackward.events.commit import Commit, Event
from rackward.events.settings import Mode, Policy, WorkloadClass
from rackward.files import allocations, export, faults, jobs
from rackward.node import rejoin
from rackward.runtime.config import file as config
from rackward.runtime.config.keys import PoolTable, RuleTable, TopLevel, ValidationTable
from rackward.runtime.config.notify import NotifyTable
from rackward.runtime.log import snapshots
from rackward.runtime.log.follower import Log
from rackward.runtime.loops import remedy_command
from rackward.runtime.nats.options import NatsOptions
from rackward.runtime.nats.stream import Stream
from rackward.runtime.telemetry import session
from rackward.runtime.telemetry.meters import Meters
from rackward.runtime.telemetry.named import read_named
from rackward.sim.policies import POLICIES
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from rackward.state.records import Node
from support.troubles import troubled

FILE = HERE / "surface.txt"  # of the last release
BREAKS = HERE / "breaks.toml"
CHANGELOG = HERE.parents[2] / "CHANGELOG.md"
PROMISE = (
    "A program that follows the docs keeps working (docs/reference/compatibility.md). "
    "If users gain from breaking it, "
    "give the upgrade step in CHANGELOG.md, and list these under its heading in "
    "tests/harness/frozen/breaks.toml:"
)

_TAKES = {bool: "switch", int: "integer", float: "number", str: "text", Path: "path"}
_PACKAGES = ("adapters", "cli", "node", "operations", "runtime")
_VARIABLE = re.compile(
    r'"((?:RACKWARD|NATS|XDG|SLURMD|SLURM_JOB|MASTER)_[A-Z_]+|KUBECONFIG|NO_COLOR|NODE_RANK|NNODES)"'
)


def released_surface() -> set[str]:
    return set(FILE.read_text().splitlines())


def explained_breaks() -> set[str]:
    """Those that are listed under the heading of an upgrade step in the changelog."""
    sections = (part.partition("\n") for part in CHANGELOG.read_text().split("\n### ")[1:])
    with_step = {heading for heading, _, text in sections if "**To upgrade:**" in text}
    listed = tomllib.loads(BREAKS.read_text())
    return {line for heading, lines in listed.items() if heading in with_step for line in lines}


def breaches(released: set[str], present: set[str]) -> list[str]:
    """What is gone or changed, and what is now demanded of a command, table or event that was there."""
    paths = {line.partition(": ")[0] for line in released}
    new = present - released
    demands = {line for line in new if line.endswith(", required") and _owner(line) in paths}
    demands |= {line for line in new if " within " in line and line.partition(" within ")[0] in paths}
    eased = {line.replace(", default null", ", required") for line in new if line.startswith("command ")}
    return [
        *(f"- {line}" for line in sorted(released - present - eased)),
        *(f"+ {line}" for line in sorted(demands)),
    ]


def _owner(line: str) -> str:
    return re.sub(r"[ .][^ .]*$", "", line.partition(": ")[0])


def declared_lines() -> set[str]:
    """All but the JSON documents, which take running the commands."""
    parts = (_exits, _config, _variables, _events, _places, _marks, _columns, _metrics, _python)
    return {
        *_command("command rackward", typer.main.get_command(app)),
        *(x for part in parts for x in part()),
    }


def _command(path: str, command) -> Iterator[str]:
    yield path
    positions = iter(range(1, len(command.params) + 1))
    for param in command.params:
        kind = param.type_descriptor.annotation
        if repeats := param.multiple or param.nargs == -1:
            (kind,) = get_args(kind)
        choices = [each.value for each in kind] if isinstance(kind, EnumType) else get_args(kind)
        takes = ("choice" if choices else _TAKES[kind]) + ", repeats" * repeats
        default = param.default.value if isinstance(param.default, Enum) else param.default
        need = "required" if param.required else f"default {json.dumps(default, default=str)}"
        is_option = param.param_type_name == "option"
        yield from (
            f"{path} {name}: switch, the opposite of {param.opts[0]}" for name in param.secondary_opts
        )
        for name in param.opts if is_option else [f"<{next(positions)}>"]:
            yield f"{path} {name}: {takes}, {need}"
            yield from (f"{path} {name} = {choice}" for choice in choices)
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", inner)


def _exits() -> Iterator[str]:
    yield f"exit the answer is no: {errors.RackwardError.exit_status}"
    yield f"exit bad input: {errors.InputError.exit_status}"
    yield f"exit broken log: {errors.BrokenLogError.exit_status}"
    yield f"exit unreachable: {errors.UnreachableError.exit_status}"


def _config() -> Iterator[str]:
    shape = Shape(written=True)
    tables = {"nats": NatsOptions, "policy": Policy, "classes[]": WorkloadClass, "mode": Mode}
    tables |= {f"backend({kind})": registry.backend_module(kind).Options for kind in registry.BACKENDS}
    tables |= {f"sources({kind})": registry.source_module(kind).Options for kind in registry.SOURCES}
    tables |= {"remedy.provider": RemedyCall}
    tables |= {"remedy.command": tuple[str, ...], "validation": ValidationTable, "notify[]": NotifyTable}
    for name, kind in tables.items():
        shape.add_type(f"config {name}", kind)
    # A source's struct must have a name, and the parser gives it its kind's.
    yield from (re.sub(r"(\)\.name: string), required", r"\1", line) for line in shape.lines())
    yield from _other_keys()
    yield from (f"controller {name}" for name in CONTROLLERS)
    yield from (f"simulated policy {name}" for name in POLICIES)


def _other_keys() -> Iterator[str]:
    """Those of the tables whose structs are not what the log stores."""
    places = {
        "": (*TopLevel.__struct_fields__, *config.TABLES),
        "pools.*.": (*PoolTable.__struct_fields__, "policy", *Policy.__struct_fields__),
        "rules[].": RuleTable.__struct_fields__,
    }
    yield from (f"config {place}{key}" for place, keys in places.items() for key in keys)


@cache
def _sources() -> str:
    files = (file for package in _PACKAGES for file in (HERE.parents[2] / package).rglob("*.py"))
    return "\n".join(file.read_text("utf-8") for file in files)


def _variables() -> Iterator[str]:
    yield from (f"environment {name}" for name in _VARIABLE.findall(_sources()))
    with patch.object(session, "_variable", return_value="") as read:
        session.Telemetry(scraped=False)
        session._setting("TRACES", "PROTOCOL")
    yield from (f"environment {call.args[0]}" for call in read.call_args_list)
    with patch.object(remedy_command, "running", wraps=remedy_command.running) as start:
        asyncio.run(remedy_command.run_command(("true",), Node("a01")))
    yield from (f"environment of a remedy {name}" for name in start.call_args.args[2])
    test = NodeTest(id="", pool="", rack="", nodes=("a01",), command=(), timeout=1, start_timeout=1)
    yield from (f"environment of a test {name}" for name in test.environment)


def _events() -> Iterator[str]:
    """With their limits: a change to one would change which stored facts are skipped."""
    shape = Shape(written=True, bounded=True)
    shape.add_type("export $", export._Head).add_type("export unread $", export._Unread)
    for event in get_args(Event):
        shape.add_type(f"event {event.__struct_config__.tag}", event)
    yield from shape.lines()
    commit = Shape(written=True, bounded=True).add_type("commit $", Commit).lines()
    yield from (line for line in commit if "events[]" not in line)
    yield from (f"export type {name}" for name in export.LINE_TYPES if name not in export.EVENT_TYPES)
    for code, sentence in reasons._SENTENCES.items():
        yield f"reason {code}"
        yield from (f"reason {code}.{figure}" for figure in re.findall(r"\{(\w+)\}", sentence))


def _places() -> Iterator[str]:
    made = (
        subjects.decision_subject("CLUSTER"),
        subjects.fact_subject("CLUSTER", "SOURCE"),
        subjects.fact_subject("CLUSTER", "SOURCE", "NODE"),
        subjects.restore_subject("CLUSTER"),
        subjects.heartbeat_subject("CLUSTER", "NODE"),
    )
    yield from (f"subject {subject}" for subject in made)
    yield f"subject token of 'a.b c/é_-': {subjects.escape('a.b c/é_-')}"
    stream = Stream(AsyncMock(), "CLUSTER", 1)
    stream.jetstream.message.return_value = None
    stream.jetstream.retrying = lambda attempt: attempt()
    asyncio.run(stream.create_bucket())
    asyncio.run(snapshots.save_snapshot(stream, snapshots.Snapshot(1, "", 1, b"")))
    yield f"stream {stream.name}"
    yield from (f"stream {call.args[0]['name']}" for call in stream.jetstream.ensure.call_args_list)


def _marks() -> Iterator[str]:
    """Every quoted word of the opt-in parser is tried, so that a new one is found."""
    for word in set(re.findall(r'"([a-z-]+)"', inspect.getsource(opt_in))):
        for value in ("", "=4", "=USR1"):
            if not (read := opt_in.read_words([word + value])).ignored:
                yield f"opt-in {word}{value}: sets {json.dumps(read.spec or {'standbys': read.standbys})}"
                break
    yield from (f"opt-in signal = {name}" for name in opt_in.SIGNALS)
    comment = "rackward:slice=16,restart-safe"
    yield f"slurm comment {comment}: sets {json.dumps(read_comment(comment).spec)}"
    yield f"slurm reservation {marks.reservation_name('POOL', 'PURPOSE')}"
    values = (value for name, value in vars(names).items() if name.isupper() and isinstance(value, str))
    yield from (f"kubernetes {value}" for value in values if value.startswith("rackward"))
    yield from (f"cloud tag {tag}" for tag in (*tags.ASSIGNMENT, tags.release_marker("pool")))


def _columns() -> Iterator[str]:
    for name, layout in (("jobs", jobs._JOBS), ("faults", faults._FAULTS)):
        yield f"file {name}"
        for column, spellings in layout.columns.items():
            yield f"file {name}.{column}: column{', required' * (column in layout.required)}"
            yield from (f"file {name}.{column} = {other}" for other in spellings if other != column)
    allocations.write_allocations(written := BytesIO(), [])
    yield f"file allocations: {written.getvalue().decode().strip()}"


def _metrics() -> Iterator[str]:
    """Names, kinds and labels, as a process that follows the log of format 1 would report them."""
    with patch("rackward.runtime.log.follower.Clock", return_value=Mock(now=lambda: 0.0)):
        meter, log = Mock(), Log(Mock(cluster="default", **{"jetstream.connection.is_up": True}))
    histograms = {}
    meter.create_histogram.side_effect = lambda name, *_, **__: histograms.setdefault(name, Mock())
    meters = Meters(meter, log, CONTROLLERS)
    log.on_decision("health", True, 0.0)
    observed = [call for call in meter.method_calls if call[0] != "create_histogram"]
    yield from (f"metric {args[0]}: {how.rpartition('_')[2]}" for how, args, _ in observed)
    for entry in export.ExportReader(fixture_of(1).export):
        log.apply(log.cluster, entry)
        meters.refresh()
        for _, (name, (observe,), *_), _ in observed:
            yield from _labels(name, (seen.attributes for seen in observe(None)))
    for name, histogram in histograms.items():
        yield f"metric {name}: histogram"
        yield from _labels(name, (call.args[1] for call in histogram.record.call_args_list))
    yield from _named_metrics()


def _named_metrics() -> Iterator[str]:
    """Those of `names_in_metrics`, which only a fleet in trouble has."""
    fleet, cluster, goodput = troubled(), Cluster(), Goodput()
    for entry in fleet.entries:
        fold(cluster, entry)
        goodput.after(cluster, entry)
    for name, labels, _ in read_named(cluster, goodput, fleet.world.now):
        yield f"metric rackward.{name}: gauge"
        yield from _labels(f"rackward.{name}", [{"cluster": ""} | labels])


def _labels(metric: str, samples: Iterable[dict]) -> set[str]:
    return {f"metric {metric} label {label}" for sample in samples for label in sample}


def _python() -> Iterator[str]:
    for name in rejoin.__all__:
        thing, path = getattr(rejoin, name), f"python {rejoin.__name__}.{name}"
        signature = inspect.signature(thing)
        returns = inspect.formatannotation(signature.return_annotation)
        yield f"{path}: {'class' if dataclasses.is_dataclass(thing) else f'returns {returns}'}"
        for place, each in enumerate(signature.parameters.values(), 1):
            need = "required" if each.default is each.empty else f"default {each.default!r}"
            how = "keyword" if each.kind is each.KEYWORD_ONLY else f"{each.kind.description} {place}"
            yield f"{path} {each.name}: {inspect.formatannotation(each.annotation)}, {how}, {need}"
