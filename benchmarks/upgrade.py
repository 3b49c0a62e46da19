"""How long producers wait while schema version 1, with a long history, is upgraded."""

import threading
import time

import click
import psycopg

from relay.embedded import EmbeddedPostgres
from relay.store import schema

HISTORY = """
INSERT INTO relay.message (
    seq, lane, log_bytes, created_at, taken_at, id, size, is_copy, routes, topic, key, payload)
SELECT n, relay.lane_of('k' || n %% 1000), n * 100, now(), now(), gen_random_uuid(), 100, false, '{-1}',
    'order.placed', 'k' || n %% 1000, to_json(n)
FROM generate_series(1, %s) n"""
BACKLOG = "INSERT INTO relay.outbox (topic, payload) SELECT 'order.placed', '1' FROM generate_series(1, %s)"


def produce(url: str, waits: list[float], enough: threading.Event) -> None:
    with psycopg.connect(url, autocommit=True) as conn:
        while not enough.wait(0.005):
            began = time.monotonic()
            conn.execute(BACKLOG, [1])
            waits.append(time.monotonic() - began)


@click.command(help=__doc__)
@click.option("--retained", default=5_000_000, show_default=True)
@click.option("--backlog", default=100_000, show_default=True, help="Rows that are in the outbox.")
def main(retained: int, backlog: int) -> None:
    settings = {"fsync": "on", "max_wal_size": "4GB"}
    with EmbeddedPostgres(settings=settings) as server, psycopg.connect(server.url, autocommit=True) as conn:
        conn.execute(schema.script("relay", 0, 1))
        conn.execute(HISTORY, [retained])
        conn.execute(BACKLOG, [backlog])
        conn.execute("VACUUM ANALYZE")
        conn.execute("CHECKPOINT")
        waits, enough = [], threading.Event()
        producer = threading.Thread(target=produce, args=[server.url, waits, enough])
        producer.start()
        try:
            schema.migrate_sync(server.url)
        finally:
            enough.set()
            producer.join()
    click.echo(
        f"With {retained:,} retained and {backlog:,} in the outbox, the longest wait was {max(waits):.2f} s."
    )


if __name__ == "__main__":
    main()
