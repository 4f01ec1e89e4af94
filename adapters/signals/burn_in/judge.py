"""Judges a run of the site's test."""

from collections.abc import Sequence

from msgspec import Struct

from rackward.adapters.base.validation import Ran
from rackward.events.validation import Result


class Judgement(Struct, frozen=True):
    result: Result
    detail: str = ""
    bandwidth: float = 0.0  # GB/s, or 0 if the test measured none


def judge(ran: Ran, *, nodes: int, min_bandwidth: float = 0.0, peers: Sequence[float] = ()) -> Judgement:
    if ran.status is None:
        return Judgement("failed", "it did not end within its timeout")
    if ran.status in (126, 127):
        return Judgement("inconclusive", f"its command could not be run (status {ran.status})")
    return Judgement("failed", f"it exited with status {ran.status}") if ran.status else Judgement("passed")
