"""Names, lists and counts as they appear in a sentence, safe to print."""

from collections.abc import Iterable, Sequence

from rackward.events.jobs import job_name
from rackward.events.reasons import job_called
from rackward.events.roles import Roles, slice_sizes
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


def is_or_are(count: int) -> str:
    return "is" if count < 2 else "are"


def listed(names: Sequence[str], most: int = 4, last: str = "and") -> str:
    """`a, b and c`, or beyond `most` names `a, b, c and 7 more`."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)


def job_size(roles: Roles, gpus: int | None = None) -> str:
    """`32 nodes in slices of 16`, or `lead: 1 node; work: 32 nodes in slices of 16`."""
    if gpus:
        return f"{counted(gpus, 'GPU')} of 1 node"
    if len(roles) > 1 and not roles[0].name:
        return f"{sum(role.nodes for role in roles)} nodes in slices of {slice_sizes(roles)}"
    sizes = (
        f"{role.nodes} nodes in slices of {role.slice}" if role.nodes > 1 else "1 node" for role in roles
    )
    return "; ".join(
        f"{role.name}: {size}" if role.name else size for role, size in zip(roles, sizes, strict=True)
    )


def called(job: str) -> str:
    """The job of this id, for a sentence: `llm`, or `job 14`."""
    return job_called(job_name(job))


def jobs_listed(names: Iterable[str], most: int = 4) -> str:
    return listed([job_called(name) for name in names], most)


def opening(sentence: str) -> str:
    """With a capital, unless it starts with a name."""
    return f"J{sentence[1:]}" if sentence.startswith("job ") else sentence


def full_stop(text: str) -> str:
    """A signal's detail or a person's reason may end a sentence already."""
    return text if text.endswith((".", "!", "?")) else f"{text}."


def as_sentence(clause: str) -> str:
    """For a clause that starts with a word of ours, and not with a name."""
    return full_stop(clause[:1].upper() + clause[1:])


def host_list(names: Iterable[str | None], width: int = _MAX_HOST_LIST) -> str:
    """A Slurm host list of about `width` characters at most, with a count of the names left out."""
    every = [name or NO_NODE for name in names]
    kept = len(every)
    while len(text := compress(every[:kept])) > width and kept > 1:
        kept = max(min(kept - 1, kept * width // len(text)), 1)
    return text if kept == len(every) else f"{text} and {len(every) - kept:,} more"


def ranks_listed(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {host_list(map(str, ranks)).strip('[]')}"


def time_if_any(epoch: float | None) -> str | None:
    return None if epoch is None else format_time(epoch)


def to_the_second(epoch: float) -> str:
    return format_time(epoch)[:19] + "Z"
