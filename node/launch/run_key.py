"""What launchers must share to take a job over from each other, in a form that shows what differs."""

import os
import re
from hashlib import sha256

from rackward.node.launch.step import Work
from rackward.runtime.log.requests import who

_PARTS = ("user", "working directory", "command", "port", "list of hosts", "layout")
_KEY = re.compile(r"[0-9a-f]{48}-([0-9]{1,12})")
_WIDTH = 8


def _digest(part: object) -> str:
    return sha256(repr(part).encode()).hexdigest()[:_WIDTH]


def _user() -> str:
    return who().partition("@")[0]


def key_of(job: str, work: Work, hosts: object, layout: object) -> str:
    parts = (_user(), os.getcwd(), list(work.command), work.master_port, hosts, (job, layout))
    return f"{''.join(map(_digest, parts))}-{round(work.lease * 1000)}"


def lease_in(key: str) -> float | None:
    """None if that launcher has no such key, as one with no name."""
    return int(found[1]) / 1000 or None if (found := _KEY.fullmatch(key)) else None


def is_this_users(key: str) -> bool:
    return key.startswith(_digest(_user()))


def differences(one: str, other: str) -> list[str]:
    if lease_in(one) is None or lease_in(other) is None:
        return ["version of Rackward"]
    starts = zip(_PARTS, range(0, len(_PARTS) * _WIDTH, _WIDTH), strict=True)
    found = [part for part, at in starts if one[at : at + _WIDTH] != other[at : at + _WIDTH]]
    return found + ["lease"] * (lease_in(one) != lease_in(other))
