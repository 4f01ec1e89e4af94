"""What a decision ruled out, recorded while it was made: codes, figures and a few names."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, unique

from msgspec import Struct

from rackward.events.groups import grouped

MAX_NAMES = 4
MAX_DETAIL = 200
_MAX_GROUPS = 8


@unique
class Code(Enum):
    """Why an option lost. The log has the name, and the value is the sentence for people."""

    # A rack for a slice
    next_best_rack = "the next best rack was {names}, {why}"
    spares_kept = "{names} had enough idle nodes, but only by giving up spares"
    spread = "{names} had room, but the job is spread and has a slice there"
    replicas = "{names} had most of the other replicas of its service"
    no_rack = "no move: no rack had {slice_nodes} for the slice{why}{closest}"
    # A swap
    also_idle = "{names} would have done too"
    too_few_idle = "no swap: {rack} had {idle} ({uses})"
    rack_unusable = "no swap or reclaim in {rack}: {why}"
    nodes_restricted = "{host} did not allow it on {names}"
    nodes_avoided = "it was kept off {names}, where it had not started"
    nodes_taken = "{names} went to a repair that came first"
    # A reclaim
    slice_unprotected = "no reclaim: spares are taken back only for slices of {least} or more"
    none_lent = "no reclaim: no spare of {rack} was lent"
    not_reclaimed = "no reclaim: {jobs} could not be stopped ({why})"
    too_few_lent = "no reclaim: stopping {jobs} would not have completed the slice"
    stop_limit = "no reclaim: stopping {jobs} would have gone over the pool's max_stops_per_hour"
    borrower_kept = "it did not stop {jobs} ({why})"
    # A slice move
    survivors_protected = "no move: its other ranks may not be stopped{detail}"
    # A defrag
    too_little_room = "with no job stopped, there was room for {has} of its {needs} x {slice} nodes"
    not_moved = "it could not stop {jobs} ({why})"
    costlier_plan = "stopping {jobs} in {rack} would have brought the cost to {cost} node-minutes or more"
    search_cut_short = "the search ran out of steps, so there may have been a cheaper plan"


class Alternative(Struct, frozen=True, omit_defaults=True, gc=False):
    """One option that lost. Its size does not grow with the fleet."""

    code: str  # the name of a `Code`, or one of a later version
    names: tuple[str, ...] = ()  # the first few of its racks, nodes or jobs
    count: int = 0  # how many there were, if more than `names`
    why: str = ""  # a further code, where `code` has several causes
    data: dict[str, str | int] = {}


def ruled_out(
    code: Code, names: Sequence[str] = (), /, count: int = 0, why: str = "", **data: str | int
) -> Alternative:
    kept, count = tuple(names[:MAX_NAMES]), max(count, len(names))
    figures = {
        key: value[:MAX_DETAIL] if isinstance(value, str) else value
        for key, value in data.items()
        if value != ""
    }
    return Alternative(code.name, kept, count if count > len(kept) else 0, why, figures)


def by_cause(code: Code, causes: Mapping[str, tuple[str, str]]) -> Iterable[Alternative]:
    """One for each of the commonest causes. `causes` has a `why` and a detail for each name."""
    groups = grouped((cause, name) for name, cause in causes.items())
    commonest = sorted(groups.items(), key=lambda group: -len(group[1]))[:_MAX_GROUPS]
    return (ruled_out(code, names, why=why, detail=detail) for (why, detail), names in commonest)
