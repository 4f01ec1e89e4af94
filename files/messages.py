"""How the readers say where a file is wrong, and what they left out of it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from rackward.events.errors import MAX_SHOWN, InputError, shown

_MAX_CLIPPED = 300
_PADDING = re.compile(r"(?<!\d)0+(?=\d)")  # r1-n2 is meant for r001-n02
_MAX_CANDIDATES = 2_000


@dataclass(frozen=True, slots=True)
class Place:
    """A line of a file."""

    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, problem: object) -> InputError:
        return InputError(f"{self}: {problem}")


class Notes:
    """Counts the rows that were skipped or adjusted, so that a million of them make one line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: dict[str, tuple[int, int]] = {}

    def add(self, what: str, line: int) -> None:
        count, first = self._seen.get(what, (0, line))
        self._seen[what] = count + 1, min(first, line)

    def lines(self) -> list[str]:
        return [f"{self._path}: {sentence}." for sentence in self.sentences()]

    def sentences(self) -> list[str]:
        return [
            f"{what} (line {first})" if count == 1 else f"{what} ({count:,}, the first on line {first})"
            for what, (count, first) in self._seen.items()
        ]


def unreadable(path: Path, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{clipped(path)} does not exist: check the path.")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{clipped(path)} is a folder: name a file in it.")
    return InputError(f"{clipped(path)} cannot be read ({error.strerror}): check its permissions.")


def clipped(value: object) -> str:
    """A path, or a library's error, on one line and short enough for a message."""
    text = " ".join(str(value).splitlines())
    return text if len(text) <= _MAX_CLIPPED else text[:_MAX_CLIPPED] + "..."


def first_few(items: Sequence[str], most: int = 8) -> str:
    """As in "a, b and 3 more"."""
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def did_you_mean(word: str, known: Collection[str]) -> str:
    """A hint to put after a word that is not known, or nothing if no known one is near."""
    if len(known) > _MAX_CANDIDATES:
        return ""  # a refusal must be quick
    by_lower_case = {name.lower(): name for name in sorted(known)}
    word = word[:MAX_SHOWN].lower()
    unpadded = _PADDING.sub("", word)
    nearest = (
        [word] if word in by_lower_case else [n for n in by_lower_case if _PADDING.sub("", n) == unpadded]
    )
    nearest = nearest or get_close_matches(word, by_lower_case, n=1, cutoff=0.7)
    return f" (did you mean {shown(by_lower_case[nearest[0]])}?)" if nearest else ""
