"""Addresses, credentials, and never more connections than the budget."""

import asyncio
import secrets
import signal
from contextlib import ExitStack, closing

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from relay.address import Address
from relay.errors import RelayError
from relay.store.connection import Refused, Unavailable, connect
from relay.store.conninfo import parse
from relay.store.database import Database
from relay.store.schema import migrate_sync
from tests.support.pooler import Pooler
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

BACKENDS = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'relay'"
WAITING = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
PLACE = {"user": "me", "password": "p?w", "host": "db", "dbname": "shop"}


@pytest.mark.parametrize(
    ("address", "more"),
    [
        ("postgresql://me:p?w@db/shop?schema=public&pgbouncer=true&connection_limit=1", {}),
        ("postgresql+asyncpg://me:p?w@db/shop?prepared_statement_cache_size=0", {}),
        ("postgres://me:p?w@db/shop?ssl=verify-full&supa=base-pooler.x", {"sslmode": "verify-full"}),
        ("postgis://me:p?w@db/shop?ssl=false", {"sslmode": "disable"}),
        ('"postgres://me:p?w@db/shop?sslmode=no-verify"\n', {"sslmode": "require"}),
        ("jdbc:postgresql://db/shop?user=me&password=p%3Fw&ssl=true", {"sslmode": "require"}),
        ("host=db dbname=shop user=me password=p?w", {}),
    ],
)
def test_addresses_are_taken_as_other_tools_write_them(address, more):
    assert parse(address) == PLACE | more


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("postgresql://me:hunter2@db/shop?sslaccept=strict", "option sslaccept.*Say it with sslmode"),
        ("postgresql://me:hunter2@db/shop?colour=hunter2", "option colour.*Remove it"),
        ("postgresql://me:a/b?hunter2=c@db/shop", "not a PostgreSQL URL"),
        ("Host=db;Username=me;Password=hunter2", ".NET connection string"),
    ],
)
def test_what_is_in_the_way_is_named_and_the_password_is_not(address, complaint):
    with pytest.raises(RelayError, match=complaint) as raised:
        parse(address)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("lock_wait", [None, 1])
async def test_a_refused_statement_leaves_the_connection_good(database_url, lock_wait):
    with closing(Database(database_url, "relay", 30)) as database:
        await database.connect()
        database.lock_wait = lock_wait
        before = await database.execute("SELECT pg_backend_pid()")
        with pytest.raises(Refused, match="does not exist"):
            await database.execute("TABLE nothing")
        assert await database.execute("SELECT pg_backend_pid()") == before


@pytest.mark.parametrize("pooled", [False, True])
async def test_statements_that_time_out_behind_a_lock_leave_no_backend_waiting(
    database_url, db, tmp_path, pooled
):
    with ExitStack() as stack, psycopg.connect(database_url) as vacuum:
        url = stack.enter_context(Pooler(database_url, tmp_path, size=9)).url if pooled else database_url
        database = stack.enter_context(closing(Database(url, "relay", 30)))
        vacuum.execute("LOCK relay.message")
        for _ in range(3):
            await database.connect()
            database._timeout = 0.2
            with pytest.raises(Unavailable, match="no reply"):
                await database.execute("TABLE relay.message")
            database._timeout = 30
        await database.connect()
        wait_until(lambda: not db.execute(WAITING).rowcount)


async def test_in_a_deadlock_the_relay_gives_way_and_then_finishes(database_url, db):
    db.execute(f"ALTER DATABASE {db.info.dbname} SET deadlock_timeout = '1min'")
    with closing(Database(database_url, "relay", 30)) as database, psycopg.connect(database_url) as app:
        await database.connect()
        app.execute("SELECT pg_advisory_xact_lock(2)")
        ours = asyncio.create_task(
            database.execute("SELECT pg_advisory_xact_lock(1), pg_advisory_xact_lock(2)")
        )
        await asyncio.to_thread(wait_until, lambda: db.execute(WAITING).rowcount)
        await asyncio.to_thread(app.execute, "SELECT pg_advisory_xact_lock(1)")
        app.commit()
        assert len(await ours) == 1


@pytest.fixture
def link(database_url):
    with Proxy(database_url) as link:
        yield link


async def test_a_new_connection_ends_the_backend_that_a_dead_link_left(link, db):
    with closing(Database(link.url, "relay", 30)) as database:
        await database.connect()
        link.freeze(new_links_too=False)
        await database.connect()
        wait_until(lambda: db.execute(BACKENDS).rowcount == 1)


@pytest.fixture
def login(db):
    """A role of the test's own, and a function that gives it a new password."""
    role = f"relay_login_{secrets.token_hex(4)}"

    def rotate():
        password = secrets.token_hex(8)
        db.execute(f"ALTER ROLE {role} PASSWORD '{password}'")
        return password

    db.execute(f"CREATE ROLE {role} LOGIN SUPERUSER")
    yield role, rotate
    db.execute(f"DROP ROLE {role}")


def test_a_running_host_reads_a_rotated_password_for_its_next_connections(project, database_url, login):
    role, rotate = login

    def write_password():
        project.write(".env", f'DATABASE_URL="{make_conninfo(database_url, user=role, password=rotate())}"')

    del project.environment["DATABASE_URL"]
    write_password()
    project.app("@app.handler('test')\nasync def everything(message): note(message)")
    host = project.start()
    write_password()
    host.process.send_signal(signal.SIGHUP)
    project.db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [role])
    [ended_at] = project.db.execute("SELECT now()").fetchone()
    project.wait_until(
        lambda: project.count(f"heartbeat WHERE beat_at > started_at + '1 s' AND started_at > '{ended_at}'")
    )
    project.send(1)
    project.wait_for_notes(1)
    assert host.stop() == 0


def test_after_a_reload_the_parent_follows_its_workers_to_another_database(project, database_url, empty_url):
    migrate_sync(empty_url)
    del project.environment["DATABASE_URL"]
    project.write(".env", f"DATABASE_URL={database_url}")
    host = project.start()
    project.write(".env", f"DATABASE_URL={empty_url}")
    host.process.send_signal(signal.SIGHUP)
    with psycopg.connect(empty_url, autocommit=True) as project.db:
        project.wait_until(lambda: project.count("heartbeat WHERE beat_at > started_at + '1 s'"))
    assert host.stop() == 0


async def test_a_function_gives_each_new_connection_its_token(database_url, login, tmp_path, monkeypatch):
    role, rotate = login
    (tmp_path / f"{role}.py").write_text(
        "import pathlib\ndef token(host, port, user):\n"
        "    return pathlib.Path(__file__).with_name(user).read_text()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    url = Address(make_conninfo(database_url, user=role, password="stale"), f"{role}:token")
    with closing(Database(url, "relay", 30)) as database:
        with pytest.raises(Unavailable, match=f"database_password_from .{role}:token. failed: FileNotFound"):
            await database.connect()
        for _ in range(2):
            (tmp_path / role).write_text(rotate())
            await database.connect()
            with connect(url) as conn:
                assert conn.info.user == role
