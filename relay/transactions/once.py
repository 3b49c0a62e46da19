"""Runs a handler between the taking of its message's receipt and the commit."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Literal

from pool import Scopes
from relay.errors import Interrupted, RelayError, Unreachable
from relay.message import Message
from relay.options import RelayOptions
from relay.store.connection import one_line, parameters
from relay.store.sql_files import statement
from relay.transactions.connection_pool import ConnectionPool
from relay.transactions.connections import AsyncTransaction, Transaction
from relay.worker.verdict import GRACE

Lent = Transaction | AsyncTransaction

LONGEST_WAIT = 0.5
"""For a connection, or for a receipt that another worker has. Then the message is handed back, for free."""
FREE_LOSSES = 5
"""A message that loses this many working connections in a row is itself the likelier cause."""

_current: ContextVar[Lent] = ContextVar("relay_transaction")


def current(_: Message) -> Lent:
    """The factory in a handler's scope. Asking for the message has any other scope refused at start."""
    return _current.get()


class Once:
    def __init__(self, route: str, timeout: float, options: RelayOptions, *, is_async: bool) -> None:
        self._route = route
        self._timeout = timeout
        self._options = options
        self._is_async = is_async
        self._patience = min(LONGEST_WAIT, timeout / 8)
        self._begin_seconds = min(options.database_timeout + self._patience, timeout / 2)
        self._losses: Counter[int] = Counter()
        self._commit = statement("receipts_commit", options.schema)
        self._before, _, self._after = statement("receipts_begin", options.schema).rpartition("{arguments}")
        self._before += Literal(route).as_string()

    def __call__(self, call: Callable[[Message], Any], scopes: Scopes) -> Callable[[Message], Any]:
        def run(message: Message, lender: ConnectionPool) -> object:
            deadline = monotonic() + self._timeout
            with lender.turn(self._route) as granted:
                if not granted.done() and wait([granted], self._patience).not_done:
                    raise Interrupted
                conn, is_first = self._begin(message, lender)
                try:
                    with self._lending(conn, message, deadline):
                        if not is_first:
                            return None
                        result = call(message)
                        conn.execute(self._ending(conn))
                        return result
                finally:
                    if _is_open(conn):
                        with suppress(psycopg.Error):
                            conn.execute("ROLLBACK")
                    lender.give_back(conn)

        async def run_async(message: Message, lender: ConnectionPool) -> object:
            deadline = monotonic() + self._timeout
            with lender.turn(self._route) as granted:
                if not granted.done():
                    await asyncio.wait([asyncio.wrap_future(granted)], timeout=self._patience)
                if not granted.done():
                    raise Interrupted
                conn, is_first = await self._begin_async(message, lender)
                try:
                    with self._lending(conn, message, deadline):
                        if not is_first:
                            return None
                        result = await call(message)
                        await conn.execute(self._ending(conn))
                        return result
                finally:
                    try:
                        if _is_open(conn):
                            with suppress(psycopg.Error):
                                await conn.execute("ROLLBACK")
                    finally:
                        lender.give_back(conn)

        return scopes.bind(run_async if self._is_async else run, Message)

    def _begin(self, message: Message, lender: ConnectionPool) -> tuple[Transaction, bool]:
        deadline = monotonic() + self._begin_seconds
        if conn := lender.take(Transaction):
            with self._beginning(conn, lender, deadline, was_idle=True):
                return conn, _answer(conn.execute(self._opening(message)))
        with _connecting():
            conn = Transaction.connect(**self._parameters(deadline))
        with self._beginning(conn, lender, deadline, was_idle=False):
            return conn, _answer(conn.execute(self._opening(message)))

    async def _begin_async(self, message: Message, lender: ConnectionPool) -> tuple[AsyncTransaction, bool]:
        deadline = monotonic() + self._begin_seconds
        if conn := lender.take(AsyncTransaction):
            with self._beginning(conn, lender, deadline, was_idle=True):
                return conn, _answer(await conn.execute(self._opening(message)))
        with _connecting():
            async with asyncio.timeout(deadline - monotonic()):
                conn = await AsyncTransaction.connect(**self._parameters(deadline))
        with self._beginning(conn, lender, deadline, was_idle=False):
            return conn, _answer(await conn.execute(self._opening(message)))

    @contextmanager
    def _beginning(
        self, conn: Lent, lender: ConnectionPool, deadline: float, *, was_idle: bool
    ) -> Iterator[None]:
        """An idle connection that the server had closed fails in silence, so that a new one is tried."""
        conn._deadline, conn._beginning = deadline, True
        try:
            yield
        except BaseException as error:
            was_closed = conn.broken
            conn.pgconn.finish()
            if isinstance(error, psycopg.errors.LockNotAvailable):
                raise Interrupted from None
            if not isinstance(error, psycopg.Error):
                raise
            lender.close_idle()
            if not (was_idle and was_closed):
                raise _outage(error) from None
        finally:
            conn._beginning = False

    @contextmanager
    def _lending(self, conn: Lent, message: Message, deadline: float) -> Iterator[None]:
        conn._deadline = deadline
        token = _current.set(conn)
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            if (conn.broken or conn._silent) and self._is_excused(message):
                raise _outage(error) from None
            raise
        finally:
            _current.reset(token)

    def _is_excused(self, message: Message) -> bool:
        if len(self._losses) > 10_000:
            self._losses.clear()
        self._losses[message.seq] += 1
        return self._losses[message.seq] <= FREE_LOSSES

    def _parameters(self, deadline: float) -> dict[str, Any]:
        limit = {"connect_timeout": max(math.floor(deadline - monotonic()), 2)}  # the least that libpq takes
        return parameters(self._options.url) | limit

    def _opening(self, message: Message) -> str:
        """Two statements in one round trip, which leaves no room for bound parameters."""
        limit, patience = min((self._timeout + GRACE) * 1000, 2**31 - 1), max(self._patience * 1000, 1)
        return f"{self._before}, {message.seq:d}, {limit:.0f}, {patience:.0f}{self._after}"

    def _ending(self, conn: Lent) -> str:
        if conn.pgconn.transaction_status == TransactionStatus.INERROR:
            raise RelayError(
                "The handler caught a database error, which had aborted its transaction. "
                "Put a statement that may fail inside `with transaction.transaction():`."
            )
        return self._commit


def _answer(cursor: psycopg.Cursor[Any] | psycopg.AsyncCursor[Any]) -> bool:
    cursor.nextset()
    assert cursor.pgresult is not None
    return cursor.pgresult.get_value(0, 0) == b"t"


def _is_open(conn: Lent) -> bool:
    return conn.pgconn.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, TimeoutError) as error:
        raise _outage(error) from None


def _outage(error: BaseException) -> Unreachable:
    reason = one_line(error) if isinstance(error, psycopg.Error) else "the connection was lost or never made"
    return Unreachable(f"the database failed: {reason}")
