"""`export`: copies the log out without folding it, so that a damaged one can be saved too."""

import sys
from contextlib import AbstractContextManager, aclosing, nullcontext
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from rackward.analysis.text import counted
from rackward.cli.connect import Target
from rackward.cli.log_source import StreamSource, open_stream
from rackward.cli.screen import Progress, note
from rackward.events.errors import BrokenLogError
from rackward.files.export import export_file, write_entry
from rackward.files.lines import STANDARD_STREAM


async def export_log(target: Target, path: Path) -> None:
    async with open_stream(target) as source:
        with destination(path) as file:
            commits, events, warnings = await _copy(source, file)
    for warning in warnings:
        note(f"{warning} A replay stops there.")
    where = "" if path == STANDARD_STREAM else f" to {path}"
    note(f"Exported {counted(events, 'event')} in {counted(commits, 'commit')}{where}.")


def destination(path: Path) -> AbstractContextManager[BufferedIOBase]:
    # /dev/stdout may lead to a file that the shell appends to, and that must not be replaced.
    if path in (STANDARD_STREAM, Path("/dev/stdout")):
        return nullcontext(cast(BufferedIOBase, sys.stdout.buffer))
    return export_file(path)


async def _copy(source: StreamSource, file: BufferedIOBase) -> tuple[int, int, list[str]]:
    commits = events = 0
    unread = False
    warnings: list[str] = []
    with Progress("exporting", source.last) as progress:
        while True:
            try:
                async with aclosing(source.batches()) as batches:
                    async for batch in batches:
                        for entry in batch:
                            write_entry(file, entry)
                            commits, events = commits + 1, events + len(entry.commit.events)
                            if entry.unread and not unread:  # after an upgrade there may be millions
                                unread, kind = True, "decision" if entry.decision else "fact"
                                warnings.append(f"The {kind} at sequence {entry.seq} is copied unread.")
                        progress.reached(source.position)
                return commits, events, warnings
            except BrokenLogError:
                missing = await source.skip_gap()
                if not missing:
                    raise
                span = (
                    f"sequence {missing[0]}"
                    if len(missing) == 1
                    else f"sequences {missing[0]} to {missing[-1]}"
                )
                warnings.append(f"The stream lacks {span}.")
