"""The words by which a job opts in, which Slurm has in a comment and Kubernetes in annotations."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from rackward.events.errors import InputError
from rackward.events.jobs import MAX_JOB_NODES, JobSpec
from rackward.events.times import parse_duration

_FLAGS = {
    "restart-safe": "restart_safe",
    "interactive": "interactive",
    "spread": "spread",
    "confirms": "confirms",
    "progress": "progress",
}
# Those that a job can catch. KILL or STOP would take away the time to save.
SIGNALS = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU")


class OptIn(Struct, frozen=True):
    spec: dict[str, Any]  # fields of a JobSpec. No word sets a priority or names another job.
    standbys: int
    ignored: tuple[str, ...]


def read_words(words: Iterable[str]) -> OptIn:
    """Each is KEY or KEY=VALUE."""
    spec: dict[str, Any] = {}
    standbys, ignored = 0, []
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower().replace("_", "-")
        count = node_count(value)
        if key in _FLAGS and (not equals or is_yes(value)):
            spec[_FLAGS[key]] = True
        elif key in _FLAGS and value.lower() in ("false", "no", "0"):
            spec.pop(_FLAGS[key], None)
        elif key == "slice" and count:
            spec["slice"] = count
        elif key == "min-nodes" and count:
            spec["min_nodes"] = count
        elif key == "standby" and count:
            standbys = count
        elif key == "class" and value:
            spec["workload_class"] = value
        elif key == "signal" and value.upper().removeprefix("SIG") in SIGNALS:
            spec["signal"] = value.upper().removeprefix("SIG")
        elif key == "checkpoint" and (seconds := _duration(value)) is not None:
            spec["checkpoint_time"] = seconds
        elif key == "hang-after" and (seconds := _duration(value)):
            spec |= {"progress": True, "hang_after": seconds}
        else:
            ignored.append(word[:40])
    return OptIn(spec, standbys, tuple(ignored))


def consent_withdrawn(submitted: JobSpec | None, words: Mapping[str, Any]) -> str:
    """How the job's words now take back its consent to be stopped, if they do."""
    if submitted is not None and submitted.restart_safe and not words.get("restart_safe"):
        return "removed restart-safe from"
    if submitted is not None and not submitted.interactive and words.get("interactive"):
        return "added interactive to"
    return ""


def is_yes(text: str) -> bool:
    return text.strip().lower() in ("true", "yes", "1")


def node_count(text: str) -> int:
    """0 if it is not one."""
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) and int(text) <= MAX_JOB_NODES else 0


def _duration(text: str) -> float | None:
    try:
        return parse_duration(text)
    except InputError:
        return None
