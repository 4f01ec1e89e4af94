"""The time lost to each change, against the target."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from benchmarks.resizes.contenders import Launch
from benchmarks.resizes.play import CHANGES, Record
from benchmarks.table import Row

TARGET = "a third or less of the best peer's"


def rows(records: Mapping[str, Record]) -> Iterator[Row]:
    for change in CHANGES:
        yield _against_peers(change, records)
    for name, record in records.items():
        parts = [f"{change} {_spread(record.lost[change])}" for change in CHANGES if record.lost[change]]
        parts += (f"out: {why}" for why in record.failures)
        failed = name == Launch.name and record.failures
        yield Row(f"resizes, time lost under {name}", "", "; ".join(parts), False if failed else None)


def _against_peers(change: str, records: Mapping[str, Record]) -> Row:
    """With a peer that could be the best left out, a target can be missed and cannot be met."""
    name = f"resizes, {change}"
    lost = {who: median(record.lost[change]) for who, record in records.items() if record.lost[change]}
    if (own := lost.pop(Launch.name, None)) is None:
        return Row(name, TARGET, "launch did not get through it", False)
    if not lost:
        return Row(name, TARGET, f"{own:.2f} s; no peer got through it", None)
    best = min(lost, key=lost.__getitem__)
    times = f"{own / lost[best]:.2f} times" if min(own, lost[best]) > 0 else "against"
    measured, met = f"{own:.2f} s, {times} the {lost[best]:.2f} s of {best}", 3 * own <= lost[best]
    if absent := [who for who, one in records.items() if one.failures and not one.lost[change]]:
        return Row(name, TARGET, f"{measured}; without {', '.join(absent)}", None if met else False)
    return Row(name, TARGET, measured, met)


def _spread(seconds: Sequence[float]) -> str:
    span = f" ({min(seconds):.2f} to {max(seconds):.2f})" if len(seconds) > 1 else ""
    return f"{median(seconds):.2f} s{span}"
