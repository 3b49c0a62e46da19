"""PgBouncer in transaction mode needs no setting. RELAY_TEST_POOLER=1 puts it under the other tests too."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from relay.errors import RelayError
from relay.store.schema import latest_version, migrate_sync
from tests.support.hosts import first_arrivals, project_on
from tests.support.pooler import Pooler
from tests.support.proxy import Proxy
from tests.support.servers import alter_system, own_server
from tests.support.waiting import wait_until

SESSION_STATE = """
SELECT name, setting FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'
    AND name NOT IN ('application_name', 'client_encoding') -- PgBouncer sets these for each client
UNION ALL SELECT 'prepared', name FROM pg_prepared_statements
UNION ALL SELECT 'listening', * FROM pg_listening_channels()
UNION ALL SELECT 'cursor', name FROM pg_cursors WHERE name <> ''
UNION ALL SELECT 'temporary', relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
UNION ALL SELECT 'lock', objid::text FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


def left_behind(pooler):
    """In each of its two server connections."""
    with ExitStack() as clients:
        return [
            row
            for _ in range(2)
            for row in clients.enter_context(psycopg.connect(pooler.url)).execute(SESSION_STATE)
        ]


def test_four_workers_and_the_commands_share_two_connections_and_leak_nothing(project, db, database_url):
    project.app("""
    @app.handler("*", backoff=0.01)
    async def troubled(message):
        if message.attempt == 1 and message.payload == 500:
            os.kill(os.getpid(), signal.SIGKILL)
        if message.attempt == 1 and message.payload % 97 == 0:
            raise ValueError
        if message.payload == 700 and not (HERE / "mended").exists():
            raise relay.Reject("not yet")
        note(message)
    """)
    folder = project.folder / "pooler"
    folder.mkdir()
    with Pooler(database_url, folder) as pooler:
        project.environment["DATABASE_URL"] = pooler.url
        project.cli("migrate")
        host = project.start(workers=4)
        db.execute(
            "INSERT INTO relay.outbox (topic, key, payload)"
            " SELECT 't', n % 20, to_json(n) FROM generate_series(0, 999) n"
        )
        project.wait_until(lambda: project.count("dead_letter"))
        project.write("mended")
        project.cli("dead", "retry", "--all")
        project.wait_until_settled()
        assert first_arrivals(project.notes()) == {str(key): list(range(key, 1000, 20)) for key in range(20)}
        assert project.json("status")["routes"]["troubled"]["pending"] == 0
        assert left_behind(pooler) == []
        assert host.stop() == 0
        assert left_behind(pooler) == []
        assert not host.events("database.lost")


@pytest.mark.parametrize("fate", ["killed", "cut off"])
def test_eight_migrations_at_once_survive_the_first_and_strand_no_lock(empty_url, tmp_path, fate):
    with (
        Pooler(empty_url, tmp_path) as pooler,
        ThreadPoolExecutor(8) as threads,
        Proxy(pooler.url) as proxy,
        psycopg.connect(empty_url, autocommit=True) as db,
    ):
        proxy.freeze_after = b"CREATE SCHEMA"
        victim = threads.submit(migrate_sync, proxy.url)
        wait_until(lambda: not proxy.freeze_after)
        others = [threads.submit(migrate_sync, pooler.url) for _ in range(7)]
        if fate == "killed":
            proxy.cut()
        assert sorted(other.result(40) for other in others) == [0] + [latest_version()] * 6
        proxy.cut()
        assert isinstance(victim.exception(), RelayError)
        assert migrate_sync(pooler.url) == latest_version()
        versions = db.execute(
            "SELECT array_agg(version ORDER BY version) FROM relay.schema_version"
        ).fetchone()
        assert versions == (list(range(1, latest_version() + 1)),)
        assert left_behind(pooler) == []


def test_a_pooler_that_first_saw_the_database_read_only_is_used_again(tmp_path):
    """PgBouncer goes on telling every new client what the server said to its first."""
    with (
        own_server() as server,
        Pooler(server.url, tmp_path) as pooler,
        project_on(server.url, tmp_path) as project,
    ):
        project.app('@app.handler("*")\nasync def everything(message): note(message)')
        host = project.start(database_url=pooler.url)
        pooler.stop()
        alter_system(project.db, "default_transaction_read_only", "on")
        pooler.start()
        project.wait_until(lambda: "read-only" in host.log)
        alter_system(project.db, "default_transaction_read_only", "off")
        project.db.execute("SET default_transaction_read_only = off")
        project.send(1)
        project.wait_for_notes(1)
