"""Gives each attempt Django's connections as a request would find them, without a new login each time."""

import threading
from collections.abc import Callable
from functools import cache
from time import monotonic
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections
from psycopg import Connection, Error, pq
from psycopg.sql import Literal

from pool import Scopes, is_async
from relay.routing.handlers import Deliver

TRUSTED_FOR = 1.0
"""A session that has rested for longer is tried before it is used."""
LONGEST_LIFE = 600.0
"""Of a session, where CONN_MAX_AGE is 0."""
WIPE = (
    "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *; "
    "SELECT pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES"
)
"""What DISCARD ALL stands for, which cannot share a round trip."""

_thread = threading.local()


class Session:
    """Keeps one thread's server session for one alias while Django takes it for closed.

    Django then connects as it would for a request: it sets the time zone and role, and sends
    `connection_created`. It is only handed a session that was wiped, in place of a new one.
    """

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self._resting: Connection | None = None
        self._rested_at = self._ends_at = 0.0
        self._parameters: object = None
        if wrapper.vendor == "postgresql" and not wrapper.settings_dict["OPTIONS"].get("pool"):
            self._connect: Callable[[Any], Any] = wrapper.get_new_connection
            wrapper.get_new_connection = self._resume

    def end_attempt(self) -> None:
        wrapper = self.wrapper
        if wrapper.connection is not None:
            wrapper.queries_log.clear()
            if self._ends_at and not wrapper.in_atomic_block:
                if monotonic() < self._ends_at and _runs(wrapper.connection, _wipe(wrapper.timezone_name)):
                    self._resting, self._rested_at, wrapper.connection = wrapper.connection, monotonic(), None
                wrapper.close()
            else:
                wrapper.close_if_unusable_or_obsolete()
        if is_tenant_aware(wrapper) and wrapper.schema_name != _public_schema():
            wrapper.set_schema_to_public()

    def _resume(self, parameters: dict[str, Any]) -> Any:
        resting, self._resting = self._resting, None
        if resting is not None:
            now = monotonic()
            is_fit = parameters == self._parameters and now < self._ends_at
            if is_fit and (now - self._rested_at < TRUSTED_FOR or _runs(resting, b"SELECT")):
                return resting
            resting.close()
        connection = self._connect(parameters)
        age = self.wrapper.settings_dict["CONN_MAX_AGE"]
        self._parameters = parameters
        # A wipe would take away statements that the driver has prepared.
        can_rest = isinstance(connection, Connection) and connection.prepare_threshold is None
        self._ends_at = (
            monotonic() + (float("inf") if age is None else age or LONGEST_LIFE) if can_rest else 0.0
        )
        return connection


@cache
def _wipe(time_zone: str | None) -> bytes:
    """Django would spend a round trip of its own on the time zone."""
    return (f"{WIPE}; SET TIME ZONE {Literal(time_zone).as_string()}" if time_zone else WIPE).encode()


def _runs(connection: Connection, sql: bytes) -> bool:
    if connection.pgconn.transaction_status != pq.TransactionStatus.IDLE:
        return False
    try:
        return connection.pgconn.exec_(sql).status in (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK)
    except Error:
        return False


def is_tenant_aware(wrapper: object) -> bool:
    """django-tenants keeps the tenant on Django's connection object, where it outlives the session."""
    return hasattr(wrapper, "set_schema_to_public")


def _public_schema() -> str:
    from django.conf import settings

    return str(getattr(settings, "PUBLIC_SCHEMA_NAME", "public"))


def like_a_request(call: Deliver, _: Scopes) -> Deliver:
    if not is_async(call):
        return _on_its_thread(call)
    return (
        _on_a_thread_of_its_own(call) if any(map(is_tenant_aware, connections.all())) else _recovering(call)
    )


def _on_its_thread(call: Deliver) -> Deliver:
    def call_it(message: object) -> object:
        _sessions()
        try:
            return call(message)
        finally:
            for session in _sessions().values():
                session.end_attempt()

    return call_it


def _sessions() -> dict[str, Session]:
    """This thread's. An application may add aliases while it runs."""
    sessions: dict[str, Session] = _thread.__dict__
    if len(sessions) != len(connections.settings):
        sessions |= {alias: Session(connections[alias]) for alias in connections if alias not in sessions}
    return sessions


def _on_a_thread_of_its_own(call: Deliver) -> Deliver:
    """As under ASGI. On one shared connection, each attempt would change the others' tenant."""

    async def await_it(message: object) -> object:
        async with ThreadSensitiveContext():
            try:
                return await call(message)
            finally:
                await sync_to_async(connections.close_all)()

    return await_it


def _recovering(call: Deliver) -> Deliver:
    """Async handlers share the ORM's one thread, so its connection is closed only once it is broken."""

    async def await_it(message: object) -> object:
        try:
            return await call(message)
        except Exception:
            await sync_to_async(_close_broken_connections)()
            raise

    return await_it


def _close_broken_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and not connection.is_usable():
            connection.close()
