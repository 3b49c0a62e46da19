"""Times an exactly-once handler beside a bare loop: python -m benchmarks.exactly_once [--rounds 3]

Each transaction takes a receipt, inserts one row and commits durably, in three round trips of async psycopg.
Both sides have two processes and as many connections. The bare loop reads and settles no message.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psycopg
import uvloop

from relay.embedded import EmbeddedPostgres
from relay.options import RelayOptions
from relay.store.schema import migrate_sync
from tests.support.hosts import Project

MESSAGES, PROCESSES = 10_000, 2
EFFECT = "INSERT INTO effect (key) VALUES (%s)"
RECEIPT = "BEGIN; INSERT INTO bare_receipt VALUES ({}, 1) ON CONFLICT DO NOTHING"
HANDLER = f"""
@app.handler("*")
async def record(message: relay.Message, transaction: relay.AsyncTransaction):
    await transaction.execute({EFFECT!r}, [message.id_text])
"""
SERVER = {"shared_buffers": "512MB", "min_wal_size": "1GB", "fsync": "on", "synchronous_commit": "on"}


def bare_loop(url, numbers):
    """When it began and ended."""
    remaining = iter(numbers)

    async def work(conn):
        async with conn:
            for number in remaining:
                await conn.execute(RECEIPT.format(number))
                await conn.execute(EFFECT, [f"{number:036}"])
                await conn.execute("COMMIT")

    async def run():
        connect = psycopg.AsyncConnection.connect
        connections = [await connect(url, autocommit=True) for _ in range(RelayOptions.transactions)]
        began = time.monotonic()
        await asyncio.gather(*map(work, connections))
        return began, time.monotonic()

    return uvloop.run(run())


def bare_rate(url):
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as processes:
        shares = [range(first, MESSAGES, PROCESSES) for first in range(PROCESSES)]
        spans = list(processes.map(bare_loop, [url] * PROCESSES, shares))
    return MESSAGES / (max(end for _, end in spans) - min(start for start, _ in spans))


def relay_rate(url, db):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), url, db)
        project.app(HANDLER)
        try:
            project.start(workers=PROCESSES)
            began = time.monotonic()
            db.execute(
                "INSERT INTO relay.outbox (topic, payload) SELECT 'paid', '{}' FROM generate_series(1, %s)",
                [MESSAGES],
            )
            project.wait_until_settled()
            return MESSAGES / (time.monotonic() - began)
        finally:
            project.close()


def one_round(url):
    with psycopg.connect(url, autocommit=True) as db:
        db.execute("DROP SCHEMA IF EXISTS relay CASCADE; DROP TABLE IF EXISTS effect, bare_receipt")
        migrate_sync(url)
        db.execute("CREATE TABLE effect (id bigserial PRIMARY KEY, key text)")
        db.execute("CREATE TABLE bare_receipt (LIKE relay.receipt INCLUDING ALL)")
        ours, bare = relay_rate(url, db), bare_rate(url)
        assert (
            db.execute("SELECT count(*), count(DISTINCT key) FROM effect").fetchone() == (2 * MESSAGES,) * 2
        )
    return ours, bare, ours / bare


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns; figures are medians")
    rounds = parser.parse_args().rounds
    with EmbeddedPostgres(settings=SERVER) as server:
        results = [one_round(server.url) for _ in range(rounds)]
    ours, bare, ratio = map(statistics.median, zip(*results, strict=True))
    print(f"Exactly once: {ours:,.0f} a second, and {bare:,.0f} in a bare loop: {ratio:.0%}")


if __name__ == "__main__":
    main()
