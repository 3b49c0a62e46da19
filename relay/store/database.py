"""One connection on the event loop, with a deadline on every call."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import orjson
import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.types.string import ByteaBinaryLoader

import pool
from relay.errors import RelayError
from relay.store.connection import (
    LOCK_NOT_AVAILABLE,
    Refused,
    Unavailable,
    one_line,
    parameters,
    place_and_login,
)
from relay.store.sql_files import statement

Row = tuple[Any, ...]

BRIEF_LOCK_WAIT = 0.05
LONGEST_LOCK_WAIT = 0.7
"""Under `deadlock_timeout`, so that in a deadlock the relay gives way, and not the application."""
CANCEL_WITHIN = 1.0
_NEEDS_NEW_CONNECTION = ("08", "25", "28", "3D", "57P", "58", "XX")
"""SQLSTATEs. After a failover, for one, the old server says that it is read-only."""


class Database:
    """Runs named statements, each in its own transaction. Any failure but `Refused` closes the connection.

    It drives libpq directly, because cancelling a cursor's call waits for a server that may be gone.
    """

    def __init__(self, url: str, schema: str, timeout: float) -> None:
        self.schema = schema
        self.on_notify: Callable[[], object] = lambda: None
        self.may_ask_for_notify = False
        self.lock_wait: float | None = None
        """How long a statement, other than a CALL, may wait for a lock. None means until the deadline."""
        self.usual_lock_wait = LONGEST_LOCK_WAIT
        """The limit that a direct connection keeps, so that statements need not set it."""
        self._url = url
        self._place = _place(place_and_login(url))
        self._backend: tuple[object, object] = None, None
        self._leaving: asyncio.Task[None] | None = None
        self._timeout = timeout
        self._conn: psycopg.AsyncConnection | None = None
        self._socket = -1
        self._read_committed = True
        self._session_lock_wait: float | None = None
        self._results: list[pq.abc.PGresult] = []
        self._reply: asyncio.Future[list[pq.abc.PGresult]] | None = None

    @property
    def connected(self) -> bool:
        return self._conn is not None

    @property
    def has_moved(self) -> bool:
        """Whether the settings now name another database than the one last connected to."""
        return _place(place_and_login(self._url)) != self._place

    async def connect(self) -> None:
        self.close()
        if self._leaving is not None:
            await asyncio.wait([self._leaving])
        try:
            async with asyncio.timeout(self._timeout):  # the user's function may ask a server for a token
                slow = getattr(self._url, "password_from", None)
                given = await pool.call_off_loop(parameters, self._url) if slow else parameters(self._url)
            conn = await psycopg.AsyncConnection.connect(**given)
        except psycopg.Error as error:
            raise Unavailable(one_line(error)) from None
        except (RelayError, TimeoutError) as error:
            raise Unavailable(str(error) or "database_password_from has not returned") from None
        self._place = _place(given)
        conn.adapters.register_loader("json", ByteaBinaryLoader)  # payloads stay the bytes they are
        self._conn, self._socket, self._transformer = conn, conn.pgconn.socket, Transformer(conn)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._read)
        conn.pgconn.enter_pipeline_mode()
        self._session_lock_wait = None
        try:
            pid, self._read_committed, two_phase = await self.one("describe_session")
            is_direct = pid == conn.pgconn.backend_pid
            if is_direct:
                await self._succeed_last_backend()
        except Refused:
            self.close()
            raise
        # A pooler would leak the lock that asks, and NOTIFY breaks PREPARE TRANSACTION.
        self.may_ask_for_notify = is_direct and not two_phase

    async def _succeed_last_backend(self) -> None:
        """A backend does not notice that its client has gone, behind a cut link or a wait for a lock."""
        with contextlib.suppress(Refused):  # the last one was another role's
            await self.all("end_backend", *self._backend)
        self._backend = await self.one("describe_backend")
        await self.one("limit_lock_waits", math.ceil(self.usual_lock_wait * 1000))
        self._session_lock_wait = self.usual_lock_wait
        with contextlib.suppress(Refused):  # a server on Windows cannot
            await self.one("watch_client")

    def close(self, why: str = "the connection was closed") -> None:
        if (conn := self._conn) is not None:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._conn, self._results = None, []
            if self._reply is not None and conn.pgconn.status == pq.ConnStatus.OK and self._loop.is_running():
                self._leaving = self._loop.create_task(_cancel_statement(conn))
                self._leaving.add_done_callback(lambda _: conn.pgconn.finish())
            else:
                conn.pgconn.finish()
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(Unavailable(why))

    async def one(self, name: str, *arguments: object) -> Row:
        return (await self.all(name, *arguments))[0]

    async def all(self, name: str, *arguments: object) -> list[Row]:
        return await self.execute(statement(name, self.schema), *arguments)

    async def briefly(self, name: str, *arguments: object) -> list[Row]:
        """For work that must not hold up the connection's other uses: it is refused rather than wait."""
        return await self._run(statement(name, self.schema), arguments, BRIEF_LOCK_WAIT)

    async def execute(self, sql: str, *arguments: object) -> list[Row]:
        if self.lock_wait or sql.startswith("CALL"):  # a procedure may have committed part of its work
            return await self._run(sql, arguments, self.lock_wait)
        give_up_at = monotonic() + self._timeout
        while True:
            began = monotonic()
            try:
                return await self._run(sql, arguments, LONGEST_LOCK_WAIT)
            except Refused as error:
                waited = error.sqlstate == LOCK_NOT_AVAILABLE and monotonic() - began >= LONGEST_LOCK_WAIT
                if not waited or monotonic() >= give_up_at:
                    raise

    async def _run(self, sql: str, arguments: Sequence[object], lock_wait: float | None) -> list[Row]:
        before: list[bytes] = []
        if lock_wait == self._session_lock_wait:
            lock_wait = None
        # The functions need each of their statements to see the latest commits. Procedures see to that.
        if (lock_wait or not self._read_committed) and not sql.startswith("CALL"):
            before.append(b"BEGIN ISOLATION LEVEL READ COMMITTED")
            if lock_wait:
                before.append(b"SET LOCAL lock_timeout = %d" % math.ceil(lock_wait * 1000))
        results = await self._send(before, sql.encode(), [as_text(value) for value in arguments])
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                if (error.sqlstate or "08").startswith(_NEEDS_NEW_CONNECTION):
                    self.close()
                    raise Unavailable(one_line(error))
                if before:
                    await self._send([], b"ROLLBACK", [])
                raise Refused(error)
        result = results[len(before)]
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple) if result.nfields else []
        result.clear()
        return rows

    async def _send(
        self, before: list[bytes], sql: bytes, arguments: list[bytes | None]
    ) -> list[pq.abc.PGresult]:
        """One round trip. `before` begins a transaction, which is committed after `sql`."""
        if self._conn is None:
            raise Unavailable("the connection was lost")
        pgconn = self._conn.pgconn
        reply: asyncio.Future[list[pq.abc.PGresult]] = self._loop.create_future()
        self._reply = reply
        deadline = self._loop.call_later(self._timeout, self._expire)
        try:
            for command in before:
                pgconn.send_query_params(command, None)
            pgconn.send_query_params(sql, arguments, result_format=1)
            if before:
                pgconn.send_query_params(b"COMMIT", None)
            pgconn.pipeline_sync()
            self._write()
            return await reply
        except BaseException as error:
            reply.cancel()
            if self._conn is not None and self._conn.pgconn is pgconn:
                self.close()
            if isinstance(error, psycopg.Error):
                raise Unavailable(one_line(error)) from None
            raise
        finally:
            self._reply = None
            deadline.cancel()

    def _expire(self) -> None:
        self._read()  # if a handler blocked the loop, the reply may have been waiting all along
        if self._reply is not None and not self._reply.done():
            self.close(f"no reply within {self._timeout:g} s (database_timeout)")

    def _write(self) -> None:
        assert self._conn is not None
        try:
            if self._conn.pgconn.flush():
                self._loop.add_writer(self._socket, self._write)
            else:
                self._loop.remove_writer(self._socket)
        except psycopg.Error as error:
            self.close(one_line(error))

    def _read(self) -> None:
        if self._conn is None:
            return
        pgconn = self._conn.pgconn
        try:
            pgconn.consume_input()
            while not pgconn.is_busy() and self._reply is not None and not self._reply.done():
                if (result := pgconn.get_result()) is None:
                    continue
                if result.status == pq.ExecStatus.PIPELINE_SYNC:
                    self._reply.set_result(self._results)
                    self._results = []
                else:
                    self._results.append(result)
                    if pgconn.status == pq.ConnStatus.BAD:
                        raise psycopg.errors.error_from_result(result)
        except psycopg.Error as error:
            self.close(one_line(error))
            self.on_notify()
            return
        while pgconn.notifies():
            self.on_notify()


async def _cancel_statement(conn: psycopg.AsyncConnection) -> None:
    """Or its backend would go on waiting, beside the next one. A pooler needs the client still there."""
    with contextlib.suppress(psycopg.Error, TimeoutError):
        async with asyncio.timeout(CANCEL_WITHIN):
            await conn.cancel_safe()


def _place(given: dict[str, Any]) -> list[object]:
    return [given.get(name) for name in ("host", "hostaddr", "port", "dbname")]


def as_text(value: object) -> bytes | None:
    """A list, of numbers or of names that need no escaping, goes as one array literal."""
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, list):
        return b"{%b}" % orjson.dumps(value)[1:-1]
    return str(value).encode()
