"""Turns a source's settings into the SQL that makes a message of a row."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, ClassVar, Literal, NamedTuple

from psycopg import sql

from pool import Duration
from relay.errors import RelayError
from relay.sources.capture.tables import Table, TableName, quoted

Operation = Literal["insert", "update", "delete"]
Parts = list[tuple[str, str | None]]

# So that a key and a payload read the same, whatever the session that wrote the row has set.
TEXT_SETTINGS = (
    "timezone = 'UTC'",
    "datestyle = 'ISO, MDY'",
    "intervalstyle = postgres",
    "extra_float_digits = 1",
    "bytea_output = hex",
    "row_security = off",  # an error, rather than a table that looks empty
)


@dataclass(frozen=True)
class TableOptions:
    enabled: bool = True
    topic: str = "outbox.event.{aggregatetype}"
    key: str = "{aggregateid}"
    key_scope: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    id_column: str = "id"
    payload_column: str = "payload"
    order_by: tuple[str, ...] = ()
    payload_as_string: bool = False
    keep: bool = False
    poll: Duration | None = None
    """Accepted, since version 0.1 had it. Nothing is polled."""

    def __post_init__(self) -> None:
        if self.key and not any(column for _, column in _parts(self.key)):
            raise ValueError(f'key must name a column in braces, as in "{{{self.key}}}", or be ""')
        if not self.topic:
            raise ValueError("topic is empty")
        for template in (self.topic, self.key_scope or "", *self.headers.values()):
            _parts(template)


@dataclass(frozen=True)
class ChangesOptions:
    enabled: bool = True
    columns: tuple[str, ...] = ()
    operations: tuple[Operation, ...] = ("insert", "update", "delete")

    def __post_init__(self) -> None:
        if not self.operations:
            raise ValueError("operations must have insert, update or delete")


class Capture(NamedTuple):
    """A captured table's settings."""

    name: str
    mapping: type["Mapping"]
    table_name: TableName
    options: Any


class Change(NamedTuple):
    """SQL expressions for an operation's name and its two rows."""

    operation: str
    old: str
    new: str


IN_TRIGGER = Change("TG_OP", "OLD", "NEW")
_PARAMETERS = Change("$1", "($2)", "($3)")


class Mapping:
    """One source, fitted to its table as that is now."""

    Options: ClassVar[type[Any]]
    kind: ClassVar[str]

    operations: Iterable[Operation] = ("insert",)
    deletes_rows = False
    shown: Iterable[str] = ()
    """If any, the only columns whose values may reach `refused`."""

    def __init__(self, capture: Capture, table: Table, schema: str) -> None:
        self.name, self.options = capture.name, capture.options
        self.table, self.schema = table, schema
        self.columns: list[str] = []
        """Those that it reads."""

    def send(self, change: Change, *, backfill: bool = False) -> str:
        """A call that enqueues the row, or raises."""
        raise NotImplementedError

    def topic_and_key(self, change: Change) -> str:
        raise NotImplementedError

    def send_truncation(self) -> str | None:
        """A call for a TRUNCATE trigger, if it needs one."""
        return None

    def send_or_refuse(self, change: Change, *, backfill: bool = False) -> str:
        statements = self.send(_PARAMETERS, backfill=backfill), self.topic_and_key(_PARAMETERS)
        texts = map(literal, [self.name, *(f"SELECT {text}" for text in statements)])
        return self._call("send_or_refuse", *texts, array(self.shown), *change)

    def _call(self, function: str, *arguments: object) -> str:
        return f"{quoted(self.schema)}.{function}({', '.join(map(str, arguments))})"


class OutboxRows(Mapping):
    """`table:`. The defaults are Debezium's columns."""

    Options = TableOptions
    kind = "table"

    def __init__(self, capture: Capture, table: Table, schema: str) -> None:
        super().__init__(capture, table, schema)
        options: TableOptions = self.options
        self.deletes_rows = not options.keep
        self._payload = table.column(options.payload_column, "payload_column")
        self.columns.append(self._payload.name)
        self._id = self._fit([("", options.id_column)], "id_column")
        self._topic = self._fit(_parts(options.topic), "topic")
        self._key = self._fit(_parts(options.key), "key")
        # Up to the first column only: with "{entity}.{action}", an entity's actions must stay in order.
        by_topic = self._topic[: next((n for n, (_, name) in enumerate(self._topic, 1) if name), 0)]
        given = options.key_scope
        self._scope = by_topic if given is None else self._fit(_parts(given), "key_scope")
        self._headers = {
            name: self._fit(_parts(value), f"headers.{name}") for name, value in options.headers.items()
        }
        self.order = self._order()
        if self.deletes_rows and table.referenced_by:
            raise RelayError(
                f"sources.{self.name} deletes the rows of {table.sql}, and {table.referenced_by} has a "
                "foreign key to them. Set keep = true."
            )

    def send(self, change: Change, *, backfill: bool = False) -> str:
        row = change.new
        values = ", ".join(_filled(parts, row) for parts in self._headers.values())
        headers = f"jsonb_strip_nulls(jsonb_object({array(self._headers)}, ARRAY[{values}]))"
        return self._call(
            "send_row",
            literal(self.name),
            *(_filled(parts, row) for parts in (self._id, self._topic, self._key, self._scope)),
            headers if self._headers else "NULL",
            self._body(f"{row}.{quoted(self._payload.name)}"),
        )

    def topic_and_key(self, change: Change) -> str:
        return f"{_filled(self._topic, change.new)}, {_filled(self._key, change.new)}"

    def _body(self, value: str) -> str:
        """The last three arguments of `send_row`."""
        form = self._payload.payload_form
        if form == "bytes":
            return f"NULL, {value}, false"
        if self.options.payload_as_string:
            text = f"convert_from(lo_get({value}), 'UTF8')" if form == "large object" else f"{value}::text"
            return f"to_json({text}), NULL, false"
        if form == "json":
            return f"{value}::json, NULL, false"
        if form == "large object":
            return f"NULL, lo_get({value}), true"
        return f"NULL, convert_to({value}::text, 'UTF8'), true"

    def _fit(self, parts: Parts, setting: str) -> Parts:
        fitted = [(text, name and self.table.column(name, setting).name) for text, name in parts]
        self.columns += [name for _, name in fitted if name]
        return fitted

    def _order(self) -> str:
        """Of the rows that no trigger has seen."""
        table = self.table
        named = [table.column(name, "order_by") for name in self.options.order_by]
        numbered = [column for column in table.columns.values() if column.is_numbered]
        order = [f"t.{quoted(column.name)}" for column in named or numbered[:1]]
        # A row's place is no guide between transactions: new rows fill the space of deleted ones.
        age, command = "age(t.xmin) DESC", "t.cmin::text::bigint"
        if table.has_commit_times and not order:
            return f"pg_xact_commit_timestamp(t.xmin) NULLS FIRST, {command}, {age}, t.ctid"
        return ", ".join([*order, age, command, "t.ctid"])


class Changes(Mapping):
    """`changes:`"""

    Options = ChangesOptions
    kind = "changes"

    def __init__(self, capture: Capture, table: Table, schema: str) -> None:
        super().__init__(capture, table, schema)
        if not table.primary_key:
            raise RelayError(
                f"sources.{self.name}: {table.sql} needs a primary key that is not DEFERRABLE, "
                "to key its changes by."
            )
        self._prefix = str(capture.table_name)
        self.operations = sorted(set(self.options.operations))
        self._chosen = [*dict.fromkeys(table.column(name, "columns").name for name in self.options.columns)]
        self.columns = [*table.primary_key, *self._chosen]
        self.shown = self.columns if self._chosen else ()

    def send(self, change: Change, *, backfill: bool = False) -> str:
        return self._call(
            "send_change",
            literal(self._prefix),
            change.operation,
            *(self._key(row) for row in change[1:]),
            *(self._state(row) for row in change[1:]),
            """'{"backfill": "true"}'""" if backfill else "NULL",
            bool(self._chosen),
            {"insert", "delete"} <= set(self.operations),
        )

    def topic_and_key(self, change: Change) -> str:
        topic = f"{literal(self._prefix + '.')} || lower({change.operation})"
        return f"{topic}, coalesce({self._key(change.new)}, {self._key(change.old)})"

    def send_truncation(self) -> str | None:
        if "delete" not in self.operations:
            return None
        deleted = Change("'DELETE'", "(whole)", "(nothing)")
        texts = self.name, self._prefix, self.send(deleted), self.send_or_refuse(deleted)
        return self._call("send_truncation", *map(literal, texts), "TG_RELID", "TG_NAME")

    def _key(self, row: str) -> str:
        first, *others = values = [f"{row}.{quoted(name)}" for name in self.table.primary_key]
        if not others:
            return f"{first}::text"
        return f"CASE WHEN {first} IS NOT NULL THEN json_build_array({', '.join(values)})::text END"

    def _state(self, row: str) -> str:
        if not self._chosen:
            return f"to_json({row})"
        values = ", ".join(f"{row}.{quoted(name)} AS {quoted(name)}" for name in self._chosen)
        return f"(SELECT to_json(chosen.*) FROM (SELECT {values}) chosen)"


KINDS: dict[str, type[Mapping]] = {mapping.kind: mapping for mapping in (OutboxRows, Changes)}


def literal(text: str) -> str:
    return sql.Literal(text).as_string()


def array(texts: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(map(literal, texts))}]::text[]"


def _filled(parts: Parts, row: str) -> str:
    """NULL where one of its columns is."""
    terms = []
    for text, column in parts:
        terms += [f"{literal(text)}::text"] if text else []
        terms += [f"{row}.{quoted(column)}::text"] if column else []
    return " || ".join(terms) or "NULL::text"


def _parts(template: str) -> Parts:
    try:
        parts = list(Formatter().parse(template))
        if "\0" not in template and not any(name == "" or spec or how for _, name, spec, how in parts):
            return [(text, column) for text, column, _, _ in parts]
    except ValueError:
        pass
    raise ValueError(f"{template!r} may hold only text and the names of columns, each in braces")
