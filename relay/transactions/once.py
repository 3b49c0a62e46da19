"""Runs a handler between the taking of its message's receipt and the commit."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Literal

from pool import Scopes, is_async
from relay.errors import Interrupted, RelayError, Unreachable
from relay.message import Message
from relay.options import RelayOptions
from relay.routing.handlers import Deliver
from relay.store.connection import one_line, parameters
from relay.store.sql_files import statement
from relay.transactions.connection_pool import ConnectionPool
from relay.transactions.connections import AsyncTransaction, Transaction
from relay.transactions.delivery import Delivery
from relay.worker.verdict import GRACE

Lent = Transaction | AsyncTransaction

LONGEST_WAIT = 0.5
"""For a connection, or for a receipt that another worker has. Then the message is handed back, for free."""
FREE_LOSSES = 5
"""If the connection drops this often during one message, further drops use its attempts."""

_current: ContextVar[Lent] = ContextVar("relay_transaction")


def current() -> Lent:
    """The factory in a handler's scope."""
    if (conn := _current.get(None)) is None:
        raise RelayError(
            "Only a handler, and the dependencies of its scope, can have the relay's transaction."
        )
    return conn


class Once:
    def __init__(self, route: str, timeout: float, options: RelayOptions) -> None:
        self._route = route
        self._timeout = timeout
        self._options = options
        self._patience = min(LONGEST_WAIT, timeout / 8)
        self._begin_seconds = min(options.database_timeout + self._patience, timeout / 2)
        self._losses: Counter[int] = Counter()
        self._commit = statement("receipts_commit", options.schema)
        self._before, _, self._after = statement("receipts_begin", options.schema).rpartition("{arguments}")
        self._before += Literal(route).as_string()

    def __call__(self, call: Deliver, scopes: Scopes) -> Deliver:
        def run(given: Any, connections: ConnectionPool) -> object:
            deadline, delivery = monotonic() + self._timeout, Delivery(given)
            with connections.turn(self._route) as granted:
                if not granted.done() and wait([granted], self._patience).not_done:
                    raise Interrupted
                while delivery.pending:
                    conn = self._begin(delivery, connections)
                    try:
                        if delivery.pending:
                            with self._lending(conn, delivery.pending[0], deadline):
                                if delivery.may_commit(call(delivery.argument)):
                                    conn.execute(self._ending(conn))
                    finally:
                        if _is_open(conn):
                            with suppress(psycopg.Error):
                                conn.execute("ROLLBACK")
                        connections.give_back(conn)
            return delivery.result

        async def run_async(given: Any, connections: ConnectionPool) -> object:
            deadline, delivery = monotonic() + self._timeout, Delivery(given)
            with connections.turn(self._route) as granted:
                if not granted.done():
                    await asyncio.wait([asyncio.wrap_future(granted)], timeout=self._patience)
                if not granted.done():
                    raise Interrupted
                while delivery.pending:
                    conn = await self._begin_async(delivery, connections)
                    try:
                        if delivery.pending:
                            with self._lending(conn, delivery.pending[0], deadline):
                                if delivery.may_commit(await call(delivery.argument)):
                                    await conn.execute(self._ending(conn))
                    finally:
                        try:
                            if _is_open(conn):
                                with suppress(psycopg.Error):
                                    await conn.execute("ROLLBACK")
                        finally:
                            connections.give_back(conn)
            return delivery.result

        return scopes.bind(run_async if is_async(call) else run, Message)

    def _begin(self, delivery: Delivery, connections: ConnectionPool) -> Transaction:
        deadline = monotonic() + self._begin_seconds
        if conn := connections.take(Transaction):
            with self._beginning(conn, connections, deadline, was_idle=True):
                delivery.skip(_done(conn.execute(self._opening(delivery.pending))))
                return conn
        with _connecting():
            conn = Transaction.connect(**self._parameters(deadline))
        with self._beginning(conn, connections, deadline, was_idle=False):
            delivery.skip(_done(conn.execute(self._opening(delivery.pending))))
            return conn

    async def _begin_async(self, delivery: Delivery, connections: ConnectionPool) -> AsyncTransaction:
        deadline = monotonic() + self._begin_seconds
        if conn := connections.take(AsyncTransaction):
            with self._beginning(conn, connections, deadline, was_idle=True):
                delivery.skip(_done(await conn.execute(self._opening(delivery.pending))))
                return conn
        with _connecting():
            async with asyncio.timeout(deadline - monotonic()):
                # On a thread, since a callback for the password may block.
                conn = await AsyncTransaction.connect(**await asyncio.to_thread(self._parameters, deadline))
        with self._beginning(conn, connections, deadline, was_idle=False):
            delivery.skip(_done(await conn.execute(self._opening(delivery.pending))))
            return conn

    @contextmanager
    def _beginning(
        self, conn: Lent, connections: ConnectionPool, deadline: float, *, was_idle: bool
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
            connections.close_idle()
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

    def _opening(self, messages: list[Message]) -> str:
        """Two statements in one round trip, which leaves no room for bound parameters."""
        limit, patience = min((self._timeout + GRACE) * 1000, 2**31 - 1), max(self._patience * 1000, 1)
        logged = [message for message in messages if message.seq]  # a test's own messages take no receipt
        seqs = ",".join([f"{message.seq:d}" for message in logged])
        ids = ",".join([message.id_text for message in logged]).replace("'", "")
        return f"{self._before}, '{{{seqs}}}', '{{{ids}}}', {limit:.0f}, {patience:.0f}{self._after}"

    def _ending(self, conn: Lent) -> str:
        if conn.pgconn.transaction_status == TransactionStatus.INERROR:
            raise RelayError(
                "The handler caught a database error, which had aborted its transaction. "
                "Put a statement that may fail inside `with transaction.transaction():`."
            )
        return self._commit


def _done(cursor: psycopg.Cursor[Any] | psycopg.AsyncCursor[Any]) -> set[int]:
    cursor.nextset()
    assert cursor.pgresult is not None
    return {int(seq) for seq in (cursor.pgresult.get_value(0, 0) or b"").strip(b"{}").split(b",") if seq}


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
