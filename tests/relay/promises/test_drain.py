"""Promises 5 and 6: a drain finishes what has started, hands back the rest, and repeats nothing."""

import signal

import psutil
import pytest

from tests.support.proxy import Proxy

HELD_UP = """
@app.handler("*", concurrency=2, max_attempts=1, timeout=100)
%s held_up(message):
    note(message, step="start")
    %s
    note(message, step="end")
"""
KINDS = {"async": ("async def", 'await gate("go")'), "plain": ("def", 'asyncio.run(gate("go"))')}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("whom", ["parent", "everyone twice"])
def test_work_in_flight_finishes_and_nothing_new_starts(project, kind, whom):
    project.app(HELD_UP % KINDS[kind])
    project.send(*range(20))
    host = project.start()
    project.wait_for_notes(2)
    for _ in range(2 if whom != "parent" else 0):
        host.signal_all(signal.SIGTERM)
    host.process.terminate()
    project.wait_until(lambda: project.count("heartbeat WHERE state = 'draining'"))
    project.wait_until(lambda: project.db.execute("SELECT sum(claimed) FROM relay.run").fetchone()[0] == 2)
    project.write("go")
    assert host.wait() == 0
    assert len(project.notes(step="start")) == len(project.notes(step="end")) == 2
    assert project.count("heartbeat") == 0
    project.drain()
    assert sorted(project.payloads(step="start")) == list(range(20))


# A real loop's timers fire early too, by up to a millisecond.
EARLY_TIMERS = """
wait = asyncio.wait
asyncio.wait = lambda tasks, timeout=None, **options: wait(tasks, timeout=timeout and timeout / 2, **options)
"""


@pytest.mark.parametrize(("kind", "timers"), [("async", ""), ("plain", ""), ("async", "early")])
def test_an_expired_drain_costs_no_attempt(project, kind, timers):
    project.app(HELD_UP % KINDS[kind] + (timers and EARLY_TIMERS))
    project.send(*range(5), key="k")
    project.send(*range(5))
    host = project.start(shutdown_timeout=0.3)
    project.wait_for_notes(2)
    assert host.stop() == 0
    assert project.count("run WHERE worker IS NOT NULL OR attempts > 0 OR suspicion > 0 OR due > now()") == 0
    project.write("go")
    project.drain()
    assert [note["attempt"] for note in project.notes(step="end")] == [1] * 10


def test_a_long_job_that_gives_way_to_a_drain_keeps_its_attempt(project):
    project.app("""
    @app.handler("*", max_attempts=1)
    async def long_job(message, stopping: pool.Stopping):
        note(message)
        await stopping.wait()
        raise relay.Retry
    """)
    project.send(1)
    host = project.start()
    project.wait_for_notes(1)
    assert host.stop() == 0
    assert project.count("run WHERE attempts = 0 AND worker IS NULL AND due <= now()") == 1


def test_drains_at_full_speed_repeat_nothing(project, db):
    project.app('@app.handler("*")\nasync def everything(message): note(n=message.payload)')
    db.execute(
        "INSERT INTO relay.outbox (topic, key, payload)"
        " SELECT 't', nullif(n % 50, 0) * nullif(n % 2, 0), to_json(n) FROM generate_series(1, 40000) n"
    )
    for _ in range(2):
        before = len(project.notes())
        host = project.start(workers=2, wait=False)
        project.wait_until(lambda before=before: len(project.notes()) > min(before, 39_999))
        assert host.stop() == 0
    project.drain()
    assert sorted(note["n"] for note in project.notes()) == list(range(1, 40_001))


@pytest.mark.parametrize("busy", [False, True])
def test_a_drain_ends_though_the_database_link_is_frozen(project, database_url, busy):
    project.app(HELD_UP % KINDS["async"])
    with Proxy(database_url) as proxy:
        host = project.start(database_url=proxy.url, shutdown_timeout=1, database_timeout=600)
        if busy:
            project.send(1)
            project.wait_for_notes(1)
        proxy.freeze(new_links_too=True)
        project.write("go")
        workers = host.descendants()
        assert host.stop() == 0
    assert not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers)
