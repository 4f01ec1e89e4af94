"""A TOML file's values, and the lines that its keys are on."""

import re
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Any

from rackward.events.errors import InputError
from rackward.files.messages import Place, clipped
from rackward.files.text import MIB, lines_of, read_text

MAX_BYTES = 4 * MIB
MAX_DEPTH = 32

Keys = tuple[str | int, ...]  # the way to a value from the top

_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
# tomllib needs time and memory for the square of a dotted key's length: gigabytes for a line of 50 kB.
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)
_HEADER = re.compile(r"\s*+(\[\[?)([^\[\]=]++)\]\]?\s*+(?:#.*)?\n?")
_KEY = re.compile(r"""\s*+([\w."' -]++)=""")
_CURLY_QUOTES = re.compile("[\u2018\u2019\u201c\u201d]")


def read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """The values, and the text for `line_of`."""
    text = read_text(path, MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    too_deep = InputError(f"{path} nests more than {MAX_DEPTH} deep, which no setting does: check the path.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        problem, _, place = str(error).rpartition(" (at ")
        if not problem:  # Python's own limit on digits, which comes with no place
            raise InputError(f"{path} has a number of thousands of digits: correct it.") from None
        found = re.match(r"line (\d+)", place)
        number = int(found[1]) if found else text.rstrip().count("\n") + 1
        # The line itself is not shown, since it may hold a password.
        remedy = _syntax_remedy(problem, text.split("\n")[number - 1])
        raise Place(path, number).error(f"this is not TOML ({clipped(problem)}): {remedy}.") from None
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH):
        level = [inner for outer in level for inner in _within(outer) if isinstance(inner, dict | list)]
    if level:
        raise too_deep
    return values, text


def line_of(text: str, keys: Keys) -> int:
    """The first line that comes nearest to `keys`, or 0. tomllib keeps no positions."""
    stated, passed = _key_lines(text)
    above = (stated.get(keys[:length], 0) for length in range(len(keys), 0, -1))
    return passed.get(keys) or next(filter(None, above), 0)


def _within(value: dict[str, Any] | list[Any]) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value


def _syntax_remedy(problem: str, line: str) -> str:
    if _CURLY_QUOTES.search(line):
        return 'replace the curly quotes with "'
    if "overwrite" in problem or "twice" in problem:
        return "give each key and table once"
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "write true and false in lower case"
    if "\\" in line:
        return "put text with a backslash in single quotes"
    return 'write KEY = VALUE, with text and durations in quotes, as in hold_after = "10m"'


@lru_cache(maxsize=1)
def _key_lines(text: str) -> tuple[dict[Keys, int], dict[Keys, int]]:
    """The first line that states each key or table, and the first that is it or within it."""
    stated: dict[Keys, int] = {}
    passed: dict[Keys, int] = {}
    counts: dict[Keys, int] = {}
    table: Keys = ()
    for number, line in enumerate(lines_of(text), 1):
        if header := _HEADER.fullmatch(line):
            table = _dotted(header[2])
            if header[1] == "[[":
                counts[table] = counts.get(table, -1) + 1
                table = (*table, counts[table])
            here = table
        elif key := _KEY.match(line):
            here = (*table, *_dotted(key[1]))
        else:
            continue
        stated.setdefault(here, number)
        while here and here not in passed:
            passed[here], here = number, here[:-1]
    return stated, passed


def _dotted(name: str) -> Keys:
    return tuple(part.strip(" \t\"'") for part in name.split(".", MAX_DEPTH))
