"""One connection for one operation, and the arguments that operations share."""

import difflib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row

from relay.errors import RelayError
from relay.options import moment_or_age
from relay.store.connection import connect, one_line
from relay.store.schema import require_current
from relay.store.sql_files import statement

Row = dict[str, Any]
When = datetime | timedelta | float | str
"""A time, or how long ago: "2027-01-03T09:00Z", "2h", seconds."""
Progress = Callable[[int], object]
"""Told after each step how many more are done."""


class NotFound(RelayError):
    """No route or message goes by that name or id."""


def unreported(done: int) -> None:
    pass


class Session:
    def __init__(self, conn: psycopg.Connection, schema: str) -> None:
        self.conn = conn
        self.schema = schema

    @contextmanager
    def transaction(self, *, one_snapshot: bool = False) -> Iterator[None]:
        """Settings last for a transaction only, so that any pooler will do."""
        if self.conn.info.transaction_status == TransactionStatus.INTRANS:
            yield
            return
        with self.conn.transaction():
            if one_snapshot:
                self.conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            self.conn.execute(statement("admin_settings", self.schema))
            yield

    def rows(self, name: str, *arguments: object) -> list[Row]:
        with self.transaction(), self.conn.cursor(row_factory=dict_row) as cursor:
            try:
                cursor.execute(statement(name, self.schema), arguments)
            except UnicodeEncodeError:
                raise RelayError("An argument is not valid Unicode. Give it as UTF-8.") from None
            except psycopg.errors.InvalidRegularExpression:
                raise RelayError("That is not a topic pattern: a range such as [a-z] must rise.") from None
            except psycopg.DataError as error:
                raise RelayError(f"An argument cannot be used: {one_line(error)}.") from None
            return cursor.fetchall() if cursor.description else []

    def row(self, name: str, *arguments: object) -> Row:
        return self.rows(name, *arguments)[0]

    def value(self, name: str, *arguments: object) -> Any:
        return next(iter(self.row(name, *arguments).values()))

    def route(self, name: str) -> Row:
        routes = {route["name"]: route for route in self.rows("routes_list")}
        if name in routes:
            return routes[name]
        close = difflib.get_close_matches(name.lower(), routes, n=1)
        hint = f"Did you mean {close[0]}?" if close else "See: relay routes list"
        raise NotFound(f"No route is named {name}. {hint}")

    def moment(self, when: When | None) -> datetime | None:
        """An age counts back from the database's clock. A time with no zone is UTC."""
        if when is None:
            return None
        if isinstance(when, datetime):
            return when if when.tzinfo else when.replace(tzinfo=UTC)
        text = f"{when.total_seconds():f}" if isinstance(when, timedelta) else str(when).strip()
        try:
            parsed = moment_or_age(re.sub(r"(?i)\s*UTC$", "Z", text))  # as the dashboard writes times
        except ValueError as error:
            raise RelayError(f"{error}.") from None
        return parsed if isinstance(parsed, datetime) else self.now() - timedelta(seconds=parsed)

    def span(self, since: When | None, until: When | None) -> tuple[int, int]:
        """The messages taken in between two times are those after one position and up to another."""
        start, end = self.moment(since), self.moment(until)
        if start and end and start > end:
            raise RelayError(
                "since is later than until. A duration counts back from now: since 2h, until 1h."
            )
        found = self.row("log_span", start, end)
        return found["after_seq"], found["upto"]

    def now(self) -> datetime:
        now: datetime = self.value("admin_clock")
        return now

    def patterns(self, topic: str | None) -> tuple[list[str] | None, list[str] | None]:
        """A shell-style pattern, as `matches` in `sql/functions` takes it."""
        if topic is None:
            return None, None
        found = self.row("topic_patterns", [topic])
        return found["likes"], found["regexes"]


Opener = Callable[[], AbstractContextManager[Session]]


@contextmanager
def open_session(url: str, schema: str, *, current: bool = True) -> Iterator[Session]:
    with connect(url) as conn:
        if current:
            require_current(conn, schema)
        yield Session(conn, schema)


def message_id(given: UUID | str) -> UUID:
    try:
        return UUID(str(given).strip())
    except ValueError:
        raise RelayError(f"{str(given)[:80]!r} is not a message id, which is a whole UUID.") from None
