"""Enqueue, cancel and replace, on the caller's own connection. Nothing here commits."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict, Unpack
from uuid import UUID

import orjson

from relay.errors import InvalidMessage
from relay.producer import statements
from relay.producer.batch import Batch, Item, as_outgoing
from relay.producer.batch import Outgoing as Outgoing
from relay.producer.columns import (
    Columns,
    Delay,
    Key,
    as_uuid,
    columns,
    given_id,
    headers_text,
    name_text,
    random_id,
    topic_text,
)
from relay.producer.context import carried
from relay.producer.context import on_enqueue as on_enqueue
from relay.producer.drivers import Parameters, arun, run
from relay.producer.statements import Statement, default_schema
from relay.telemetry.propagation import current_trace, with_trace

_ROOM_FOR_COUNTS = dict.fromkeys(["group-succeeded", "group-failed"], "9" * 10)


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
    priority: int | None = None,
    tenant: Key | None = None,
    expires_in: Delay | None = None,
    expires_at: datetime | None = None,
    debounce: Key | None = None,
    schema: str | None = None,
) -> UUID:
    """Add a message to the connection's transaction, and return its id.

    Bytes are sent as they are, and any other payload as JSON. A message that could never be relayed
    raises InvalidMessage before any SQL, so the transaction survives.
    """
    rest = priority, tenant, expires_in, expires_at, debounce
    row = columns(topic, payload, key, headers, delay, deliver_at, dedupe_key, *rest, context=carried())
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
    priority: int | None = None,
    tenant: Key | None = None,
    expires_in: Delay | None = None,
    expires_at: datetime | None = None,
    debounce: Key | None = None,
    schema: str | None = None,
) -> UUID:
    """`enqueue` on an async connection."""
    rest = priority, tenant, expires_in, expires_at, debounce
    row = columns(topic, payload, key, headers, delay, deliver_at, dedupe_key, *rest, context=carried())
    id, statement, parameters = _insert(row, id, schema)
    await arun(connection, statement, parameters)
    return id


def enqueue_many(
    connection: object, messages: Iterable[Item], *, then: Item | None = None, schema: str | None = None
) -> Sequence[UUID]:
    """Add all of the messages in their order, or none of them, and return their ids.

    `then` is enqueued once, when every one of them has ended on all of its routes.
    """
    batch = Batch(messages)
    if batch or then is not None:
        run(connection, *_insert_many(batch, then, schema))
    return batch.ids()


async def aenqueue_many(
    connection: object, messages: Iterable[Item], *, then: Item | None = None, schema: str | None = None
) -> Sequence[UUID]:
    """`enqueue_many` on an async connection."""
    batch = Batch(messages)
    if batch or then is not None:
        await arun(connection, *_insert_many(batch, then, schema))
    return batch.ids()


class Waiting(TypedDict, total=False):
    """Names a message, by one of `id` and `dedupe_key`. A tenant says whose dedupe key is meant."""

    id: UUID | str | None
    dedupe_key: Key | None
    tenant: Key | None
    schema: str | None


class Unwanted(Waiting, total=False):
    topic: str | None


class Replacement(Waiting, total=False):
    key: Key | None
    headers: Mapping[str, str] | None
    delay: Delay | None
    deliver_at: datetime | None
    priority: int | None
    expires_in: Delay | None
    expires_at: datetime | None


def cancel(connection: object, **waiting: Unpack[Unwanted]) -> bool:
    """Cancel a message that is delayed, waiting or running. False means that it had already ended.

    A `dedupe_key` finds only a delayed one.
    """
    return bool(run(connection, *_cancel(**waiting)))


async def acancel(connection: object, **waiting: Unpack[Unwanted]) -> bool:
    """`cancel` on an async connection."""
    return bool(await arun(connection, *_cancel(**waiting)))


def replace(connection: object, topic: str, payload: object, **changes: Unpack[Replacement]) -> bool:
    """Change a delayed message, keeping whatever is not given. False means that none was waiting."""
    return bool(run(connection, *_update(topic, payload, **changes)))


async def areplace(connection: object, topic: str, payload: object, **changes: Unpack[Replacement]) -> bool:
    """`replace` on an async connection."""
    return bool(await arun(connection, *_update(topic, payload, **changes)))


def _identified(row: Columns, id: UUID | str | None) -> UUID:
    """Gives the row its id and the caller's trace."""
    raw = random_id() if id is None else given_id(id).bytes
    row["id"] = raw.hex()
    if trace := current_trace():
        row["headers"] = with_trace(row.get("headers"), trace)
    return as_uuid(raw)


def _insert(row: Columns, id: UUID | str | None, schema: str | None) -> tuple[UUID, Statement, Parameters]:
    id = _identified(row, id)
    return id, statements.insert(schema or default_schema(), *row), tuple(row.values())


def _insert_many(batch: Batch, then: Item | None, schema: str | None) -> tuple[Statement, Parameters]:
    names, parameters = batch.parameters() if batch else ([], ())
    group = {} if then is None else _group(batch, then)
    if group and batch:
        names, parameters = [*names, "same_watch"], (*parameters, str(group["watch"]))
    statement = statements.insert_many(schema or default_schema(), tuple(names), tuple(group))
    return statement, (*group.values(), *parameters)


def _group(parts: Batch, then: Item) -> Columns:
    if parts.uses("debounce"):
        raise InvalidMessage("A message that `then` waits for cannot have debounce, which may replace it.")
    try:
        message = as_outgoing(then)
        row = message.columns(carried())
        _identified(row, message.id)
        headers_text(orjson.loads(row.get("headers", "{}")) | _ROOM_FOR_COUNTS)
    except InvalidMessage as error:
        raise InvalidMessage(f"then: {error}") from None
    return row | {"watch": random_id().hex(), "size": str(len(parts))}


def _cancel(
    id: UUID | str | None = None,
    dedupe_key: Key | None = None,
    topic: str | None = None,
    tenant: Key | None = None,
    schema: str | None = None,
) -> tuple[Statement, Parameters]:
    by, parameters = _identify(id, dedupe_key, topic, tenant)
    return statements.cancel(schema or default_schema(), by), parameters


def _update(
    topic: str,
    payload: object,
    id: UUID | str | None = None,
    dedupe_key: Key | None = None,
    tenant: Key | None = None,
    schema: str | None = None,
    **changes: Any,
) -> tuple[Statement, Parameters]:
    if unknown := changes.keys() - Replacement.__optional_keys__:
        raise TypeError(f"replace() takes no argument {min(unknown)!r}")
    by, parameters = _identify(id, dedupe_key, topic, tenant)
    if changes.get("headers") is not None:
        changes |= {"tenant": tenant, "context": carried()}
    row = columns(topic, payload, **changes)
    return statements.update(schema or default_schema(), by, *row), (*row.values(), *parameters)


def _identify(
    id: UUID | str | None, dedupe_key: Key | None, topic: str | None, tenant: Key | None
) -> tuple[str, Parameters]:
    if id is not None and dedupe_key is None:
        return "id", (given_id(id).hex,)
    if id is None and dedupe_key is not None:
        tenant = (carried() or {}).get("tenant") if tenant is None else tenant
        scope = topic and topic_text(topic), None if tenant is None else name_text(tenant, "tenant")
        return "dedupe_key", (name_text(dedupe_key, "dedupe_key"), *scope)
    raise InvalidMessage("Name the waiting message by its id or by its dedupe_key: one of the two.")
