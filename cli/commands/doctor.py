"""Check the set-up, and say how to fix each problem.

It checks the config, NATS, the log and the pools. With --config it also checks the backend, the sources, the
remedy and the URLs for notifications. It writes nothing, and sends nothing without --notify.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from rackward.adapters.base.checkup import Check
from rackward.analysis.text import plain
from rackward.cli.options import Json, ServerFlags
from rackward.cli.render.screen import paint, say, say_json
from rackward.operations.doctor import examine

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


async def doctor(
    server: ServerFlags,
    notify: Annotated[
        bool, typer.Option("--notify", help="Send a trial to each endpoint of the config.")
    ] = False,
    as_json: Json = False,
) -> None:
    checks = await examine(server, notify)
    passed = all(check.result != "failed" for check in checks)
    if as_json:
        say_json({"ok": passed, "checks": checks})
    else:
        say(_lines(checks))
    if not passed:
        raise typer.Exit(1)


def _lines(checks: Sequence[Check]) -> Iterator[str]:
    names, results = max(len(check.name) for check in checks), max(map(len, _COLOURS))
    for check in checks:
        result = paint(check.result.ljust(results), _COLOURS[check.result])
        yield f"{result}  {plain(check.name):{names}}  {plain(check.found)}"
        if check.remedy:
            yield f"{'':{results}}  {'':{names}}  {plain(check.remedy)}"
