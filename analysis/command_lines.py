"""The commands that messages and pages give to a person, alone or between backticks in a sentence."""

import re
import shlex
from collections.abc import Callable

_WORDS = re.compile(r"rackward ((?:node |rack |policy )?\w+)")
_IN_TEXT = re.compile(r"`(rackward [^`]+)`")


def name_of(line: str) -> str:
    """Such as `node return`. Empty if it is no command of ours."""
    return words[1] if (words := _WORDS.match(line)) else ""


def with_flags(line: str, *flags: str) -> str:
    """They go before its arguments, which may follow a `--`."""
    words = _WORDS.match(line)
    return f"{words[0]} {shlex.join(flags)}{line[words.end() :]}" if words and flags else line


def in_text(text: str, rewrite: Callable[[str], str]) -> str:
    """`rewrite` gets each command without its backticks, and gives what stands in the place of both."""
    return _IN_TEXT.sub(lambda found: rewrite(found[1]), text)
