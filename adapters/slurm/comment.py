"""The words by which a job opts in: `--comment=rackward:slice=16,restart-safe`."""

import re
from typing import Any

from msgspec import Struct

from rackward.events.errors import InputError
from rackward.events.jobs import MAX_JOB_NODES
from rackward.events.times import parse_duration

_OPT_IN = re.compile(r"(?:^|[\s;,])rackward(?::\s*((?:[^\s;,]*\s*,\s*)*[^\s;,]*)|\s*$)", re.IGNORECASE)
_FLAGS = {
    "restart-safe": "restart_safe",
    "interactive": "interactive",
    "spread": "spread",
    "confirms": "confirms",
}
# Those that a job can catch. KILL or STOP would take away the time to save.
_SIGNALS = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU")
_MAX_LENGTH = 1024


class OptIn(Struct, frozen=True):
    spec: dict[str, Any]  # fields of a JobSpec. No word sets a priority or names another job.
    standbys: int
    ignored: tuple[str, ...]


def read_comment(comment: str) -> OptIn | None:
    found = _OPT_IN.search(comment[:_MAX_LENGTH])
    if found is None:
        return None
    spec: dict[str, Any] = {}
    standbys, ignored = 0, []
    for word in filter(None, map(str.strip, (found[1] or "").split(","))):
        key, equals, value = word.partition("=")
        key = key.lower().replace("_", "-")
        count = int(value) if re.fullmatch(r"[0-9]{1,5}", value) and int(value) <= MAX_JOB_NODES else 0
        if key in _FLAGS and (not equals or value.lower() in ("true", "yes", "1")):
            spec[_FLAGS[key]] = True
        elif key == "slice" and count:
            spec["slice"] = count
        elif key == "standby" and count:
            standbys = count
        elif key == "class" and value:
            spec["workload_class"] = value
        elif key == "signal" and value.upper().removeprefix("SIG") in _SIGNALS:
            spec["signal"] = value.upper().removeprefix("SIG")
        elif key == "checkpoint" and (seconds := _duration(value)) is not None:
            spec["checkpoint_time"] = seconds
        else:
            ignored.append(word[:40])
    return OptIn(spec, standbys, tuple(ignored))


def _duration(text: str) -> float | None:
    try:
        return parse_duration(text)
    except InputError:
        return None
