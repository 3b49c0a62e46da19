"""Every worker consumes one queue, with a scope, and so a transaction, for each message.

The queue is a table in SQLite, so that there is nothing to install.

    python examples/queue_consumer.py
    sqlite3 shop.db "INSERT INTO queue (amount) VALUES (12)"
"""

import asyncio
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing

import pool

log = logging.getLogger("shop")
host = pool.Host("shop")

SCHEMA = """
    CREATE TABLE IF NOT EXISTS queue (id INTEGER PRIMARY KEY, amount INTEGER, failures INTEGER DEFAULT 0);
    CREATE TABLE IF NOT EXISTS invoice (amount INTEGER CHECK (amount > 0));
"""


def transaction() -> Iterator[sqlite3.Connection]:
    """Commits when its scope ends, or rolls back if the work raised."""
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        yield connection


host.scoped(sqlite3.Connection, transaction)


class Invoices:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def write(self, amount: int) -> None:
        self.connection.execute("INSERT INTO invoice VALUES (?)", [amount])


host.scoped(Invoices)


def consume_one(connection: sqlite3.Connection, invoices: Invoices) -> bool:
    """Both share the scope's connection, so the message leaves the queue only with its invoice."""
    oldest = "SELECT min(id) FROM queue WHERE failures < 3"
    message = connection.execute(f"SELECT id, amount FROM queue WHERE id = ({oldest})").fetchone()
    if message is None:
        return False
    if connection.execute("DELETE FROM queue WHERE id = ?", message[:1]).rowcount:  # or another worker won
        try:
            invoices.write(message[1])
        except sqlite3.IntegrityError as error:
            connection.rollback()
            connection.execute("UPDATE queue SET failures = failures + 1 WHERE id = ?", message[:1])
            log.warning("Message %d failed: %s", message[0], error)
    return True


host.requires(consume_one)


@host.service(per="worker", stuck_after="1m", on_error="restart")
class Consumer(pool.BackgroundService):
    def __init__(self, scopes: pool.Scopes) -> None:
        self.consume_one = scopes.bind(consume_one)

    def start(self) -> None:
        with closing(sqlite3.connect("shop.db")) as connection:
            connection.executescript(SCHEMA)

    async def run(self, stopping: pool.Stopping) -> None:
        found = True
        while await stopping.sleep(0 if found else 0.1):
            found = await asyncio.to_thread(self.consume_one)
            self.beat()


if __name__ == "__main__":
    host.run()
