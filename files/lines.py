"""The lines of a file that may be compressed, or too large for memory."""

import os
import sys
import zlib
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper
from pathlib import Path

from rackward.files.gzip_stream import GzipStream
from rackward.files.messages import Place, unreadable

STANDARD_STREAM = Path("-")
# NATS stores no larger message, so no event is longer.
MAX_LINE = 64 * 2**20
MAX_BLANK_LINES = 10_000  # in a row, or a pipe of nothing else would be read for ever

_GZIP = b"\x1f\x8b"
# Files joined with `cat` have marks in the middle, and DOS tools end a file with Ctrl-Z.
_PADDING = " \t\n\ufeff\x1a"


class LineReader:
    """Iterates over the lines that are not blank, stripped. `-` is standard input."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._line = 0
        self._file: BufferedReader | None = None

    @property
    def place(self) -> Place:
        return Place(self.path, self._line)

    @property
    def share_read(self) -> float:
        """Of the file's bytes, while it is open. Of a pipe it is not known, and 0."""
        file = self._file
        if file is None or file.closed or not file.seekable():
            return 0.0
        return min(file.tell() / max(os.fstat(file.fileno()).st_size, 1), 1.0)

    def __iter__(self) -> Iterator[str]:
        self._line = filled = 0
        piped = self.path == STANDARD_STREAM
        try:
            source = sys.stdin.fileno() if piped else self.path
            with open(source, "rb", closefd=not piped) as file, _as_text(file) as text:
                self._file = file
                while line := text.readline(MAX_LINE + 1):
                    self._line += 1
                    if len(line) > MAX_LINE:
                        raise self.place.error(
                            f"it is over {MAX_LINE >> 20} MiB long: give one event a line."
                        )
                    if line := line.strip(_PADDING):
                        filled = self._line
                        yield line
                    elif self._line - filled > MAX_BLANK_LINES:
                        raise self.place.error(
                            f"over {MAX_BLANK_LINES:,} lines in a row are blank: give one event a line."
                        )
        except (EOFError, zlib.error):
            raise Place(self.path, self._line + 1).error(
                "the file is damaged or cut short here or soon after: copy it again."
            ) from None
        except OSError as error:
            raise unreadable(self.path, error) from None


def unpacked(file: BufferedReader) -> BufferedReader:
    return BufferedReader(GzipStream(file)) if file.peek(2).startswith(_GZIP) else file


def _as_text(file: BufferedReader) -> TextIOWrapper:
    # A bad byte then fails in its own line, and not where its block is decoded.
    return TextIOWrapper(unpacked(file), "utf-8", "surrogateescape")
