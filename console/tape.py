"""The map after every commit: chunks, each with the whole fleet and then what the next commits changed."""

import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import TypeVar

from msgspec import Raw

from rackward.analysis.text import host_list
from rackward.console.documents import (
    TIMES_IN_BLOCK,
    Chunk,
    Frame,
    JobView,
    Layout,
    Mark,
    RackView,
    TapeIndex,
    Times,
)
from rackward.console.encoding import encode
from rackward.console.rack_view import job_view, view_of
from rackward.state.cluster import Changes, Cluster
from rackward.state.views import host_name

# A chunk ends once its changes are as large as its start, or as this. So a page loads at most about twice
# the fleet, however long the log, and the starts are never more than half of the tape.
LEAST_CHUNK_BYTES = 64_000

_View = TypeVar("_View")


class Tape:
    """Call `after` when each entry of the whole log has been folded."""

    def __init__(self) -> None:
        self._layouts: dict[str, Layout | None] = {}
        self._racks: dict[str, RackView | None] = {}
        self._jobs: dict[str, JobView | None] = {}
        self._host = ""
        self._times = array("d", [0.0])  # by seq
        self._marks = [Mark(0, 0.0)]
        self._closed: list[bytes] = []  # compressed
        self._start = Raw(encode(Frame(0, 0.0)))
        self._size = 0  # of the open chunk's frames
        # Of the open chunk and the one before it, for pages that are a little behind.
        self._seqs: list[int] = []
        self._frames: list[Raw] = []

    @property
    def newest(self) -> int:
        return len(self._closed)

    @property
    def end(self) -> Mark:
        return self.mark(len(self._times) - 1)

    @property
    def newest_times(self) -> int:
        return self.end.seq // TIMES_IN_BLOCK

    def times(self, number: int) -> bytes:
        """Apart from the chunks, which would otherwise grow with commits that change nothing on the map."""
        return encode(Times(self._times[number * TIMES_IN_BLOCK : (number + 1) * TIMES_IN_BLOCK].tolist()))

    def mark(self, seq: int) -> Mark:
        return Mark(seq, self._times[seq])

    def after(self, cluster: Cluster, changes: Changes) -> None:
        self._times.append(cluster.time)
        if changes.routine:
            return
        frame = Frame(cluster.seq, cluster.time)
        for name in sorted({*changes.racks, *self._also_touched(cluster, changes)}):
            rack = cluster.racks.get(name)
            layout, nodes = self._layouts.get(name), tuple(rack.nodes if rack else ())
            if not (rack and layout and (layout.pool, layout.nodes) == (rack.pool, nodes)):
                layout = Layout(rack.pool, nodes, host_list(nodes)) if rack else None
                _set(self._layouts, frame.layouts, name, layout)
            _set(self._racks, frame.racks, name, view_of(cluster, name) if rack else None)
        for name in sorted(changes.jobs):
            job = cluster.jobs.get(name)
            _set(self._jobs, frame.jobs, name, job_view(job) if job else None)
        if frame.layouts or frame.racks or frame.jobs:
            self._add(frame)

    def _also_touched(self, cluster: Cluster, changes: Changes) -> Iterator[str]:
        """The racks that may look different, though no index of theirs has changed."""
        if self._host != (host := host_name(cluster)):
            self._host = host
            yield from cluster.racks
        for job in filter(None, map(cluster.jobs.get, changes.jobs)):
            # Which nodes are spares goes by how far a job is with a start, a stop or a repair.
            yield from {cluster.nodes[name].rack for name in (*job.nodes, *job.occupied) if name}
            yield from (loss.rack for loss in job.lost.values())
            if (hold := cluster.pool_of(job).hold) and hold.job == job.id:
                yield from hold.all_racks

    def _add(self, frame: Frame) -> None:
        self._seqs.append(frame.seq)
        self._frames.append(data := Raw(encode(frame)))
        self._size += len(data)
        if self._size >= max(len(self._start), LEAST_CHUNK_BYTES):
            self._closed.append(zlib.compress(self._open_chunk(closed=True), 1))
            older = bisect_right(self._seqs, self._marks[-1].seq)
            del self._seqs[:older], self._frames[:older]
            self._marks.append(self.end)
            self._start = Raw(encode(Frame(frame.seq, frame.at, self._layouts, self._racks, self._jobs)))
            self._size = 0

    def index(self) -> TapeIndex:
        return TapeIndex(self._marks, self.end.seq, self.end.at)

    def chunk(self, number: int) -> bytes:
        return (
            zlib.decompress(self._closed[number]) if number < self.newest else self._open_chunk(closed=False)
        )

    def frames_after(self, seq: int) -> list[Raw] | None:
        """None if they are no longer at hand, or `seq` is not of this log."""
        if not self._marks[-2:][0].seq <= seq <= self.end.seq:
            return None
        return self._frames[bisect_right(self._seqs, seq) :]

    def _open_chunk(self, closed: bool) -> bytes:
        frames = self.frames_after(self._marks[-1].seq) or []
        return encode(Chunk(self.newest, self._start, frames, self.end.seq, closed))


def _set(
    views: dict[str, _View | None], changed: dict[str, _View | None], key: str, view: _View | None
) -> None:
    if views.get(key) != view:
        changed[key] = views[key] = view
        if view is None:
            del views[key]
