import asyncio
import os
import re
import subprocess
import sys
import threading
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

import psycopg
import pytest

import relay
from relay.testing import Outbox, throwaway_database
from tests.support.pages import ROOT, code_blocks
from tests.support.receiver import Receiver, reply


@pytest.fixture
def app(tmp_path):
    return relay.App(root=tmp_path)


@pytest.fixture
def outbox(app, database_url):
    with Outbox(app, database_url) as outbox:
        yield outbox


def told(attempts):
    return [(each.message.payload, each.error and type(each.error).__name__) for each in attempts]


def test_assertions_see_what_was_committed_and_say_what_was_there(outbox, db):
    id = UUID(int=7)
    relay.enqueue(db, "order.placed", {"id": id}, key=7, headers={"tenant": "a", "more": "b"})
    relay.enqueue(db, "order.due", None, delay="1d")
    relay.enqueue(db, "blob", b"\xff")
    with db.transaction(force_rollback=True):
        relay.enqueue(db, "order.placed", "undone")

    for _ in range(2):  # before and after they have left the outbox
        assert [message.topic for message in outbox.enqueued()] == ["order.placed", "order.due", "blob"]
        assert outbox.assert_enqueued("order.*", {"id": id}, key=7, headers={"tenant": "a"}).key == "7"
        assert outbox.assert_enqueued(payload=None).topic == "order.due"
        assert outbox.assert_enqueued(payload=b"\xff").binary
        outbox.assert_not_enqueued(payload="undone")
        outbox.run_due()
    with pytest.raises(AssertionError, match=r"0 of the 3 committed match.\n  order.placed key='7' \{"):
        outbox.assert_enqueued("order.placed", key=8)
    with pytest.raises(AssertionError, match="2 of the 3"):
        outbox.assert_enqueued("order.*")
    with pytest.raises(AssertionError, match="Expected no message"):
        outbox.assert_not_enqueued("blob")


def test_run_due_follows_what_handlers_enqueue_with_dependencies_and_batches(app, outbox, db):
    events = []

    def connection():
        yield db
        events.append("closed")

    app.singleton(psycopg.Connection, connection)

    @app.handler("first")
    def fan_out(message, conn: psycopg.Connection):
        events.append(threading.current_thread() is threading.main_thread())
        relay.enqueue_many(conn, [("second", n) for n in range(3)])

    @app.handler("second", batch=2, rate_limit="1/h")
    async def gather(messages):
        events.append([message.payload for message in messages])

    relay.enqueue(db, "first", "go")
    assert [attempt.route for attempt in outbox.run_due()] == ["fan_out", "gather", "gather", "gather"]
    assert events == [False, [0, 1], [2], "closed"]
    assert outbox.run_due() == []
    assert db.execute("SELECT count(*) FROM relay.heartbeat").fetchone() == (0,)


def test_a_retry_holds_its_key_until_the_clock_is_moved_and_ends_as_a_dead_letter(app, outbox, db):
    @app.handler(name="r", max_attempts=3, backoff=0.0001)
    def fussy(message):
        if message.payload == "bad":
            raise relay.Retry(after="1h") if message.attempt == 1 else ValueError("no")

    for payload, key in [("bad", "a"), ("behind", "a"), ("free", "b")]:
        relay.enqueue(db, "t", payload, key=key)
    assert told(outbox.run_due()) == [("bad", "Retry"), ("free", None)]
    outbox.advance("59m")
    assert outbox.run_due() == []
    outbox.advance("1m")
    with pytest.raises(ValueError, match="Route r failed on Message"):
        outbox.run_due()
    assert outbox.run_due() == [], "its back-off is long over by the real clock"
    outbox.advance(1)
    assert told(outbox.run_due(raise_errors=False)) == [("bad", "ValueError")]
    outbox.advance("1d")
    assert outbox.run_due() == []
    [letter] = outbox.dead_letters()
    assert (letter.route, letter.message.attempt, letter.error) == ("r", 3, "ValueError: no")


def test_the_clock_brings_delays_and_each_occurrence_in_their_order_and_ends_the_dedupe_window(
    app, database_url, db
):
    app.cron("0 3 * * *", timezone="Europe/Oslo", name="nightly")(lambda: None)
    app.handler("*", name="all")(lambda message: None)
    with Outbox(app, database_url) as outbox:
        outbox.now = datetime(2030, 3, 30, tzinfo=UTC)  # Oslo's clocks change on the 31st
        relay.enqueue(db, "t", "reminder", delay="12h")
        for _ in range(2):
            relay.enqueue(db, "t", "once", dedupe_key="d")
        outbox.advance("119m")
        assert told(outbox.run_due()) == [("once", None)]
        outbox.advance("2d")
        relay.enqueue(db, "t", "once", dedupe_key="d")
        messages = [attempt.message for attempt in outbox.run_due() if attempt.route == "all"]
        assert [message.headers.get("scheduled-at") or message.payload for message in messages] == [
            "2030-03-30T02:00:00+00:00",
            "reminder",
            "2030-03-31T01:00:00+00:00",
            "2030-04-01T01:00:00+00:00",
            "once",
        ]
        with pytest.raises(relay.RelayError, match="only moves forward"):
            outbox.advance(-1)


def test_nothing_reaches_a_destination_unless_the_test_names_its_route(outbox, tmp_path, db):
    with Receiver() as receiver:
        (tmp_path / "relay.toml").write_text(f'routes.hook.to = "{receiver.url}"')
        for payload, send in [(1, []), (2, ["hook"]), (3, ["hook"])]:
            relay.enqueue(db, "t", payload)
            assert told(outbox.run_due(send=send)) == [(payload, None)]
        assert [request.body for request in receiver.requests] == [b"2", b"3"]

        receiver.answer = lambda request: reply(410)
        relay.enqueue(db, "t", 4)
        assert told(outbox.run_due(send=["hook"])) == [(4, "Pause")]
    with pytest.raises(relay.RelayError, match="no such route"):
        outbox.run_due(send=["hok"])


def test_an_unreachable_route_is_tried_once_a_run_and_an_endless_chain_is_stopped(
    app, outbox, db, monkeypatch
):
    monkeypatch.setattr("relay.testing.worker.MOST_ROUNDS", 10)

    @app.handler()
    def again(message):
        if message.topic == "down":
            raise relay.Unreachable
        relay.enqueue(db, "loop", 1)

    relay.enqueue(db, "down", 1)
    assert [attempt.message.attempt for _ in range(2) for attempt in outbox.run_due()] == [1, 1]
    db.execute("DELETE FROM relay.run")
    relay.enqueue(db, "loop", 1)
    with pytest.raises(relay.RelayError, match="enqueue its own topic"):
        outbox.run_due()


async def test_an_async_test_runs_handlers_on_its_own_loop_within_their_timeout(app, outbox, db):
    loops = []

    @app.handler(timeout=0.05)
    async def hang(message):
        loops.append(asyncio.get_running_loop())
        await asyncio.Event().wait()

    relay.enqueue(db, "t", 1)
    with pytest.raises(relay.RelayError, match="arun_due"):
        outbox.run_due()
    assert told(await outbox.arun_due(raise_errors=False)) == [(1, "TimeoutError")]
    assert loops == [asyncio.get_running_loop()]


def test_a_throwaway_database_is_dropped_and_is_never_the_one_that_was_named(server_url):
    with throwaway_database(server_url) as url:
        left_open = psycopg.connect(url)
    left_open.close()
    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        psycopg.connect(url)
    named = server_url + ("&" if "?" in server_url else "?") + "dbname=postgres"
    with pytest.raises(relay.RelayError, match="dbname"), throwaway_database(named):
        pass


def test_the_plugin_imports_nothing_that_pytest_has_not():
    code = (
        "import sys, pytest; before = set(sys.modules); import relay.testing.plugin;"
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert loaded.split() == ["relay", "relay.testing", "relay.testing.plugin"]


def test_the_pages_tests_and_the_double_charge_example_pass_under_the_plugin(tmp_path, server_url):
    shop, *tests = code_blocks("testing.md", "python")
    (tmp_path / "shop.py").write_text(shop)
    (tmp_path / "test_shop.py").write_text("\n".join(tests))
    (tmp_path / "relay.toml").write_text(code_blocks("testing.md", "toml")[0])
    (tmp_path / "pytest.ini").write_text("[pytest]")
    environment = os.environ | {
        "RELAY_TEST_DATABASE_URL": server_url,
        "DATABASE_URL": "not to be used",
    }
    command = ["-c", "pytest.ini", "-s", ".", ROOT / "examples/double_charge"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *command],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert " 6 passed" in done.stdout
    whichever_order = partial(re.compile(r"'ada'|'bo'|\d+").sub, "")
    assert whichever_order(code_blocks("testing.md", "text")[0]) in whichever_order(done.stdout)
