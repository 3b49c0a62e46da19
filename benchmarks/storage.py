"""What messages cost the database's disk.

    python -m benchmarks.storage [wal] [files] [--minutes 10] [--naptime 1min] [--postgres BIN]

wal    Bytes of WAL for each message, from its INSERT until retention and vacuum have removed it, beside
       those of an INSERT into a plain table. No checkpoint falls in between.
files  The peak size of the relay's tables, at 5,000 messages of 2 kB a second and the default retention_size.

The host has the role relay_host, and so leaves vacuuming to the server. Exits 1 if a goal is missed.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import orjson
import psycopg
from psycopg.conninfo import make_conninfo

import relay
from benchmarks.peers.harness import message
from benchmarks.suite.children import spawn
from benchmarks.suite.contender import ROOT
from relay.embedded import EmbeddedPostgres
from relay.options import RelayOptions
from relay.store.schema import migrate_sync

BURST = 50
SERVER = {"shared_buffers": "512MB", "fsync": "on", "synchronous_commit": "on"}
SIZES = """
    SELECT relname, pg_total_relation_size(oid) FROM pg_class
    WHERE relnamespace = 'relay'::regnamespace AND relkind = 'r' ORDER BY 2 DESC"""
PLAIN = "CREATE TABLE plain (id bigserial PRIMARY KEY, topic text, key text, payload json)"
PENDING = "SELECT coalesce(sum(pending), 0) FROM relay.backlog"

app = relay.App()
for nth in range(int(os.environ.get("BENCHMARK_ROUTES", "0"))):

    @app.handler("order.*", name=f"bench{nth}")
    async def ignore(message: relay.Message) -> None:
        pass


@contextmanager
def relaying(options, settings, routes, retention="7d") -> Iterator[psycopg.Connection]:
    with ExitStack() as stack:
        url = stack.enter_context(EmbeddedPostgres(binaries=options.postgres, settings=SERVER | settings)).url
        migrate_sync(url)
        db = stack.enter_context(psycopg.connect(url, autocommit=True))
        for name in "roles", "grants":
            db.execute((ROOT / f"deploy/postgres/{name}.sql").read_text())
        db.execute("CREATE ROLE host LOGIN IN ROLE relay_host")
        environment = os.environ | {
            "DATABASE_URL": make_conninfo(url, user="host"),
            "PYTHONPATH": str(ROOT),
            "BENCHMARK_ROUTES": str(routes),
            "RELAY_RETENTION": retention,
            "RELAY_LOG__LEVEL": "warning",
        }
        command = [sys.executable, "-m", "relay", "run", "benchmarks.storage:app", "--workers", "2"]
        spawn(stack, command, cwd=stack.enter_context(tempfile.TemporaryDirectory()), env=environment)
        wait_for(db, "SELECT count(*) = 2 FROM relay.heartbeat")
        yield db


def wait_for(db, condition):
    give_up_at = time.monotonic() + 120
    while db.execute(condition).fetchone() != (True,):
        if time.monotonic() > give_up_at:
            sys.exit(f"Still false after 120 s: {condition}")
        time.sleep(0.1)


def produce(db, table, size, rate, seconds) -> Iterator[None]:
    """Yields after each second's worth."""
    run, began = SimpleNamespace(size=size, keys=10_000, zipf=True, copies=1), time.monotonic()
    for first in range(0, round(rate * seconds), BURST):
        time.sleep(max(began + first / rate - time.monotonic(), 0))
        with db.cursor().copy(f"COPY {table} (topic, key, payload) FROM STDIN") as copy:
            for body in (message(run, n) for n in range(first, first + BURST)):
                copy.write_row(("order.created", body["key"], orjson.dumps(body).decode()))
        if (first + BURST) % rate == 0:
            yield


def wal_position(db):
    return float(db.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchone()[0])


def wal(options, rate=2000, seconds=5):
    print(f"{'wal_level':10}{'payload':>8}{'routes':>7}{'plain':>8}{'relay':>8}{'more':>7}")
    excesses = []
    for level in "replica", "logical":
        for size, routes in (1500, 1), (1500, 3), (10_000, 1):
            with relaying(options, {"wal_level": level, "max_wal_size": "4GB"}, routes, "1s") as db:
                db.execute(PLAIN)
                start = wal_position(db)
                list(produce(db, "plain", size, rate, seconds))
                between = wal_position(db)
                list(produce(db, "relay.outbox", size, rate, seconds))
                wait_for(db, "SELECT NOT EXISTS (SELECT FROM relay.large_payload)")
                db.execute("VACUUM relay.outbox, relay.message, relay.large_payload, relay.run")
                plain, ours = (
                    written / rate / seconds for written in (between - start, wal_position(db) - between)
                )
            print(f"{level:10}{size:8,}{routes:7}{plain:8,.0f}{ours:8,.0f}{ours - plain:7,.0f}")
            excesses.append(ours - plain)
    return max(excesses) <= 1024


def files(options, rate=5000):
    peak, backlog, seconds = {"": 0}, 0, round(options.minutes * 60)
    with relaying(options, {"autovacuum_naptime": options.naptime}, routes=1) as db:
        began = time.monotonic()
        for _ in produce(db, "relay.outbox", 2000, rate, seconds):
            peak = max(peak, dict(db.execute(SIZES)), key=lambda sizes: sum(sizes.values()))
            backlog = max(backlog, db.execute(PENDING).fetchone()[0])
        offered = rate * seconds / (time.monotonic() - began)
    share = sum(peak.values()) / RelayOptions.retention_size
    largest = ", ".join(f"{name} {size >> 20}" for name, size in list(peak.items())[:4])
    print(f"{offered:,.0f} a second for {options.minutes:g} minutes, with at most {backlog:,} pending:")
    print(f"{sum(peak.values()) >> 20:,} MB ({largest}), or {share:.2f} times retention_size")
    return share <= 1.5 and offered >= 0.95 * rate


def main():
    scenarios = {"wal": wal, "files": files}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", type=scenarios.get, metavar="SCENARIO")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--naptime", default="1min", help="the server's autovacuum_naptime")
    parser.add_argument("--postgres", type=Path, help="a bin folder, in place of the embedded server's")
    options = parser.parse_args()
    if None in options.scenarios:
        parser.error(f"the scenarios are {', '.join(scenarios)}")
    results = [scenario(options) for scenario in options.scenarios or scenarios.values()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
