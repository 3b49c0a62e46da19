"""Each of the parent's duties fails alone, and says so."""

import math
import urllib.error
import urllib.request
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest

import pool
from relay.parent import duties, readiness
from relay.parent.duties import GuardedDuty
from relay.parent.evictions import Evictions
from relay.parent.heartbeats import Heartbeats
from relay.parent.waker import Waker
from relay.store.database import Database
from relay.store.problems import Problems

APP = """
@app.handler("test")
async def everything(message):
    note(message)
    if message.payload == "slow" and not (HERE / "killed").exists():
        await asyncio.sleep(25)
"""


@pytest.fixture
async def database(database_url):
    with closing(Database(database_url, "relay", 30)) as database:
        await database.connect()
        yield database


def problems_in(db):
    return dict(db.execute("SELECT subject, cause FROM relay.current_problem"))


def is_ready(host):
    port = host.wait_for_event("health.listening")["port"]
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health/ready", timeout=20):
            return True
    except urllib.error.HTTPError as error:
        error.close()
        return False


class Counting:
    due = 0.0

    def __init__(self, database):
        self.database, self.bug = database, None

    async def reconnected(self): ...

    async def step(self):
        if self.bug:
            raise self.bug
        await self.database.execute("SELECT count(*) FROM relay.traffic")


async def test_a_lock_is_a_problem_only_once_it_lasts_and_a_bug_is_one_at_once(database, db, monkeypatch):
    monkeypatch.setattr(duties, "PAUSES", (0, 0))
    problems, duty = Problems(), Counting(database)
    guarded = GuardedDuty(duty, database, problems)

    async def step():
        await guarded.step_if_due()
        await problems.write(database)
        return problems_in(db)

    with psycopg.connect(db.info.dsn, password=db.info.password) as other:
        other.execute("LOCK relay.traffic")
        assert await step() == {}
        monkeypatch.setattr(duties, "PATIENCE_WITH_LOCKS", 0)
        assert "lock timeout" in (await step())["duty counting"]
    assert await step() == {}
    duty.bug = KeyError("postgresql://me:hunter2-hunter2@db/shop \0")
    cause = (await step())["duty counting"]
    assert "KeyError" in cause and "hunter2" not in cause
    assert database.connected


async def test_a_problem_keeps_its_start_while_it_is_renewed_and_lapses_when_it_is_not(db):
    def report(seconds):
        db.execute("SELECT relay.report_problem('source orders', 'gone', 'make it', %s)", [seconds])
        return db.execute("SELECT kind, since FROM relay.current_problem").fetchall()

    [(kind, since)] = report(60)
    assert report(60) == [("source", since)] == [(kind, since)]
    assert report(0) == []
    assert report(60)[0][1] > since


async def test_a_locked_problem_table_holds_nobody_up(database, db):
    problems = Problems()
    problems.report("intake", "the disk is full", "free some")
    with db.transaction():
        db.execute("LOCK relay.problem")
        await problems.write(database)
    assert database.connected and problems.due < math.inf


async def test_a_host_is_not_ready_while_none_of_its_workers_can_use_the_database(database, db, monkeypatch):
    monkeypatch.setattr(readiness, "PATIENCE", 0)
    live = [SimpleNamespace(id=n, pid=n, state="running", spare=False, trouble=None) for n in (1, 2)]
    problems, workers = Problems(), pool.Workers(lambda: live, lambda: None)
    duty = readiness.Readiness(database, workers, SimpleNamespace(joined={1, 2}), problems)

    async def look(*troubles):
        live[0].trouble, live[1].trouble = troubles
        await duty.step()
        await problems.write(database)
        return await duty.can_deliver(), problems_in(db).get("workers")

    assert await look("too many clients", None) == (
        True,
        "1 of 2 workers cannot use the database: too many clients",
    )
    assert not (await look("too many clients", "too many clients"))[0]
    assert await look(None, None) == (True, None)
    db.execute("SELECT relay.report_problem('intake', 'full', '', 30, %s, 2, true)", [readiness.host_name()])
    assert not (await look(None, None))[0]


async def test_a_connection_that_finds_another_schema_version_says_so(database, db):
    problems = Problems()
    db.execute("INSERT INTO relay.schema_version VALUES (99, 99)")
    await readiness.SchemaCheck(database, problems).step()
    assert problems.current["schema"] == (
        "Schema relay is at version 99, too new for this host",
        "Upgrade outbox-relay.",
        True,
    )


async def test_an_eviction_is_followed_at_once_by_the_poll_that_starts_a_spare(database):
    workers = pool.Workers(list, lambda: None)
    evictions = Evictions(database, workers, lambda: None)
    heartbeats = Heartbeats(database, workers, 15, evictions)
    waker = Waker(database, workers, heartbeats, evictions, True, lambda: None)
    waker.due = math.inf
    evictions.exited.append(pool.WorkerExit("w", 1, False, "crashed", "signal SIGKILL", []))
    await evictions.step()
    assert waker.due == 0


def test_a_broken_table_stops_one_duty_and_a_broken_poll_makes_the_host_unready(project):
    project.app(APP)
    doomed = project.start(heartbeat_timeout=3)
    project.send("slow")
    project.wait_for_notes(1)
    host = project.start(health__port=0, health__address="127.0.0.1")
    project.db.execute("ALTER TABLE relay.sweep RENAME swept_seq TO gone")
    project.wait_until(lambda: "does not exist" in host.log and "duty prune" in problems_in(project.db))

    doomed.kill()
    project.write("killed")
    host.wait_for_event("worker.vanished")
    project.wait_for_notes(2)
    project.wait_until(lambda: is_ready(host))
    project.db.execute("ALTER TABLE relay.sweep RENAME gone TO swept_seq")

    project.db.execute("ALTER FUNCTION relay.poll RENAME TO gone")
    project.wait_until(lambda: not is_ready(host) and "duty waker" in problems_in(project.db))
    project.send("all the same")
    project.wait_for_notes(1, payload="all the same")
    project.db.execute("ALTER FUNCTION relay.gone RENAME TO poll")
    project.wait_until(lambda: is_ready(host) and "duty waker" not in problems_in(project.db))
    assert host.events("database.lost") == []
