"""`status` for people: the racks, one line each and one character a node, and then the tables."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from string import ascii_uppercase
from typing import NamedTuple

from rackward.analysis.cells import (
    FOREIGN,
    HELD,
    PROVING,
    SHARED,
    SHARED_SPARE,
    SPARE,
    STANDBY,
    UNUSABLE,
    cell_of,
    is_lent,
    is_shared,
    rack_notes,
)
from rackward.analysis.status import NodeStatus, RackStatus, Status, status_of
from rackward.analysis.text import counted, host_list, plain, to_the_second
from rackward.cli.render.screen import paint, say
from rackward.cli.render.status_tables import host_tables, job_tables, pool_lines
from rackward.events.reasons import job_called
from rackward.state.cluster import Cluster

_LEGEND = "A job  a lent spare  + spare  = standby  . idle  # held  ! failed  ~ draining  ? suspect/unknown"
_COLOURS = {
    SHARED_SPARE: "green",
    SPARE: "green",
    STANDBY: "green",
    HELD: "magenta",
    "!": "red",
    "~": "yellow",
    "?": "yellow",
    PROVING: "yellow",
}
_JOB_COLOURS = ("blue", "cyan", "bright_blue", "bright_cyan")

MAX_RACKS = 300  # beyond it, only those that need attention are drawn
_MOST_IN_TROUBLE = 50
_JOBS_A_RACK = 5
_ALIGNED_CELLS = 72
_NODES_WIDTH = 40


class RackRow(NamedTuple):
    name: str
    cells: str
    jobs: str
    notes: str


def print_status(cluster: Cluster, now: float, everything: bool = False) -> None:
    """`now` is in the log's time. Without `everything`, long lists are cut."""
    status = status_of(cluster)
    sections = (
        [_headline(status, now)],
        _rack_map(status, everything),
        *job_tables(cluster, status, now, everything),
        *host_tables(status, everything),
        pool_lines(cluster, status, now),
    )
    say(["\n\n".join("\n".join(section) for section in sections if section)])


def _headline(status: Status, now: float) -> str:
    when = f"sequence {status.seq}" + (f", {to_the_second(now)}" if status.seq else "")
    return f"{fleet_summary(status)} ({when})"


def fleet_summary(status: Status) -> str:
    nodes = status.nodes.values()
    counts: dict[str, int] = {
        "busy": sum(node.job is not None for node in nodes),
        "idle": sum(node.job is None and node.health == "healthy" and not node.unusable for node in nodes),
    }
    if unusable := sum(node.job is None and bool(node.unusable) for node in nodes):
        counts["unusable"] = unusable
    counts.update(Counter(node.health for node in nodes if node.health != "healthy").items())
    states = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    spares = counted(sum(node.kept for node in nodes), "spare")
    lent = sum(map(is_lent, nodes))
    if not nodes:
        return "No racks yet"
    fleet = f"{counted(len(status.racks), 'rack')}, {counted(len(nodes), 'node')}"
    return f"{fleet}: {states}; {spares}, {lent:,} lent"


def _rack_map(status: Status, everything: bool) -> list[str]:
    if everything or len(status.racks) <= MAX_RACKS:
        return _drawn(status, rack_rows(status, everything))
    troubled = _in_trouble(status)
    worst = sorted(troubled[:_MOST_IN_TROUBLE])
    rest = {name: status.racks[name] for name in status.racks.keys() - troubled}
    kept = Counter(node.rack for node in status.nodes.values() if node.kept and node.job is None)
    empty = sum(rack.free == rack.size for rack in rest.values())
    full = sum(rack.free <= kept[name] and rack.free < rack.size for name, rack in rest.items())
    use = f"{full:,} full, {len(rest) - full - empty:,} partly used, {empty:,} empty"
    more = f"{len(troubled) - len(worst):,} more that need attention, and " * (len(troubled) > len(worst))
    summary = f"Not drawn: {more}{counted(len(rest), 'rack')} in order ({use}); --all draws them"
    return [*_drawn(status, rack_rows(status, everything, worst)), summary]


def _in_trouble(status: Status) -> list[str]:
    """The worst first."""
    odd = {node.rack for node in status.nodes.values() if node.unusable or node.held_for}
    weights = {
        # Maintenance takes a whole rack out, but on purpose.
        name: (rack.incident, bool(rack.refusal), 0 if rack.window else rack.size - rack.healthy)
        for name, rack in status.racks.items()
        if rack.incident or rack.refusal or rack.window or rack.healthy < rack.size or name in odd
    }
    return sorted(weights, key=weights.__getitem__, reverse=True)


def _drawn(status: Status, rows: list[RackRow]) -> list[str]:
    if not rows:
        return []
    name_width = max(len(plain(row.name)) for row in rows)
    cells_width = min(max(len(row.cells) for row in rows), _ALIGNED_CELLS)
    lines: list[str] = []
    for pool, own in groupby(rows, lambda row: status.racks[row.name].pool):
        if len(status.pools) > 1:
            lines.append(paint(f"pool {plain(pool)}", None, bold=True))
        for row in own:
            cells = painted(row.cells) + " " * (cells_width - len(row.cells))
            caption = "; ".join(filter(None, (row.jobs, row.notes)))
            lines.append(f"{plain(row.name):<{name_width}}  {cells}  {plain(caption)}".rstrip())
    return [*lines, "", legend(status)]


def rack_rows(status: Status, everything: bool, only: Sequence[str] | None = None) -> list[RackRow]:
    """By pool, and then by name. Their text is not yet safe to print."""
    racks: dict[str, dict[str, NodeStatus]] = {name: {} for name in (status.racks if only is None else only)}
    for name, node in status.nodes.items():
        if node.rack in racks:
            racks[node.rack][name] = node
    rows: list[RackRow] = []
    letters: dict[str, str] = {}
    foreign = {name for name, job in status.jobs.items() if job.kind == "foreign"}
    hosted = {name for name, job in status.jobs.items() if job.kind == "hosted"}
    for name in sorted(racks, key=lambda name: status.racks[name].pool):
        nodes = racks[name]
        jobs = [node.job for node in nodes.values() if node.job and not is_shared(node)]
        here = _letters([job for job in jobs if job not in foreign], letters)
        here |= {job: FOREIGN for job in jobs if job in foreign}
        cells = "".join(cell_of(node, here.get(node.job or "", "")) for node in nodes.values())
        rows.append(RackRow(name, cells, *_caption(status.racks[name], nodes, here, hosted, everything)))
    return rows


def legend(status: Status) -> str:
    foreign = {name for name, job in status.jobs.items() if job.kind == "foreign"}
    has_foreign = any(node.job in foreign and not is_shared(node) for node in status.nodes.values())
    has_unusable = any(node.job is None and node.unusable for node in status.nodes.values())
    shared = f"  {SHARED} shared  {SHARED_SPARE} shared lent spare" * any(
        map(is_shared, status.nodes.values())
    )
    proving = f"  {PROVING} proving" * any(node.health == "proving" for node in status.nodes.values())
    return (
        _LEGEND
        + proving
        + shared
        + f"  {FOREIGN} foreign" * has_foreign
        + f"  {UNUSABLE} unusable" * has_unusable
    )


def _letters(jobs: list[str], letters: dict[str, str]) -> dict[str, str]:
    """A letter for each job of one rack. A job keeps its letter from rack to rack, unless two would clash."""
    here: dict[str, str] = {}
    for job in sorted(dict.fromkeys(jobs), key=lambda job: job not in letters):
        first = ascii_uppercase.index(letters[job]) if job in letters else len(letters) % len(ascii_uppercase)
        choices = ascii_uppercase[first:] + ascii_uppercase[:first]
        here[job] = next((letter for letter in choices if letter not in here.values()), choices[0])
        letters.setdefault(job, here[job])
    return {job: here[job] for job in jobs}


def painted(cells: str) -> str:
    def colour(cell: str) -> str | None:
        if cell.isupper():
            return _JOB_COLOURS[ord(cell) % len(_JOB_COLOURS)]
        return "green" if cell.islower() else _COLOURS.get(cell)

    return "".join(paint("".join(run), colour(cell), bold=cell == "!") for cell, run in groupby(cells))


def _caption(
    rack: RackStatus,
    nodes: dict[str, NodeStatus],
    letters: dict[str, str],
    hosted: set[str],
    everything: bool,
) -> tuple[str, str]:
    lent = {node.job for node in nodes.values() if is_lent(node)}
    jobs = [
        f"{letter.lower() if job in lent else letter} {job_called(job)}"
        + (" (hosted)" if job in hosted else "")
        for job, letter in letters.items()
    ]
    jobs += (
        f"{SHARED_SPARE if is_lent(node) else SHARED} {'+'.join(map(job_called, node.shared_by))}"
        for node in nodes.values()
        if is_shared(node)
    )
    if len(jobs) > _JOBS_A_RACK and not everything:
        jobs[_JOBS_A_RACK - 1 :] = [f"{len(jobs) - _JOBS_A_RACK + 1} more"]
    out: dict[str, list[str]] = {}
    for name, node in nodes.items():
        if node.health != "healthy":
            out.setdefault("quarantined" if node.quarantined_until else node.health, []).append(name)
        elif node.unusable:
            out.setdefault("flagged" if node.flagged else "unusable", []).append(name)
    held = Counter(node.held_for for node in nodes.values() if node.held_for)
    parts = (
        *(f"{host_list(names, _NODES_WIDTH)} {health}" for health, names in out.items()),
        *(f"{count} held for {job_called(job)}" for job, count in held.items()),
        *rack_notes(rack.window, rack.incident, rack.test_stuck, rack.refusal),
    )
    return ", ".join(jobs), "; ".join(filter(None, parts))
