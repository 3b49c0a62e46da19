"""Enqueue, cancel and replace, on the caller's own connection. Nothing here commits."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TypedDict, Unpack
from uuid import UUID

from relay.errors import InvalidMessage
from relay.producer import statements
from relay.producer.batch import Batch, Item
from relay.producer.batch import Outgoing as Outgoing
from relay.producer.columns import Columns, Delay, Key, as_uuid, columns, dedupe_key_text, given_id, random_id
from relay.producer.drivers import Parameters, arun, run
from relay.producer.statements import Statement, default_schema
from relay.telemetry.propagation import current_trace, with_trace


def enqueue(
    connection: object,
    topic: str,
    payload: object,
    *,
    key: Key | None = None,
    id: UUID | str | None = None,
    headers: Mapping[str, str] | None = None,
    delay: Delay | None = None,
    deliver_at: datetime | None = None,
    dedupe_key: Key | None = None,
    schema: str | None = None,
) -> UUID:
    """Add a message to the connection's transaction, and return its id.

    Bytes are sent as they are, and any other payload as JSON. A message that could never be relayed
    raises InvalidMessage before any SQL, so the transaction survives.
    """
    row = columns(topic, payload, key, headers, delay, deliver_at, dedupe_key)
    id, statement, parameters = _insert(row, id, schema)
    run(connection, statement, parameters)
    return id


async def aenqueue(
    connection: object,
    topic: str,
    payload: object,
    *,
    key: Key | None = None,
    id: UUID | str | None = None,
    headers: Mapping[str, str] | None = None,
    delay: Delay | None = None,
    deliver_at: datetime | None = None,
    dedupe_key: Key | None = None,
    schema: str | None = None,
) -> UUID:
    """`enqueue` on an async connection."""
    row = columns(topic, payload, key, headers, delay, deliver_at, dedupe_key)
    id, statement, parameters = _insert(row, id, schema)
    await arun(connection, statement, parameters)
    return id


def enqueue_many(
    connection: object, messages: Iterable[Item], *, schema: str | None = None
) -> Sequence[UUID]:
    """Add all of the messages in their order, or none of them, and return their ids."""
    if batch := Batch(messages):
        run(connection, *_insert_many(batch, schema))
    return batch.ids()


async def aenqueue_many(
    connection: object, messages: Iterable[Item], *, schema: str | None = None
) -> Sequence[UUID]:
    """`enqueue_many` on an async connection."""
    if batch := Batch(messages):
        await arun(connection, *_insert_many(batch, schema))
    return batch.ids()


class Waiting(TypedDict, total=False):
    """Names a delayed message, by one of `id` and `dedupe_key`."""

    id: UUID | str | None
    dedupe_key: Key | None
    schema: str | None


class Replacement(Waiting, total=False):
    key: Key | None
    headers: Mapping[str, str] | None
    delay: Delay | None
    deliver_at: datetime | None


def cancel(connection: object, **waiting: Unpack[Waiting]) -> bool:
    """Remove a delayed message. False means that none was waiting, as when it has already come due."""
    return run(connection, *_delete(**waiting))


async def acancel(connection: object, **waiting: Unpack[Waiting]) -> bool:
    """`cancel` on an async connection."""
    return await arun(connection, *_delete(**waiting))


def replace(connection: object, topic: str, payload: object, **changes: Unpack[Replacement]) -> bool:
    """Change a delayed message, keeping whatever is not given. False means that none was waiting."""
    return run(connection, *_update(topic, payload, **changes))


async def areplace(connection: object, topic: str, payload: object, **changes: Unpack[Replacement]) -> bool:
    """`replace` on an async connection."""
    return await arun(connection, *_update(topic, payload, **changes))


def _insert(row: Columns, id: UUID | str | None, schema: str | None) -> tuple[UUID, Statement, Parameters]:
    raw = random_id() if id is None else given_id(id).bytes
    row["id"] = raw.hex()
    if trace := current_trace():
        row["headers"] = with_trace(row.get("headers"), trace)
    return as_uuid(raw), statements.insert(schema or default_schema(), *row), tuple(row.values())


def _insert_many(batch: Batch, schema: str | None) -> tuple[Statement, Parameters]:
    names, parameters = batch.parameters()
    return statements.insert_many(schema or default_schema(), *names), parameters


def _delete(
    id: UUID | str | None = None, dedupe_key: Key | None = None, schema: str | None = None
) -> tuple[Statement, Parameters]:
    column, value = _identify(id, dedupe_key)
    return statements.delete(schema or default_schema(), column), (value,)


def _update(
    topic: str,
    payload: object,
    id: UUID | str | None = None,
    dedupe_key: Key | None = None,
    key: Key | None = None,
    headers: Mapping[str, str] | None = None,
    delay: Delay | None = None,
    deliver_at: datetime | None = None,
    schema: str | None = None,
) -> tuple[Statement, Parameters]:
    column, value = _identify(id, dedupe_key)
    row = columns(topic, payload, key, headers, delay, deliver_at, None)
    return statements.update(schema or default_schema(), column, *row), (*row.values(), value)


def _identify(id: UUID | str | None, dedupe_key: Key | None) -> tuple[str, str]:
    if id is not None and dedupe_key is None:
        return "id", given_id(id).hex
    if id is None and dedupe_key is not None:
        return "dedupe_key", dedupe_key_text(dedupe_key)
    raise InvalidMessage("Name the waiting message by its id or by its dedupe_key: one of the two.")
