"""Write the log as one HTML page.

It is the console with its data inside, and makes no request. The page of a damaged export covers its sound
part, and never replaces an existing file.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from rackward.analysis.text import plain
from rackward.cli.options import LogFile, ServerFlags, typed
from rackward.console.aim import Aim
from rackward.console.library import Library
from rackward.console.saved import save
from rackward.console.survey import Survey
from rackward.events.subjects import DEFAULT_CLUSTER
from rackward.files.lines import STANDARD_STREAM
from rackward.files.output import destination, refuse_damaged_overwrite, refuse_overwrite
from rackward.operations.feedback import note, progress
from rackward.operations.log.sound_part import read_sound_part
from rackward.operations.log.source import StreamSource, log_name, open_log


async def report(
    server: ServerFlags,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write; - is standard output.")],
    log: LogFile = None,
) -> None:
    survey = Survey()

    def forget() -> None:
        nonlocal survey
        survey = Survey()

    if out != STANDARD_STREAM:
        refuse_overwrite(out, [log, server.config])
    # Opened first, so that a path that cannot be written is known before a long log is read.
    with destination(out) as file:
        async with open_log(log, server) as source:
            state, damage = await read_sound_part(source, lambda *read: survey.apply(*read), forget)
        refuse_damaged_overwrite(out, damage)
        library = Library(survey, state, plain(log_name(log)), damage=plain(str(damage or "")))
        if log:  # by its name alone, since the page is read on other machines
            library.aim = Aim(export="FILE" if log == STANDARD_STREAM else typed(log.name))
        elif isinstance(source, StreamSource) and source.stream.cluster != DEFAULT_CLUSTER:
            library.aim = Aim(cluster=source.stream.cluster)
        end = state.time if log or damage else max(state.time, source.now)
        with progress("Writing the page", None, "documents") as shown:
            saved = save(library, end, shown.reached)
        file.write(saved.html)
    if saved.left_out:
        note(saved.left_out)
    if out != STANDARD_STREAM:
        note(f"Wrote {out}.")
    if damage:
        raise damage
