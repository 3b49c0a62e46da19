"""Batches, limits and long or heavy jobs."""

import itertools
import os
import signal
import time

import pytest

from tests.support.hosts import first_arrivals


@pytest.mark.parametrize("kind", ["async def", "def"])
def test_a_batch_handler_gives_a_result_for_each_message(project, db, kind):
    project.app(f"""
    @app.handler("*", batch=10, backoff=0.01, on_dead="skip")
    {kind} in_bulk(messages: list[relay.Message]):
        note(keys=[message.key for message in messages])
        results = []
        for message in messages:
            if message.payload == 7:
                results.append(relay.Reject("no sevens"))
            elif message.payload % 9 == 0 and message.attempt == 1:
                results.append(ValueError("once"))
            else:
                results.append(note(message, done=True))
        return results
    """)
    db.execute(
        "INSERT INTO relay.outbox (topic, key, payload)"
        " SELECT 't', n % 20, to_json(n) FROM generate_series(0, 99) n"
    )
    project.drain()
    assert first_arrivals(project.notes(done=True)) == {
        str(key): [n for n in range(key, 100, 20) if n != 7] for key in range(20)
    }
    assert len(project.notes(done=True)) == 99
    assert db.execute("SELECT payload, error FROM relay.dead_letter").fetchall() == [(7, "no sevens")]
    batches = [note["keys"] for note in project.notes() if "keys" in note]
    assert max(map(len, batches)) == 10
    assert all(len(set(keys)) == len(keys) for keys in batches)


@pytest.mark.parametrize("result", ["[None]", "True", "[True, True]"])
def test_a_batch_whose_results_cannot_be_read_is_not_acknowledged(project, result):
    project.app(f"""
    @app.handler("*", batch=2, max_attempts=1)
    async def careless(messages):
        return {result}
    """)
    project.send(1, 2)
    project.drain()
    assert project.count("dead_letter WHERE error LIKE 'TypeError: A batch%'") == 2


@pytest.mark.parametrize("key", ["NULL", "n % 10"])
def test_max_in_flight_holds_across_hosts(project, db, key):
    project.app("""
    @app.handler("*", max_in_flight=3)
    async def scarce(message):
        note(step=1)
        await asyncio.sleep(0.12 if message.payload % 5 == 0 else 0.01)
        note(step=-1)
    """)
    for _ in range(2):
        project.start(workers=2)
    db.execute(
        "INSERT INTO relay.outbox (topic, key, payload)"
        f" SELECT 't', {key}, to_json(n) FROM generate_series(1, 60) n"
    )
    project.wait_until_settled()
    assert len(project.notes()) == 120
    assert max(itertools.accumulate(note["step"] for note in project.notes())) == 3


def test_a_killed_worker_gives_back_its_share_of_max_in_flight(project):
    project.app("""
    @app.handler("*", max_in_flight=1)
    async def scarce(message):
        note(message)
        await gate("go")
    """)
    project.send(1, 2)
    project.start(workers=2)
    os.kill(project.wait_for_notes(1)[0]["pid"], signal.SIGKILL)
    project.wait_for_notes(2)
    project.write("go")
    project.wait_until_settled()
    assert sorted(project.payloads()) == [1, 1, 2]


def test_a_rate_limit_holds_across_hosts_and_spares_other_routes(project, db):
    project.app("""
    @app.handler("*", rate_limit="40/s")
    async def limited(message):
        note(message, route="limited")

    @app.handler("*", rate_limit="1/h")
    async def hourly(message):
        note(message, route="hourly")

    @app.handler("*")
    async def free(message):
        note(message, route="free")
    """)
    for _ in range(2):
        project.start()
    began = time.monotonic()
    project.send(*range(60))
    arrivals = sorted(note["at"] - began for note in project.wait_for_notes(60, route="limited"))
    assert all(nth <= 3 + 40 * seconds for nth, seconds in enumerate(arrivals, 1))
    assert len(project.notes(route="free")) == 60
    assert len(project.notes(route="hourly")) == 1


@pytest.mark.parametrize("kind", ["async def", "def"])
def test_handlers_that_compute_are_spread_over_the_workers(project, kind):
    project.app(f"""
    import ctypes

    @app.handler("*", timeout=100)
    {kind} crunch(message):
        note(message)
        ctypes.PyDLL(None).sleep(100)  # holds the GIL as computing does, and spares the test's machine
    """)
    project.start(workers=3)
    project.send(1, 2, 3)
    assert len({note["pid"] for note in project.wait_for_notes(3)}) == 3


def test_killing_a_long_export_charges_no_other_routes_messages(project):
    project.app("""
    @app.handler("export", timeout=0.3, max_attempts=1)
    def export(message):
        time.sleep(600)

    @app.handler("mail", max_attempts=1)
    async def mail(message):
        await asyncio.sleep(0.05)
        note(message)
    """)
    project.send("big", topic="export")
    host = project.start()
    sent = 0
    while not host.events("worker.stuck") and not project.count("run WHERE crashes > 0"):
        project.send(sent, topic="mail", key="k")
        sent += 1
        project.wait_for_notes(sent)
    assert project.payloads() == list(range(sent))
    assert {note["attempt"] for note in project.notes()} == {1}
