"""When a route backs off as a whole."""

import asyncio
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay import Reject, Retry
from relay.errors import SlowDown, Snooze
from relay.store.database import Database
from relay.store.problems import Problems
from relay.worker.breaker import KEYS_IN_A_ROW, LONGEST_DELAY, REMEMBERS_FOR, Breaker
from relay.worker.reporter import tell_news
from relay.worker.route_health import FAULT_LASTS
from tests.support.stage import Stage


def failures_to_trip(breaker, now):
    for count in range(1, 10_000):
        breaker.failed(count, now)
        if breaker.cause:
            return count
    return None


@given(st.lists(st.integers(0, KEYS_IN_A_ROW - 2), max_size=500))
def test_a_few_bad_keys_never_back_a_route_off(keys):
    breaker = Breaker(1.0)
    for now, key in enumerate(keys):
        breaker.failed(key, now)
    assert breaker.cause is None


@given(st.floats(0, 1e4), st.lists(st.floats(0, 1), max_size=30))
def test_a_route_that_backs_off_is_always_probed_again_soon(route_backoff, chances):
    breaker = Breaker(route_backoff)
    assert failures_to_trip(breaker, 0) == KEYS_IN_A_ROW
    for chance in chances:
        breaker.probed(now := breaker.probe_at, chance)
        assert now <= breaker.probe_at <= now + LONGEST_DELAY


def test_a_destination_that_soon_fails_again_is_borne_with_for_longer():
    breaker, counts = Breaker(1.0), []
    for now in (0, 1, 2, 3 + REMEMBERS_FOR):
        counts.append(failures_to_trip(breaker, now))
        breaker.answered(now)
    assert counts == [32, 256, 2048, 32]


@pytest.mark.parametrize(
    ("error", "options", "tried"),
    [
        (OSError(), {}, KEYS_IN_A_ROW),
        (OSError(), {"max_attempts": 1}, 100),
        (Retry(), {}, 100),
        (Reject(), {}, 100),
        (SlowDown(after=60), {}, 1),
    ],
)
async def test_only_failures_that_may_be_the_destinations_stop_the_rest(bench, error, options, tried):
    async def handler(message):
        raise error

    route = bench(handler, **options)
    route.give(*range(100))
    assert len(await route.outcomes()) == tried
    assert (route.work.state(time.monotonic()).allowed is None) == (tried == 100)


async def test_old_bad_messages_do_not_back_a_route_off(bench):
    async def handler(message):
        message.attempt = 9
        raise OSError

    route = bench(handler)
    route.give(*range(100))
    assert len(await route.outcomes()) == 100


async def test_a_destination_that_hangs_is_failing_before_its_timeout(bench, db, database_url):
    answers = asyncio.Event()
    route = bench(lambda _: answers.wait(), sends=True, timeout=600)
    route.give(1)
    await route.until(lambda: route.claimed.flying)
    slot = next(iter(route.runners.active)).slot
    route.marks.deadlines[slot] = time.monotonic() + 299  # as if it had been waiting for over half its time
    route.work.health._answered_at = -1e6  # the monotonic clock of a machine that just started is small
    await route.until(lambda: route.work.health.news)
    answers.set()

    Stage(db, database_url).route("r")
    await (database := Database(database_url, "relay", 30)).connect()
    try:
        await tell_news(database, route.work)
    finally:
        database.close()
    told = "SELECT last_error, since < now() - interval '300 s' FROM relay.route, relay.route_failing"
    [(error, since_it_began)] = db.execute(told)
    assert error.startswith("no answer for 3")
    assert since_it_began


async def test_snoozes_for_a_fault_are_a_problem_while_they_last(bench):
    async def handler(message):
        raise type("Postponed", (Snooze,), {"is_fault": True})("partition 3 has no leader")

    route, problems = bench(handler), Problems()
    health, reported = route.work.health, []
    route.give(1)
    [outcome] = await route.outcomes()
    assert (outcome.attempts, route.work.failures) == (0, 1)
    for began_earlier, ended_earlier in [(0, 0), (FAULT_LASTS + 1, 0), (0, FAULT_LASTS + 1)]:
        health._fault_since -= began_earlier
        health.report_fault(problems, health._fault_at + ended_earlier)
        reported.append(["no leader" in problem.cause for problem in problems.current.values()])
    assert reported == [[], [True], []]
