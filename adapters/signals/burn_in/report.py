"""What one run of a tool said. Its words are all ours: a test's output may hold secrets."""

import json
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Report(Struct, frozen=True):
    tool: str
    fault: str = ""  # of the hardware
    untested: str = ""  # why it tested nothing, or not all that it should
    cut: bool = False  # it stops before its end
    note: str = ""  # what blames nobody
    oddity: str = ""  # what may be a fault, or the design
    bandwidth: float | None = None  # GB/s
    measured: str = ""  # what `bandwidth` is of
    brief: bool = False  # its messages were too small to fill a link
    uneven: str = ""  # which link is much slower than the others
    hosts: frozenset[str] = frozenset()


def json_reports(
    tool: str, text: str, start: re.Pattern[str], shape: type[T], read: Callable[[T], Report]
) -> Iterator[Report]:
    """Of each JSON object in `text` that begins where a match of `start` ends."""
    end = 0
    while found := start.search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, found.end())
            document = msgspec.convert(value, shape, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError):
            yield Report(tool, cut=True)
            return
        yield read(document)
