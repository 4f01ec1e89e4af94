"""The keys and value types of what each command prints with `--json`, found by running it."""

import asyncio
import io
import secrets
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import structlog
import typer

from frozen.fixtures import fixture_of
from frozen.shapes import Shape
from rackward.analysis.explain.forecast import Forecast
from rackward.analysis.explain.recent_waits import RecentWaits
from rackward.analysis.horizon import Horizon
from rackward.analysis.incidents.incident import Hang
from rackward.analysis.saved_output import SavedOutput
from rackward.cli.main import app
from rackward.cli.render import screen
from rackward.events.errors import RackwardError
from rackward.operations.node_tests import Answer
from rackward.state.records import Health

_MAPS = ("usable_nodes", "racks", "switches", "groups")
_FILES = {
    "jobs.csv": "name,submit,nodes,duration\na,0,12,1h\nb,0,12,1h\n",
    "topology.conf": "SwitchName=a Nodes=a[1-2]\nSwitchName=b Nodes=b1\nSwitchName=top Switches=a,b\n",
    "train.log": "2026-01-01 00:00:00 completed step: 1\n",
    "kernel.log": "[9.0] NVRM: Xid (PCI:0009:01:00): 79, pid=1, name=train, GPU has fallen off the bus.\n",
}
# Each document's name, and the arguments of runs that between them show its keys.
RUNS = {
    "advise": ["advise --racks 1 --jobs {jobs} --workers 1"],
    "capacity": ["capacity --racks 4 --down 0.05"],
    "doctor": ["doctor {server}"],
    "explain": ["explain llm --log {log}"],
    "goodput": ["goodput --log {log} --by pool"],
    "health check": ["health check {kernel}"],
    "incidents": ["incidents --log {log}", "incidents --log {log} --price 2"],
    "node history": ["node history --log {log}"],
    "node test": [],  # it needs a controller to answer
    "progress": ["progress {train}"],
    "replay": ["replay --log {log}"],
    "simulate": ["simulate --racks 1 --jobs {jobs}"],
    "simulate (several)": ["simulate --racks 1 --jobs {jobs} --policy rackward --policy naive"],
    "simulate (from a log)": ["simulate --from-log {log} --policy rackward"],
    "simulate (several, from a log)": ["simulate --from-log {log} --policy rackward --policy block"],
    "status": ["status {server}"],
    "submit": ["submit new --nodes 1 --dry-run {server}", "submit new --nodes 99 --dry-run {server}"],
    "topology show": ["topology show {topology}"],
}
# What the runs do not show in full.
_DECLARED = {
    "health check $.verdict": Health,
    "incidents $.incidents[].hang": Hang | None,
    "incidents $.failed_earlier": list[str],
    "incidents $.history_after": Horizon | None,
    "node test $.nodes": dict[str, Answer],
    "progress $": SavedOutput,
    "submit $": Forecast,
    "submit $.lately": RecentWaits | None,
}
# Its lines are an export's, which the surface has under `export`.
PRINTS_EVENTS = "tail"


def document_lines(nats_url: str, folder: Path) -> Iterator[str]:
    fixture, cluster = fixture_of(1), f"surface-{secrets.token_hex(4)}"
    asyncio.run(fixture.publish(nats_url, cluster))
    words = {"{log}": [str(fixture.export)], "{server}": ["--nats", nats_url, "--cluster", cluster]}
    for name, text in _FILES.items():
        (folder / name).write_text(text)
        words[f"{{{Path(name).stem}}}"] = [str(folder / name)]
    shape = Shape()
    for path, kind in _DECLARED.items():
        shape.add_type(f"json {path}", kind)
    for name, runs in RUNS.items():
        for run in runs:
            arguments = [part for word in run.split() for part in words.get(word, [word])]
            shape.add_sample(f"json {name} $", _printed(arguments), _MAPS)
    return shape.lines()


def _printed(arguments: list[str]) -> object:
    """The document before it is encoded, while its structs still tell every type that a key can have."""
    logging, output = structlog.get_config(), io.StringIO()
    with (
        patch.object(screen, "ascii_json", wraps=screen.ascii_json) as encode,
        redirect_stdout(output),
        redirect_stderr(output),
    ):
        try:
            app([*arguments, "--json"], standalone_mode=False)
        except (RackwardError, typer.Exit) as error:
            print(error)  # an answer of no still has its document
        finally:
            structlog.configure(**logging)
    assert encode.call_count == 1, f"{arguments} printed no document: {output.getvalue()}"
    return encode.call_args.args[0]
