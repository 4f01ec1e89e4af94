"""Finds the header of a table and splits its rows, whatever separates the columns."""

import csv
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rackward.events.errors import InputError
from rackward.files.messages import Notes, Place, clipped, shown
from rackward.files.text import lines_of, read_text

MAX_ROWS = 10_000_000
MAX_COLUMNS = 1000
MAX_TITLE_LINES = 100
MAX_HEADER_LENGTH = 65_536

_SEPARATORS = (",", ";", "\t", "|", " ")
_UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]$")
_RULER = re.compile(r"[-=+|:\s]*")
_INVISIBLE = "\N{ZERO WIDTH SPACE}"

# Mends a row that has too many cells, given the header's keys. Returns None if it cannot.
Realign = Callable[[Sequence[str], list[str]], list[str] | None]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A kind of table."""

    # Each column with the headings that it may have, the preferred one first.
    columns: Mapping[str, tuple[str, ...]]
    required: tuple[str, ...]
    # What to do about a missing column.
    remedy: str
    # Slurm's tools write every cell of every row, and never quote one.
    from_slurm: bool = False
    realign: Realign | None = None


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]


@dataclass(kw_only=True)
class Table:
    """The columns of a layout that a file has. Other columns are dropped as the file is read."""

    path: Path
    layout: Layout
    separator: str
    header_line: int
    # For each column, its position in a row's cells, its heading, and the unit in that, as in "duration (h)".
    positions: dict[str, int]
    headings: dict[str, str]
    units: dict[str, str]
    ignored: list[str]
    notes: Notes
    rows: list[Row] = field(default_factory=list)


class _Header(NamedTuple):
    line: int
    text: str
    separator: str
    cells: list[str]
    layout: Layout
    # Where each column is among the cells.
    positions: dict[str, int]

    @property
    def missing(self) -> list[str]:
        return [column for column in self.layout.required if column not in self.positions]


def read_table(path: Path | str, layouts: Sequence[Layout]) -> Table:
    """Reads `path` as the layout that its header fits best. Between equals, the earlier one wins."""
    path = Path(path)
    text = read_text(path)
    header = _find_header(path, text, layouts)
    # By its lines, so that the refusal comes before the rows take memory.
    if text.count("\n", 0, -1) + 1 - header.line > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} rows: give a shorter period.")
    if any(header.cells[MAX_COLUMNS:]):  # a spreadsheet may save thousands of empty ones
        raise Place(path, header.line).error(
            f"the header has more than {MAX_COLUMNS:,} columns: remove those that are not needed."
        )
    keys = [_key(cell) for cell in header.cells]
    headings = {column: header.cells[position] for column, position in header.positions.items()}
    for column, position in header.positions.items():
        if keys.count(keys[position]) > 1 and not header.layout.from_slurm:
            raise Place(path, header.line).error(
                f"two columns are called {shown(headings[column])}: keep one."
            )
    kept = list(header.positions.values())
    kept_keys, second_heading = [keys[position] for position in kept], header.cells[kept[1]].lower()
    table = Table(
        path=path,
        layout=header.layout,
        separator=header.separator,
        header_line=header.line,
        positions={column: position for position, column in enumerate(header.positions)},
        headings={column: clipped(cell) for column, cell in headings.items()},
        units={column: found[1] for column, cell in headings.items() if (found := _UNIT.search(cell))},
        ignored=[cell for position, cell in enumerate(header.cells) if cell and position not in kept],
        notes=Notes(path),
    )
    for line, cells in _records(path, text, header):
        first = cells[0].lstrip() if cells else ""
        if _RULER.fullmatch(first) and _RULER.fullmatch("".join(cells)):
            continue
        if first.startswith("#") and (0 in kept or len(cells) != len(keys)):
            table.notes.add("skipped lines that start with #", line)
            continue
        if len(cells) != len(keys):
            cells = _fit(Place(path, line), header, keys, cells)
        # Most cells of a long history repeat, so interning them saves much of its memory.
        row = Row(line, tuple([sys.intern(cells[position].strip().strip(_INVISIBLE)) for position in kept]))
        # Exports that were joined with `cat` repeat the header. One cell rules that out for most rows.
        if row.cells[1].lower() != second_heading or [_key(cell) for cell in row.cells] != kept_keys:
            table.rows.append(row)
    return table


def _key(heading: str) -> str:
    """`Restart safe`, `restart_safe` and `RestartSafe` are one heading."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", heading).lower())


def _find_header(path: Path, text: str, layouts: Sequence[Layout]) -> _Header:
    filled = ((number, line) for number, line in enumerate(lines_of(text), 1) if not line.isspace())
    headers: list[_Header] = []
    for number, line in islice(filled, MAX_TITLE_LINES + 1):
        # Of the separators that give every required column, the true one gives the most columns.
        on_line = sorted(_headers(number, line, layouts), key=lambda header: -len(header.positions))
        for header in on_line:
            if not header.missing and header.separator != " ":
                return header
        headers += on_line
    # Columns parted by spaces come last, since a title such as "Node start and end" has their words too.
    nearest = min(headers, key=lambda header: (bool(header.missing), -len(header.positions)), default=None)
    if nearest and not nearest.missing:
        return nearest
    if nearest is None:
        problem = "has no header row" if text.strip() else "is empty"
        raise InputError(f"{path} {problem}: {layouts[0].remedy}.")
    missing = " or ".join(nearest.layout.columns[column][0] for column in nearest.missing)
    raise Place(path, nearest.line).error(
        f"the header {shown(nearest.text.strip())} has no column {missing}:\n{nearest.layout.remedy}."
    )


def _headers(number: int, line: str, layouts: Sequence[Layout]) -> Iterator[_Header]:
    if len(line) > MAX_HEADER_LENGTH:
        return
    for separator in _SEPARATORS:
        if separator == " " and re.search("[,;:]", line):
            continue
        cells = [cell.strip() for cell in next(_reader(iter([line]), separator))]
        where = {_key(cell): position for position, cell in reversed(list(enumerate(cells)))}
        for layout in layouts:
            positions = {
                column: found[0]
                for column, headings in layout.columns.items()
                if (found := [where[key] for key in map(_key, headings) if key in where])
            }
            if positions:
                yield _Header(number, line, separator, cells, layout, positions)


def _reader(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _records(path: Path, text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, with the line that the row starts on."""
    lines = islice(lines_of(text), header.line, None)
    if header.layout.from_slurm and header.separator == "|" and '"' not in header.text:
        return enumerate((line.split("|") for line in lines), header.line + 1)
    ruler = next(islice(lines_of(text), header.line, None), "")
    spans = [found.span() for found in re.finditer("-+", ruler)]
    if header.separator == " " and _RULER.fullmatch(ruler) and len(spans) == len(header.cells):
        # Slurm's columns: only the ruler tells an empty cell, or one with spaces in it, from its neighbours.
        starts = [0, *(start for start, _ in spans[1:]), None]
        cuts = [slice(starts[column], starts[column + 1]) for column in range(len(spans))]
        return enumerate(([line[cut] for cut in cuts] for line in lines), header.line + 1)
    return _quoted_records(path, lines, header)


def _quoted_records(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    last = header.line
    ended = False

    def counted() -> Iterator[str]:
        nonlocal last, ended
        for line in lines:
            last += 1
            yield line
        ended = True

    first = last + 1
    try:
        # The strict reader would refuse a space after a closing quote, so an open quote is caught here.
        for cells in _reader(counted(), header.separator):
            if ended:
                break
            yield first, cells
            first = last + 1
        else:
            return
    except csv.Error:
        pass
    raise Place(path, first).error(
        f"a quote is never closed, or a cell has over {csv.field_size_limit():,} characters: "
        'close the quote, and write a quote inside a cell as "".'
    )


def _fit(place: Place, header: _Header, keys: list[str], cells: list[str]) -> list[str]:
    """Pads or mends a row that has another number of cells than the header."""
    layout, width = header.layout, len(keys)
    unquoted = layout.from_slurm and header.separator == "|"
    if len(cells) < width and not unquoted:
        return cells + [""] * (min(width, MAX_COLUMNS) - len(cells))
    if len(cells) > width and layout.realign and (mended := layout.realign(keys, cells)):
        return mended + [""] * (width - len(mended))
    if not unquoted and not "".join(cells[width:]).strip():
        return cells
    remedy = layout.remedy if unquoted else f"put quotes around any value with {header.separator!r} in it"
    raise place.error(
        f"{shown(header.separator.join(cells).strip())} has {len(cells)} cells, "
        f"and the header has {width}:\n{remedy}."
    )
