"""What a poll costs does not grow with the traffic that has passed under an open transaction."""

import psycopg
import pytest

from tests.support.stage import Stage

INSERT = """
INSERT INTO relay.outbox (topic, key, deliver_at, payload)
SELECT 'test', {}, to_json(n) FROM generate_series(1, {}) n
"""
PROMPT, KEYED, DELAYED = "NULL, NULL", "'k' || n / 2, NULL", "NULL, clock_timestamp() + interval '5 ms'"


@pytest.fixture
def stage(db, database_url):
    db.execute("ALTER TABLE relay.run SET (autovacuum_enabled = off)")
    db.execute("ALTER TABLE relay.outbox SET (autovacuum_enabled = off)")
    stage = Stage(db, database_url)
    stage.route("all")
    return stage


def tidy(db):
    for _ in range(3):
        db.execute("SELECT relay.tidy(100)")


def cost_after(stage, columns, messages):
    db = stage.db
    db.execute(INSERT.format(columns, messages))
    db.execute("SELECT pg_sleep(0.02)")
    stage.intake()
    db.execute("DELETE FROM relay.run WHERE due <= now()")  # as settling them would
    tidy(db)
    for _ in range(2):
        plan = stage.one("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM relay.poll('{1}')")[0]["Plan"]
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


@pytest.mark.parametrize(
    ("opening", "traffic", "backing_off"),
    [("SELECT 1", KEYED, 5000), ("SELECT 1", DELAYED, 0), (INSERT.format(PROMPT, 1), PROMPT, 0)],
    ids=["many keys in back-off", "delayed traffic", "an idle producer"],
)
def test_a_poll_costs_no_more_behind_an_open_transaction(
    stage, db, database_url, opening, traffic, backing_off
):
    db.execute(INSERT.format("'waiting' || n / 2, NULL", 2 * backing_off))
    stage.intake()
    db.execute("UPDATE relay.run SET due = now() + interval '1 h'")
    usual = cost_after(stage, traffic, 200)
    with psycopg.connect(database_url) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute(opening)
        assert cost_after(stage, traffic, 20_000) < 2 * usual  # it would be 200 pages more


@pytest.mark.parametrize("delay", ["NULL", "clock_timestamp() + interval '1 ms'"])
@pytest.mark.parametrize("tidied_since", [False, True])
def test_a_producer_that_the_floors_have_passed_is_not_overtaken(
    stage, db, database_url, delay, tidied_since
):
    with psycopg.connect(database_url) as late:
        late.execute(INSERT.format(f"'k', {delay}", 1))
        for _ in range(2):
            cost_after(stage, PROMPT, 200)
        assert stage.one("SELECT floor > 1 AND cardinality(late_writers) = 1 FROM relay.outbox_floor")
    stage.send(2, key="k", intake=False)
    if tidied_since:
        tidy(db)
    assert stage.deliver("all") == [1, 2]


def test_dead_entries_are_left_behind_though_no_more_messages_come(stage, db, database_url):
    db.execute(INSERT.format(KEYED, 1000))
    stage.intake()
    tidy(db)
    epoch = stage.one("SELECT epoch FROM relay.route")
    with psycopg.connect(database_url) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        db.execute("DELETE FROM relay.run")
        tidy(db)
    assert stage.one("SELECT epoch FROM relay.route") == epoch + 1


def test_a_row_that_was_put_below_a_floor_is_found(stage, db):
    cost_after(stage, DELAYED, 200)
    db.execute(
        "INSERT INTO relay.outbox (topic, payload, created_at, deliver_at)"
        " VALUES ('test', '7', now() - interval '2 days', now() - interval '1 day')"
    )
    assert stage.deliver("all") == []
    db.execute("SELECT relay.look_below_floors()")
    assert stage.deliver("all") == [7]
