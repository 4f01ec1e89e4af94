"""A document as JSON, in which no text has a character that could hide or reorder other text."""

import re

from msgspec import json

from rackward.analysis.text import plain

_UNUSUAL = re.compile(r"\\u[0-9a-f]{4}|\\.|[^ -~]")
_encode = json.Encoder().encode


def encode(document: object) -> bytes:
    """Control, bidi and other invisible characters become the escapes that the commands print."""
    data = _encode(document)
    if data.isascii() and b"\\" not in data and b"\x7f" not in data:
        return data
    return _UNUSUAL.sub(_visible, data.decode()).encode()


def _visible(found: re.Match[str]) -> str:
    char = json.decode(f'"{found[0]}"', type=str) if len(found[0]) > 1 else found[0]
    return found[0] if char.isprintable() else plain(char).replace("\\", "\\\\")
