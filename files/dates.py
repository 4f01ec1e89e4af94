"""Timestamps as Slurm, spreadsheets and people write them."""

import re
from datetime import UTC, datetime, timedelta, timezone
from typing import NamedTuple

_MAX_LENGTH = 80
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}")
_CLOCK = re.compile(
    r"(?:t|(?<![0-9]))(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})(?P<part>[.,][0-9]+)?)?"
    r"(?:\s*(?P<half>[ap])\.?m\.?)?"
    r"(?:\s*(?P<utc>z|utc|gmt))?(?:\s*(?P<sign>[+-])(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-9]{2}))?)?"
)
_FILLER = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(?:at|of)\b|(?<=[0-9])(?:st|nd|rd|th)\b")
_DATE = re.compile(r"([0-9]{1,4}|[a-z]+)[-/.,\s]+([0-9]{1,2}|[a-z]+)[-/.,\s]+([0-9]{4}|[0-9]{1,2})")


class Timestamp(NamedTuple):
    epoch: float
    # One with no time zone is read as UTC, so that a file means the same on every machine.
    zoned: bool


def readings(text: str) -> dict[str, Timestamp]:
    """What `text` means with the "day" first and with the "month" first, where it can be read so."""
    if _ISO.fullmatch(text):
        # Millions of rows of sacct output take this short cut.
        try:
            stamp = Timestamp(datetime.fromisoformat(text + "Z").timestamp(), zoned=False)
        except ValueError:
            return {}
        return {"day": stamp, "month": stamp}
    if len(text) > _MAX_LENGTH:
        return {}
    text = text.lower()
    clock = _CLOCK.search(text)
    date = f"{text[: clock.start()]} {text[clock.end() :]}" if clock else text
    found = {}
    for order, (year, month, day) in _dates(_FILLER.sub("", date).strip(" ,.")).items():
        try:
            found[order] = _timestamp(datetime(year, month, day, tzinfo=UTC), clock)
        except ValueError:
            continue  # no such day or hour when read this way
    return found


def _dates(text: str) -> dict[str, tuple[int, int, int]]:
    found = _DATE.fullmatch(text)
    if not found:
        return {}
    first, second, third = found.groups()
    if len(first) == 4 and first.isdigit():
        orders = dict.fromkeys(("day", "month"), (first, second, third))
    elif first.isalpha():
        orders = dict.fromkeys(("day", "month"), (third, first, second))
    elif second.isalpha() or "." in text:
        # No country writes the month first with dots.
        orders = dict.fromkeys(("day", "month"), (third, second, first))
    else:
        orders = {"day": (third, second, first), "month": (third, first, second)}
    return {
        order: (int(year) + (2000 if len(year) == 2 else 0), _MONTHS.get(month) or int(month), int(day))
        for order, (year, month, day) in orders.items()
        if len(year) > 1 and day.isdigit() and (month.isdigit() or month in _MONTHS)
    }


def _timestamp(date: datetime, clock: re.Match[str] | None) -> Timestamp:
    if clock is None:
        return Timestamp(date.timestamp(), zoned=False)
    hour = int(clock["hour"])
    if clock["half"] and hour <= 12:
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    offset = timedelta(hours=int(clock["hours"] or 0), minutes=int(clock["minutes"] or 0))
    moment = date.replace(
        hour=hour,
        minute=int(clock["minute"]),
        second=int(clock["second"] or 0),
        tzinfo=timezone(-offset if clock["sign"] == "-" else offset),
    )
    part = float(clock["part"].replace(",", ".")) if clock["part"] else 0.0
    return Timestamp(moment.timestamp() + part, zoned=bool(clock["utc"] or clock["sign"]))
