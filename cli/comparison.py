"""The table of `simulate`: a row for each measure, and a column for each policy."""

from collections.abc import Callable, Sequence

from rackward.analysis.measures import Spread
from rackward.cli.columns import columns
from rackward.events.times import rough_duration
from rackward.sim.simulation import Summary

Row = tuple[str, Callable[[Summary], str]]


def comparison(summaries: Sequence[Summary]) -> list[str]:
    slices = sorted({size for summary in summaries for size in summary.wait_by_slice})
    rows: list[Row] = [
        ("simulated", lambda s: s.policy),
        ("time", lambda s: rough_duration(s.seconds)),
        ("jobs finished", lambda s: f"{s.jobs.finished:,} of {s.jobs.submitted:,}"),
        ("jobs rejected", lambda s: f"{s.jobs.rejected:,}"),
        ("occupancy", lambda s: f"{s.occupancy:.1%}"),
        ("nodes in use, mean", lambda s: f"{s.nodes_in_use:,.1f}"),
        ("useful node-hours", lambda s: f"{s.useful_node_hours:,.0f}"),
        ("lost node-hours", lambda s: f"{s.lost_node_hours:,.0f}"),
        *map(_wait, slices),
        ("recovery (median / p95)", lambda s: _spread(s.recovery)),
        ("fragmentation", lambda s: f"{s.fragmentation:.1%}"),
        ("split slices", lambda s: f"{s.split_slices:,}"),
        ("swaps", lambda s: f"{s.swaps:,}"),
        ("slice moves", lambda s: f"{s.slice_moves:,}"),
        ("stops: reclaims", lambda s: f"{s.reclaims:,}"),
        ("stops: defrag moves", lambda s: f"{s.defrag_moves:,}"),
        ("stops: cost in node-hours", lambda s: f"{s.stop_node_hours:,.1f}"),
    ]
    lines = columns([[title, *map(cell, summaries)] for title, cell in rows])
    if any("*" in line for line in lines):
        lines.append("* includes some that were still waiting at the end, as far as they had got")
    return lines


def _wait(size: int) -> Row:
    return (f"wait, slice {size} (median / p95)", lambda s: _spread(s.wait_by_slice.get(size)))


def _spread(spread: Spread | None) -> str:
    if spread is None or spread.median is None or spread.p95 is None:
        return "-"
    return f"{'*' if spread.unfinished else ''}{rough_duration(spread.median)} / {rough_duration(spread.p95)}"
