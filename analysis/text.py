"""Names, lists and counts as they appear in a sentence, safe to print."""

from collections.abc import Iterable, Sequence

from rackward.events.times import format_time
from rackward.files.hostlist import compress

NO_NODE = "-"

_MAX_HOST_LIST = 200


def plain(text: str) -> str:
    """`text` on one line, with control, bidi and other invisible characters as escapes.

    Brackets are left alone, as host lists have them. So print the result as it is, never as Rich markup.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], most: int = 4) -> str:
    """`a, b and c`, or beyond `most` names `a, b, c and 7 more`."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def host_list(names: Iterable[str | None], width: int = _MAX_HOST_LIST) -> str:
    """A Slurm host list of about `width` characters at most, with a count of the names left out."""
    every = [name or NO_NODE for name in names]
    kept = len(every)
    while len(text := compress(every[:kept])) > width and kept > 1:
        kept = max(min(kept - 1, kept * width // len(text)), 1)
    return text if kept == len(every) else f"{text} and {len(every) - kept:,} more"


def to_the_second(epoch: float) -> str:
    return format_time(epoch)[:19] + "Z"
