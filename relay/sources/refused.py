"""Retrying what a source received and the outbox would not take."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import psycopg

from relay.errors import RelayError
from relay.sources.capture.backfill import retry_one, retrying, transaction
from relay.sources.capture.mapping import Capture
from relay.sources.capture.triggers import fit
from relay.store.sql_files import statement


class Chosen(NamedTuple):
    """None stands for any."""

    source: str | None = None
    positions: list[int] | None = None


class Mending(NamedTuple):
    """For a broker's messages. A captured row is mapped afresh by its source's settings."""

    topic: str | None = None
    drop_headers: bool = False


def count(conn: psycopg.Connection, schema: str, chosen: Chosen) -> tuple[int, int]:
    """How many there are, and the position of the last."""
    [(total, last)] = conn.execute(statement("refused_count", schema), chosen)
    return total, last or 0


def retry(
    conn: psycopg.Connection,
    schema: str,
    captures: Sequence[Capture],
    chosen: Chosen,
    mending: Mending,
    progress: Callable[[int], object],
) -> int:
    """Oldest first. Returns how many the outbox took; the others stay, with their new reason."""

    @cache
    def retry_row(source: str) -> str:
        if not (found := [capture for capture in captures if capture.name == source]):
            raise RelayError(f"The rows of source {source} need its settings. Put [sources.{source}] back.")
        return retrying(fit(conn, schema, found[0]))

    def is_taken(position: int, source: str, is_row: bool) -> bool:
        if is_row:
            return retry_one(conn, schema, retry_row(source), position)
        return retry_one(conn, schema, statement("refused_retry", schema), position, *mending)

    taken, after, last = 0, 0, count(conn, schema, chosen)[1]
    while after < last:
        with transaction(conn):
            rows = conn.execute(statement("refused_next", schema), [*chosen, after, last]).fetchall()
            taken += sum(is_taken(*row) for row in rows)
        progress(len(rows))
        after = rows[-1][0] if rows else last
    return taken
