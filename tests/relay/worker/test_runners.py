"""Starting messages, timing them out, and what is recorded of each attempt."""

import asyncio
import logging
import threading
import time

import pytest

import relay
from pool import Stopping, register_secret
from relay.errors import Snooze
from relay.failures import MAX_TRACEBACK_LENGTH
from relay.store.claimed_runs import Settlement
from relay.telemetry import meter
from relay.worker import runners
from relay.worker.early_reports import ReportingRunners
from relay.worker.soft_timeout import with_soft_timeout
from relay.worker.threads import ThreadPool, ThreadRunners


def raising(error):
    async def handler(message):
        raise error

    return handler


async def test_a_failed_attempt_has_its_duration_place_and_a_masked_traceback_of_bounded_size(bench):
    secret = "a-password-" + "of-some-length"
    register_secret(secret)

    async def charge(message):
        cause = None
        for _ in range(20):
            try:
                raise KeyError(f"\0\ud800{secret} " * 500) from cause
            except KeyError as error:
                cause = error
        raise ValueError(f"refused {secret}") from cause

    route = bench(charge)
    route.give(1)
    [outcome] = await route.outcomes()
    assert outcome.seconds > 0
    assert outcome.fingerprint.startswith(f"ValueError at {__name__}.charge:")
    assert "in charge" in outcome.traceback
    assert "ValueError: refused" in outcome.traceback.splitlines()[-1]
    assert len(outcome.traceback) <= MAX_TRACEBACK_LENGTH
    assert not any(part in outcome.traceback.encode() for part in (b"a-pass", b"\0"))


async def test_attempts_are_counted_into_the_histograms_and_a_snooze_is_no_failure(bench):
    async def handler(message):
        if message.payload:
            raise [Snooze(after="1m"), ValueError()][message.payload - 1]

    route = bench(handler, max_attempts=1)
    route.give(0, 0, 1, 2)
    snoozed, failed = await route.outcomes()
    assert (snoozed.attempts, snoozed.delay, snoozed.dead, snoozed.error) == (0, 60, False, None)
    assert failed.dead
    route.runners.write_counters()
    totals = meter.DELIVERED, meter.FAILED, *(h + len(meter.BOUNDS) for h in (meter.HANDLING, meter.DELIVERY))
    assert [route.counters[column] for column in totals] == [2, 1, 4, 2]


@pytest.mark.parametrize(
    ("after", "delay"), [("90s", 90), ("soon", 7), (float("nan"), 7), ([], 7), (property(lambda _: 1 / 0), 7)]
)
async def test_an_error_with_an_odd_delay_still_fails_its_attempt(bench, after, delay):
    route = bench(raising(type("Odd", (relay.Retry,), {"after": after})()), backoff=7, backoff_max=7)
    route.give(1)
    [outcome] = await route.outcomes()
    assert (outcome.attempts, outcome.delay) == (1, delay)


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("on_threads", [False, True])
async def test_a_fault_in_the_relays_own_handling_strands_nothing(bench, monkeypatch, on_threads, batch):
    monkeypatch.setattr("relay.worker.route_work.judge", lambda *_, **__: 1 / 0)
    if on_threads:
        route = bench(lambda _: 1 / 0, ThreadRunners, ThreadPool(1), batch=batch)
    else:
        route = bench(raising(ValueError()), batch=batch)
    route.give(1, 2, 3, 4)
    outcomes = await route.outcomes()
    assert sorted((outcome.seq, outcome.attempts) for outcome in outcomes) == [(n, 1) for n in (1, 2, 3, 4)]
    assert all("could not handle" in outcome.error for outcome in outcomes)


async def test_a_log_filter_that_raises_strands_nothing(bench, monkeypatch):
    monkeypatch.setattr(logging.getLogger("relay"), "filters", [lambda _: 1 / 0])
    monkeypatch.setattr(logging.getLogger("relay"), "disabled", False)
    route = bench(raising(ValueError()), batch=3)
    route.give(1, 2, 3, 4)
    assert len(await route.outcomes()) == 4


@pytest.mark.parametrize(
    ("key", "options", "is_recorded_at_once"),
    [
        (None, {}, True),
        ("k", {"max_attempts": 1}, True),  # its dead letter holds the key
        ("k", {}, False),
        ("k", {"max_attempts": 1, "on_dead": "skip"}, False),
        (None, {"max_in_flight": 1}, False),
    ],
)
async def test_a_hung_thread_is_a_failed_attempt_and_nothing_overtakes_it(
    bench, monkeypatch, key, options, is_recorded_at_once
):
    monkeypatch.setattr(runners, "GRACE", 0.05)
    released = threading.Event()

    def hangs_here(message):
        released.wait(60)

    route = bench(hangs_here, ThreadRunners, ThreadPool(1), timeout=0.01, **options)
    route.give(1, key=key)
    try:
        await route.until(lambda: route.retired)
        assert (not route.claimed.flying) == is_recorded_at_once
        for runner in route.runners.overdue(0):  # as at the end of the drain
            route.runners.give_up(runner)
        [outcome] = await route.outcomes()
    finally:
        released.set()
    assert (outcome.attempts, outcome.dead) == (1, options.get("max_attempts") == 1)
    assert "timeout of 0.01 s" in outcome.error
    await route.until(lambda: not route.runners.active)
    assert (route.claimed.acknowledged, route.work.lost_slots, any(route.marks.deadlines)) == (0, 0, False)


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_soft_timeout_sets_only_its_own_attempts_stopping(kind):
    def plain(seconds, stopping: Stopping):
        return stopping.sleep_sync(seconds)

    async def awaiting(seconds, stopping: "Stopping"):
        return await stopping.sleep(seconds)

    async def run(seconds, soft_timeout):
        options = relay.RouteOptions(timeout=100, soft_timeout=soft_timeout)
        function = with_soft_timeout(plain if kind == "plain" else awaiting, options)
        result = await asyncio.to_thread(function, seconds, stopping=of_worker)
        return result if kind == "plain" else await result

    of_worker = Stopping()
    assert [await run(30, 0.01), await run(0, None), of_worker.is_set()] == [False, True, False]
    of_worker.set()
    assert not await run(30, None)


@pytest.mark.parametrize("batch", [None, 10])
@pytest.mark.parametrize("on_threads", [False, True])
async def test_a_claimed_message_that_has_expired_does_not_start(bench, on_threads, batch):
    started = []

    def plain(given):
        started.extend(message.payload for message in (given if batch else [given]))

    async def awaiting(given):
        plain(given)

    kind = (plain, ThreadRunners, ThreadPool(1)) if on_threads else (awaiting,)
    route = bench(*kind, batch=batch, keeps_order=True)
    route.give(1, 2, 3, expired=[1, 3])
    route.give(4, 5, 6, key="k", expired=[5])
    ended = sorted((outcome.seq, outcome.ended) for outcome in await route.outcomes())
    assert (sorted(started), ended) == ([2, 4], [(1, "expired"), (3, "expired"), (5, "expired")])
    assert [run[3:] for run in route.settlement.runs if run[1] < 0] == [(4, 1, 0)]


async def test_a_higher_priority_goes_ahead_of_what_the_worker_already_holds(bench):
    started = []

    async def handler(message):
        started.append(message.payload)

    route = bench(handler, concurrency=1)
    route.give(1, 2, priority=-1)
    route.give(3, 4)
    route.give(5, priority=9)
    await route.outcomes()
    assert started == [5, 3, 4, 1, 2]


async def test_a_limited_run_has_no_more_in_flight_than_its_width(bench):
    seen, go = [], asyncio.Event()

    async def handler(message):
        seen.append(len(route.claimed.flying))
        await go.wait()
        await asyncio.sleep(0)
        if message.payload % 3 == 0:
            raise ValueError

    route = bench(handler)
    route.give(*range(30), width=4)
    await route.until(lambda: len(seen) == 4)
    go.set()
    assert len(await route.outcomes()) == 10
    assert (len(seen), max(seen)) == (30, 4)

    go.clear()
    route.give(*[1] * 10, width=2)
    await route.until(lambda: len(seen) == 32)
    route.claimed.report(settlement := Settlement(3), progress=True)
    assert not settlement.runs
    route.claimed.hand_back()
    route.claimed.report(settlement, progress=True)
    kept = [run[-1] for run in settlement.runs]
    assert (kept, [outcome.running for outcome in settlement.outcomes]) == ([0], [True, True])
    go.set()
    await route.outcomes()
    assert len(seen) == 32


async def test_a_send_whose_time_ran_out_in_a_blocked_loop_gets_its_reply_but_a_hung_one_ends(bench):
    async def send(message):
        if not message.payload:
            await asyncio.Event().wait()
        time.sleep(0.4)  # as a neighbour might
        await asyncio.sleep(0.001)

    route = bench(send, sends=True, timeout=0.3)
    hung, _ = route.give(0, 1)
    assert [outcome.seq for outcome in await route.outcomes()] == [hung.seq]


async def test_a_range_of_which_nothing_has_finished_is_split_only_once_it_is_stale(bench):
    go = asyncio.Event()

    async def handler(message):
        await go.wait()

    route = bench(handler)
    route.give(1, 2, 3)
    await route.until(lambda: len(route.claimed.flying) == 3)
    route.claimed.report(settlement := Settlement(3), progress=True)
    assert not settlement.runs
    route.claimed.hand_back()
    route.claimed.report(settlement, progress=True)
    assert [outcome.running for outcome in settlement.outcomes] == [True] * 3
    go.set()
    await route.outcomes()


@pytest.mark.parametrize(
    ("count", "finishing", "first_report", "running_alone"),
    [
        (10, [1, 2, 4], (2, 2, 8), [3, 5, 6]),  # 4 must not stay unrecorded
        (3, [1, 2], (2, 2, 1), [3]),  # 3 must not keep the whole width
        (10, [1, 2], (2, 2, 8), []),  # nothing waits
    ],
)
async def test_a_limited_range_is_split_only_once_a_slow_message_is_in_the_way(
    bench, count, finishing, first_report, running_alone
):
    go = asyncio.Event()

    async def handler(message):
        if message.seq not in finishing:
            await go.wait()

    route = bench(handler)
    route.give(*range(count), width=3)
    await route.until(lambda: len(route.claimed.flying) == min(3, count - len(finishing)))
    route.claimed.report(first := Settlement(3), progress=True)
    assert ([run[3:] for run in first.runs], first.outcomes) == ([first_report], [])
    route.claimed.report(second := Settlement(4), progress=True)
    assert [outcome.seq for outcome in second.outcomes if outcome.running] == running_alone
    assert [run[2:5] for run in second.runs] == [(3, seq, seq - 2) for seq in running_alone[-1:]]
    go.set()
    await route.outcomes()


async def test_a_message_that_is_never_reported_takes_one_slot_and_stalls_no_other(bench):
    mended = asyncio.Event()

    async def send_batch(messages):
        for message in messages:
            if message.payload % 10:
                route.runners.report(message, None)
        if any(message.payload % 10 == 0 for message in messages):
            await mended.wait()
        return [ValueError()] * len(messages)

    route = bench(send_batch, ReportingRunners, batch=10, concurrency=20)
    messages = route.give(*range(150))
    await route.until(lambda: route.claimed.acknowledged == 135)
    marked = [tag for tag, deadline in zip(route.marks.tags, route.marks.deadlines, strict=True) if deadline]
    assert sorted(marked) == [message.seq for message in messages[::10]]
    mended.set()
    assert sorted(outcome.seq for outcome in await route.outcomes()) == sorted(marked)
    await route.until(lambda: not route.runners.active)
    assert (sorted(route.runners._free_slots), any(route.marks.deadlines)) == (list(range(20)), False)


async def test_a_keys_reports_are_settled_in_its_order_whatever_order_they_come_in(bench):
    async def send_batch(messages):
        for message in reversed(messages):
            route.runners.report(message, ValueError() if message.payload == 3 else None)

    route = bench(send_batch, ReportingRunners, batch=10, keeps_order=True)
    route.give(1, 2, 3, 4, key="k")
    [outcome] = await route.outcomes()
    [(*_, through, done, kept)] = route.settlement.runs
    assert (through, done, kept, outcome.seq) == (2, 2, 0, 3)
