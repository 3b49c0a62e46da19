"""Every driver, through one shape: a connection, its transactions and its savepoints."""

import inspect
import json
import os
import socket
import subprocess
import time
from contextlib import asynccontextmanager, contextmanager, suppress

import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import relay
from relay.store.schema import migrate_sync
from tests.support.validators import validator

AWKWARD = "50% ' \\ $1 %s :name é"


class Undo(Exception):
    pass


@asynccontextmanager
async def entered(context):
    if hasattr(context, "__aenter__"):
        async with context as value:
            yield value
    else:
        with context as value:
            yield value


def engine_url(url, driver):
    return sqlalchemy.make_url(url).set(drivername=f"postgresql+{driver}")


@contextmanager
def psycopg2_savepoint(connection):
    connection.cursor().execute("SAVEPOINT inner_work")
    try:
        yield
    except Undo:
        connection.cursor().execute("ROLLBACK TO inner_work")
        raise


@asynccontextmanager
async def connected(driver, url):
    """Yields the connection, a maker of transactions and a maker of savepoints."""
    match driver.split("/"):
        case ["psycopg"]:
            with psycopg.connect(url) as connection:
                yield connection, connection.transaction, connection.transaction
        case ["psycopg2"]:
            connection = psycopg2.connect(url)
            yield connection, lambda: connection, lambda: psycopg2_savepoint(connection)
            connection.close()
        case ["async", "psycopg"]:
            async with await psycopg.AsyncConnection.connect(url) as connection:
                yield connection, connection.transaction, connection.transaction
        case ["async", "asyncpg"]:
            async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
                await connection.set_type_codec(
                    "json", schema="pg_catalog", encoder=json.dumps, decoder=json.loads
                )
                yield connection, connection.transaction, connection.transaction
        case ["async", kind, dialect]:
            engine = create_async_engine(engine_url(url, dialect), poolclass=sqlalchemy.NullPool)
            async with AsyncSession(engine) if kind == "Session" else engine.connect() as connection:
                yield connection, connection.begin, connection.begin_nested
        case [kind, dialect]:
            engine = sqlalchemy.create_engine(engine_url(url, dialect), poolclass=sqlalchemy.NullPool)
            with orm.Session(engine) if kind == "Session" else engine.connect() as connection:
                yield connection, connection.begin, connection.begin_nested


DRIVERS = [
    *("psycopg", "psycopg2", "async/psycopg", "async/asyncpg"),
    *("Connection/psycopg", "Connection/psycopg2", "Session/psycopg", "Session/psycopg2"),
    *(
        "async/Connection/psycopg",
        "async/Connection/asyncpg",
        "async/Session/psycopg",
        "async/Session/asyncpg",
    ),
]


def caller(driver, connection, **common):
    async def call(name, *arguments, **options):
        function = getattr(relay, f"a{name}" if driver.startswith("async") else name)
        result = function(connection, *arguments, **options, **common)
        return await result if inspect.isawaitable(result) else result

    return call


@pytest.mark.parametrize("driver", DRIVERS)
async def test_messages_follow_commit_rollback_and_savepoint(driver, empty_url):
    schema = "100% :odd $1"
    migrate_sync(empty_url, schema)
    with psycopg.connect(empty_url, autocommit=True) as db:

        def stored():
            columns = "id, topic, key, headers, payload, payload_bytes"
            return db.execute(f'SELECT {columns} FROM "{schema}".outbox ORDER BY position').fetchall()

        async with connected(driver, empty_url) as (connection, transaction, savepoint):
            call = caller(driver, connection, schema=schema)
            with suppress(Undo):
                async with entered(transaction()):
                    await call("enqueue_many", [("rolled back", 1)])
                    await call("enqueue", "rolled back", 1)
                    raise Undo
            async with entered(transaction()):
                first = await call(
                    "enqueue", AWKWARD, [AWKWARD], key=AWKWARD, headers={"h": AWKWARD}, delay=60
                )
                with suppress(Undo):
                    async with entered(savepoint()):
                        await call("enqueue", "undone", 1)
                        assert await call("cancel", id=first) is True
                        raise Undo
                many = await call("enqueue_many", [(AWKWARD, AWKWARD), ("bytes", b"\0\\")])
                last = await call("enqueue", "old", 1, delay=60, dedupe_key="d")
                assert await call("replace", "new", b"\0\xff", dedupe_key="d", delay=5) is True
                assert await call("cancel", dedupe_key="absent") is False
                assert stored() == []
        assert stored() == [
            (first, AWKWARD, AWKWARD, {"h": AWKWARD}, [AWKWARD], None),
            (many[0], AWKWARD, None, None, AWKWARD, None),
            (many[1], "bytes", None, None, None, b"\0\\"),
            (last, "new", None, None, None, b"\0\xff"),
        ]


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    state: orm.Mapped[str]


@pytest.mark.parametrize("driver", ["Session/psycopg", "async/Session/asyncpg"])
async def test_a_session_locks_its_changed_rows_before_it_enqueues(driver, db, database_url):
    db.execute("CREATE TABLE orders AS SELECT 1 AS id, 'new' AS state")
    async with connected(driver, database_url) as (session, transaction, _), entered(transaction()):
        order = session.get(Order, 1)
        order = await order if inspect.isawaitable(order) else order
        order.state = "paid"
        await caller(driver, session)("enqueue", "order.paid", {})
        assert db.execute("SELECT * FROM orders FOR UPDATE SKIP LOCKED").fetchall() == []


def test_a_scoped_session_can_enqueue_from_a_flush_event(db, database_url):
    db.execute("CREATE TABLE orders (id int, state text)")
    engine = sqlalchemy.create_engine(engine_url(database_url, "psycopg"), poolclass=sqlalchemy.NullPool)
    session = orm.scoped_session(orm.sessionmaker(engine))
    sqlalchemy.event.listen(session, "after_flush", lambda *_: relay.enqueue(session, "flushed", 1))
    session.add(Order(id=1, state="new"))
    session.commit()
    assert db.execute("SELECT topic FROM relay.outbox").fetchall() == [("flushed",)]


async def test_the_wrong_kind_of_connection_names_the_right_one(db, database_url):
    with pytest.raises(TypeError, match=r"not async\. Use `relay\.enqueue"):
        await relay.aenqueue(db, "t", 1)
    async with await psycopg.AsyncConnection.connect(database_url) as connection:
        with pytest.raises(TypeError, match=r"await relay\.aenqueue"):
            relay.enqueue(connection, "t", 1)
    engine = sqlalchemy.create_engine("sqlite://")
    with pytest.raises(TypeError, match="Engine is not a connection"):
        relay.enqueue(engine, "t", 1)
    with engine.connect() as connection, pytest.raises(relay.RelayError, match="is to sqlite"):
        relay.enqueue(connection, "t", 1)
    engine.dispose()


@pytest.fixture
def pooled_url(database_url, tmp_path):
    """PgBouncer in transaction mode, where every client shares one server connection."""
    program = validator("pgbouncer")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    target = " ".join(f"{name}={value}" for name, value in conninfo_to_dict(database_url).items())
    config = tmp_path / "pgbouncer.ini"
    config.write_text(
        f"[databases]\npooled = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
        "unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
    )
    url = f"postgresql://anyone@127.0.0.1:{port}/pooled"
    with subprocess.Popen([program, *(["-u", "nobody"] if os.geteuid() == 0 else []), config]) as pooler:
        try:
            while True:
                assert pooler.poll() is None
                with suppress(psycopg.OperationalError), psycopg.connect(url):
                    break
                time.sleep(0.02)
            yield url
        finally:
            pooler.kill()


async def test_enqueue_works_behind_pgbouncer(db, pooled_url):
    for driver in ("psycopg", "psycopg", "async/psycopg", "psycopg2"):
        async with connected(driver, pooled_url) as (connection, transaction, _):
            call = caller(driver, connection)
            for _ in range(8):  # psycopg would prepare the sixth
                async with entered(transaction()):
                    assert not await call("cancel", dedupe_key="absent")
                    await call("enqueue", "t", 1)
                    await call("enqueue_many", [("t", 1)])
    assert db.execute("SELECT count(*) FROM relay.outbox").fetchone() == (64,)


def test_a_direct_connection_still_prepares(db):
    for _ in range(8):
        relay.enqueue(db, "t", 1)
    assert db.execute(
        "SELECT count(*) FROM pg_prepared_statements WHERE statement LIKE 'INSERT%'"
    ).fetchone() == (1,)
