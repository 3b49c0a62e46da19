"""What it costs to deliver one message does not grow with a backlog elsewhere, or with dead rows.

The cost is counted in buffers of the relay's tables and indexes, which no load on the machine changes.
"""

from contextlib import asynccontextmanager

import orjson
import psycopg
import pytest

from relay.store.claimed_runs import ClaimedRuns
from relay.store.claims import Ask, Claims
from relay.store.database import Database
from tests.support.waiting import wait_until

ROUTES = [
    {"name": name, "topics": [name], "ordered": True, "dead_holds_key": True} for name in ("main", "other")
]
BACKLOGS = {
    "for another route": "'other', n::text, NULL::timestamptz",
    "due in the future": "'main', n::text, now() + interval '1 day'",
    "behind one blocked key": "'main', 'blocked', NULL::timestamptz",
}
FILL = (
    "INSERT INTO relay.outbox (topic, key, deliver_at, payload) SELECT {}, '0' FROM generate_series(1, {}) n"
)
TOUCHED = """
SELECT sum(heap_blks_hit + heap_blks_read + coalesce(idx_blks_hit + idx_blks_read, 0))::integer
FROM pg_statio_user_tables WHERE schemaname = 'relay'
"""
MARKS_COUNTED = "SELECT count(*) = pg_stat_get_tuples_inserted('mark'::regclass) FROM mark"
OTHERS = """
SELECT FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


@pytest.fixture(autouse=True)
def no_autovacuum(db):
    for (table,) in db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'relay'"):
        db.execute(f"ALTER TABLE relay.{table} SET (autovacuum_enabled = off)")


def execute(url, sql):
    """On a connection of its own, since a session reports its buffers for certain only as it ends."""
    with psycopg.connect(url, autocommit=True) as conn:
        conn.execute(sql)


def buffers_touched(url, db):
    wait_until(lambda: not db.execute(OTHERS).rowcount)
    # PostgreSQL 14's statistics lag. Once they show this insert, they show all that came before.
    execute(url, "CREATE TABLE IF NOT EXISTS mark (); INSERT INTO mark DEFAULT VALUES")
    wait_until(lambda: db.execute(MARKS_COUNTED).fetchone()[0])
    return db.execute(TOUCHED).fetchone()[0]


@asynccontextmanager
async def worker(url, name):
    database = Database(url, "relay", 60)
    await database.connect()
    claims = Claims(database, name, orjson.dumps(ROUTES), heartbeat_timeout=600)
    await claims.join([])
    yield claims, Ask(claims.route_ids["main"], 1, 1)
    database.close()


async def cost_of_a_message(url, db):
    """The mean over ten, from the producer's insert through the poll and the claim to the settle."""
    before = buffers_touched(url, db)
    async with worker(url, f"measured after {before}") as (claims, ask):
        for _ in range(10):
            await claims.database.execute(FILL.format("'main', 'fresh', NULL::timestamptz", 1))
            await claims.database.one("poll", [ask.route])
            ledger = ClaimedRuns(ask.route)
            ledger.add((await claims.exchange([ask], 1024, 60)).runs[ask.route])
            ledger.acknowledge(message := ledger.take())
            assert message.key == "fresh"
            await claims.settle([ledger], progress=False)
    return (buffers_touched(url, db) - before) / 10


@pytest.mark.parametrize("backlog", BACKLOGS)
async def test_a_large_backlog_costs_a_fresh_message_next_to_nothing(database_url, db, backlog):
    alone = await cost_of_a_message(database_url, db)
    execute(database_url, FILL.format(BACKLOGS[backlog], 100_000))
    async with worker(database_url, "holds the blocked key") as (claims, ask):
        while (await claims.exchange([ask], 8192, 60)).taken:
            pass
    execute(database_url, "VACUUM ANALYZE")
    # The backlog fills thousands of pages, and adds a level or two to each index.
    assert await cost_of_a_message(database_url, db) < 2 * alone


async def test_an_old_snapshot_loses_nothing_is_named_and_leaves_no_lasting_cost(project, database_url, db):
    project.environment["DATABASE_URL"] = database_url  # a pooler's sessions would outlast the host
    fresh = await cost_of_a_message(database_url, db)
    execute(database_url, "DELETE FROM relay.heartbeat")
    project.app("""
    @app.handler("main", name="main", batch=1000, concurrency=4000)
    async def count(messages):
        note(seqs=[message.seq for message in messages])
    """)
    with psycopg.connect(database_url, application_name="forgotten report") as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        host = project.start(workers=2, wait=False)
        for _ in range(20):
            execute(database_url, FILL.format("'main', nullif(n % 1000, 0)::text, NULL::timestamptz", 10_000))
        with psycopg.connect(database_url, autocommit=True) as project.db:  # `db` only measures
            project.wait_until_settled()
        assert "forgotten report" in project.cli("doctor", "--max-age", "0.1", check=False).stdout
        assert host.stop() == 0
    seqs = [seq for note in project.notes() for seq in note["seqs"]]
    assert len(seqs) == len(set(seqs)) == 200_000
    assert all(record["level"] == "info" for record in map(orjson.loads, host.log.splitlines())), host.log
    execute(database_url, "VACUUM")
    assert await cost_of_a_message(database_url, db) < 2 * fresh
