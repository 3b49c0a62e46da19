"""Times what a captured table's trigger adds to a producer, and how fast old rows are sent.

    python -m benchmarks.capture [--rounds 7]

One client on a Unix socket commits each statement, with a payload of 250 bytes. The server does not
wait for the disk, which is the hardest case for the trigger. The sides take turns; each figure is a median.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import relay
from relay.embedded import EmbeddedPostgres
from relay.routing.routes import deploy
from relay.sources.capture import backfill, triggers
from relay.sources.settings import build_sources
from relay.store.connection import connect
from relay.store.schema import migrate_sync

SETTINGS = """
sources.deleted.from = "table:deleted"
sources.kept = { from = "table:kept", keep = true }
sources.changed.from = "changes:changed"
"""
COLUMNS = "(id uuid PRIMARY KEY, aggregatetype text, aggregateid text, payload jsonb)"
PAYLOAD = """'{"order": 12345, "note": "%s"}'""" % ("x" * 222)
ROWS = f"SELECT gen_random_uuid(), 'order', n, {PAYLOAD} FROM generate_series(1, %d) n"
SIDES = {
    "no trigger": "plain",
    "straight into the outbox": "relay.outbox (id, topic, key, payload)",
    "table:": "deleted",
    "table:, keep = true": "kept",
    "changes:": "changed",
}
OLD_ROWS = 30_000


def microseconds_a_row(conn, table, rows, commits):
    insert = f"INSERT INTO {table} {ROWS % rows}"
    started = time.perf_counter()
    for _ in range(commits):
        conn.execute(insert)
    return (time.perf_counter() - started) / commits / rows * 1e6


def rows_a_second(work):
    started = time.perf_counter()
    work()
    return OLD_ROWS / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with (
        tempfile.TemporaryDirectory() as folder,
        EmbeddedPostgres(settings={"fsync": "off"}) as server,
        connect(server.url) as conn,
    ):
        migrate_sync(server.url)
        Path(folder, "relay.toml").write_text(SETTINGS)
        app = relay.App(root=folder)
        app.check()
        for table in "plain", "deleted", "kept", "changed":
            conn.execute(f"CREATE TABLE {table} {COLUMNS}")
        for table in "deleted", "changed":
            conn.execute(f"INSERT INTO {table} {ROWS % OLD_ROWS}")
        print(f"migrate moves {rows_a_second(lambda: deploy(conn, 'relay', app.routing)):,.0f} rows a second")
        changes = triggers.fit(conn, "relay", build_sources(app.settings).captures[-1])
        print(f"a backfill sends {rows_a_second(lambda: backfill.backfill(conn, changes, id)):,.0f}")

        print(f"{'µs for each row':28}{'1 a commit':>12}{'1,000 a commit':>16}")
        times = {(side, rows): [] for side in SIDES for rows in (1, 1000)}
        for _ in range(rounds):
            for (side, rows), found in times.items():
                found.append(microseconds_a_row(conn, SIDES[side], rows, 1000 if rows == 1 else 2))
        for side in SIDES:
            alone, together = (statistics.median(times[side, rows]) for rows in (1, 1000))
            print(f"{side:28}{alone:12.0f}{together:16.0f}")


if __name__ == "__main__":
    main()
