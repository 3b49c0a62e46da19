"""The connections that handlers are lent: every wait has a deadline, and only the relay commits."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from relay.errors import RelayError

T = TypeVar("T")

CANCEL_SECONDS = 1.0
LAST_REPLY = CANCEL_SECONDS + 0.2
"""How long past its deadline a statement may take to be cancelled. Less than makes a worker stuck."""


class _Lent:
    pgconn: psycopg.pq.abc.PGconn
    _deadline = 0.0
    _beginning = False
    _silent = False

    def _bounded(self, steps: PQGen[T], cancel: Callable[[], object] | None = None) -> PQGen[T]:
        """psycopg resumes this ten times a second, with nothing ready, while the server is silent."""
        if not self._beginning and self.pgconn.transaction_status == TransactionStatus.IDLE:
            raise RelayError(
                "The handler's transaction is over: it sent COMMIT or ROLLBACK, or has returned."
            )
        give_up_at = self._deadline if self._beginning else max(self._deadline, monotonic()) + LAST_REPLY
        try:
            waiting = next(steps)
            while True:
                if not (ready := (yield waiting)):
                    if monotonic() > give_up_at:
                        self._silent = True
                        raise psycopg.OperationalError("no reply in time")
                    if cancel and monotonic() > self._deadline:
                        with suppress(psycopg.Error):
                            cancel()
                        cancel = None
                waiting = steps.send(ready)
        except StopIteration as done:
            result: T = done.value
            return result


def _refuse(*_: object) -> NoReturn:
    raise RelayError(
        "The relay ends this transaction: return to commit, or raise to roll back. "
        "For a savepoint, use its transaction()."
    )


class Transaction(_Lent, psycopg.Connection[TupleRow]):
    """For a plain handler: a connection in a transaction that commits once for each message."""

    commit = rollback = close = __enter__ = _refuse

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        steps = self._bounded(gen, lambda: self.cancel_safe(timeout=CANCEL_SECONDS))
        return super().wait(steps, *arguments, **options)


class AsyncTransaction(_Lent, psycopg.AsyncConnection[TupleRow]):
    """For an async handler: a connection in a transaction that commits once for each message."""

    commit = rollback = close = __aenter__ = _refuse

    async def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return await super().wait(self._bounded(gen), *arguments, **options)

    async def cancel_safe(self, *, timeout: float = CANCEL_SECONDS) -> None:
        """psycopg calls this when the route's timeout cancels the handler."""
        await super().cancel_safe(timeout=min(timeout, CANCEL_SECONDS))
