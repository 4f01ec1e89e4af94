import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackward.events.errors import InputError
from rackward.events.jobs import MAX_SECONDS
from rackward.events.times import format_duration, format_time, parse_duration, parse_time, rough_duration

NOW = 1_798_192_800.0  # 2026-12-25T10:00:00Z


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        (" 0.5 ", 0.5),
        ("90s", 90),
        ("15m", 900),
        ("2H", 7200),
        ("7d", 604_800),
        ("1h30m", 5400),
        ("1 h 30 min", 5400),
        ("1.1h", 3960),
        ("250ms", 0.25),
        ("1-02:03:04", 93_784),
        ("1-02:03", 93_780),
        ("1-02", 93_600),
        ("48:00:00", 172_800),
        ("1 day, 2:03:04", 93_784),
    ],
)
def test_durations_read_as_people_and_slurm_write_them(text: str, seconds: float) -> None:
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a duration"),
        ("nan", "not a duration"),
        ("5 parsecs", "not a duration"),
        ("1h30", "not a duration"),
        ("00:61:00", "not a duration"),
        ("9" * 5000, "not a duration"),
        ("-5m", "negative"),
        ("1:30", "write 1h30m or 1m30s"),
        ("1e999", "100 years"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_duration_is_refused_with_its_cause(text: str, cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        parse_duration(text)


@given(st.floats(0, MAX_SECONDS) | st.integers(0, MAX_SECONDS))
def test_a_formatted_duration_reads_back_exactly(seconds: float) -> None:
    assert parse_duration(format_duration(seconds)) == seconds


def test_whole_seconds_are_formatted_in_the_largest_units() -> None:
    texts = [format_duration(seconds) for seconds in (0, 30, 600, 5400, 90_001, 0.5)]
    assert texts == ["0s", "30s", "10m", "1h30m", "1d1h1s", "0.5s"]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (0.012, "12 ms"),
        (1.54, "1.5 s"),
        (30, "30 s"),
        (59.9, "1 min"),
        (240, "4 min"),
        (9000, "2.5 h"),
        (604_800, "7 days"),
    ],
)
def test_a_rough_duration_has_about_two_digits(seconds: float, text: str) -> None:
    assert rough_duration(seconds) == text


def test_times_are_formatted_in_utc_with_microseconds() -> None:
    assert format_time(NOW + 0.000123) == "2026-12-25T10:00:00.000123Z"
    assert format_time(0) == "1970-01-01T00:00:00.000000Z"


@given(st.integers(0, 4 * 10**15))
def test_a_formatted_time_reads_back_to_the_microsecond(microseconds: int) -> None:
    assert parse_time(format_time(microseconds / 1e6), NOW) == microseconds / 1e6


@pytest.mark.parametrize(
    "text", ["2026-12-25T08:00:00Z", "2026-12-25 09:00+01:00", "2026-12-25t08:00:00z", "2h", "120 min ago"]
)
def test_a_time_is_rfc_3339_or_a_duration_ago(text: str) -> None:
    assert parse_time(text, NOW) == NOW - 7200


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("812", "with its unit"),
        ("10:30:00", "with its unit"),
        ("yesterday", "not a time"),
        ("2026-12-25T10:00:00", "no time zone"),
        ("2026-02-30T10:00:00Z", "not a time"),
    ],
)
def test_a_time_that_could_mean_two_things_or_none_is_refused(text: str, cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        parse_time(text, NOW)
