"""Records a job's value in its handler's own transaction, since the receipt keeps it from running again."""

from contextlib import suppress
from typing import Any, cast

from psycopg import AsyncRawCursor, RawCursor, errors
from psycopg.pq import TransactionStatus

from pool import Scopes, is_async
from relay.errors import InvalidMessage
from relay.jobs.job import as_record
from relay.message import Message
from relay.routing.handlers import Deliver
from relay.store.sql_files import statement
from relay.transactions.connections import AsyncTransaction, Transaction
from relay.transactions.once import current

_MAY_NOT_WRITE = errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction
"""As after the handler's SET LOCAL ROLE. The tracker then records the value, after the commit."""


def with_value_committed(route: str, schema: str, call: Deliver, _: Scopes) -> Deliver:
    record = statement("jobs_succeed_in_transaction", schema)

    def arguments(conn: Any, message: Message, value: object) -> list[object] | None:
        """None where the tracker, or the commit, has the better words for what is wrong."""
        if value is not None and conn.pgconn.transaction_status == TransactionStatus.INTRANS:
            with suppress(InvalidMessage):
                return [route, message.seq, as_record(value).decode()]
        return None

    def run(message: Message) -> object:
        value, conn = call(message), cast(Transaction, current())
        if given := arguments(conn, message, value):
            with suppress(*_MAY_NOT_WRITE), conn.transaction():
                RawCursor(conn).execute(record, given)
        return value

    async def run_async(message: Message) -> object:
        value, conn = await call(message), cast(AsyncTransaction, current())
        if given := arguments(conn, message, value):
            with suppress(*_MAY_NOT_WRITE):
                async with conn.transaction():
                    await AsyncRawCursor(conn).execute(record, given)
        return value

    return run_async if is_async(call) else run
