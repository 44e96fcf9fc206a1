from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.base.durations import format_duration, parse_duration
from campaign.base.errors import BadInput

SPELLINGS = {
    43200: ["12:00:00", "12h", "12 Hours", "0-12:00", "PT12H", "0.5d", timedelta(hours=12)],
    86400: ["1-00:00:00", "24:00:00", "1:00:00:00", "1 day", "1 day, 0:00:00", "P1D"],
    5400: [
        "90m",
        "1h30m",
        "1h 30min",
        "1 hour and 30 minutes",
        "1.5h",
        "00:90:00",
        "5400",
        5400,
        " 90\xa0M ",
    ],
    5.4: ["5.4s", 5.4, "00:00:05.4", "5400ms"],
    3 * 365 * 86400: ["3y", "3 years"],
}


@pytest.mark.parametrize("seconds", SPELLINGS)
def test_spellings(seconds):
    for spelling in SPELLINGS[seconds]:
        assert parse_duration(spelling) == pytest.approx(seconds), spelling


def test_two_fields_are_ambiguous():
    with pytest.raises(BadInput, match=r"ambiguous.*12:00:00.*00:12:00"):
        parse_duration("12:00")


@pytest.mark.parametrize(
    "value",
    ["", "soon", "1h30", "1,5h", "-5m", "1h1h", "1:75:00", "nan", "1e400", "2 months", True, None, -1],
)
def test_refusals(value):
    with pytest.raises(BadInput):
        parse_duration(value)


def test_format():
    shown = [format_duration(seconds) for seconds in (0, 5.4, 59.99, 5400, 86400, 216000)]
    assert shown == ["0s", "5.4s", "1m", "1h30m", "24h", "2d12h"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**9))
def test_whole_seconds_round_trip(seconds):
    assert parse_duration(format_duration(seconds)) == seconds
