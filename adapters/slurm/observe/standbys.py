"""Where the ranks are in a job that brings its own standbys, and swaps them in under `rackward launch`."""

import re
from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from msgspec import Struct

from rackward.adapters.base.rank_layout import Layout, arrange, by_rack
from rackward.adapters.slurm.api.scontrol import SlurmJob
from rackward.adapters.slurm.observe.comment import RanksNote, read_comment, read_ranks, read_swaps
from rackward.state.records import Job


class Shape(Struct, frozen=True):
    slice: int
    standby: int  # for each slice


class Lineup(Struct, frozen=True):
    ranks: tuple[str | None, ...]
    standbys: tuple[str, ...]
    least: int = 0  # these two, if its launcher may shrink it
    full: int = 0


def shape_of(job: SlurmJob) -> Shape | None:
    """None unless the job has standbys, and says how large a slice is."""
    opt_in = read_comment(job.comment)
    if opt_in is None or not opt_in.standbys:
        return None
    size = opt_in.spec.get("slice") or job.segment - opt_in.standbys
    return Shape(size, opt_in.standbys) if size > 0 else None


def ranks_in(job: SlurmJob, nodes: int) -> int:
    """How many of so many nodes would have ranks."""
    return nodes // (shape.slice + shape.standby) * shape.slice if (shape := shape_of(job)) else nodes


def nodes_for(job: SlurmJob, ranks: int) -> int:
    return ranks // shape.slice * (shape.slice + shape.standby) if (shape := shape_of(job)) else ranks


def has_lost_launcher(job: SlurmJob) -> bool:
    """With --no-kill, Slurm takes a down batch host from the job, which stays running with no script."""
    return job.phase == "running" and bool(job.batch_host) and job.batch_host not in job.nodes


def lineup_of(job: SlurmJob, shape: Shape, rack_of: Mapping[str, str], known: Job | None) -> Lineup | None:
    """`known` is the log's record of this same run. None if the nodes do not divide into such slices.

    The owner can write anything in the comment, so no node is reported that the job does not have.
    """
    swaps = read_swaps(job.comment, job.restarts)
    logged = _logged_ranks(known)
    left = {*swaps, *filter(None, logged), *(known.terms.standbys if known else ()), job.batch_host}
    layout, complete = _arranged(job, shape, rack_of, left)
    if note := read_ranks(job.comment, job.restarts):
        noted = _from_runs(note, shape, layout.ranks) or logged
        has, taken = set(job.nodes), {*noted, *swaps}
        idle = tuple(node for node in job.nodes if node not in taken)
        placed = tuple(node if node in has else None for node in noted)
        return Lineup(placed, idle, note.least, note.full) if noted else None
    start: Layout | Lineup | None = layout if complete else None
    if logged and (start is None or len(start.ranks) != len(logged)):
        start = Lineup(logged, known.terms.standbys if known else ())
    if start is None:
        return None
    present = set(job.nodes)
    free = {node: None for node in start.standbys if node in present and node not in swaps}
    ranks: list[str | None] = []
    for node in start.ranks:
        new = swaps.get(node or "", "")
        if new in free:
            del free[new]
            ranks.append(new)
        else:
            ranks.append(node if node in present and not new else None)
    return Lineup(tuple(ranks), tuple(free))


def as_runs(ranks: Sequence[str], start: Sequence[str]) -> tuple[str, ...]:
    """The ranks in few words, for a reader that knows how the job started."""
    follows, runs = dict(pairwise(start)), list[list[str]]()
    for node in ranks:
        if runs and follows.get(runs[-1][-1]) == node:
            runs[-1][1:] = [node]
        else:
            runs.append([node])
    return tuple("~".join(run) for run in runs)


def _from_runs(note: RanksNote, shape: Shape, start: Sequence[str]) -> tuple[str, ...]:
    """Empty unless they come to the size noted, which they do not if a rack has lost nodes unnoted."""
    at, ranks = {node: rank for rank, node in enumerate(start)}, list[str]()
    for first, _, last in (run.partition("~") for run in note.runs):
        ranks += start[at[first] : at[last] + 1] if first in at and last in at else [first]
    return tuple(ranks) if len(set(ranks)) == len(ranks) == note.size and not note.size % shape.slice else ()


def _logged_ranks(known: Job | None) -> tuple[str | None, ...]:
    if known is None:
        return ()
    last = {rank: loss.node for rank, loss in known.lost.items()} | {
        rank: node for rank, node in enumerate(known.nodes) if node
    }
    return tuple(node or last.get(rank) for rank, node in enumerate(known.observed.nodes))


def _arranged(
    job: SlurmJob, shape: Shape, rack_of: Mapping[str, str], left: Iterable[str]
) -> tuple[Layout, bool]:
    """The lineup at the start in the racks that have whole segments, and whether all have.

    A down node leaves the allocation, so those that have are put back first.
    """
    nodes = list(job.nodes)
    own_racks = {rack_of.get(node) for node in nodes} - {None}
    for node in sorted(set(left).difference(nodes)):
        if rack_of.get(node) in own_racks:
            insort(nodes, node, key=_slurms_order)
    racks = by_rack(nodes, rack_of)
    whole = {rack: names for rack, names in racks.items() if not len(names) % (shape.slice + shape.standby)}
    return arrange(whole, shape.slice, shape.standby), whole == racks


def _slurms_order(node: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", node))]
