"""Runs a statement on whatever connection the caller has, inside the caller's transaction.

A driver is recognised by the name of its class, so none is imported before the caller has done so.
Each function returns the last column of the statement's first row, or None.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from relay.errors import RelayError
from relay.producer.statements import RETURNING_PID, Statement

Parameters = tuple[object, ...]
Run = Callable[[Any, Statement, Parameters], Any]
AsyncRun = Callable[[Any, Statement, Parameters], Awaitable[Any]]
T = TypeVar("T")
_SINCE_VERSION_2 = re.compile(r'"outbox"|message_group|\.(cancel|supersede|job_outcomes|\w+_schedule)\(')

# psycopg prepares a statement on its sixth use, which fails behind a pooler. A pooler shows itself by
# announcing a pid that is not the server's, so a connection's first statement also asks for the pid.
_may_prepare: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def _psycopg(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    cursor, text, prepare, fetch = _psycopg_plan(connection, statement, "Cursor")
    cursor.execute(text, parameters, prepare=prepare)
    return _psycopg_learn(connection, cursor.fetchone()) if fetch else None


async def _psycopg_async(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    cursor, text, prepare, fetch = _psycopg_plan(connection, statement, "AsyncCursor")
    await cursor.execute(text, parameters, prepare=prepare)
    return _psycopg_learn(connection, await cursor.fetchone()) if fetch else None


def _psycopg_plan(connection: Any, statement: Statement, kind: str) -> tuple[Any, str, bool | None, bool]:
    import psycopg

    # A cursor of the plain kind, whatever factories the connection has.
    cursor = getattr(psycopg, kind)(connection, row_factory=psycopg.rows.tuple_row)
    may_prepare = _may_prepare.get(connection)
    if may_prepare is None and not statement.returns:
        return cursor, statement.percent + RETURNING_PID, False, True
    return cursor, statement.percent, None if may_prepare else False, statement.returns


def _psycopg_learn(connection: Any, row: tuple[Any, ...] | None) -> Any:
    if row is not None:
        _may_prepare[connection] = row[0] == connection.info.backend_pid
    return _last(row)


def _last(row: Any) -> Any:
    if row is None:
        return None
    return list(row.values())[-1] if isinstance(row, dict) else row[-1]  # psycopg2 may be set to give dicts


def _cursor(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(statement.percent, parameters)
        return _last(cursor.fetchone()) if statement.returns else None


async def _asyncpg(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    return _last(await connection.fetchrow(statement.dollar, *parameters))


def _sqlalchemy(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    dialect = connection.dialect
    _require_postgresql(dialect.name)
    text = statement.dollar if dialect.paramstyle == "numeric_dollar" else statement.percent
    result = connection.exec_driver_sql(text, parameters)
    return _last(result.first()) if statement.returns else None


def _session(session: Any, statement: Statement, parameters: Parameters) -> Any:
    # The changed rows are locked before the message is numbered, so messages follow the order of commits.
    if not session._flushing:  # as it is in a flush event, where another flush is an error
        session.flush()
    return _sqlalchemy(session.connection(), statement, parameters)


def _django(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    _require_postgresql(connection.vendor)
    return _cursor(connection, statement, parameters)


async def _django_async(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    from asgiref.sync import sync_to_async
    from django.db import connections

    # The connection that the ORM's async methods use belongs to their thread.
    alias = connection.alias
    return await sync_to_async(lambda: _django(connections[alias], statement, parameters))()


def _require_postgresql(vendor: str) -> None:
    if vendor != "postgresql":
        raise RelayError(f"The outbox needs PostgreSQL, and this connection is to {vendor}.")


_PLAIN: dict[str, Run] = {
    "psycopg.Connection": _psycopg,
    "psycopg2.connection": _cursor,
    "sqlalchemy.Connection": _sqlalchemy,
    "sqlalchemy.Session": _session,
    "sqlalchemy.scoped_session": lambda scoped, *rest: _session(scoped(), *rest),
    "django.BaseDatabaseWrapper": _django,
    "django.ConnectionProxy": _django,
}
_ASYNC: dict[str, AsyncRun] = {
    "psycopg.AsyncConnection": _psycopg_async,
    "asyncpg.Connection": _asyncpg,
    "asyncpg.PoolConnectionProxy": _asyncpg,
    "sqlalchemy.AsyncConnection": lambda connection, *rest: connection.run_sync(_sqlalchemy, *rest),
    "sqlalchemy.AsyncSession": lambda session, *rest: session.run_sync(_session, *rest),
    "sqlalchemy.async_scoped_session": lambda scoped, *rest: scoped().run_sync(_session, *rest),
    "django.BaseDatabaseWrapper": _django_async,
    "django.ConnectionProxy": _django_async,
}
_plain_by_class: dict[type, Run] = {}
_async_by_class: dict[type, AsyncRun] = {}


def run(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    kind = connection.__class__  # not type(): a tracing proxy passes for what it wraps
    driver = _plain_by_class.get(kind) or _plain_by_class.setdefault(kind, _find(kind, _PLAIN))
    try:
        return driver(connection, statement, parameters)
    except Exception as error:
        _add_hint(error)
        raise


async def arun(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    kind = connection.__class__
    driver = _async_by_class.get(kind) or _async_by_class.setdefault(kind, _find(kind, _ASYNC))
    try:
        return await driver(connection, statement, parameters)
    except Exception as error:
        _add_hint(error)
        raise


def _find(kind: type, drivers: dict[str, T]) -> T:
    names = [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__]
    for name in names:
        if name in drivers:
            return drivers[name]
    if _ASYNC.keys() & names:
        raise TypeError(f"{names[0]} is async. Use `await relay.aenqueue(...)`, or another a- function.")
    if _PLAIN.keys() & names:
        raise TypeError(f"{names[0]} is not async. Use `relay.enqueue(...)`, or another plain function.")
    raise TypeError(
        f"{names[0]} is not a connection. Give the one that holds your transaction: a connection of psycopg, "
        "psycopg2, asyncpg, SQLAlchemy or Django, or a SQLAlchemy Session; not a pool, engine or cursor."
    )


def _add_hint(error: Exception) -> None:
    """The error stays the driver's own, which the caller may be catching."""
    for cause in (error, error.__cause__):
        state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        if state == "3F000" or (state == "42P01" and "outbox" in str(cause)):
            error.add_note("Run `relay migrate`, or name the outbox's schema in RELAY_SCHEMA or schema=.")
            return
        if state in ("42703", "42883", "42P01") and _SINCE_VERSION_2.search(str(cause).partition("\n")[0]):
            error.add_note("The relay's schema is missing, or older than this release. Run `relay migrate`.")
            return
