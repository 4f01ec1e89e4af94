"""How a job opts in on Slurm: `--comment=rackward:slice=16,restart-safe`."""

import re
from collections.abc import Mapping

from msgspec import Struct

from rackward.adapters.base.opt_in import OptIn, read_words
from rackward.events.jobs import MAX_JOB_NODES

_OPT_IN = re.compile(r"(?:^|[\s;,])rackward(?::\s*((?:[^\s;,]*\s*,\s*)*[^\s;,]*)|\s*$)", re.IGNORECASE)
_SWAPS = re.compile(r" ?rackward-swaps=(\d{1,9}):(\S*)")
_RANKS = re.compile(r" ?rackward-ranks=(\d{1,9}):(\d{1,4}):(\d{1,5})/(\d{1,5})/(\d{1,5}):(\S*)")
MAX_LENGTH = 1024  # Slurm refuses a longer comment
MAX_NOTES = 9999
SELF_REQUEUE = "self-requeue"


def read_comment(comment: str) -> OptIn | None:
    words = _words(comment)
    return None if words is None else read_words(word for word in words if word.lower() != SELF_REQUEUE)


def has_signal(comment: str) -> bool:
    return (opt_in := read_comment(comment)) is not None and "signal" in opt_in.spec


def may_exit_on_signal(comment: str) -> bool:
    """Whether Slurm could see the job end when it is told to save. One that requeues itself does not."""
    return has_signal(comment) and not requeues_itself(comment)


def requeues_itself(comment: str) -> bool:
    return SELF_REQUEUE in map(str.lower, _words(comment) or ())


def _words(comment: str) -> list[str] | None:
    found = _OPT_IN.search(comment[:MAX_LENGTH])
    return None if found is None else list(filter(None, map(str.strip, (found[1] or "").split(","))))


def read_swaps(comment: str, restarts: int) -> dict[str, str]:
    """What `launch` has noted in this run: for a node that has left, the one that has its rank, or ""."""
    found = _SWAPS.search(comment[:MAX_LENGTH])
    if found is None or int(found[1]) != restarts:
        return {}
    return {old: new for old, _, new in (pair.partition(">") for pair in found[2].split(",")) if old}


def is_launched(comment: str, restarts: int) -> bool:
    """Whether `launch` has left its note in this run."""
    found = _SWAPS.search(comment[:MAX_LENGTH])
    return found is not None and int(found[1]) == restarts


def with_swaps(comment: str, restarts: int, swaps: Mapping[str, str]) -> str:
    """The job's owner may write its comment, so `launch` can report there with no rights on NATS."""
    pairs = ",".join(f"{old}>{new}" for old, new in swaps.items())
    return f"{_SWAPS.sub('', comment)} rackward-swaps={restarts}:{pairs}".lstrip()


class RanksNote(Struct, frozen=True):
    """How `launch` tells where the ranks are, in a job that may shrink. Sizes are in ranks."""

    count: int  # of the notes of this run
    least: int
    size: int
    full: int
    runs: tuple[str, ...]  # each is a node, or FIRST~LAST for those that had ranks in a row at the start


def read_ranks(comment: str, restarts: int) -> RanksNote | None:
    found = _RANKS.search(comment[:MAX_LENGTH])
    if found is None or int(found[1]) != restarts:
        return None
    count, least, size, full = map(int, found.groups()[1:5])
    valid = 0 < least <= size <= full <= MAX_JOB_NODES
    return RanksNote(count, least, size, full, tuple(found[6].split(","))) if valid else None


def with_ranks(comment: str, restarts: int, note: RanksNote) -> str:
    sizes = f"{note.least}/{note.size}/{note.full}"
    return f"{_RANKS.sub('', comment)} rackward-ranks={restarts}:{note.count}:{sizes}:{','.join(note.runs)}"
