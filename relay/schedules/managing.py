"""Changes schedules at run time, in the caller's own transaction. Hosts notice within a second."""

from collections.abc import Mapping
from datetime import tzinfo
from typing import Any, TypedDict, Unpack

import orjson

from relay.errors import InvalidMessage, RelayError, seconds
from relay.payloads import encode
from relay.producer import statements
from relay.producer.columns import Delay, Key, key_text, name_text
from relay.producer.drivers import Parameters, arun, run
from relay.producer.statements import Statement, default_schema


class Definition(TypedDict, total=False):
    """What a table under `[schedules]` takes."""

    cron: str | None
    every: Delay | None
    timezone: str | tzinfo | None
    topic: str | None
    payload: object
    key: Key | None
    headers: Mapping[str, str] | None
    priority: int | None
    tenant: Key | None
    expires_in: Delay | None
    overlap: bool | None


def add(
    connection: object, name: str, *, schema: str | None = None, **definition: Unpack[Definition]
) -> None:
    """Add a schedule, or change the one of this name that was added. A bad one raises before any SQL."""
    _require_stored(name, run(connection, *_store(name, definition, schema)))


async def aadd(
    connection: object, name: str, *, schema: str | None = None, **definition: Unpack[Definition]
) -> None:
    _require_stored(name, await arun(connection, *_store(name, definition, schema)))


def remove(connection: object, name: str, *, schema: str | None = None) -> bool:
    """False if there is no such schedule, or if a running host declares it."""
    return bool(run(connection, *_call("remove", name, schema)))


async def aremove(connection: object, name: str, *, schema: str | None = None) -> bool:
    return bool(await arun(connection, *_call("remove", name, schema)))


def pause(connection: object, name: str, *, schema: str | None = None) -> bool:
    """Its times pass with no message. False, here and below, if there is no such schedule."""
    return bool(run(connection, *_call("pause", name, schema)))


async def apause(connection: object, name: str, *, schema: str | None = None) -> bool:
    return bool(await arun(connection, *_call("pause", name, schema)))


def resume(connection: object, name: str, *, schema: str | None = None) -> bool:
    return bool(run(connection, *_call("resume", name, schema)))


async def aresume(connection: object, name: str, *, schema: str | None = None) -> bool:
    return bool(await arun(connection, *_call("resume", name, schema)))


def fire(connection: object, name: str, *, schema: str | None = None) -> bool:
    """Have a host enqueue its message once, outside its times, even if it is paused."""
    return bool(run(connection, *_call("fire", name, schema)))


async def afire(connection: object, name: str, *, schema: str | None = None) -> bool:
    return bool(await arun(connection, *_call("fire", name, schema)))


def _call(verb: str, name: str, schema: str | None) -> tuple[Statement, Parameters]:
    value = f"{{schema}}.{verb}_schedule({{}}::text)"
    return statements.select(schema or default_schema(), value), (key_text(name, "The name"),)


def _store(name: str, given: Mapping[str, Any], schema: str | None) -> tuple[Statement, Parameters]:
    from relay.schedules.definitions import stored_schedule

    if unknown := given.keys() - Definition.__optional_keys__:
        raise TypeError(f"A schedule takes no argument {min(unknown)!r}")
    stored_as: dict[str, Any] = {
        "every": seconds,
        "expires_in": seconds,
        "timezone": str,
        "key": key_text,
        "tenant": lambda tenant: name_text(tenant, "tenant"),
        "headers": dict,
        "payload": lambda payload: encode(payload).decode(),  # as text, which jsonb would rewrite
    }
    try:
        definition = {k: stored_as[k](v) if k in stored_as else v for k, v in given.items() if v is not None}
        schedule = stored_schedule(name, definition)
    except ValueError as error:
        raise InvalidMessage(f"Schedule {name!r:.110}: {error}") from None
    value = "{schema}.store_schedule({}::text, {}::text::jsonb, {}::text)"
    parameters = name, orjson.dumps(definition).decode(), schedule.timing.text
    return statements.select(schema or default_schema(), value), parameters


def _require_stored(name: str, stored: bool) -> None:
    if not stored:
        raise RelayError(
            f"A running host declares the schedule {name}. Change it there, or use another name."
        )
