"""Records a job's value in its handler's own transaction, since the receipt keeps it from running again."""

from contextlib import suppress
from typing import Any

from psycopg import AsyncRawCursor, RawCursor
from psycopg.pq import TransactionStatus

from pool import Scopes, is_async
from relay.errors import InvalidMessage
from relay.jobs.job import as_record
from relay.message import Message
from relay.routing.handlers import Deliver
from relay.store.sql_files import statement
from relay.transactions.once import current


def with_value_committed(route: str, schema: str, call: Deliver, _: Scopes) -> Deliver:
    record = statement("jobs_succeed_in_transaction", schema)

    def arguments(conn: Any, message: Message, value: object) -> list[object] | None:
        """None where the tracker, or the commit, has the better words for what is wrong."""
        if value is not None and conn.pgconn.transaction_status == TransactionStatus.INTRANS:
            with suppress(InvalidMessage):
                return [route, message.seq, as_record(value).decode()]
        return None

    def run(message: Message) -> object:
        value, conn = call(message), current()
        if given := arguments(conn, message, value):
            RawCursor(conn).execute(record, given)  # type: ignore[arg-type]
        return value

    async def run_async(message: Message) -> object:
        value, conn = await call(message), current()
        if given := arguments(conn, message, value):
            await AsyncRawCursor(conn).execute(record, given)  # type: ignore[arg-type]
        return value

    return run_async if is_async(call) else run
