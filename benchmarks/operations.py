"""Times the operating commands and the dashboard on a large database.

    python benchmarks/operations.py [--retained 5000000] [--pending 1000000] [--keep FOLDER]

Every pending message has a key of its own, so that each is a run: the hardest case for `status`. They
are timed in the outbox, as when no host is running, and then taken in. `--keep` keeps the database, and
a later run starts from the second of these.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import Request, urlopen

import psycopg

from relay.admin import Admin
from relay.dashboard.api import READS
from relay.embedded import EmbeddedPostgres
from relay.parent import retention
from relay.store.schema import migrate_sync

PAYLOAD = "json_build_object('n', n, 'filler', repeat('x', 225))"
ROUTE = '[{"name": "billing", "topics": ["*"], "ordered": true, "dead_holds_key": true}]'
DEAD_LETTERS = 50_000
RELAY = [sys.executable, "-m", "relay"]


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def repeat(db, sql):
    while db.execute(sql).fetchone()[0]:
        pass


def build(db, retained, pending):
    db.execute("SELECT relay.register(%s)", [ROUTE])
    repeat(db, "SELECT more FROM relay.intake(1, 0)")
    db.execute(
        "INSERT INTO relay.message"
        " SELECT n, CASE WHEN n %% 10 = 0 THEN relay.lane_of('k' || n %% 1000) END, n * 470::bigint, at, at,"
        "  gen_random_uuid(), 470, false, CASE WHEN n %% 10 = 0 THEN '{-1}' ELSE '{1}' END::int[],"
        "  CASE WHEN n = 7 THEN 'rare' ELSE 'order.' || n %% 5 END,"
        f" CASE WHEN n %% 10 = 0 THEN 'k' || n %% 1000 END, NULL, {PAYLOAD}"
        " FROM generate_series(1, %(count)s) n,"
        "  LATERAL (SELECT now() - (1 - n::float8 / %(count)s) * interval '1 day' AS at) t",
        {"count": retained},
    )
    db.execute("SELECT setval('relay.last_seq', %s)", [retained])
    db.execute(
        "INSERT INTO relay.dead_letter (route, seq, attempts, error, created_at, id, topic, key, payload)"
        " SELECT 1, seq, 35, 'HTTP 404: no order ' || seq, created_at, id, topic, key, payload"
        " FROM relay.message ORDER BY seq LIMIT %s",
        [DEAD_LETTERS],
    )
    db.execute(
        "INSERT INTO relay.traffic SELECT 1, at, 600, 600, 1, 0, 1"
        " FROM generate_series(now() - interval '1 day', now(), '10 s') at"
    )
    db.execute(
        f"INSERT INTO relay.outbox (topic, key, payload) SELECT 'order.0', 'p' || n, {PAYLOAD}"
        " FROM generate_series(1, %s) n",
        [pending],
    )
    db.execute("VACUUM ANALYZE")


def time_summary(db):
    """The summary is all that these commands cost a running relay."""
    db.execute("TRUNCATE relay.log_summary")
    seconds = timed(lambda: repeat(db, "SELECT relay.summarise_log(true)"))
    blocks, size = db.execute(
        "SELECT count(*), pg_size_pretty(pg_total_relation_size('relay.log_summary')) FROM relay.log_summary"
    ).fetchone()
    print(f"Summary: {seconds:.2f} s, {seconds / max(blocks, 1) / 8192 * 1e6:.2f} us a message, {size}")


def time_intake(db):
    """With far more to summarise than it is allowed to, as after minutes at full speed."""
    db.execute("TRUNCATE relay.log_summary")
    began = last_turn = time.perf_counter()
    summarising = 0.0
    while db.execute("SELECT more FROM relay.intake(10000, 0)").fetchone()[0]:
        if time.perf_counter() - last_turn >= retention.EVERY:
            summarising += timed(lambda: repeat(db, "SELECT relay.summarise_log()"))
            last_turn = time.perf_counter()
    print(f"Summarising took {summarising / (time.perf_counter() - began):.1%} of a busy intake's time")


@contextmanager
def dashboard():
    with subprocess.Popen([*RELAY, "dashboard", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address, token = server.stdout.readline().split()[-1].split("?token=")
            headers = {"authorization": f"Bearer {token}"}
            yield lambda page: urlopen(Request(f"{address}api/{page}", headers=headers)).read()
        finally:
            server.terminate()


def time_answers(db, url, title):
    [(id,)] = db.execute("SELECT id::text FROM relay.message WHERE seq = 60000")
    admin = Admin(url)

    def command(*arguments):
        return lambda: subprocess.run([*RELAY, *arguments], stdout=subprocess.DEVNULL, check=True)

    calls = {
        "relay status": command("status"),
        "relay show ID": command("show", id),
        "relay routes list (the start-up in each command)": command("routes", "list"),
        "Admin.status": admin.status,
        "Admin.messages.show": lambda: admin.messages.show(id),
        "Admin.doctor": admin.doctor,
    }
    pages = [page for page in READS if "{id}" not in page] + ["overview?seconds=86400", f"messages/{id}"]
    for page in [*pages, "messages?topic=rare", "messages?key=k10", "messages?until=12h"]:
        calls[f"GET api/{page.replace(id, 'ID')}"] = lambda page=page: get(page)
    print(title)
    with dashboard() as get:
        for name, call in calls.items():
            print(f"  {name:52}{statistics.median(timed(call) for _ in range(3)):6.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--retained", type=int, default=5_000_000)
    parser.add_argument("--pending", type=int, default=1_000_000)
    parser.add_argument("--keep", metavar="FOLDER")
    options = parser.parse_args()
    settings = {"fsync": "off", "max_wal_size": "4GB"}
    with (
        EmbeddedPostgres(options.keep, settings=settings) as server,
        psycopg.connect(server.url, autocommit=True) as db,
    ):
        os.environ["RELAY_DATABASE_URL"] = server.url
        is_new = migrate_sync(server.url) == 0
        if is_new:
            build(db, options.retained, options.pending)
        time_summary(db)
        if is_new:
            time_answers(db, server.url, "Pending in the outbox")
            time_intake(db)
            repeat(db, "SELECT relay.summarise_log(true)")
            db.execute("VACUUM ANALYZE")
        time_answers(db, server.url, "Pending on a route")


if __name__ == "__main__":
    main()
