"""The table of targets, in Markdown so that it can go into the docs as it is."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    scenario: str
    target: str
    measured: str
    met: bool | None  # None: a figure with no target


def render(rows: Sequence[Row]) -> str:
    verdicts = {True: "met", False: "MISSED", None: ""}
    lines = [("Scenario", "Target", "Measured", "Result")]
    lines += [(row.scenario, row.target, row.measured, verdicts[row.met]) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = [list(map(str.ljust, line, widths)) for line in lines]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
