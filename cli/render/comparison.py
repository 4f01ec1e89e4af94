"""The table of `simulate`: a row for each measure, and a column for each policy."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any

from msgspec.structs import asdict

from rackward.analysis.goodput.figures import CLASSES, Class, Seconds
from rackward.analysis.measures.log_measures import Spread
from rackward.analysis.measures.stops import Cause
from rackward.analysis.text import counted, listed, plain
from rackward.cli.render.table import table
from rackward.events.times import rough_duration
from rackward.sim.assumptions import Assumption
from rackward.sim.past import NEAR, Distance, Recorded
from rackward.sim.simulation import Result, Summary

Row = tuple[str, str, Callable[[Any], str]]  # its name, its field of a summary, and how that is written

_MOST_STOPPED = 20
_SAME = 0.0005


def what_if(recorded: Summary, results: Sequence[Result], assumed: Sequence[Assumption]) -> list[str]:
    lines = comparison([recorded, *(result.summary for result in results)], title="")
    lines += unlike_runs(results)
    for result in results:
        summary, stopped = result.summary, result.stopped
        useful = summary.useful_node_hours - recorded.useful_node_hours
        lost = summary.lost_node_hours - recorded.lost_node_hours
        whom = f"{counted(len(stopped), 'job')}, {counted(summary.stops, 'time')} in all:"
        lines += [
            "",
            f"Simulated, {summary.policy} changes useful node-hours by {round(useful):+,} "
            f"and lost ones by {round(lost):+,}.",
            f"It would have stopped {whom if stopped else 'nobody.'}",
        ]
        for each in stopped[:_MOST_STOPPED]:
            causes = listed([_cause(cause) for cause in each.causes], 3)
            lines.append(plain(f"  {each.job}: {causes} ({each.node_hours:,.1f} node-hours)"))
        if len(stopped) > _MOST_STOPPED:
            lines.append(f"  and {len(stopped) - _MOST_STOPPED:,} more; --json has them all")
    return lines + _assumed(assumed)


def _cause(cause: Cause) -> str:
    purpose = {
        "reclaim": f"to give a spare back to {cause.for_job}",
        "defrag": f"to make room for {cause.for_job}",
        "grow": "to grow",
    }.get(cause.why, "to clear a draining node or rack")
    times = "once" if cause.times == 1 else f"{cause.times:,} times"
    return f"{'requeued' if cause.requeued else 'moved'} {times} {purpose}"


def against_history(
    recorded: Recorded,
    results: Sequence[Result],
    block: Result,
    distance: Distance | None,
    assumed: Sequence[Assumption],
) -> list[str]:
    lines = comparison([recorded, *(result.summary for result in results)], title="")
    lines += ["A blank is what a history cannot tell.", *unlike_runs([*results, block]), ""]
    if distance is None:
        lines.append("block finishes none of these jobs, so nothing can be checked against the history.")
    else:
        lines += _distance(distance)
        lines += (_gain(each, block, distance) for each in results if each.summary.policy != "block")
    return lines + _assumed(assumed)


def unlike_runs(results: Sequence[Result]) -> list[str]:
    """A sentence for each policy that drops jobs that another does not."""
    runs, lines = {result.summary.policy: result.dropped for result in results}, []
    for policy, dropped in runs.items():
        other = max(runs, key=lambda name: len(dropped - runs[name]))
        if jobs := sorted(dropped - runs[other]):
            lines.append(
                plain(
                    f"{policy} is worse than {other} in that it never finishes {counted(len(jobs), 'job')} "
                    f"({listed(jobs, 3)}). With less work to do, its other figures do not compare."
                )
            )
    return ["", *lines] if lines else []


def _distance(distance: Distance) -> list[str]:
    lines = [
        f"Simulated, block's turnaround is {_against(distance.turnaround)} the recorded one, "
        f"and its mean wait is {rough_duration(distance.mean_wait)} "
        f"against {rough_duration(distance.recorded_mean_wait)}.",
        f"It starts {distance.starts_near:.0%} of {counted(distance.jobs, 'job')} "
        f"within {rough_duration(NEAR)} of the recorded start.",
    ]
    if distance.recorded_peak_nodes > distance.fleet_nodes:
        lines.append(
            f"The history has up to {ceil(distance.recorded_peak_nodes):,} nodes in use, and this fleet has "
            f"{distance.fleet_nodes:,}: give the whole fleet, or export only its partitions."
        )
    return lines


def _gain(result: Result, block: Result, distance: Distance) -> str:
    policy = result.summary.policy
    if result.dropped != block.dropped or not block.kept_turnaround:
        return f"{policy} and block do not finish the same jobs, so their turnarounds do not compare."
    change = result.kept_turnaround / block.kept_turnaround - 1
    said = f"Under {policy}, turnaround is {_against(change)} block's"
    if abs(change) < _SAME:
        return f"{said}."
    if abs(change) > abs(distance.turnaround):
        return f"{said}, which is more than block is off by."
    return f"{said}. That is less than block is off by, so do not count on it."


def _against(change: float) -> str:
    return "the same as" if abs(change) < _SAME else f"{abs(change):.1%} {'above' if change > 0 else 'below'}"


def _assumed(assumed: Sequence[Assumption]) -> list[str]:
    return ["", "Assumed:", *(f"  {each.text}" for each in assumed)] if assumed else []


def comparison(summaries: Sequence[Summary | Recorded], title: str = "simulated") -> list[str]:
    slices = sorted({size for summary in summaries for size in summary.wait_by_slice})
    count, whole, tenths, share = "{:,}".format, "{:,.0f}".format, "{:,.1f}".format, "{:.1%}".format
    resized = any(each.shrinks or each.growths for each in summaries if isinstance(each, Summary))
    timed_out = any(each.jobs_timed_out for each in summaries if isinstance(each, Summary))
    rows: list[Row] = [
        (title, "policy", str),
        ("time", "seconds", rough_duration),
        ("jobs finished", "jobs", lambda jobs: f"{jobs.finished:,} of {jobs.submitted:,}"),
        ("jobs rejected", "jobs", lambda jobs: count(jobs.rejected)),
        *([("jobs timed out", "jobs_timed_out", count)] if timed_out else []),
        ("goodput", "goodput", lambda kept: "-" if kept is None else share(kept)),
        *(_lost_to(cause) for cause in CLASSES if cause != "productive" and _shows(cause, summaries)),
        ("occupancy", "occupancy", share),
        ("nodes in use, mean", "nodes_in_use", tenths),
        ("useful node-hours", "useful_node_hours", whole),
        ("lost node-hours", "lost_node_hours", whole),
        ("turnaround in node-hours", "turnaround_node_hours", whole),
        *map(_wait, slices),
        ("recovery (median / p95)", "recovery", _spread),
        ("fragmentation", "fragmentation", share),
        ("split slices", "split_slices", count),
        ("hangs found", "hangs_found", count),
        ("swaps", "swaps", count),
        ("slice moves", "slice_moves", count),
        *((name, name, count) for name in ("shrinks", "growths") if resized),
        ("stops: reclaims", "reclaims", count),
        ("stops: defrag moves", "defrag_moves", count),
        ("stops: cost in node-hours", "stop_node_hours", tenths),
    ]
    columns = [asdict(summary) for summary in summaries]
    cells = [[name, *(cell(own[key]) if key in own else "" for own in columns)] for name, key, cell in rows]
    dropped = [own.get("jobs_dropped", 0) for own in columns]
    row = next(row for row, (_, key, _) in zip(cells, rows, strict=True) if key == "turnaround_node_hours")
    row[1:] = (f">{cell}" if jobs else cell for cell, jobs in zip(row[1:], dropped, strict=True))
    lines = table(cells, figures=True)
    if any(dropped):
        lines.append("> is only a lower bound, since some jobs are rejected or never finish")
    if any("*" in line for line in lines):
        lines.append("* includes some that were still waiting at the end, as far as they had got")
    return lines


def _part(cause: Class, hours: Seconds) -> float:
    return hours[cause] / (sum(hours.values()) or 1.0)


def _shows(cause: Class, summaries: Sequence[Summary | Recorded]) -> bool:
    return any(
        _part(cause, each.node_hours_by_cause) >= _SAME for each in summaries if isinstance(each, Summary)
    )


def _lost_to(cause: Class) -> Row:
    return (f"goodput lost: {cause}", "node_hours_by_cause", lambda hours: f"{_part(cause, hours):.1%}")


def _wait(size: int) -> Row:
    return (f"wait, slice {size} (median / p95)", "wait_by_slice", lambda waits: _spread(waits.get(size)))


def _spread(spread: Spread | None) -> str:
    if spread is None or spread.median is None or spread.p95 is None:
        return "-"
    return f"{'*' if spread.unfinished else ''}{rough_duration(spread.median)} / {rough_duration(spread.p95)}"
