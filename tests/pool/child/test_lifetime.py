"""Hosts embedded in the test's own process."""

import asyncio
import itertools
import logging
import threading
import time
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pool
from pool.timers import next_tick


@pytest.fixture
def host(tmp_path):
    return pool.Host("embedded", root=tmp_path)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def recorded(host, history, name, **methods):
    async def start(self):
        history.append(f"start {name}")

    def stop(self):
        history.append(f"stop {name}")

    return host.service()(type(name, (pool.BackgroundService,), {"start": start, "stop": stop} | methods))


async def test_services_start_in_order_stop_in_reverse_and_then_singletons_are_disposed(host):
    history = []

    def connect():
        yield "connection"
        history.append("disposed")

    def __init__(self, connection: str, lifetime: pool.Lifetime):
        for name in ("started", "stopping", "stopped"):
            getattr(lifetime, name).on_set(lambda name=name: history.append(name))

    async def run(self, stopping):
        await stopping.wait()
        history.append("B ends")

    host.singleton(str, connect)
    recorded(host, history, "A", __init__=__init__)
    recorded(host, history, "B", run=run)
    async with host.lifespan():
        assert history == ["start A", "start B", "started"]
    assert history[3:] == ["stopping", "B ends", "stop B", "stop A", "disposed", "stopped"]


async def test_a_failed_start_stops_what_had_started_and_runs_nothing(host):
    history = []
    recorded(host, history, "A", run=lambda self, stopping: history.append("ran"))
    recorded(host, history, "B", start=lambda self: 1 / 0)
    recorded(host, history, "C")
    with pytest.raises(pool.StartError, match="B failed to start: ZeroDivisionError"):
        async with host.lifespan():
            history.append("served")
    assert history == ["start A", "stop A"]


async def test_a_stop_during_start_up_interrupts_it_and_stops_what_had_started(host):
    history = []

    async def hang(self):
        history.append("hanging")
        await asyncio.sleep(600)

    recorded(host, history, "A")
    recorded(host, history, "B", start=hang)
    recorded(host, history, "C")
    starting = asyncio.create_task(host.lifespan().__aenter__())
    await until(lambda: "hanging" in history)
    starting.cancel()
    await asyncio.wait([starting])
    assert history == ["start A", "hanging", "stop A"]


async def cancels_itself(*_):
    raise asyncio.CancelledError


async def hangs(_):
    await asyncio.sleep(600)


@pytest.mark.parametrize(
    ("stop", "problem"), [(lambda _: 1 / 0, "failed"), (cancels_itself, "failed"), (hangs, "overran")]
)
async def test_a_stop_that_fails_or_hangs_is_named_and_the_others_still_stop(host, caplog, stop, problem):
    history = []
    host.configure(overrides={"shutdown_timeout": 0.3})
    recorded(host, history, "A")
    recorded(host, history, "B", stop=stop)
    async with host.lifespan():
        pass
    assert history[-1] == "stop A"
    assert f"not cleanly: B.stop {problem}" in caplog.text


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
async def test_restart_runs_a_service_again_and_ignore_leaves_it_stopped(host, error):
    runs = {"restart": 0, "ignore": 0}
    for policy in runs:

        @host.service(on_error=policy)
        class Fails(pool.BackgroundService):
            async def run(self, stopping, policy=policy):
                runs[policy] += 1
                if runs[policy] < 2:
                    raise error

    async with host.lifespan():
        await until(lambda: runs["restart"] == 2)
        assert await host.health("ready") == {"host": True}
    assert runs == {"restart": 2, "ignore": 1}
    assert await host.health("ready") == {"host": False}


async def test_options_are_injected_and_a_test_can_override_a_dependency(host, tmp_path):
    (tmp_path / "embedded.toml").write_text("workers = 4\n[rates]\nurl = 'here'")
    seen = []

    @host.options("rates")
    @dataclass(frozen=True)
    class Rates:
        url: str

    @host.every("1h", at_start=True)
    async def poll(rates: Rates, options: pool.HostOptions):
        assert options.workers == 1
        seen.append(rates.url)

    async with host.lifespan():
        await until(lambda: seen)
    with host.override(Rates, Rates("fake")):
        async with host.lifespan():
            await until(lambda: len(seen) == 2)
    assert seen == ["here", "fake"]


async def test_an_embedded_host_is_not_live_while_a_service_is_stuck(host):
    @host.service(stuck_after=0.1)
    class Silent(pool.BackgroundService):
        async def run(self, stopping):
            await asyncio.sleep(600)

    async with host.lifespan(), asyncio.timeout(30):
        while (await host.health("live"))["progress"]:
            await asyncio.sleep(0.02)
        assert await host.health("live") == {"supervisor": True, "progress": False}


async def test_a_timer_never_overlaps_survives_failures_and_gets_a_scope_for_each_tick(host, caplog):
    history, numbers = [], itertools.count()

    def number():
        yield (made := next(numbers))
        history.append(f"close {made}")

    host.scoped(int, number)

    @host.every("1ms")
    async def tick(number: int):
        history.append(f"begin {number}")
        await asyncio.sleep(0.01)
        if number == 0:
            raise KeyError("one bad tick")

    async with host.lifespan():
        await until(lambda: len(history) >= 5)
    assert history[:5] == ["begin 0", "begin 1", "close 1", "begin 2", "close 2"]
    assert [r.event for r in caplog.records if r.levelno == logging.ERROR] == ["timer.failed"]


@given(st.integers(0, 10**6), st.integers(1, 10**4), st.integers(0, 10**6))
def test_ticks_stay_on_their_grid_and_missed_ones_are_skipped(last, interval, late):
    due = next_tick(last, interval, last + late)
    assert (due - last) % interval == 0
    assert last + late < due <= last + late + interval


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda host: host.every(0), "at least 1ms"),
        (lambda host: host.every("often"), "must be a duration"),
        (lambda host: host.every(1, per="supervisor"), "per must be one of"),
        (lambda host: host.service(per="workers"), "per must be one of"),
        (lambda host: host.service(on_error="retry"), "on_error must be one of"),
        (lambda host: host.service(pool.BackgroundService), "parentheses"),
        (lambda host: host.service()(dict), "extends pool.BackgroundService"),
        (lambda host: host.health_check(print), "with a tag"),
    ],
)
def test_a_wrong_declaration_is_refused_where_it_is_made(host, declare, cause):
    with pytest.raises(pool.StartError, match=cause):
        declare(host)


async def test_stopping_ends_every_kind_of_wait_from_any_thread():
    stopping = pool.Stopping()
    assert await stopping.sleep(0) and stopping.sleep_sync(0)

    async def interrupted():
        async with stopping.interrupt():
            await asyncio.sleep(600)
        return "carried on"

    waits = asyncio.gather(
        stopping.sleep(600), stopping.wait(), interrupted(), asyncio.to_thread(stopping.sleep_sync, 600)
    )
    await asyncio.sleep(0)
    threading.Thread(target=stopping.set).start()
    assert await waits == [False, None, "carried on", False]
    assert await interrupted() == "carried on"
    assert not await stopping.sleep(600)


async def test_interrupt_lets_other_timeouts_through_and_waits_leave_nothing_behind():
    stopping = pool.Stopping()
    with pytest.raises(TimeoutError):
        async with stopping.interrupt(), asyncio.timeout(0):
            await stopping.wait()
    await stopping.sleep(0)
    assert not stopping._callbacks


def test_a_linked_stopping_follows_its_parent_and_not_the_reverse():
    parent = pool.Stopping()
    with parent.linked() as first, parent.linked() as second:
        first.set()
        assert not parent.is_set() and not second.is_set()
        parent.set(deadline := time.monotonic() + 5)
        assert second.is_set() and second.deadline == deadline


async def test_a_misspelt_health_tag_is_an_error_and_not_a_pass(host):
    host.health_check("deep")(lambda: True)
    async with host.lifespan():
        assert await host.health("deep") == {"<lambda>": True}
        with pytest.raises(ValueError, match=r"'raedy'.*deep, live, ready"):
            await host.health("raedy")


@pytest.mark.parametrize(
    ("per", "builtin"), [("host", pool.Workers), ("worker", pool.Health), ("supervisor", pool.Worker)]
)
def test_a_builtin_of_another_kind_of_process_fails_the_check_with_its_chain(host, per, builtin):
    class Helper:
        def __init__(self, wanted: builtin): ...

    def __init__(self, helper: Helper): ...

    host.singleton(Helper)
    host.service(per)(type("Misplaced", (pool.BackgroundService,), {"__init__": __init__}))
    with pytest.raises(
        pool.DependencyError, match=rf"Misplaced -> Helper -> {builtin.__name__}\. .*supervisor"
    ):
        host.check()


def test_a_timer_cannot_ask_for_what_only_the_parent_has(host):
    @host.every(1)
    def tick(workers: pool.Workers): ...

    with pytest.raises(pool.DependencyError, match="tick -> Workers"):
        host.check()


async def test_an_apps_own_log_handlers_get_no_secret(host, caplog, request):
    @host.options("api")
    @dataclass
    class Api:
        token: pool.Secret

    @host.every("1h", at_start=True)
    async def call(api: Api):
        logging.getLogger("library").warning("%s sent %s", "client", api.token)
        raise RuntimeError(f"{api.token} was refused")

    before = logging.getLogRecordFactory()
    request.addfinalizer(lambda: logging.setLogRecordFactory(before))
    logging.setLogRecordFactory(logging.LogRecord)
    host.configure(overrides={"api.token": "tok-3f9a1c77e2"})
    async with host.lifespan():
        await until(lambda: "RuntimeError: *** was refused" in caplog.text)
    assert "3f9a1c77e2" not in caplog.text
    assert [record.args for record in caplog.records if record.name == "library"] == [("client", "***")]


async def test_a_spare_that_cannot_start_is_not_tried_again_at_once(host, caplog):
    @host.service(per="supervisor")
    class Asks(pool.BackgroundService):
        def __init__(self, workers: pool.Workers):
            for _ in range(10):
                workers.start_spare()

    async with host.lifespan():
        await until(lambda: "spare worker cannot start" in caplog.text)
    assert caplog.text.count("spare worker cannot start") == 1
