"""`table:`: an existing outbox table in the relay's database. The defaults are Debezium's columns."""

import asyncio
import logging
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, NamedTuple
from uuid import UUID

from psycopg.sql import Identifier, Literal

from pool import Duration
from relay.errors import RelayError
from relay.sources.rows import as_row, derived_id, shorten_key
from relay.sources.source import Incoming, Source, SourceOptions
from relay.store.database import Database
from relay.store.sql_files import statement

log = logging.getLogger("relay")

LISTED_AT_ONCE = 50_000
STORED_BYTES_AT_ONCE = 1_000_000
"""As the table stores them. Compressed rows grow when they are read."""
_ADDRESS = re.compile(r'(?i:table):(?://)?(?:"?([^".\0]+)"?\.)?"?([^"./\0]+)"?')
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")


@dataclass(frozen=True)
class TableOptions(SourceOptions):
    topic: str = "outbox.event.{aggregatetype}"
    key: str = "{aggregateid}"
    headers: dict[str, str] = field(default_factory=dict)
    id_column: str = "id"
    payload_column: str = "payload"
    order_by: tuple[str, ...] = ()
    payload_as_string: bool = False
    poll: Duration = 0.05


class _Listed(NamedTuple):
    part: int
    place: str
    version: str
    key: str | None
    size: int


class Table(Source):
    Options = TableOptions
    one_reader = True

    def __init__(self, name: str, address: str, options: TableOptions) -> None:
        super().__init__(name, address, options)
        if not (address.isprintable() and (match := _ADDRESS.fullmatch(address))):
            raise ValueError('from must look like "table:outbox" or "table:public.outbox"')
        self._quoted = Identifier(*filter(None, match.groups())).as_string()
        if options.key and not any(column for _, column in _parts(options.key)):
            raise ValueError(f'key must name a column in braces, as in "{{{options.key}}}", or be ""')
        for template in (options.topic, *options.headers.values()):
            _parts(template)
        if not 0.001 <= options.poll <= 2:
            raise ValueError("poll must be 1ms to 2s")
        self._listed: deque[_Listed] = deque()
        self._held_keys: set[str | None] = set()
        self._progressed = False

    async def is_empty(self, database: Database) -> bool:
        """A table that is missing does not count as empty."""
        return (await database.one("table_has_rows", self._quoted))[0] is False

    async def check(self, database: Database) -> None:
        if not await self._describe(database):
            text = (
                "Source %s has no sequence to order rows by, so it goes by their transactions' ids. "
                "For exact order: ALTER TABLE %s ADD position bigint GENERATED ALWAYS AS IDENTITY"
            )
            log.warning(text, self.name, self._names["table"], extra={"event": "source.unordered"})

    async def open(self, database: Database) -> None:
        await self._describe(database)
        self._database, self._progressed = database, True
        self._listed.clear()

    async def fetch(self, most: int) -> list[Incoming]:
        if not self._listed:
            if not self._progressed:
                await asyncio.sleep(self.options.poll)
            self._progressed, self._held_keys = False, set()
            self._listed += map(_Listed._make, await self._run("list_rows", LISTED_AT_ONCE))
        batch: list[_Listed] = []
        size = 0
        while self._listed and len(batch) < most and size < STORED_BYTES_AT_ONCE:
            if (row := self._listed.popleft()).key not in self._held_keys:
                batch.append(row)
                size += row.size
        found = {n: rest for n, *rest in await self._run("read_rows", *_places(batch))} if batch else {}
        messages = []
        for n, row in enumerate(batch, 1):
            if n not in found:
                self._hold(row)
            elif row.key not in self._held_keys:
                messages.append(self._incoming(row, *found[n]))
        return messages

    def row(self, message: Incoming) -> dict[str, Any]:
        return shorten_key(as_row(message, message.id or derived_id(self.name, message.upstream_id)))

    async def store(self, database: Database, messages: Sequence[Incoming], rows: bytes) -> list[str]:
        """Deleting a row is its acknowledgement, and here that can share the commit."""
        batch: list[_Listed] = [message.receipt for message in messages]
        first_of: dict[str, int] = {}
        lanes = [n if row.key is None else first_of.setdefault(row.key, n) for n, row in enumerate(batch)]
        # An earlier part of the same fetch may have met a locked row. No row has version 0.
        asked = [row._replace(version="0") if row.key in self._held_keys else row for row in batch]
        [(reasons, moved)] = await self._run("move_rows", self.name, rows, *_places(asked), lanes)
        for n in set(range(1, len(batch) + 1)).difference(moved):
            self._hold(batch[n - 1])
        self._progressed |= bool(moved)
        return list(reasons)

    def _hold(self, row: _Listed) -> None:
        if row.key is not None:
            self._held_keys.add(row.key)

    def _incoming(
        self, row: _Listed, id: str | None, topic: str, body: bytes | None, values: Any
    ) -> Incoming:
        headers = zip(self.options.headers, values, strict=True)
        return Incoming(
            topic=topic,
            body=b"null" if body is None else body,
            key=row.key,
            headers={name: value for name, value in headers if value is not None},
            upstream_id=id,
            id=UUID(id) if id and _UUID.fullmatch(id) else None,
            binary=self._binary and body is not None,
            receipt=row,
        )

    async def _run(self, name: str, *arguments: object) -> list[tuple[Any, ...]]:
        template = statement(name, self._database.schema)
        sql = re.sub(r"\{(\w+)\}", lambda found: self._names.get(found[1], found[0]), template)
        return await self._database.execute(sql, *arguments)

    async def _describe(self, database: Database) -> bool:
        """Works out what to fill into the statements. Returns whether the rows' order is known."""
        options, path = self.options, f"sources.{self.name}"
        if not (described := await database.all("describe_table", self._quoted)):
            raise RelayError(f"{path}: the relay's database has no table {self._quoted}. Check `from`.")
        [(table, is_relays_own, may_drain, knows_commit_times)] = described
        if is_relays_own:
            raise RelayError(f"{path}: {table} is in the relay's own schema. Name a table of the app's.")
        if not may_drain:
            raise RelayError(
                f"{path} needs rights. Run: GRANT SELECT, UPDATE, DELETE ON {table} TO this role"
            )
        columns = _Columns(path, table, await database.all("describe_columns", table))

        payload = columns.named(options.payload_column, "payload_column")
        self._binary = payload in columns.binary
        text = f"to_json({payload}::text)::text" if options.payload_as_string else f"{payload}::text"
        order = [columns.named(name, "order_by") for name in options.order_by] or columns.numbered[:1]
        if knows_commit_times and not order:
            order = ["pg_xact_commit_timestamp(t.xmin) NULLS FIRST"]
        headers = [columns.filled(value, f"headers.{name}") for name, value in options.headers.items()]
        # A row's place is no guide between transactions: new rows fill the space of those that were drained.
        ties = ["t.cmin::text::bigint", "t.ctid"]
        ties.insert(1 if knows_commit_times and not options.order_by else 0, "age(t.xmin) DESC")
        self._names = {
            "table": table,
            "id": f"{columns.named(options.id_column, 'id_column')}::text",
            "topic": columns.filled(options.topic, "topic"),
            "key": columns.filled(options.key, "key"),
            "payload": payload,
            "body": payload if self._binary else f"convert_to({text}, 'UTF8')",
            "headers": f"ARRAY[{', '.join(headers)}]::text[]",
            "order": ", ".join(order + ties),
        }
        return bool(order)


class _Columns:
    """Turns settings into SQL over the row `t`."""

    def __init__(self, path: str, table: str, described: list[tuple[Any, ...]]) -> None:
        self._path, self._table = path, table
        self._sql = {name: f"t.{Identifier(name).as_string()}" for name, _, _ in described}
        self.binary = [self._sql[name] for name, is_binary, _ in described if is_binary]
        self.numbered = [self._sql[name] for name, _, is_numbered in described if is_numbered]

    def named(self, name: str, setting: str) -> str:
        if sql := self._sql.get(name) or self._sql.get(name.lower()):
            return sql
        raise RelayError(
            f"{self._path}.{setting} needs the column {name}, and {self._table} has only "
            f"{', '.join(self._sql)}. Set {setting} to fit the table."
        )

    def filled(self, template: str, setting: str) -> str:
        """NULL where one of its columns is."""
        terms = []
        for literal, column in _parts(template):
            terms += [f"{Literal(literal).as_string()}::text"] if literal else []
            terms += [f"{self.named(column, setting)}::text"] if column else []
        return " || ".join(terms) or "NULL::text"


def _parts(template: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(Formatter().parse(template))
        if "\0" not in template and not any(name == "" or spec or how for _, name, spec, how in parts):
            return [(literal, column) for literal, column, _, _ in parts]
    except ValueError:
        pass
    raise ValueError(f"{template!r} may hold only text and the names of columns, each in braces")


def _places(rows: Sequence[_Listed]) -> tuple[list[int], list[str], list[str]]:
    return [row.part for row in rows], [row.place for row in rows], [row.version for row in rows]
