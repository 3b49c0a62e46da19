import orjson
import pytest

from relay.store.database import Database
from relay.telemetry import backlog as counting
from relay.telemetry.backlog import BacklogCounter


@pytest.fixture
def routes(db):
    given = [{"name": name, "topics": [name], "ordered": True, "dead_holds_key": True} for name in "ab"]
    db.execute("SELECT relay.register(%s::jsonb)", [orjson.dumps(given).decode()])
    return dict(db.execute("SELECT name, id FROM relay.route"))


def add(db, count, topic="'a'", key="NULL", deliver_at="NULL"):
    db.execute(
        f"INSERT INTO relay.outbox (topic, key, deliver_at, payload)"
        f" SELECT {topic}, {key}, {deliver_at}, '1' FROM generate_series(1, {count}) n"
    )


def take_in(db):
    while db.execute("SELECT taken > 0 OR more FROM relay.intake(8192, 60)").fetchone()[0]:
        pass


def backlog(db):
    return {route: tuple(rest) for route, *rest in db.execute("SELECT * FROM relay.backlog")}


async def count_backlog(url):
    database = Database(url, "relay", 30)
    await database.connect()
    taker, steps = BacklogCounter(database), 0
    while taker.latest is None:
        await taker.step()
        steps += 1
    database.close()
    return taker.latest, steps


@pytest.mark.parametrize("in_one_step", [False, True])
async def test_a_count_agrees_with_the_view(db, database_url, routes, monkeypatch, in_one_step):
    monkeypatch.setattr(counting, "PAGES_A_STEP", 3)
    monkeypatch.setattr(counting, "MOST_COUNTED", 10_000 if in_one_step else 500)
    add(db, 1500, key="n % 600")
    add(db, 70, topic="'b'")
    take_in(db)
    db.execute("UPDATE relay.message SET taken_at = now() - interval '1 h' WHERE key = '1'")
    db.execute("UPDATE relay.message SET taken_at = now() - interval '2 min' WHERE key = '2'")
    db.execute("UPDATE relay.run SET due = 'infinity' WHERE first_seq = 1")
    db.execute("UPDATE relay.run SET due = now() + interval '1 h', attempts = 1 WHERE first_seq = 2")

    count, steps = await count_backlog(database_url)
    owed = count.routes[routes["a"]].owed
    assert steps == 3 if in_one_step else steps > 5
    assert (owed.pending, owed.due, owed.retrying, owed.held_keys) == (1499, 1494, 1, 1)
    assert 120 <= owed.oldest_seconds < 3600, "what a dead letter holds has an alert of its own"
    assert backlog(db)["a"] == (1499, 1494, pytest.approx(owed.oldest_seconds, abs=60))
    assert backlog(db)["b"][:2] == (70, 70)


async def test_the_outbox_counts_what_is_due_even_with_no_host_running(db, database_url, monkeypatch):
    monkeypatch.setattr(counting, "MOST_COUNTED", 100)
    add(db, 250)
    add(db, 40, deliver_at="now() + interval '1 day'")
    db.execute(
        "INSERT INTO relay.outbox (topic, payload, created_at, deliver_at)"
        " VALUES ('a', '1', now() - interval '30 days', now() - interval '10 min')"
    )
    count, _ = await count_backlog(database_url)
    assert (count.outbox, count.outbox_oldest_seconds) == (251, pytest.approx(600, abs=60))
    assert backlog(db) == {None: (251, 251, pytest.approx(600, abs=60))}


@pytest.mark.parametrize("change", ["paused = true", "unreachable_since = now()"])
def test_an_autoscaler_is_not_asked_for_workers_that_could_not_help(db, routes, change):
    add(db, 5)
    take_in(db)
    db.execute(f"UPDATE relay.route SET {change}")
    assert backlog(db)["a"][:2] == (5, 0)


def test_taken_is_counted_once_and_estimated_fairly_for_topics_that_take_turns(db, routes):
    add(db, 8000, topic="CASE n % 4 WHEN 0 THEN 'b' ELSE 'a' END")
    take_in(db)
    db.execute("SELECT setseed(0)")
    for _ in range(2):
        db.execute("SELECT relay.record_traffic('[]', 1000)")
    taken = dict(db.execute("SELECT route, sum(taken)::integer FROM relay.traffic GROUP BY route"))
    assert sum(taken.values()) == 8000
    assert taken[routes["b"]] == pytest.approx(2000, rel=0.15)


def test_traffic_is_kept_for_a_day(db):
    db.execute("INSERT INTO relay.traffic (route, at) VALUES (1, now() - '25 h'::interval)")
    db.execute("INSERT INTO relay.traffic (route, at) VALUES (2, now() - '23 h'::interval)")
    db.execute("SELECT relay.record_traffic('[]', 1000)")
    assert db.execute("SELECT route FROM relay.traffic").fetchall() == [(2,)]
