"""Finds the header of a table and splits its rows, whatever separates the columns."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rackward.events.errors import InputError, shown
from rackward.files.messages import Notes, Place, clipped
from rackward.files.text import lines_of, read_text

MAX_ROWS = 10_000_000
MAX_COLUMNS = 1000
MAX_TITLE_LINES = 100
MAX_HEADER_LENGTH = 65_536

# A spreadsheet's error, such as #N/A or #DIV/0!, is a cell and starts no comment.
_COMMENT = re.compile(r"#(?!(?:N/A|NAME\?|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR)!)\s*$)")
_OWN_DELIMITER = re.compile(r"\w++([^\w\s\"']{1,8})\w++\1")  # as from `sacct --delimiter`
_UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]$")
_RULER = re.compile(r"[-=+|:\s]*")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A kind of table."""

    columns: Mapping[str, tuple[str, ...]]  # the headings that each may have, the preferred one first
    required: tuple[str, ...]
    remedy: str  # for a missing column
    instead: Mapping[str, str] = field(default_factory=dict)  # columns that make a required one needless
    from_slurm: bool = False  # Slurm's tools write every cell of every row, and never quote one
    # Repairs a row that has too many cells, given the header's keys. Returns None if it cannot.
    realign: Callable[[Sequence[str], list[str]], list[str] | None] | None = None


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]


@dataclass
class Table:
    """The columns of a layout that a file has. Other columns are dropped as the file is read."""

    path: Path
    layout: Layout
    separator: str
    header_line: int
    header: list[str]
    headings: dict[str, str]  # by column
    rows: list[Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.positions = {column: position for position, column in enumerate(self.headings)}  # in a row
        covered = {*self.headings, *(self.layout.instead.get(column) for column in self.headings)}
        self.missing = [column for column in self.layout.required if column not in covered]
        self.notes = Notes(self.path)

    def unit(self, column: str) -> str:
        """As in the heading `duration (h)`."""
        return found[1] if (found := _UNIT.search(self.headings.get(column, ""))) else ""


def read_table(path: Path | str, layouts: Sequence[Layout]) -> Table:
    """Reads `path` as the layout that its header fits best. Between equals, the earlier one wins."""
    text = read_text(path).replace("\N{ZERO WIDTH SPACE}", "")
    table = _find_header(Path(path), text, layouts)
    place, keys = Place(table.path, table.header_line), [_key(cell) for cell in table.header]
    if text.count("\n", 0, -1) + 1 - place.line > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} rows: give a shorter period.")
    if any(keys[MAX_COLUMNS:]):  # a spreadsheet may save thousands of empty ones
        raise place.error(f"the header has more than {MAX_COLUMNS:,} columns: remove those not needed.")
    wanted = [_key(heading) for heading in table.headings.values()]
    if (twice := [key for key in wanted if keys.count(key) > 1]) and not table.layout.from_slurm:
        raise place.error(f"two columns are called {shown(twice[0])}: keep one.")
    kept = [keys.index(key) for key in wanted]
    table.headings = {column: clipped(heading) for column, heading in table.headings.items()}
    short: list[tuple[int, list[str]]] = []  # the last two rows that lack cells
    for line, cells in _records(table, text):
        first = cells[0].lstrip() if cells else ""
        if _RULER.fullmatch(first) and _RULER.fullmatch("".join(cells)):
            continue
        if _COMMENT.match(first) and (0 in kept or len(cells) != len(keys)):
            table.notes.add("skipped lines that start with #", line)
            continue
        if len(cells) < len(keys) and any(keys[len(cells) : MAX_COLUMNS]):
            table.notes.add("read the cells that rows lack at their end as empty", line)
            short = [*short[-1:], (line, cells)]
        if len(cells) != len(keys):
            cells = _fit(table, line, keys, cells)
        # Most cells of a long history repeat, so interning them saves much of its memory.
        row = Row(line, tuple([sys.intern(cells[position].strip()) for position in kept]))
        # Exports that were joined with `cat` repeat the header. One cell rules that out for most rows.
        if row.cells[1].lower() != table.header[kept[1]].lower() or list(map(_key, row.cells)) != wanted:
            table.rows.append(row)
    # Excel and people leave out empty cells at the end of rows, but not of the last row alone.
    if short and table.rows and short[-1][0] == table.rows[-1].line and (len(short) < 2 or text[-1] != "\n"):
        raise _wrong_cell_count(
            table, *short[-1], "copy the file again if it is cut short, or add the empty cells"
        )
    return table


def _key(heading: str) -> str:
    """`Restart safe`, `restart_safe` and `RestartSafe` are one heading."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", heading).lower())


def _find_header(path: Path, text: str, layouts: Sequence[Layout]) -> Table:
    filled = ((number, line) for number, line in enumerate(lines_of(text), 1) if not line.isspace())
    seen: list[Table] = []
    for number, line in islice(filled, MAX_TITLE_LINES + 1):
        # Of the separators that give every required column, the true one gives the most columns.
        seen += sorted(
            _header_candidates(path, number, line, layouts), key=lambda table: -len(table.headings)
        )
        # Spaces come last, since a title such as "Node start and end" reads as such a header.
        if whole := [table for table in seen if not table.missing and table.separator != " "]:
            return whole[0]
    if not seen:
        raise InputError(
            f"{path} {'has no header row' if text.strip() else 'is empty'}: {layouts[0].remedy}."
        )
    best = min(seen, key=lambda table: (bool(table.missing), -len(table.headings)))
    if missing := " or ".join(best.layout.columns[column][0] for column in best.missing):
        problem = f"the header {shown(best.separator.join(best.header))} has no column {missing}"
        raise Place(path, best.header_line).error(f"{problem}:\n{best.layout.remedy}.")
    return best


def _header_candidates(path: Path, number: int, line: str, layouts: Sequence[Layout]) -> Iterator[Table]:
    """The line as a header, with each separator and layout that finds a column in it."""
    if len(line) > MAX_HEADER_LENGTH:
        return
    own = [found[1]] if (found := _OWN_DELIMITER.match(line)) else []
    for separator in dict.fromkeys([*own, *",;\t|", *([] if re.search("[,;:]", line) else " ")]):
        cells = line.split(separator) if len(separator) > 1 else next(_csv([line], separator))
        cells = [cell.strip() for cell in cells]
        by_key = {_key(cell): cell for cell in reversed(cells)}
        for layout in layouts:
            headings = {
                column: known[0]
                for column, spellings in layout.columns.items()
                if (known := [by_key[key] for key in map(_key, spellings) if key in by_key])
            }
            if headings:
                yield Table(path, layout, separator, number, cells, headings)


def _csv(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _is_parsable(table: Table) -> bool:
    """Whether it is as Slurm's --parsable wrote it, and not as a spreadsheet saved it again."""
    return table.layout.from_slurm and table.separator not in (",", ";", "\t", " ")


def _records(table: Table, text: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, with the line that the row starts on."""
    header, ruler = islice(chain(lines_of(text), [""]), table.header_line - 1, table.header_line + 1)
    lines, first = islice(lines_of(text), table.header_line, None), table.header_line + 1
    starts = [found.start() for found in re.finditer("-+", ruler)] if _RULER.fullmatch(ruler) else []
    if len(table.separator) > 1 or (_is_parsable(table) and '"' not in header):
        yield from enumerate((line.split(table.separator) for line in lines), first)
    elif table.separator == " " and len(starts) == len(table.header):
        # Slurm's columns: only the ruler tells an empty cell, or one with spaces in it, from its neighbours.
        cuts = [slice(*ends) for ends in pairwise([0, *starts[1:], None])]
        yield from enumerate(([line[cut] for cut in cuts] for line in lines), first)
    else:
        # `strict` would refuse a space after a closing quote. An open quote swallows the NUL instead.
        reader = _csv(chain(lines, ["\0"]), table.separator)
        with suppress(csv.Error):
            for cells in reader:
                if cells == ["\0"]:
                    return
                if cells and "\0" in cells[-1]:
                    break
                yield first, cells
                first = table.header_line + reader.line_num + 1
        raise Place(table.path, first).error(
            f"a quote is never closed, or a cell has over {csv.field_size_limit():,} characters: "
            'close the quote, and write a quote inside a cell as "".'
        )


def _fit(table: Table, line: int, keys: list[str], cells: list[str]) -> list[str]:
    """Pads or repairs a row that has another number of cells than the header."""
    layout, width, parsable = table.layout, len(keys), _is_parsable(table)
    if len(cells) < width and not parsable:
        return cells + [""] * (min(width, MAX_COLUMNS) - len(cells))
    if len(cells) > width and layout.realign and (repaired := layout.realign(keys, cells)):
        return repaired + [""] * (width - len(repaired))
    if not parsable and not "".join(cells[width:]).strip():
        return cells
    quote = f"put quotes around any value with {table.separator!r} in it"
    raise _wrong_cell_count(table, line, cells, layout.remedy if parsable else quote)


def _wrong_cell_count(table: Table, line: int, cells: list[str], remedy: str) -> InputError:
    return Place(table.path, line).error(
        f"{shown(table.separator.join(cells).strip())} has {len(cells)} cells, "
        f"and the header has {len(table.header)}:\n{remedy}."
    )
