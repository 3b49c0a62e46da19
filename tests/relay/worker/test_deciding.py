"""The plain functions that decide: back-off, verdicts, batch sizes and who has stopped beating."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay import Message, Pause, Reject, Retry, RouteOptions, Unreachable
from relay.errors import SlowDown
from relay.failures import backoff
from relay.parent.heartbeats import Watch
from relay.worker.verdict import is_last, judge

chances = st.floats(0, 1)


@given(
    failures=st.integers(1, 10**6),
    first=st.floats(0.001, 100),
    most=st.floats(0, 1e6),
    one=chances,
    other=chances,
)
def test_back_off_never_shrinks_and_never_passes_its_limit(failures, first, most, one, other):
    assert (
        min(first, most)
        <= backoff(failures, first, most, one)
        <= backoff(failures + 1, first, most, other)
        <= most
    )


def test_the_default_attempts_last_about_a_day():
    route = RouteOptions()
    delays = [
        judge(OSError(), n, route, draining=False, chance=0.5) for n in range(1, route.max_attempts + 1)
    ]
    assert [verdict.dead for verdict in delays] == [False] * 34 + [True]
    assert 22 < sum(verdict.delay for verdict in delays) / 3600 < 26


@given(error=st.sampled_from([Unreachable(), Pause()]), attempt=st.integers(1, 100), draining=st.booleans())
def test_a_destination_that_is_away_costs_nothing(error, attempt, draining):
    verdict = judge(error, attempt, RouteOptions(max_attempts=1), draining=draining, chance=0)
    assert (verdict.charged, verdict.dead, verdict.delay) == (False, False, 0)


def test_a_drain_excuses_only_a_handler_that_gives_way():
    def charged(error):
        return judge(error, 1, RouteOptions(), draining=True, chance=0).charged

    assert [charged(error) for error in (Retry(), Reject(), OSError())] == [False, True, True]


@given(gaps=st.lists(st.floats(0, 1e4), max_size=9))
def test_time_that_a_host_did_not_watch_is_not_silence(gaps):
    watch, now = Watch(interval=1), 0
    for gap in gaps:
        now += gap
        assert watch.look(now, {"other": ("the same beat", 15)}) == []


def test_a_worker_is_taken_for_dead_after_a_whole_timeout_of_silence():
    watch = Watch(interval=1)
    found = [watch.look(now, {"silent": (0, 15), "beating": (now, 15)}) for now in range(100, 117)]
    assert found == [[]] * 15 + [["silent"]] * 2


@given(attempt=st.integers(1, 100), after=st.floats(0, 1e4), age=st.floats(0, 1e6))
def test_being_told_to_slow_down_never_shortens_a_messages_retries(attempt, after, age):
    route = RouteOptions()
    slowed = judge(SlowDown(after=after), attempt, route, draining=False, chance=0, age=age)
    assert slowed.rest == after <= slowed.delay
    assert slowed.charged == (age >= 86_400)
    if slowed.charged:
        usual = judge(OSError(), attempt, route, draining=False, chance=0)
        assert slowed.dead == usual.dead
        assert slowed.delay >= usual.delay


@pytest.mark.parametrize(
    ("options", "retried"),
    [
        ({}, "KeyError IndexError OSError Retry"),
        ({"retry_on": [LookupError]}, "KeyError IndexError Retry"),
        ({"reject_on": ["LookupError"]}, "OSError Retry"),
        ({"retry_on": ["KeyError"], "reject_on": [Exception]}, "KeyError Retry"),
        ({"retry_on": [Exception], "reject_on": ["builtins.KeyError"]}, "IndexError OSError Retry"),
    ],
)
def test_the_most_specific_class_says_whether_an_error_is_worth_a_retry(options, retried):
    route, message = RouteOptions(**options), Message("t", b"1")
    kinds = KeyError, IndexError, OSError, Retry, Reject
    assert [k.__name__ for k in kinds if not is_last(k(), message, route, draining=False)] == retried.split()


@pytest.mark.parametrize("given", ["KeyEror", "no.such.Module", "json.loads", "", 3, dict])
def test_what_is_no_exception_class_is_refused(given):
    with pytest.raises(ValueError, match="reject_on must list exception classes"):
        RouteOptions(reject_on=[given])
