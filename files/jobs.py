"""A file of jobs to submit: a table of them, or a history from `sacct`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rackward.events.errors import InputError, shown
from rackward.events.jobs import (
    MAX_GPUS,
    MAX_JOB_NODES,
    MAX_NAME_LENGTH,
    MAX_PRIORITY,
    MAX_SECONDS,
    JobSpec,
    RoleSpec,
)
from rackward.events.settings import Policy
from rackward.files.cells import Cells, Moment
from rackward.files.messages import Place, did_you_mean
from rackward.files.roles import parse_roles
from rackward.files.sacct import SACCT, Past, sacct_jobs
from rackward.files.table import Layout, Row, Table, read_table

_LABELS = ("partition", "account", "qos", "namespace")
_OPTIONAL = (
    "slice",
    "min_nodes",
    "roles",
    "priority",
    "restart_safe",
    "interactive",
    "checkpoint_interval",
    "time_limit",
    "keeps_state",
    "saves_on_stop",
    "hang_after",
    "class",
    "spread",
    "pool",
)
_JOBS = Layout(
    columns={
        "name": ("name", "job", "job_name", "job_id"),
        "submit": ("submit", "submit_time", "submitted", "submission_time"),
        "nodes": ("nodes", "num_nodes", "node_count"),
        "duration": ("duration",),
        "gpus": ("gpus", "num_gpus", "num_gpu", "gpu_count"),
        **{column: (column,) for column in (*_OPTIONAL, *_LABELS)},
    },
    required=("name", "submit", "nodes", "duration"),
    instead={"roles": "nodes", "gpus": "nodes"},
    remedy="start with the header name,submit,nodes,duration, or give the output of sacct --parsable2",
)
_TOTALS = ("total", "totals", "grand total", "sum")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_ROLE = re.compile(r"[^\s,;+]+")


@dataclass(frozen=True, slots=True)
class Submission:
    # Seconds from the start.
    at: float
    spec: JobSpec


@dataclass(frozen=True, slots=True)
class JobsFile:
    # By time, and in the order of the file at one time.
    submissions: list[Submission]
    # The Unix time of the start, which is the first submission, if the file has timestamps.
    origin: float | None
    # What was skipped or adjusted, a sentence each, to show to the user.
    notes: list[str]
    # By name, what became of each job, if the file is a history that says when they all started.
    past: dict[str, Past] = field(default_factory=dict)


def read_jobs(path: Path | str, gpus_per_node: int = Policy().gpus_per_node) -> JobsFile:
    table = read_table(path, [_JOBS, SACCT])
    past: dict[str, Past] = {}
    if table.layout is SACCT:
        jobs = list(sacct_jobs(table, gpus_per_node, past))
        lack = "that ran: export a longer period, with --allusers"
    else:
        jobs, lack = list(_listed_jobs(table, gpus_per_node)), "that needs a GPU: correct its gpus column"
    if table.rows and not jobs:
        raise InputError(f"{table.path} has no job {lack}.\nIt {'; '.join(table.notes.sentences())}.")
    origin = _origin(table, [(line, moment) for line, moment, _ in jobs])
    submissions = [
        # Subtracting Unix times leaves noise below a microsecond.
        Submission(moment.seconds if origin is None else round(moment.seconds - origin, 6), spec)
        for _, moment, spec in jobs
    ]
    submissions.sort(key=lambda submission: submission.at)
    return JobsFile(submissions, origin, table.notes.lines(), past if len(past) == len(jobs) else {})


def _listed_jobs(table: Table, gpus_per_node: int) -> Iterator[tuple[int, Moment, JobSpec]]:
    for heading in (cell for cell in table.header if cell and cell not in table.headings.values()):
        hint = did_you_mean(heading, _JOBS.columns.keys() - table.positions.keys())
        table.notes.add(f"ignored the column {shown(heading)}{hint}", table.header_line)
    numeric = (
        "nodes",
        "gpus",
        "duration",
        "slice",
        "min_nodes",
        "priority",
        "checkpoint_interval",
        "time_limit",
        "hang_after",
    )
    cells = Cells(table, numeric=numeric, times=("submit",))
    lines: dict[str, int] = {}
    rows = table.rows
    if not rows:
        table.notes.add("found no jobs below the header", table.header_line)
    elif _ends_in_totals(cells, rows):
        table.notes.add("skipped the row of totals", rows[-1].line)
        rows = rows[:-1]
    for row in rows:
        gpus = (
            cells.integer(row, "gpus", 0, MAX_JOB_NODES * gpus_per_node) if cells.has(row, "gpus") else None
        )
        if gpus == 0:
            table.notes.add("skipped jobs that need no GPU", row.line)
            continue
        spec = _spec(cells, row, gpus, gpus_per_node)
        if gpus and spec.nodes > 1 and gpus < spec.nodes * gpus_per_node:
            table.notes.add("gave whole nodes to jobs of several nodes, whatever their gpus", row.line)
        if lines.setdefault(spec.name, row.line) != row.line:
            raise cells.error(row, "name", f"is also on line {lines[spec.name]}: give each job its own name")
        yield row.line, cells.moment(row, "submit"), spec


def _ends_in_totals(cells: Cells, rows: list[Row]) -> bool:
    """A job may be called `total`, so the row must also lack a time or add up the nodes above it."""
    last = rows[-1]
    if len(rows) < 3 or cells.text(last, "name").lower().rstrip(":") not in _TOTALS:
        return False
    if not cells.has(last, "submit"):
        return True
    size = "nodes" if cells.has(last, "nodes") else "gpus"
    if not cells.has(last, size):
        return False
    most = MAX_GPUS * MAX_JOB_NODES * len(rows)
    *above, total = (cells.integer(row, size, 0, most) for row in rows if cells.has(row, size))
    return sum(above) == total


def _spec(cells: Cells, row: Row, gpus: int | None, gpus_per_node: int) -> JobSpec:
    name = cells.text(row, "name")
    if not 0 < len(name) <= MAX_NAME_LENGTH or _CONTROL.search(name):
        raise cells.error(row, "name", f"is not allowed: write 1 to {MAX_NAME_LENGTH} visible characters")
    emulated = {"duration": cells.duration(row, "duration")}
    if cells.has(row, "checkpoint_interval"):
        emulated["checkpoint_interval"] = cells.duration(row, "checkpoint_interval")
    if emulated.get("checkpoint_interval") == 0:
        problem = "may mean always or never: give more than 0, or the job's duration for never"
        raise cells.error(row, "checkpoint_interval", problem)
    limit = cells.duration(row, "time_limit") if cells.has(row, "time_limit") else None
    if limit == 0:
        raise cells.error(row, "time_limit", "would end the job at once: leave it empty for no limit")
    hang_after = cells.duration(row, "hang_after") if cells.has(row, "hang_after") else None
    if hang_after == 0:
        raise cells.error(
            row, "hang_after", "would take any pause for a hang: leave it empty to learn a limit"
        )
    if cells.flag(row, "keeps_state"):
        emulated["keeps_state"] = 1.0
    roles = _roles(cells, row)
    others = [column for column in ("roles", "gpus") if column in cells.columns]
    if roles:
        nodes = sum(role.nodes for role in roles)
    elif cells.has(row, "nodes") or not others:
        nodes = cells.integer(row, "nodes", 1, MAX_JOB_NODES)
    elif gpus:
        nodes = -(-gpus // gpus_per_node)
    else:
        raise cells.place(row).error(
            f"the job has neither nodes nor {' nor '.join(others)}: give one of them."
        )
    return JobSpec(
        name=name,
        nodes=nodes,
        min_nodes=_least(cells, row, nodes, bool(roles)),
        gpus=min(gpus, MAX_GPUS) if gpus and nodes == 1 else None,
        roles=roles,
        slice=cells.integer(row, "slice", 1, MAX_JOB_NODES) if cells.has(row, "slice") else None,
        priority=cells.integer(row, "priority", -MAX_PRIORITY, MAX_PRIORITY)
        if cells.has(row, "priority")
        else 0,
        restart_safe=cells.flag(row, "restart_safe"),
        interactive=cells.flag(row, "interactive"),
        time_limit=limit,
        progress=cells.has(row, "saves_on_stop") and not cells.flag(row, "saves_on_stop"),
        hang_after=hang_after,
        emulated=emulated,
        workload_class=cells.text(row, "class") if cells.has(row, "class") else "",
        spread=cells.flag(row, "spread"),
        pool=cells.text(row, "pool") if cells.has(row, "pool") else "",
        labels={label: value for label in _LABELS if (value := cells.text(row, label))},
    )


def _least(cells: Cells, row: Row, nodes: int, has_roles: bool) -> int | None:
    if not cells.has(row, "min_nodes"):
        return None
    least = cells.integer(row, "min_nodes", 1, MAX_JOB_NODES)
    if least > nodes:
        raise cells.error(row, "min_nodes", f"is above the job's {nodes:,} nodes: give at most that")
    if least < nodes and has_roles:
        raise cells.error(
            row, "min_nodes", "is not for a job with roles, which cannot shrink: leave it empty"
        )
    return least if least < nodes else None


def _roles(cells: Cells, row: Row) -> tuple[RoleSpec, ...]:
    if not cells.has(row, "roles"):
        return ()
    try:
        roles = parse_roles(_ROLE.findall(cells.text(row, "roles")) or [cells.text(row, "roles")])
    except InputError as error:
        raise cells.place(row).error(str(error)) from None
    nodes = sum(role.nodes for role in roles)
    if cells.has(row, "nodes") and cells.integer(row, "nodes", 1, MAX_JOB_NODES) != nodes:
        raise cells.error(row, "nodes", f"is not the {nodes:,} of its roles: write that, or leave it empty")
    return roles


def _origin(table: Table, moments: list[tuple[int, Moment]]) -> float | None:
    stamped = [(moment.seconds, line) for line, moment in moments if moment.absolute]
    if not stamped:
        return None
    for line, moment in moments:
        if not moment.absolute:
            raise Place(table.path, line).error(
                f"the job is submitted at {moment.seconds:.15g} seconds, and the one on line {stamped[0][1]} "
                "at a timestamp: use one kind of time throughout."
            )
    (first, first_line), (last, last_line) = min(stamped), max(stamped)
    if last - first > MAX_SECONDS:
        raise Place(table.path, last_line).error(
            f"the job comes over 100 years after the one on line {first_line}: check both dates."
        )
    return first
