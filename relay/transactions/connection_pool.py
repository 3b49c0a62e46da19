"""A worker's connections for handlers, shared by its routes, its threads and its loop."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from relay.transactions.connections import AsyncTransaction, Transaction

C = TypeVar("C", Transaction, AsyncTransaction)


class ConnectionPool:
    """Lends `size` at a time, and one more to a route that has none, so that a slow route stops no other."""

    def __init__(self, size: int, most_open: int) -> None:
        self._size = size
        self._most_open = most_open
        self._lock = threading.Lock()
        self._lent: Counter[str] = Counter()
        self._waiting: dict[Future[None], str] = {}
        self._idle: list[Transaction | AsyncTransaction] = []

    @contextmanager
    def turn(self, route: str) -> Iterator[Future[None]]:
        """From when the future is done to the end of the block, the route may have one connection."""
        granted: Future[None] = Future()
        granted.set_running_or_notify_cancel()  # only leaving the block gives the turn up
        with self._lock:
            self._waiting[granted] = route
            self._grant()
        try:
            yield granted
        finally:
            with self._lock:
                if self._waiting.pop(granted, None) is None:
                    self._lent[route] -= 1
                    self._grant()

    def take(self, kind: type[C]) -> C | None:
        """An idle connection. Failing that, there is room to open one."""
        with self._lock:
            for conn in reversed(self._idle):
                if isinstance(conn, kind):
                    self._idle.remove(conn)
                    return conn
            if self._idle and len(self._idle) + self._lent.total() > self._most_open:
                self._idle.pop(0).pgconn.finish()
        return None

    def give_back(self, conn: Transaction | AsyncTransaction) -> None:
        if conn.pgconn.transaction_status != TransactionStatus.IDLE or conn.pgconn.pipeline_status:
            conn.pgconn.finish()
            return
        conn.row_factory = tuple_row
        with self._lock:
            self._idle.append(conn)

    def close_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().pgconn.finish()

    def _grant(self) -> None:
        for granted, route in list(self._waiting.items()):
            if self._lent.total() < self._size or not self._lent[route]:
                del self._waiting[granted]
                self._lent[route] += 1
                granted.set_result(None)
