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
    "delay": "clock_timestamp() + {}::text::float8 * interval '1 second'",  # the database's clock
}
_WAITING = "deliver_at > created_at"
_TABLE = "{}"
RETURNING_PID = " RETURNING pg_backend_pid()"


class Statement(NamedTuple):
    percent: str  # with %s for each parameter
    dollar: str  # with $1, $2, ...
    returns: bool  # ends in RETURNING_PID, and so answers with a row for each row that it changed


def default_schema() -> str:
    return os.environ.get("RELAY_SCHEMA") or "relay"


@lru_cache(maxsize=1024)
def insert(schema: str, *names: str) -> Statement:
    values = _values(names)
    return _statement(
        schema, f"INSERT INTO {_TABLE} ({', '.join(values)}) VALUES ({', '.join(values.values())})"
    )


@lru_cache(maxsize=256)
def insert_many(schema: str, *names: str) -> Statement:
    """Takes three parameters a column: its fields joined, their separator, and the field that means NULL.

    The column `same_topic` takes one: the topic of every message.
    Nearly as quick as COPY, and it also works in a pipeline, under row security and through any ORM.
    """
    fields = "string_to_array({}::text, {}::text, {}::text)"
    split = f"unnest(coalesce(nullif({fields}, ARRAY[]::text[]), ARRAY['']))"  # no text is one empty field
    sources = {name.removeprefix("same_"): "{}::text" if name == "same_topic" else split for name in names}
    values = {name: _VALUES[name].format(name) for name in sources}
    if delayed := values.pop("delay", None):
        values["deliver_at"] = f"coalesce({values.get('deliver_at', 'NULL')}, {delayed})"
    return _statement(
        schema,
        f"INSERT INTO {_TABLE} ({', '.join(values)}) SELECT {', '.join(values.values())} "
        f"FROM (SELECT {', '.join(f'{source} AS {name}' for name, source in sources.items())}) given",
    )


@lru_cache(maxsize=256)
def delete(schema: str, by: str) -> Statement:
    return _statement(
        schema, f"DELETE FROM {_TABLE} WHERE {_WAITING} AND {by} = {_VALUES[by]}{RETURNING_PID}"
    )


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
    return _statement(
        schema, f"UPDATE {_TABLE} SET {changes} WHERE {_WAITING} AND {by} = {_VALUES[by]}{RETURNING_PID}"
    )


def _values(names: Iterable[str]) -> dict[str, str]:
    return {"deliver_at" if name == "delay" else name: _VALUES[name] for name in names}


def _statement(schema: str, template: str) -> Statement:
    """The template's first {} is the table, and the others are parameters."""
    if not isinstance(schema, str) or not 0 < len(schema.encode()) <= 63 or "\0" in schema:
        raise RelayError(f"{schema!r:.80} cannot name a schema. Give 1 to 63 bytes of text.")
    table = '"' + schema.replace('"', '""') + '".outbox'
    numbers = range(1, template.count("{}"))
    untyped = template.replace("{}::text", "{}")  # these drivers leave a string's type open: one cast less
    return Statement(
        untyped.format(table.replace("%", "%%"), *("%s" for _ in numbers)),
        template.format(table, *(f"${number}" for number in numbers)),
        template.endswith(RETURNING_PID),
    )
