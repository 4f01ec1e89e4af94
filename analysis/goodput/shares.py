"""A job that has shrunk counts for the share of its nodes that it has, and waits for the rest."""

from collections.abc import Iterable, Iterator
from math import inf

from rackward.analysis.goodput.gap import Part
from rackward.state.records import Job


class Shares:
    """A job's share of its full size, over the time that is not settled yet."""

    __slots__ = ("_changes",)

    def __init__(self) -> None:
        self._changes = [(-inf, 1.0)]  # from when, and the share

    def follow(self, job: Job, at: float) -> None:
        if job.spec.min_nodes and job.observed.nodes:
            share = min(len(job.observed.nodes) / job.spec.asked, 1.0)
            if share != self._changes[-1][1]:
                self._changes.append((at, share))

    def forget(self, before: float) -> None:
        while len(self._changes) > 1 and self._changes[1][0] <= before:
            del self._changes[0]

    def weigh(self, parts: Iterable[Part], since: float) -> Iterator[Part]:
        """The parts follow each other from `since`, and still add up to the same time."""
        for part in parts:
            missing = self._missing(since, since := since + part.seconds)
            yield part._replace(seconds=part.seconds - missing) if missing else part
            if missing:
                yield Part("waiting", missing, holds_nodes=False)

    def _missing(self, since: float, until: float) -> float:
        ends = [at for at, _ in self._changes[1:]]
        return sum(
            (1 - share) * max(min(end, until) - max(start, since), 0.0)
            for (start, share), end in zip(self._changes, [*ends, inf], strict=True)
        )
