"""The values in a table's cells. Where one cell is ambiguous, the rest of the file decides."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from rackward.events.errors import InputError
from rackward.events.jobs import MAX_SECONDS
from rackward.events.times import parse_duration
from rackward.files import dates, numbers
from rackward.files.messages import Place, shown
from rackward.files.table import Row, Table

# No run is 31 years long, so a number from here on is a Unix time (September 2001 or later).
FIRST_UNIX_TIME = 1_000_000_000

# A spreadsheet cell that loses its date format shows days since 1900, with the time as a long fraction.
_SERIAL_DATE = re.compile(r"(?:4[0-9]|5[0-4])[0-9]{3}(?:[.,](?P<fraction>[0-9]+))?")
_ABSENT = frozenset(["", "-", "na", "n/a", "nan", "nat", "none", "null", "unknown", "\\n"])
_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "on", "x", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "off", "falsch", "faux", "falso"], False),
}
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]),(?=[0-9]{1,2}\s*[a-zA-Z])")


class Moment(NamedTuple):
    seconds: float
    # Whether they count from 1970, rather than from the start of the run.
    absolute: bool


class Cells:
    """Reads values from rows. A column that the file lacks reads as empty cells."""

    def __init__(self, table: Table, *, numeric: Sequence[str], times: Sequence[str]) -> None:
        self._table = table
        self._numeric = [*numeric, *times]
        self._times = times
        # The first line with a timestamp that has a time zone, and the first with one that has none.
        self._zoned: dict[bool, int] = {}
        # For each column, the most digits in a number that has nothing but digits.
        self._widest: dict[str, int] = {}

    def text(self, row: Row, column: str) -> str:
        position = self._table.positions.get(column)
        return "" if position is None else row.cells[position]

    def has(self, row: Row, column: str) -> bool:
        return self.text(row, column).lower() not in _ABSENT

    def error(self, row: Row, column: str, problem: str) -> InputError:
        text = self.text(row, column)
        return self.place(row).error(f"{self._table.headings[column]} {shown(text)} {problem}.")

    def place(self, row: Row) -> Place:
        return Place(self._table.path, row.line)

    def flag(self, row: Row, column: str) -> bool:
        value = _FLAGS.get(self.text(row, column).lower())
        if value is None and self.has(row, column):
            raise self.error(row, column, "is neither true nor false: write one of those")
        return bool(value)

    def integer(self, row: Row, column: str, lowest: int, highest: int) -> int:
        value = self._number(row, column, whole=True)
        if value is None or not value.is_integer() or not lowest <= value <= highest:
            raise self.error(
                row, column, f"is not allowed: write a whole number from {lowest:,} to {highest:,}"
            )
        return int(value)

    def duration(self, row: Row, column: str) -> float:
        value, unit = self._number(row, column), self._table.units.get(column, "")
        if value is not None and not unit and 0 <= value <= MAX_SECONDS:
            return value
        text = _DECIMAL_COMMA.sub(".", self.text(row, column)) if value is None else f"{value:.15g}{unit}"
        try:
            return parse_duration(text)
        except InputError as error:
            raise self.place(row).error(f"{self._table.headings[column]} {error}") from None

    def moment(self, row: Row, column: str) -> Moment:
        """A timestamp, a Unix time, or a duration from the start."""
        text = self.text(row, column)
        if not text.isdigit() and (found := dates.readings(text)):
            return Moment(self._timestamp(row, column, found), absolute=True)
        try:
            seconds = self.duration(row, column)
        except InputError:
            if self._number(row, column) is not None:
                raise
            problem = "is not a time: write seconds from the start, or a timestamp like 2026-03-01T09:30:00Z"
            raise self.error(row, column, problem) from None
        if seconds < FIRST_UNIX_TIME and self._table.layout.from_slurm:
            problem = (
                "is not a timestamp: export again with SLURM_TIME_FORMAT unset, and use the file as it is"
            )
            raise self.error(row, column, problem)
        if self._has_serial_dates:
            problem = (
                "looks like a spreadsheet's date as a number: format the column as a date and time, "
                f"or call it '{self._table.headings[column]} (s)' if these are seconds"
            )
            raise self.error(row, column, problem)
        return Moment(seconds, absolute=seconds >= FIRST_UNIX_TIME)

    def _number(self, row: Row, column: str, *, whole: bool = False) -> float | None:
        text = self.text(row, column)
        if text.isascii() and text.isdigit():
            return float(text)
        found = numbers.readings(text)
        if len(set(found.values())) < 2:
            return next(iter(found.values()), None)
        if mark := self._decimal_mark or self._mark_in_column(column, text):
            return found[mark]
        small, large = sorted(found.values(), key=abs)
        if whole and not small.is_integer():
            return large
        problem = (
            f"may be {small:g} or {large:.0f}: write it with no thousands separator, or a fourth decimal"
        )
        raise self.error(row, column, problem)

    def _mark_in_column(self, column: str, text: str) -> str:
        """The decimal mark that goes with the file's separator, if the column's plain numbers bear it out."""
        separator = self._table.separator
        mark = "," if separator == ";" else "."
        if column not in self._widest:
            plain = (len(cell) for cell in self._texts([column]) if cell.isdigit())
            self._widest[column] = max(plain, default=0)
        widest = self._widest[column]
        if mark in text:
            # Beside 3600, which has no thousands separator, 1.234 has none either.
            return mark if separator == "," or widest > 3 else ""
        # Beside 60, which has no decimals, 3,600 has no three of them.
        return mark if 0 < widest <= 3 and column in self._padded else ""

    def _timestamp(self, row: Row, column: str, found: dict[str, dates.Timestamp]) -> float:
        if len(found) == 2 and found["day"] == found["month"]:
            stamp = found["day"]
        elif self._date_order in found:
            stamp = found[self._date_order]
        else:
            problem = (
                "may have the day or the month first, and the other dates do not settle it: "
                "write dates as 2026-03-01 09:30:00"
            )
            raise self.error(row, column, problem)
        self._zoned.setdefault(stamp.zoned, row.line)
        if len(self._zoned) == 2:
            problem = (
                f"has {'a' if stamp.zoned else 'no'} time zone, unlike a time on line "
                f"{self._zoned[not stamp.zoned]}: give every time a zone, or none"
            )
            raise self.error(row, column, problem)
        return stamp.epoch

    @cached_property
    def _decimal_mark(self) -> str:
        return self._only_style(self._numeric, numbers.readings)

    @cached_property
    def _padded(self) -> set[str]:
        """Columns with a number such as 3,600, whose last zero would be idle if it were a decimal."""
        padded = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{2}0").fullmatch
        return {column for column in self._numeric if any(map(padded, self._texts([column])))}

    @cached_property
    def _has_serial_dates(self) -> bool:
        if self._table.units.keys() & set(self._times):
            return False
        longest = 0
        for text in self._texts(self._times):
            if found := _SERIAL_DATE.fullmatch(text):
                longest = max(longest, len(found["fraction"] or ""))
            elif text.lower() not in _ABSENT:
                return False
        return longest > 3

    @cached_property
    def _date_order(self) -> str:
        return self._only_style(self._times, dates.readings)

    def _only_style(self, columns: Sequence[str], readings: Callable[[str], Mapping[str, object]]) -> str:
        """The one way of reading that some cell needs and no cell rules out, if there is one."""
        needed = {next(iter(found)) for found in map(readings, self._texts(columns)) if len(found) == 1}
        return needed.pop() if len(needed) == 1 else ""

    def _texts(self, columns: Sequence[str]) -> Iterator[str]:
        return (self.text(row, column) for row in self._table.rows for column in columns)
