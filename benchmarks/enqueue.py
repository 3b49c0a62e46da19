"""Times `enqueue` against a bare INSERT through each driver, and `enqueue_many` against COPY.

    python benchmarks/enqueue.py [--seconds 2] [--fsync]

Both sides turn the same dict into JSON with orjson. One client on a Unix socket commits each call.
By default the server does not wait for the disk, which is the hardest case for `enqueue`. The sides
take turns, and the ratio is the median over the turns.
"""

import argparse
import asyncio
import inspect
import io
import os
import statistics
import time
import timeit

import asyncpg
import django.db
import orjson
import psycopg
import psycopg2
import sqlalchemy
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import relay
from relay.embedded import EmbeddedPostgres
from relay.payloads import decode
from relay.store.schema import migrate_sync

TOPIC = "order.placed"
PAYLOAD = {
    "order": 12345,
    "customer": "c-123456",
    "total": 12.5,
    "at": "2027-01-03T10:00:00Z",
    "note": "x" * 162,
}
KEYS = [f"order-{number}" for number in range(10_000)]
INSERT = "INSERT INTO relay.outbox (topic, key, payload) VALUES ({}, {}, {})"
PERCENT, DOLLAR = INSERT.format("%s", "%s", "%s"), INSERT.format("$1", "$2", "$3")
NAMED = sqlalchemy.text(INSERT.format(":topic", ":key", ":payload"))
COPY = "COPY relay.outbox (topic, key, payload) FROM STDIN"


def row(key="order-7"):
    return TOPIC, key, orjson.dumps(PAYLOAD).decode()


def named_row():
    return {"topic": TOPIC, "key": "order-7", "payload": orjson.dumps(PAYLOAD).decode()}


def outgoing():
    return (relay.Outgoing(TOPIC, PAYLOAD, key=key) for key in KEYS)


def on_cursor(connection):
    with connection.cursor() as cursor:
        cursor.execute(PERCENT, row())


def psycopg_copy(connection):
    with connection.cursor().copy(COPY) as copy:
        for key in KEYS:
            copy.write_row(row(key))


def psycopg2_copy(connection):
    lines = ("\t".join(field.replace("\\", "\\\\") for field in row(key)) + "\n" for key in KEYS)
    connection.cursor().copy_expert(COPY, io.StringIO("".join(lines)))


def asyncpg_copy(connection):
    return connection.copy_records_to_table(
        "outbox", schema_name="relay", columns=["topic", "key", "payload"], records=map(row, KEYS)
    )


async def connections(url):
    """Each driver's name, connection, bare INSERT and COPY."""
    yield "psycopg", psycopg.connect(url, autocommit=True), lambda c: c.execute(PERCENT, row()), psycopg_copy
    connection = await psycopg.AsyncConnection.connect(url, autocommit=True)
    yield "psycopg, async", connection, lambda c: c.execute(PERCENT, row()), None
    connection = psycopg2.connect(url)
    connection.autocommit = True
    yield "psycopg2", connection, on_cursor, psycopg2_copy
    yield "asyncpg, async", await asyncpg.connect(url), lambda c: c.execute(DOLLAR, *row()), asyncpg_copy

    address = conninfo_to_dict(url)
    options = {"isolation_level": "AUTOCOMMIT"}
    engine = sqlalchemy.create_engine("postgresql+psycopg://", connect_args=address, **options)
    async_engine = create_async_engine("postgresql+asyncpg://", connect_args={"dsn": url}, **options)
    for name, connection in [
        ("SQLAlchemy Connection", engine.connect()),
        ("SQLAlchemy Session", Session(engine)),
        ("SQLAlchemy Session, async", AsyncSession(async_engine)),
    ]:
        yield name, connection, lambda c: c.execute(NAMED, named_row()), None
    await connection.close()

    database = {"ENGINE": "django.db.backends.postgresql", "NAME": address.pop("dbname"), "OPTIONS": address}
    settings.configure(DATABASES={"default": database})
    django.setup()
    yield "Django", django.db.connection, on_cursor, None


async def timed(function, connection, calls):
    start = time.perf_counter()
    for _ in range(calls):
        if inspect.isawaitable(result := function(connection)):
            await result
    return (time.perf_counter() - start) / calls


async def compare(name, connection, bare, ours, *, calls, rows, seconds, admin):
    turns, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(turns) < 7:
        if rows > 1:
            admin.execute("TRUNCATE relay.outbox")
        turns.append([await timed(side, connection, calls) for side in (bare, ours)])
    rates = [rows / statistics.median(side) for side in zip(*turns, strict=True)]
    ratio = statistics.median(theirs / mine for theirs, mine in turns)
    print(f"{name:42}{rates[0]:10,.0f}/s{rates[1]:10,.0f}/s{ratio:8.0%}")


async def main(url, seconds):
    common = {"seconds": seconds, "admin": psycopg.connect(url, autocommit=True)}
    print(f"{'':42}{'bare':>12}{'relay':>12}{'ratio':>8}")
    async for name, connection, insert, copy in connections(url):
        one, many = (
            (relay.aenqueue, relay.aenqueue_many) if "async" in name else (relay.enqueue, relay.enqueue_many)
        )

        def enqueue(connection, one=one):
            return one(connection, TOPIC, PAYLOAD, key="order-7")

        def enqueue_many(connection, many=many):
            return many(connection, outgoing())

        await compare(f"enqueue: {name}", connection, insert, enqueue, calls=50, rows=1, **common)
        if copy:
            await compare(
                f"enqueue_many: {name}", connection, copy, enqueue_many, calls=1, rows=len(KEYS), **common
            )

    body = orjson.dumps(PAYLOAD)
    rates = [20_000 / min(timeit.repeat(lambda f=f: f(body), number=20_000)) for f in (orjson.loads, decode)]
    print(f"{f'decode: {len(body)} bytes, against orjson':42}{rates[0]:10,.0f}/s{rates[1]:10,.0f}/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2, help="for each comparison")
    parser.add_argument("--fsync", action="store_true", help="wait for the disk at each commit")
    arguments = parser.parse_args()
    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"  # one loop drives the plain drivers too
    with EmbeddedPostgres(settings={"fsync": arguments.fsync}) as server:
        migrate_sync(server.url)
        asyncio.run(main(server.url, arguments.seconds))
