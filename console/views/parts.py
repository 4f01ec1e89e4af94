"""What several documents have in them."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TypeVar

from rackward.analysis.goodput.figures import MEANINGS, Class
from rackward.analysis.incidents.post_mortem import Tariff
from rackward.analysis.text import counted, job_size
from rackward.console.documents import Command, Some, TimeClass
from rackward.events.roles import one_role
from rackward.state.fold.plans import HOUR
from rackward.state.records import Job

_Row = TypeVar("_Row")


def first(rows: Sequence[_Row], most: int) -> Some[_Row]:
    return Some(list(rows[:most]), max(len(rows) - most, 0))


def latest(rows: Sequence[_Row], most: int) -> Some[_Row]:
    """The last rows, with the very last on top."""
    return Some(list(rows[: -most - 1 : -1]), max(len(rows) - most, 0))


def command(why: str, words: str, name: str) -> Command:
    return Command(why, f"rackward {words} {'-- ' if name.startswith('-') else ''}{shlex.quote(name)}")


def size_of(job: Job) -> str:
    spec = job.spec
    if job.roles != one_role(1, 1) or spec.nodes == 1:
        return job_size(job.roles, job.gpus or spec.gpus)
    # It gets its roles and slices on admission, so until then there is only what it asked for.
    asked = [(f"{role.name}: ", role.nodes, role.slice) for role in spec.roles]
    return "; ".join(
        name + counted(nodes, "node") + (f" in slices of {size}" if size and nodes > 1 else "")
        for name, nodes, size in asked or [("", spec.nodes, spec.slice)]
    )


def time_classes(seconds: Mapping[Class, float], nodes: float, tariff: Tariff) -> list[TimeClass]:
    """Empty if no time has passed."""
    total = sum(seconds.values())
    own = {name: max(seconds[name], 0.0) for name in MEANINGS} if total > 0 else {}
    return [
        TimeClass(
            name,
            MEANINGS[name],
            tariff.gpu_hours(each * nodes / HOUR),
            round(each / total, 6),
            round(each, 6),
        )
        for name, each in own.items()
    ]
