"""Write the log as one HTML page.

It has a rack map with a time slider, the incidents, and plots, and loads nothing from outside. The page of a
damaged export covers its sound part, and never replaces an existing file.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from rackward.analysis.text import plain
from rackward.cli.options import LogFile, ServerFlags
from rackward.console.old_report import render
from rackward.console.survey import Survey
from rackward.files.lines import STANDARD_STREAM
from rackward.files.output import destination, refuse_damaged_overwrite, refuse_overwrite
from rackward.operations.feedback import note
from rackward.operations.log.reader import read_log
from rackward.operations.log.source import open_log


async def report(
    server: ServerFlags,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write; - is standard output.")],
    log: LogFile = None,
) -> None:
    if out != STANDARD_STREAM:
        refuse_overwrite(out, [log, server.config])
    # Opened first, so that a path that cannot be written is known before a long log is read.
    with destination(out) as file:
        survey = Survey()
        async with open_log(log, server) as source:
            state, damage = await read_log(source, survey.apply)
        survey.finish(state, state.time if log or damage else max(state.time, source.now))
        refuse_damaged_overwrite(out, damage)
        name = "live log" if log is None else "standard input" if log == STANDARD_STREAM else log.name
        file.write(render(survey, state, name, plain(str(damage or ""))).encode())
    if out != STANDARD_STREAM:
        note(f"Wrote {out}.")
    if damage:
        raise damage
