"""A file's text, in whatever encoding an editor or a spreadsheet saved it."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from rackward.events.errors import InputError
from rackward.files.messages import Place, unreadable

MIB = 2**20
MAX_BYTES = 512 * MIB

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive: save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook: save the sheet as CSV",
    b"\x1f\x8b": "is compressed: unpack it with gunzip",
    b"\xfd7zXZ": "is compressed: unpack it with unxz",
    b"\x28\xb5\x2f\xfd": "is compressed: unpack it with unzstd",
    b"{\\rtf": "is rich text: save it as plain text",
}
# What comes along when text is copied from a terminal or a chat: colours, and the fences of a code block.
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[mK]")
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_HOLE = re.compile(r"\n?\0+")
_RAW_LINES = re.compile(rb"[^\r\n]+|[\r\n]+")


def read_text(path: Path | str, max_bytes: int = MAX_BYTES, *, holes: bool = False) -> str:
    """The text of `path`, with no byte-order mark, and with every line ending in `\\n` alone.

    With `holes`, NUL bytes end a line. A log has them where the machine went down before a write was stored.
    """
    path = Path(path)
    text = _decode(path, _read(path, max_bytes))
    if holes and "\0" in text:
        text = _HOLE.sub("\n", text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Place(path, line).error("a NUL byte shows that this is not plain text: save it as UTF-8 text.")
    # Files joined with `cat` have marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    text = _COLOUR.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    return _FENCE.sub("", text) if "```" in text else text


def lines_of(text: str) -> Iterator[str]:
    """Each line with its ending, one at a time, so that a large file is not in memory twice."""
    return (found[0] for found in _LINE.finditer(text))


def _read(path: Path, max_bytes: int) -> bytearray:
    too_large = InputError(f"{path} is larger than the limit of {max_bytes / MIB:g} MiB: give a part of it.")
    data = bytearray()
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            # A pipe has no size to check beforehand.
            while chunk := file.read(MIB):
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
    except OSError as error:
        raise unreadable(path, error) from None
    return data


def _decode(path: Path, data: bytearray) -> str:
    for signature, problem in _NOT_TEXT.items():
        if data.startswith(signature):
            raise InputError(f"{path} {problem}.")
    encoding = _evident_encoding(data)
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise Place(path, line).error(
                f"the {encoding.upper()} text is damaged or cut short here: save the file again as UTF-8."
            ) from None
    # Line by line, since one job name in an old encoding must not garble the UTF-8 ones around it.
    text = bytearray()
    for found in _RAW_LINES.finditer(data):
        text += _as_utf_8(found[0])
    return text.decode()


def _as_utf_8(line: bytes) -> bytes:
    try:
        line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace").encode()
    return line


def _evident_encoding(data: bytearray) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark: in mostly ASCII text, every other byte is zero.
    even, odd = data[0:1024:2], data[1:1024:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
            return encoding
    return None
