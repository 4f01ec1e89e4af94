"""A table of a config file, whose errors name the file, the line, the key and what it takes."""

import datetime
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from rackward.events.errors import InputError
from rackward.events.jobs import MAX_SECONDS
from rackward.events.times import parse_duration
from rackward.files.messages import did_you_mean, shown
from rackward.files.text import MIB, read_text

S = TypeVar("S", bound=msgspec.Struct)

_MAX_BYTES = 4 * MIB
_HEADER = re.compile(r"\s*(\[\[?)([^\[\]=]+)\]\]?\s*(?:#.*)?")
_KEY = re.compile(r"""\s*([\w."' -]+)=""")
_CURLY_QUOTES = re.compile("[\u2018\u2019\u201c\u201d]")
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Table:
    values: Mapping[str, Any]
    origin: str  # the file, or the flag that stands in for one
    text: str = ""
    keys: tuple[str | int, ...] = ()  # the way to it from the top
    secret: bool = False  # no message shows a value

    def error(self, key: str | None, problem: str) -> InputError:
        line = _line_of(self.text, self.keys if key is None else (*self.keys, key))
        return InputError(f"{self.origin}, line {line}: {problem}" if line else f"{self.origin}: {problem}")

    def only(self, known: Collection[str], homes: Mapping[str, str] | None = None) -> None:
        """Refuses other keys. `homes` says where some of those belong."""
        for key in self.values:
            if key in known:
                continue
            where = f" in {self.title}" if self.keys else ""
            if homes and key in homes:
                raise self.error(key, f"{key} does not belong here: put it {homes[key]}.")
            hint = did_you_mean(key, known) or f"; the keys are {', '.join(known)}"
            raise self.error(key, f"unknown key {shown(key)}{where}{hint}.")

    @property
    def title(self) -> str:
        name = ".".join(key for key in self.keys if isinstance(key, str))
        return f"[[{name}]]" if self.keys and isinstance(self.keys[-1], int) else f"[{name}]"

    def table(self, key: str) -> "Table":
        inner = replace(self, values=self.values.get(key, {}), keys=(*self.keys, key))
        if not isinstance(inner.values, dict):
            raise self.error(key, f"{key} must be one table: write {inner.title}, with its keys below.")
        return inner

    def tables(self, key: str) -> list["Table"]:
        items = self.values.get(key, [])
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.error(key, f"{key} must be a list of tables: start each with [[{key}]].")
        return [replace(self, values=item, keys=(*self.keys, key, at)) for at, item in enumerate(items)]

    def without(self, *keys: str) -> "Table":
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The value as a `kind`. A number may be in quotes, and a duration in any spelling."""
        if key not in self.values:
            return default
        value, info = self.values[key], _present(inspect.type_info(kind))
        if is_duration(kind) and isinstance(value, str | datetime.time):  # TOML reads 01:30:00 as a time
            try:
                return parse_duration(str(value))
            except InputError as error:
                raise self.error(key, f"{key}: {error}") from None
        if isinstance(info, inspect.BoolType) and isinstance(value, str):
            value = _SWITCHES.get(value.lower(), value)
        try:
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            given = "" if self.secret else f", not {_written(value)}"
            if (wanted := _wanted(info)) is None:
                raise self.error(key, f"{key}: {error}.") from None
            raise self.error(key, f"{key} takes {wanted}{given}.") from None

    def fields(self, struct: type[msgspec.Struct]) -> dict[str, Any]:
        """The fields of `struct` that the table has, each checked."""
        fields = msgspec.structs.fields(struct)
        return {f.name: self.get(f.encode_name, f.type) for f in fields if f.encode_name in self.values}

    def build(self, struct: type[S]) -> S:
        fields = msgspec.structs.fields(struct)
        self.only([field.encode_name for field in fields])
        for field in fields:
            if field.required and field.encode_name not in self.values:
                raise self.error(None, f"{self.title} lacks {field.encode_name}: add it.")
        try:
            return struct(**self.fields(struct))
        except (TypeError, ValueError) as error:  # from a struct that checks its keys against each other
            raise self.error(None, f"{self.title}: {error}") from None


def read_table(path: Path) -> Table:
    text = read_text(path, _MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return Table(tomllib.loads(text), str(path), text)
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be a config: check the path.") from None
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        number = int(found[1]) if found else text.rstrip().count("\n") + 1
        # The line itself is not shown, since it may hold a password.
        remedy = _syntax_remedy(problem, text.split("\n")[number - 1])
        raise InputError(f"{path}, line {number}: this is not TOML ({problem}): {remedy}.") from None


def is_duration(kind: Any) -> bool:
    info = _present(inspect.type_info(kind))
    return isinstance(info, inspect.FloatType) and info.le == MAX_SECONDS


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


def _present(info: inspect.Type) -> inspect.Type:
    """The type without its None, which TOML cannot write."""
    if isinstance(info, inspect.UnionType):
        others = [option for option in info.types if not isinstance(option, inspect.NoneType)]
        return others[0] if len(others) == 1 else info
    return info


def _wanted(info: inspect.Type) -> str | None:
    match info:
        case inspect.FloatType() if info.le == MAX_SECONDS:
            return 'a duration from 0 to 100 years, such as 90 or "15m"'
        case inspect.IntType() | inspect.FloatType():
            number = "a whole number" if isinstance(info, inspect.IntType) else "a number"
            return number if info.ge is None or info.le is None else f"{number} from {info.ge} to {info.le}"
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType():
            return " or ".join(f'"{value}"' for value in info.values)
        case inspect.StrType():
            return f"1 to {info.max_length} characters in quotes" if info.max_length else "text in quotes"
    return None


def _written(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a table"
    return shown(value) if isinstance(value, str) else str(value).lower()[:80]


def _line_of(text: str, keys: tuple[str | int, ...]) -> int:
    """The first line that comes nearest to `keys`, or 0. tomllib keeps no positions."""
    best, nearest = 0, 0
    table: tuple[str | int, ...] = ()
    counts: dict[tuple[str | int, ...], int] = {}
    for number, line in enumerate(text.split("\n"), 1):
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
        shared = min(len(here), len(keys))
        if here[:shared] == keys[:shared] and shared > nearest:
            best, nearest = number, shared
    return best


def _dotted(name: str) -> tuple[str | int, ...]:
    return tuple(part.strip(" \t\"'") for part in name.split("."))
