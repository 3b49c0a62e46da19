"""An outbox that lives inside the transaction of Django's `TestCase`."""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

import psycopg
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections
from psycopg.types.string import ByteaBinaryLoader

from relay.app import App
from relay.django.database import database_url, is_testing, outbox_alias
from relay.errors import RelayError
from relay.jobs.link import Link
from relay.routing.handlers import Layer
from relay.routing.routes import definitions
from relay.store.connection import Refused
from relay.store.database import Database, Row, as_text
from relay.store.sql_files import statement
from relay.testing import outbox
from relay.testing.calling import Caller, bind_routes
from relay.testing.worker import Attempt, SerialWorker


def project_app() -> App:
    from relay.django.worker import app  # which imports the project's handlers

    return app


class Outbox(outbox.Outbox):
    """`relay.testing.Outbox` on Django's own connection to its test database. Handlers share it too."""

    def __init__(self, app: App | None = None) -> None:
        if not is_testing():
            raise RelayError(
                "Django has made no test database, so this would run the real one's messages. "
                "Run the tests with `manage.py test`, or install pytest-django."
            )
        super().__init__(app or project_app(), database_url())

    def __exit__(self, *_: object) -> None:
        if not connections[outbox_alias()].in_atomic_block:  # TransactionTestCase empties only models' tables
            self._execute("testing_empty")

    @property
    def connection(self) -> psycopg.Connection:
        wrapper = connections[outbox_alias()]
        wrapper.ensure_connection()
        return wrapper.connection  # type: ignore[no-any-return]

    def run_due(self, *, send: Collection[str] = (), raise_errors: bool = True) -> list[Attempt]:
        return async_to_sync(self.arun_due)(send=send, raise_errors=raise_errors)

    def _open(self) -> None:
        self._execute("register", definitions(self.app.routes).decode())

    async def _worker(self, send: Collection[str]) -> SerialWorker:
        database = _Borrowed(await sync_to_async(lambda: self.connection)(), self.url, self._schema)
        is_open = database.connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE
        return _Worker(self.app, send, database, lambda _: self._caller(database, is_open))

    @asynccontextmanager
    async def _caller(self, database: "_Borrowed", in_transaction: bool) -> AsyncIterator[Caller]:
        with self.app.override(Link, _BorrowedLink(database)):
            async with self.app.scopes() as scopes:
                calls = await bind_routes(scopes, without=[Layer.FRAMEWORK], refusing=in_transaction)
                yield Caller(scopes, calls, _on_the_tests_thread)


class _Worker(outbox.LoneWorker):
    async def run(self) -> list[Attempt]:
        self._claims.commits = False
        return await super().run()


async def _on_the_tests_thread(function: Callable[[Any], Any], given: object) -> object:
    return await sync_to_async(function)(given)


class _Borrowed(Database):
    """Runs each statement in a savepoint, on a connection that stays open."""

    def __init__(self, connection: psycopg.Connection, url: str, schema: str) -> None:
        super().__init__(url, schema, 0)
        self.connection = connection

    @property
    def connected(self) -> bool:
        return True

    async def connect(self) -> None:
        pass

    async def _run(self, sql: str, arguments: Sequence[object], lock_wait: float | None) -> list[Row]:
        return self.run(sql, arguments)

    def run(self, sql: str, arguments: Sequence[object]) -> list[Row]:
        texts = [None if (text := as_text(value)) is None else text.decode() for value in arguments]
        try:
            with self.connection.transaction(), psycopg.RawCursor(self.connection) as cursor:
                cursor.adapters.register_loader("json", ByteaBinaryLoader)
                cursor.execute(sql, texts, binary=True)
                return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            raise Refused(error) from None


class _BorrowedLink:
    def __init__(self, database: _Borrowed) -> None:
        self._database = database

    def submit(self, name: str, *arguments: object) -> Future[list[Row]]:
        reply: Future[list[Row]] = Future()
        reply.set_result(self._database.run(statement(name, self._database.schema), arguments))
        return reply
