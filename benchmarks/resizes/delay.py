"""How much later a job reaches a step than it would have, from what its program noted."""

from collections.abc import Sequence

from benchmarks.hangs.clock import Note, advances, step_time


def delay(notes: Sequence[Note], since: float) -> float:
    """At its newest step. Its pace is the median since then, as a job of another size has another."""
    steps = advances(notes)
    steps = steps[sum(step.at <= since for step in steps) - 1 :]
    return steps[-1].at - steps[0].at - (steps[-1].step - steps[0].step) * step_time(steps)
