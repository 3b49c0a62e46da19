from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.schedules.timing import Cron, Interval, time_zone

CHANGES = [
    ("America/New_York", "2027-03-14"),
    ("America/New_York", "2027-11-07"),
    ("Europe/Helsinki", "2027-03-28"),
    ("Europe/Helsinki", "2027-10-31"),
    ("Australia/Lord_Howe", "2027-04-04"),
    ("Australia/Lord_Howe", "2027-10-03"),
]


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def around(zone, day):
    """The three local days that have the change in the middle."""
    midnight = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone))
    return [(midnight + timedelta(days=days)).astimezone(UTC) for days in (-1, 2)]


def occurrences(timing, start, end):
    moment = start - timedelta(seconds=1)
    while (moment := timing.after(moment)) < end:
        yield moment


def quarter_hours(start, end):
    return [start + timedelta(minutes=15 * n) for n in range((end - start) // timedelta(minutes=15))]


@pytest.mark.parametrize(("zone", "day"), CHANGES)
@pytest.mark.parametrize("at", ["30 1", "45 1", "0 2", "15 2", "30 2", "30 3"])
def test_a_daily_time_fires_once_a_day_through_both_changes_whenever_a_host_restarts(zone, day, at):
    cron, (start, end) = Cron(f"{at} * * *", ZoneInfo(zone)), around(zone, day)
    fired = list(occurrences(cron, start, end))
    assert len({moment.astimezone(ZoneInfo(zone)).date() for moment in fired}) == len(fired) == 3
    for restart in quarter_hours(start, fired[-1]):
        assert cron.after(restart) == min(moment for moment in fired if moment > restart)


@pytest.mark.parametrize(("zone", "day"), CHANGES)
@pytest.mark.parametrize(
    ("at", "minutes", "hours"),
    [
        ("0 *", [0], range(24)),
        ("30 *", [30], range(24)),
        ("*/15 *", [0, 15, 30, 45], range(24)),
        ("0 */2", [0], range(0, 24, 2)),
        ("0 */3", [0], range(0, 24, 3)),
        ("*/30 3", [0, 30], [3]),
    ],
)
def test_a_starred_time_fires_whenever_the_local_clock_shows_it(zone, day, at, minutes, hours):
    start, end = around(zone, day)
    clock = {moment: moment.astimezone(ZoneInfo(zone)) for moment in quarter_hours(start, end)}
    shown = [moment for moment, local in clock.items() if local.minute in minutes and local.hour in hours]
    cron = Cron(f"{at} * * *", ZoneInfo(zone))
    assert list(occurrences(cron, start, end)) == shown
    for restart in quarter_hours(start, shown[-1]):
        assert cron.after(restart) == min(moment for moment in shown if moment > restart)


def test_a_skipped_time_fires_when_the_gap_ends_and_a_repeated_one_on_its_first_pass():
    zone = ZoneInfo("America/New_York")
    assert Cron("30 2 * * *", zone).after(utc("2027-03-14T00:00")) == utc("2027-03-14T07:00")
    assert Cron("30 1 * * *", zone).after(utc("2027-11-07T00:00")) == utc("2027-11-07T05:30")


@given(st.floats(0.1, 1e8), st.datetimes(datetime(2020, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC)))
def test_an_interval_is_one_grid_wherever_it_is_entered(seconds, moment):
    interval, step = Interval(seconds), timedelta(seconds=seconds)
    first = interval.after(moment)
    assert moment < first <= moment + step
    assert interval.after(first - timedelta(microseconds=1)) == first
    assert {b - a for a, b in pairwise(occurrences(interval, first, first + 3 * step))} == {step}


def test_nicknames_and_any_letter_case_are_understood():
    cron = Cron(" @Daily ", time_zone("europe/oslo"))
    assert cron.after(utc("2027-01-03T12:00")) == utc("2027-01-03T23:00")
