"""A flag's duration."""

from typing import overload

from rackward.events.errors import InputError
from rackward.events.times import parse_duration


@overload
def seconds_of(flag: str, text: str, *, above_zero: bool = False) -> float: ...
@overload
def seconds_of(flag: str, text: None, *, above_zero: bool = False) -> None: ...
def seconds_of(flag: str, text: str | None, *, above_zero: bool = False) -> float | None:
    try:
        seconds = None if text is None else parse_duration(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    if above_zero and seconds == 0:
        raise InputError(f"{flag} is 0: give a time above zero, such as 30s.")
    return seconds
