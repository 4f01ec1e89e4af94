"""The flags that several commands share, and the checks of their values."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar, overload

from typer import Option

from rackward.analysis.text import listed
from rackward.events.errors import InputError, shown
from rackward.events.times import parse_duration
from rackward.files.hostlist import expand
from rackward.files.messages import did_you_mean
from rackward.operations.server import Server

MAX_REASON_LENGTH = 1000

_Word = TypeVar("_Word", bound=str)


def typed(argument: str) -> str:
    """An argument as text that the log can store, whatever the locale made of its bytes."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        return os.fsencode(argument).decode(errors="replace")
    return argument


def _typed_if_given(argument: str | None) -> str | None:
    return argument and typed(argument)


def _checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON_LENGTH:
        raise InputError(f"--reason has {len(reason):,} characters: keep it to {MAX_REASON_LENGTH:,}.")
    return typed(reason)


Reason = Annotated[
    str, Option(metavar="TEXT", callback=_checked_reason, help="Why. It is logged, with who asked.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Everything = Annotated[bool, Option("--all", help="Show every rack and every row.")]
WholeLog = Annotated[bool, Option("--all", help="Show every row, and read a long log from its start.")]
LogFile = Annotated[
    Path | None, Option(metavar="FILE", help="Read this export (- is standard input), with no server.")
]
At = Annotated[str | None, Option(metavar="TIME|SEQ", help="As of this time, duration ago (2h) or sequence.")]
Since = Annotated[
    str | None, Option(metavar="TIME|SEQ", help="From this time, duration ago (2h) or sequence.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Check it, say what would happen, and change nothing.")]
RulesFile = Annotated[
    Path | None, Option(metavar="FILE", help="Overrides of the rules for GPUs and network ports.")
]
PoolName = Annotated[
    str | None, Option(metavar="P", callback=_typed_if_given, help="Only this pool, and not all.")
]
Timeout = Annotated[str, Option(metavar="D", help="How long to wait for the backend.")]
Sets = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key of [policy] in every pool. It may repeat."),
]
Listen = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics, with no sign-in.")
]
NatsUrl = Annotated[
    str | None, Option(metavar="URL", help="The NATS server. It wins over the config and NATS_URL.")
]
ConfigFile = Annotated[
    Path | None, Option(metavar="FILE", help="A config that names the server and cluster.")
]
ClusterName = Annotated[str | None, Option(metavar="NAME", help="The cluster, where the server has several.")]


@dataclass(frozen=True)
class ServerFlags(Server):
    nats: NatsUrl = None
    config: ConfigFile = None
    cluster: ClusterName = None
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="The data folder of a running `up`.")] = None


@overload
def seconds_of(flag: str, text: str, *, least: float = 0, above_zero: bool = False) -> float: ...
@overload
def seconds_of(
    flag: str, text: str | None, *, least: float = 0, above_zero: bool = False
) -> float | None: ...
def seconds_of(flag: str, text: str | None, *, least: float = 0, above_zero: bool = False) -> float | None:
    if text is None:
        return None
    try:
        seconds = parse_duration(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    if seconds < least:
        raise InputError(f"{flag} is too short: give {least:g}s or more.")
    if above_zero and seconds == 0:
        raise InputError(f"{flag} is 0: give a time above zero, such as 30s.")
    return seconds


def one_of(flag: str, word: str, known: Collection[_Word]) -> _Word:
    for choice in known:
        if choice == word:
            return choice
    choices = listed(list(known), len(known), "or")
    raise InputError(f"{flag} {shown(word)}{did_you_mean(word, known)}: use {choices}.")


def some_of(flag: str, texts: Iterable[str], known: Collection[str]) -> list[str]:
    """The values of a flag that may repeat, or list them with commas."""
    return list(dict.fromkeys(one_of(flag, word.strip(), known) for word in ",".join(texts).split(",")))


def names_in(host_lists: list[str], what: str, example: str) -> list[str]:
    if not (names := list(dict.fromkeys(expand(typed(",".join(host_lists)))))):
        raise InputError(f"no {what} is named: give names, or a host list such as {example}.")
    return names
