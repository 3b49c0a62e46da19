"""Sends the rows that a table already has."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import errors

from relay.errors import RelayError
from relay.sources.capture.mapping import TEXT_SETTINGS, Change, Mapping, OutboxRows, array
from relay.sources.capture.tables import quoted
from relay.store.connection import one_line
from relay.store.schema import IDLE_TIMEOUT
from relay.store.sql_files import statement

MOST_ROWS = 1000
STEP_SECONDS = 0.1
"""An application that changes a row waits for the step that holds it, so steps are kept about this short."""


@contextmanager
def transaction(conn: psycopg.Connection) -> Iterator[None]:
    """Rows read in it as they do in a trigger. Producers queue behind a wait for a lock, so that is brief."""
    with conn.transaction():
        settings = [*TEXT_SETTINGS, "lock_timeout = '250ms'", "statement_timeout = 0", "jit = off"]
        conn.execute(";".join([IDLE_TIMEOUT, *(f"SET LOCAL {setting}" for setting in settings)]))
        yield


def send_table(conn: psycopg.Connection, mapping: OutboxRows) -> int:
    """All of an outbox table's rows, in the caller's transaction."""
    name = "move_rows" if mapping.deletes_rows else "copy_rows"
    return int(_send(conn, mapping, name, order=mapping.order)[0])


def retrying(mapping: Mapping) -> str:
    """The statement that sends the refused row at position $1."""
    send = mapping.send(Change("operation", "(old_row)", "(new_row)"))
    columns = array(mapping.columns)
    return statement("retry_captured", mapping.schema, table=mapping.table.sql, columns=columns, send=send)


def retry_one(conn: psycopg.Connection, schema: str, text: str, position: int, *arguments: object) -> bool:
    """Whether the outbox took it. If not, it stays refused, with the new reason."""
    try:
        with conn.transaction():
            conn.execute(text, [position, *arguments])
    except errors.LockNotAvailable:
        raise
    except psycopg.DatabaseError as error:
        conn.execute(statement("refused_again", schema), [position, one_line(error)])
        return False
    return True


def send_refused(conn: psycopg.Connection, mapping: Mapping) -> int:
    """The rows that a trigger has refused since it lost a column, in the caller's transaction."""
    schema, text = mapping.schema, retrying(mapping)
    rows = conn.execute(statement("refused_for_lost_column", schema), [mapping.name, mapping.table.oid])
    return sum(retry_one(conn, schema, text, position) for (position,) in rows.fetchall())


def count(conn: psycopg.Connection, mapping: Mapping, *, restart: bool = False) -> int:
    """How many rows a backfill has yet to send."""
    mapping.table.require("SELECT")
    last = None if restart else _position(conn, mapping)
    counting = statement("count_rows", mapping.schema, table=mapping.table.sql, after=_after(mapping, last))
    return int(conn.execute(counting, [last]).fetchall()[0][0])


def backfill(
    conn: psycopg.Connection, mapping: Mapping, progress: Callable[[int], object], *, restart: bool = False
) -> int:
    """Returns how many rows it sent. One of `changes:` goes on from where the last was interrupted."""
    if not isinstance(mapping, OutboxRows):
        return _backfill_changes(conn, mapping, progress, restart)
    mapping.table.require("SELECT", *(["UPDATE", "DELETE"] if mapping.deletes_rows else []))
    try:
        with transaction(conn):
            return send_table(conn, mapping)
    except errors.LockNotAvailable:
        raise RelayError(f"Another session has a lock in {mapping.table.sql}. Try again later.") from None


def _backfill_changes(
    conn: psycopg.Connection, mapping: Mapping, progress: Callable[[int], object], restart: bool
) -> int:
    mapping.table.require("SELECT", "UPDATE")
    save = statement("save_backfill_position", mapping.schema)
    if restart:
        conn.execute(save, [mapping.name, None])
    keys = [quoted(name) for name in mapping.table.primary_key]
    names = {"keys": ", ".join(keys), "keys_falling": ", ".join(f"{key} DESC" for key in keys)}
    total, size, has_begun = 0, 16, False
    while True:
        started = time.monotonic()
        try:
            with transaction(conn):
                last = _position(conn, mapping)
                if last is None and has_begun:  # another backfill shared the work, and has finished it
                    return total
                # Waiting for one row while holding others could deadlock the application.
                names |= {"wait": "" if size == 1 else "NOWAIT", "after": _after(mapping, last)}
                sent, last = _send(conn, mapping, "backfill_rows", last, size, **names)
                conn.execute(save, [mapping.name, last])
        except errors.LockNotAvailable:
            size = max(size // 4, 1)
            continue
        total, has_begun = total + int(sent), True
        progress(sent)
        if last is None:
            return total
        size = min(2 * size, MOST_ROWS) if time.monotonic() - started < STEP_SECONDS else max(size // 2, 1)


def _position(conn: psycopg.Connection, mapping: Mapping) -> str | None:
    row = conn.execute(statement("backfill_position", mapping.schema), [mapping.name]).fetchone()
    if row is None:
        raise RelayError(f"Source {mapping.name} has been removed.")
    last: str | None = row[0]
    return last


def _after(mapping: Mapping, last: str | None) -> str:
    """The condition on the rows that are still to be sent. It takes `last` as $1."""
    if last is None:
        return "$1::json IS NULL"
    keys = ", ".join(map(quoted, mapping.table.primary_key))
    return statement("after_position", mapping.schema, table=mapping.table.sql, keys=keys)


def _send(
    conn: psycopg.Connection, mapping: Mapping, name: str, *arguments: object, **names: str
) -> tuple[Any, ...]:
    """All rows at once. Only if one is refused does each get a guard of its own, which is far slower."""
    listed = Change("'INSERT'", f"(NULL::{mapping.table.sql})", "(whole)")

    def run(send: str) -> tuple[Any, ...]:
        with conn.transaction():
            text = statement(name, mapping.schema, table=mapping.table.sql, send=send, **names)
            return conn.execute(text, arguments).fetchall()[0]

    try:
        return run(mapping.send(listed, backfill=True))
    except (errors.LockNotAvailable, errors.QueryCanceled):
        raise
    except psycopg.DatabaseError:
        return run(mapping.send_or_refuse(listed, backfill=True))
