"""One screen of `status --watch`: as much of the fleet as fits, and always what is wrong with it."""

import re
from collections import Counter
from collections.abc import Sequence
from textwrap import wrap

from rich.cells import cell_len, set_cell_size

from rackward.analysis.status import Status
from rackward.analysis.text import counted, host_list, jobs_listed, plain
from rackward.cli.render.rack_map import RackRow, fleet_summary, legend, painted, rack_rows
from rackward.cli.render.screen import paint
from rackward.cli.render.table import cut_short
from rackward.events.reasons import job_called

_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")
_GAP = 2
_GROUP = 8
_LEAST_EVENTS = 3
_LEAST_LISTED = 3
_LOW_SCREEN = 16
_WIDEST_NAME = 24
_WORST_FIRST = "!~?"
_OVERVIEW_LEGEND = "a rack each: . idle  1-9 tenths busy  F full  ! failed  ~ draining  ? other"


class Frame:
    """Good for one state. It is made once, and laid out again at each resize."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._racks = rack_rows(status, everything=False)
        self._signs = {row.name: self._trouble(row) for row in self._racks}
        self._troubled = sorted(
            (row for row in self._racks if self._signs[row.name]),
            key=lambda row: (not status.racks[row.name].incident, _WORST_FIRST.index(self._signs[row.name])),
        )
        self._name_width = min(max((cell_len(plain(name)) for name in status.racks), default=0), _WIDEST_NAME)

    def lines(self, title: str, warning: str, events: Sequence[str], width: int, height: int) -> list[str]:
        """At most `height` lines of `width`. `events` are safe to print, and oldest first."""
        head = [paint(plain(title), None, bold=True)]
        head += [paint(line, "red", bold=True) for line in wrap(plain(warning), width)[:2]]
        head += [fleet_summary(self._status), self._jobs()]
        alerts = self._alerts()
        alerts = cut_short(alerts, _LEAST_LISTED - 1) if len(alerts) > _LEAST_LISTED else alerts
        head += [paint(line, "yellow", bold=True) for line in alerts]
        queue = self._queue()
        # On a very low screen, the racks matter more than the events.
        for_events = _LEAST_EVENTS + 1 if events and height >= _LOW_SCREEN else 0
        room = height - len(head) - _need(queue, 1) - for_events
        body, troubled = self._map(width, room)
        lines = [*head, *body]
        # Each list leaves the later ones their least, and the events take what remains.
        left = height - len(lines) - for_events
        lines += _section(f"IN TROUBLE: {counted(len(troubled), 'rack')}", troubled, left - _need(queue, 1))
        left = height - len(lines) - for_events
        lines += _section(f"QUEUED: {counted(len(queue), 'job')}", queue, min(left, max(left // 2, 4)))
        if events and (left := height - len(lines) - 1) > 0:
            lines += [paint("LATEST", None, bold=True), *events[-left:]]
        return [_clipped(line, width) for line in lines[:height]]

    def _map(self, width: int, room: int) -> tuple[list[str], list[str]]:
        """The most detailed map that fits, and the racks in trouble unless it describes them itself."""
        if not self._racks:
            return [], []
        key = _wrapped(legend(self._status), width)
        widest = max(len(row.cells) for row in self._racks)
        if len(self._racks) + len(key) + 2 <= room:
            return ["", *(self._described(row, widest) for row in self._racks), *key, ""], []
        troubled = [self._described(row, widest) for row in self._troubled]
        room -= _need(troubled, _LEAST_LISTED)
        across = (width + _GAP) // (self._name_width + 1 + widest + _GAP)
        if across and (down := -(-len(self._racks) // across)) + len(key) + 2 <= room:
            tiles = [self._tile(row, widest) for row in self._racks]
            return ["", *((" " * _GAP).join(tiles[row::down]) for row in range(down)), *key, ""], troubled
        overview = [*self._overview(width), *_wrapped(_OVERVIEW_LEGEND, width)]
        if len(overview) + 2 <= room:
            return ["", *overview, ""], troubled
        return overview if len(overview) <= room else [], troubled

    def _tile(self, row: RackRow, widest: int) -> str:
        return f"{self._name(row)} {painted(row.cells)}{' ' * (widest - len(row.cells))}"

    def _described(self, row: RackRow, widest: int) -> str:
        # What is wrong comes first, as a narrow screen cuts the end off.
        return f"{self._tile(row, widest)}  {plain('; '.join(filter(None, (row.notes, row.jobs))))}"

    def _name(self, row: RackRow) -> str:
        name = plain(row.name)
        if cell_len(name) > self._name_width:
            name = "..." + name[3 - self._name_width :]  # racks differ at the end of their names
        return set_cell_size(name, self._name_width)

    def _overview(self, width: int) -> list[str]:
        """A character for each rack, in groups, after the name of the row's first."""
        across = max((width - self._name_width) // (_GROUP + 1), 1) * _GROUP
        signs = "".join(self._signs[row.name] or _load(row) for row in self._racks)
        lines = []
        for first in range(0, len(signs), across):
            starts = range(first, min(first + across, len(signs)), _GROUP)
            groups = (painted(signs[start : start + _GROUP]) for start in starts)
            lines.append(" ".join([self._name(self._racks[first]), *groups]))
        return lines

    def _trouble(self, row: RackRow) -> str:
        rack = self._status.racks[row.name]
        if rack.incident or "!" in row.cells:
            return "!"
        if "~" in row.cells:
            return "~"
        return "?" if {*row.cells} & {*"?^-"} or rack.refusal or rack.window else ""

    def _jobs(self) -> str:
        states = Counter(job.state for job in self._status.jobs.values() if job.outcome is None)
        jobs = ", ".join(f"{n:,} {state}" for state, n in sorted(states.items())) or "none"
        return f"jobs: {jobs}" + (
            f"; tests: {len(self._status.tests):,} running" if self._status.tests else ""
        )

    def _alerts(self) -> list[str]:
        status, alerts = self._status, []
        if status.backend and status.backend.lost:
            alerts.append(f"{status.backend.called} does not answer")
        if degraded := [name for name, job in status.jobs.items() if job.state == "degraded"]:
            alerts.append(f"degraded: {jobs_listed(degraded)}")
        for name, pool in status.pools.items():
            states = (
                "breaker tripped" * pool.breaker,
                pool.test_broken and "its test is broken, and is skipped",
                "released" if pool.release else "paused" * pool.paused,
                "observe mode" * (pool.mode == "observe"),
            )
            if any(states) and any(rack.pool == name for rack in status.racks.values()):
                alerts.append(f"pool {name}: {', '.join(filter(None, states))}")
        if stuck := [name for name, rack in status.racks.items() if rack.test_stuck]:
            alerts.append(f"rack test stuck: {host_list(stuck)}")
        if status.drift:
            alerts.append(f"drift ({len(status.drift):,}): {status.drift[0].text}")
        return [plain(alert) for alert in alerts]

    def _queue(self) -> list[str]:
        return [plain(f"{job_called(name)}: {self._status.jobs[name].reason}") for name in self._status.queue]


def _load(row: RackRow) -> str:
    """Spares are left out, so a rack that has nothing more to give is full."""
    idle, busy = row.cells.count("."), sum(cell not in ".+#" for cell in row.cells)
    return "." if not busy else "F" if not idle else str(max(10 * busy // (busy + idle), 1))


def _need(rows: Sequence[str], least: int) -> int:
    return min(len(rows), least) + 1 if rows else 0


def _section(title: str, rows: Sequence[str], room: int) -> list[str]:
    """The title counts the rows, so those that do not fit need no line to say so."""
    if not rows or room < 1:
        return []
    shown = f" ({room - 1} shown)" if len(rows) >= room else ""
    return [paint(title + shown, None, bold=True), *rows[: room - 1]]


def _wrapped(key: str, width: int) -> list[str]:
    """Breaks a legend between its items only."""
    lines: list[str] = []
    for item in key.split("  "):
        if lines and len(lines[-1]) + _GAP + len(item) <= width:
            lines[-1] += " " * _GAP + item
        else:
            lines.append(item)
    return lines


def _clipped(line: str, width: int) -> str:
    """Users' text has no escapes by now, so any that are found are colours, and take no room."""
    parts = _COLOUR.split(line.rstrip())
    if sum(map(cell_len, parts[::2])) <= width:
        return "".join(parts)
    left = width - 1
    for index in range(0, len(parts), 2):
        taken = min(cell_len(parts[index]), left)
        parts[index] = set_cell_size(parts[index], taken) if taken else ""
        left -= taken
    return "".join(parts) + ">"
