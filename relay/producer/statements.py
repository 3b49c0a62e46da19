"""A producer's statements, which name only the columns that a message uses.

Values travel as text and are cast here, so the codecs that an application has set on its connection
cannot change them. No INSERT reads a column, so the INSERT privilege is enough.
"""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from relay.errors import RelayError

_VALUES = {
    "id": "{}::text::uuid",
    "topic": "{}::text",
    "key": "{}::text",
    "dedupe_key": "{}::text",
    "headers": "{}::text::jsonb",
    "payload": "{}::text::json",
    "payload_bytes": "{}::bytea",
    "deliver_at": "{}::text::timestamptz",
    "priority": "{}::text::smallint",
    "expires_at": "{}::text::timestamptz",
    "debounce": "{}::text",
    "watch": "{}::text::uuid",
    "size": "{}::text::integer",
    "delay": "{}::text::float8 * interval '1 second'",
    "expires_in": "{}::text::float8 * interval '1 second'",
}
_COUNTED_FROM_NOW = {"delay": "deliver_at", "expires_in": "expires_at"}  # on the database's clock
_FINDING = {
    "id": "ARRAY[{}::text::uuid]",
    "dedupe_key": "{schema}.delayed_with({}::text, {}::text, {}::text, {or_other_topic})",  # topic, tenant
}
_WAITING = "deliver_at > created_at"
_TABLE = "{schema}.outbox"
RETURNING_PID = " RETURNING pg_backend_pid()"


class Statement(NamedTuple):
    percent: str  # with %s for each parameter
    dollar: str  # with $1, $2, ...
    returns: bool  # answers with rows, whose first column is the server's pid


def default_schema() -> str:
    return os.environ.get("RELAY_SCHEMA") or "relay"


@lru_cache(maxsize=1024)
def insert(schema: str, *names: str) -> Statement:
    if "debounce" in names:
        return _statement(schema, _insert_from(dict.fromkeys(names, "{}::text") | _bytes_among(names)))
    return _statement(schema, _insert_values(_TABLE, _values(names)))


@lru_cache(maxsize=256)
def insert_many(schema: str, names: tuple[str, ...], then: tuple[str, ...] = ()) -> Statement:
    """Takes three parameters a column: its fields joined, their separator, and the field that means NULL.

    A column named `same_...` takes one, for every message. Those of the group's `then` come first.
    Nearly as quick as COPY, and it also works in a pipeline, under row security and through any ORM.
    """
    fields = "string_to_array({}::text, {}::text, {}::text)"
    split = f"unnest(coalesce(nullif({fields}, ARRAY[]::text[]), ARRAY['']))"  # no text is one empty field
    parts = _insert_from(
        {n.removeprefix("same_"): "{}::text" if n.startswith("same_") else split for n in names}
    )
    if not then:
        return _statement(schema, parts)
    group = _insert_values("{schema}.message_group", {name: _VALUES[name] for name in then})
    return _statement(schema, f"WITH whole AS ({group}) {parts}" if names else group)


@lru_cache(maxsize=256)
def select(schema: str, value: str) -> Statement:
    """`value` names the schema as {schema}, and each parameter as {}::text."""
    return _statement(schema, f"SELECT pg_backend_pid(), {value}", returns=True)


def cancel(schema: str, by: str) -> Statement:
    ids = _FINDING[by].replace("{or_other_topic}", "false")
    return select(schema, f"(SELECT bool_or({{schema}}.cancel(id)) FROM unnest({ids}) id)")


@lru_cache(maxsize=256)
def update(schema: str, by: str, *names: str) -> Statement:
    values = {"payload": "NULL", "payload_bytes": "NULL"}
    for column, value in _values(names).items():
        values.pop(column, None)  # the parameters' order is that of `names`
        values[column] = value
    if "deliver_at" in values:
        # It stays a delayed message, which joins its key now and not at its old place in line.
        soonest = "clock_timestamp(), created_at + interval '1 microsecond'"
        values["deliver_at"] = f"greatest({values['deliver_at']}, {soonest})"
    changes = ", ".join(f"{column} = {value}" for column, value in values.items())
    where = f"{_WAITING} AND id = ANY((SELECT {_FINDING[by].replace('{or_other_topic}', 'true')})::uuid[])"
    return _statement(schema, f"UPDATE {_TABLE} SET {changes} WHERE {where}{RETURNING_PID}", returns=True)


def _values(names: Iterable[str], *, named: bool = False) -> dict[str, str]:
    """Each column's expression: of a parameter, or if `named` of the field that has the argument's name."""
    values: dict[str, str] = {}
    for name in names:
        column, value = name, _VALUES[name].format(name if named else "{}")
        if name in _COUNTED_FROM_NOW:
            column, value = _COUNTED_FROM_NOW[name], f"clock_timestamp() + {value}"
        values[column] = f"coalesce({values[column]}, {value})" if column in values else value
    return values


def _bytes_among(names: Iterable[str]) -> dict[str, str]:
    return {name: _VALUES[name] for name in names if name == "payload_bytes"}


def _insert_values(table: str, values: dict[str, str]) -> str:
    return f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join(values.values())})"


def _insert_from(sources: dict[str, str]) -> str:
    values = _values(sources, named=True)
    if "priority" in values:
        values["priority"] = f"coalesce({values['priority']}, 0)"
    if "debounce" in values:
        values["debounce"] = f"{{schema}}.supersede(topic, {values.get('headers', 'NULL')}, debounce)"
    return (
        f"INSERT INTO {_TABLE} ({', '.join(values)}) SELECT {', '.join(values.values())} "
        f"FROM (SELECT {', '.join(f'{source} AS {name}' for name, source in sources.items())}) given"
    )


def _statement(schema: str, template: str, *, returns: bool = False) -> Statement:
    """Each {} of the template is a parameter."""
    if not isinstance(schema, str) or not 0 < len(schema.encode()) <= 63 or "\0" in schema:
        raise RelayError(f"{schema!r:.80} cannot name a schema. Give 1 to 63 bytes of text.")
    quoted = '"' + schema.replace('"', '""') + '"'
    numbers = range(1, template.count("{}") + 1)
    untyped = template.replace("{}::text", "{}")  # these drivers leave a string's type open: one cast less
    return Statement(
        untyped.format(*("%s" for _ in numbers), schema=quoted.replace("%", "%%")),
        template.format(*(f"${number}" for number in numbers), schema=quoted),
        returns,
    )
