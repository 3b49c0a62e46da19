"""Promise 7: crashed, stuck and vanished workers give up their messages, and healthy ones are left alone."""

import os
import signal

import pytest

from tests.support.hosts import first_arrivals

HELD_UP = """
@app.handler("*", timeout=100)
async def held_up(message):
    note(message, step="start")
    await gate("go")
    note(message, step="end")
"""


def test_a_killed_workers_messages_move_on_long_before_any_heartbeat_lapses(project):
    project.app(HELD_UP)
    ids = project.send(1, 2, 3)
    project.start(heartbeat_timeout=600)
    os.kill(project.wait_for_notes(3)[0]["pid"], signal.SIGKILL)
    repeats = project.wait_for_notes(6)[3:]
    assert sorted((note["id"], note["attempt"]) for note in repeats) == sorted((id, 1) for id in ids)


@pytest.mark.parametrize("key", ["NULL", "n % 5"])
@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "sys.exit(3)"])
def test_a_message_that_kills_its_worker_ends_as_a_dead_letter_alone(project, db, death, key):
    project.app(f"""
    @app.handler("*", on_dead="skip", backoff=0.01)
    async def poisoned(message):
        await asyncio.sleep(0.01 if message.payload == 17 else 0.03)
        if message.payload == 17:
            {death}
        note(message)
    """)
    db.execute(
        f"INSERT INTO relay.outbox (topic, key, payload)"
        f" SELECT 't', {key}, to_json(n) FROM generate_series(0, 49) n"
    )
    project.drain(workers=2)
    assert db.execute("SELECT payload, attempts FROM relay.dead_letter").fetchall() == [(17, 3)]
    assert set(project.payloads()) == set(range(50)) - {17}
    assert {note["attempt"] for note in project.notes()} == {1}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_hung_worker_has_its_stack_logged_and_is_replaced(project, kind):
    project.app(f"""
    def hang_in_here():
        time.sleep(600)

    @app.handler("*", timeout=0.2)
    {kind} hangs_once(message):
        if message.attempt == 1 and message.payload == 1:
            hang_in_here()
        note(message)
    """)
    project.send(0, 1, 2, key="k")
    host = project.start(wait=False)
    project.wait_until(lambda: 2 in project.payloads())
    assert first_arrivals(project.notes()) == {"k": [0, 1, 2]}
    assert "hang_in_here" in host.log


def test_a_stuck_worker_shows_in_the_heartbeat_table_and_lets_its_other_work_finish(project):
    project.app(
        HELD_UP.replace('"*"', '"export"')
        + """
@app.handler("test", timeout=0.1)
def hangs(message):
    if message.attempt == 1:
        time.sleep(600)
    note(message)
"""
    )
    project.send("long", topic="export")
    project.send("hangs")
    project.start()
    project.wait_until(lambda: project.count("heartbeat WHERE state = 'stuck'"))
    project.write("go")
    project.wait_until_settled()
    assert len(project.notes(step="start")) == len(project.notes(step="end")) == 1


@pytest.mark.parametrize("work", ["await asyncio.sleep(3)", "ctypes.PyDLL(None).sleep(3)"])
def test_long_work_and_a_held_gil_are_not_death(project, work):
    project.app(f"""
    import ctypes

    @app.handler("*", timeout=100)
    async def long_job(message):
        note(message)
        {work}
    """)
    hosts = [project.start(heartbeat_timeout=1) for _ in range(2)]
    project.send(1)
    project.wait_until_settled()
    assert len(project.notes()) == 1
    assert project.notes()[0]["pid"] in [pid for host in hosts for pid in project.worker_pids(host)]


def test_a_vanished_hosts_messages_move_on(project):
    project.app(HELD_UP)
    project.send(1, 2, key="k")
    project.send(3)
    doomed = project.start(heartbeat_timeout=1)
    project.wait_for_notes(2)
    project.start(heartbeat_timeout=1)
    doomed.kill()
    project.write("go")
    project.wait_until_settled()
    assert first_arrivals(project.notes(step="end")) == {"k": [1, 2], None: [3]}
    assert {note["attempt"] for note in project.notes()} == {1}


def test_a_host_that_was_suspended_rejoins_and_its_late_failure_changes_nothing(project):
    project.app("""
    @app.handler("*", timeout=100, max_attempts=1)
    async def first_one_fails_late(message):
        note(message)
        if message.payload == 1 and not (HERE / "taken").exists():
            await gate("taken")
            raise ValueError("too late to matter")
    """)
    project.send(1, key="k")
    sleeper = project.start(heartbeat_timeout=1)
    [first] = project.wait_for_notes(1)
    sleeper.signal_all(signal.SIGSTOP)
    project.write("taken")
    other = project.start(heartbeat_timeout=1)
    project.wait_until_settled()
    assert other.stop() == 0
    sleeper.signal_all(signal.SIGCONT)
    sleeper.wait_for_event("worker.rejoined")
    project.send(2, key="k")
    assert project.wait_for_notes(3)[2]["pid"] == first["pid"]
    assert project.count("dead_letter") == 0


def test_a_jump_of_the_databases_clock_frees_no_claim(project, db):
    project.app(HELD_UP)
    project.send(1)
    for _ in range(2):
        project.start(heartbeat_timeout=2)
    project.wait_for_notes(1)
    for _ in range(3):  # to the watchers, every beat suddenly looks an hour old
        db.execute(
            "UPDATE relay.heartbeat SET beat_at = beat_at - interval '1h',"
            " expires_at = expires_at - interval '1h'"
        )
        project.wait_until(lambda: project.count("heartbeat WHERE expires_at > now()") == 2)
    assert len(project.notes()) == 1
