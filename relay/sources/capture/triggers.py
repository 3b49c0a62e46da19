"""Installs, checks and removes the triggers of captured tables."""

import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from typing import NamedTuple, TypeVar

import psycopg
from psycopg import errors

from relay.errors import RelayError
from relay.sources.capture.backfill import send_refused, send_table, transaction
from relay.sources.capture.mapping import IN_TRIGGER, TEXT_SETTINGS, Capture, Mapping, OutboxRows, literal
from relay.sources.capture.tables import Table, quoted
from relay.store.sql_files import statement

T = TypeVar("T")

LOCK_TRIES = 12
FEW_ROWS = 2000
"""Old rows are moved without locking producers out, until about this many are left."""


class Installed(NamedTuple):
    name: str
    table_name: str
    function: str
    digest: str
    may_leave_sent_rows: bool
    table_oid: int | None
    fires: bool
    fault: str | None
    app_routes: list[str]


class Migrator(NamedTuple):
    """The app that migrates. Others may share the schema, and a change that no trigger saw is lost."""

    routes: list[str]
    sources: list[str]
    """Disabled ones too."""
    has_settings_file: bool

    def owns(self, old: Installed) -> bool:
        if old.name in self.sources:
            return True
        if self.routes or old.app_routes:
            return not set(self.routes).isdisjoint(old.app_routes)
        return self.has_settings_file


def fit(conn: psycopg.Connection, schema: str, capture: Capture) -> Mapping:
    return capture.mapping(capture, Table.find(conn, schema, capture.name, capture.table_name), schema)


def fit_installed(conn: psycopg.Connection, schema: str, capture: Capture) -> Mapping:
    """Raises RelayError unless the source's trigger is the one that its settings ask for."""
    mapping = fit(conn, schema, capture)
    if fault := _fault(mapping, installed(conn, schema).get(capture.name)):
        fix = "Run: relay migrate"
        if mapping.deletes_rows and mapping.table.hides_rows:
            fix = "Run relay migrate as a role that the table's row-level security does not limit."
        raise RelayError(f"The trigger of source {capture.name} on {mapping.table.sql} {fault}. {fix}")
    return mapping


def installed(conn: psycopg.Connection, schema: str) -> dict[str, Installed]:
    return {row[0]: Installed(*row) for row in conn.execute(statement("installed_captures", schema))}


def install(
    conn: psycopg.Connection, schema: str, captures: Sequence[Capture], app: Migrator
) -> Iterator[str]:
    """Makes the app's triggers those of these sources. Yields a line for each thing that it did."""
    mappings = [fit(conn, schema, capture) for capture in captures]
    wanted = {mapping.name for mapping in mappings}
    others = [old for old in installed(conn, schema).values() if old.name not in wanted]
    unwanted = {old.name for old in others if app.owns(old)}
    for mapping in mappings:
        attempt = partial(_patiently, conn, schema, mapping.table.sql)
        moved = 0
        for _ in range(3):
            moved += (rows := attempt(partial(_move_old_rows, conn, mapping)))
            if rows < FEW_ROWS:
                break
        yield from attempt(partial(_install, conn, mapping, unwanted, moved))
        conn.execute(statement("refresh_capture", schema), [mapping.name, app.routes, mapping.table.oid])
    for old in installed(conn, schema).values():
        if old.name in unwanted:
            yield _patiently(conn, schema, old.table_name, partial(_remove, conn, schema, old))
        elif old.name not in wanted:
            yield (
                f"Source {old.name} is not in these settings. It may be another app's, so its trigger on "
                f"{old.table_name} stays. To remove it, migrate with the source and enabled = false."
            )


def _fault(mapping: Mapping, found: Installed | None) -> str | None:
    if found is None or found.table_oid != mapping.table.oid:
        return "is missing"
    if not found.fault and found.digest != _digest(_body(mapping)):
        return "is out of date: the settings or the release have changed"
    return found.fault


def _install(conn: psycopg.Connection, mapping: Mapping, unwanted: set[str], moved: int) -> list[str]:
    schema, table, name = mapping.schema, mapping.table, mapping.name
    before = installed(conn, schema)
    if not _fault(mapping, before.get(name)):
        _capture_truncate(conn, mapping, before[name].function)  # for new partitions
        return []
    _require_rights(mapping)
    on_table = [old for old in before.values() if old.table_oid == table.oid]
    # In the same transaction, so that a source that is renamed misses no row and sends none twice.
    lines = [_remove(conn, schema, old) for old in on_table if old.name in unwanted]
    if old := before.get(name):
        # This locks writers out, so nothing more is refused, and no new row overtakes those that were.
        conn.execute(statement("drop_capture", schema, function=quoted(old.function)))
        moved += send_refused(conn, mapping)
    _create(conn, mapping)

    line = f"Source {name} captures {table.sql}."
    if isinstance(mapping, OutboxRows) and _has_only_unsent_rows(mapping, before):
        moved += send_table(conn, mapping)
    elif not any(old.fires and (old.name == name or old.name in unwanted) for old in on_table):
        line += f" To send the rows that it already has, run: relay sources backfill {name}"
    if moved:
        line += f" Moved {moved:,} row{'s' * (moved != 1)} to the outbox."
    return [*lines, line]


def _create(conn: psycopg.Connection, mapping: Mapping) -> None:
    schema, table, name, body = mapping.schema, mapping.table, mapping.name, _body(mapping)
    slug = re.sub(r"[^a-z0-9]", "_", name.lower())[:30]
    function = f"capture_{slug}_{_digest(f'{schema} {name}')[:8]}"
    _drop(conn, schema, name, function)
    names = {
        "function": quoted(function),
        "trigger": quoted(f"relay_{function}"),
        "settings": " ".join(f"SET {setting}" for setting in TEXT_SETTINGS),
        "events": " OR ".join(mapping.operations),
        "body": literal(body),
    }
    conn.execute(statement("create_capture", schema, table=table.sql, owner=table.owner, **names))
    _capture_truncate(conn, mapping, function)
    facts = [name, mapping.kind, table.sql, function, _digest(body), mapping.columns, table.oid]
    conn.execute(statement("record_capture", schema), [*facts, mapping.deletes_rows])


def _capture_truncate(conn: psycopg.Connection, mapping: Mapping, function: str) -> None:
    if mapping.send_truncation():
        schema, trigger = mapping.schema, f"relay_{function}"
        names = {"function": quoted(function), "trigger": quoted(f"{trigger}_truncate")}
        for (table,) in conn.execute(statement("tables_open_to_truncate", schema), [trigger]).fetchall():
            conn.execute(statement("capture_truncate", schema, table=table, **names))


def _move_old_rows(conn: psycopg.Connection, mapping: Mapping) -> int:
    moved = send_refused(conn, mapping)
    if isinstance(mapping, OutboxRows) and _has_only_unsent_rows(mapping, installed(conn, mapping.schema)):
        _require_rights(mapping)
        moved += send_table(conn, mapping)
    return moved


def _has_only_unsent_rows(mapping: OutboxRows, found: dict[str, Installed]) -> bool:
    table = mapping.table
    return mapping.deletes_rows and not any(
        old.may_leave_sent_rows and (old.table_oid == table.oid if old.fires else old.table_name == table.sql)
        for old in found.values()
    )


def _require_rights(mapping: Mapping) -> None:
    mapping.table.require("TRIGGER", *(["SELECT", "UPDATE", "DELETE"] if mapping.deletes_rows else []))


def _remove(conn: psycopg.Connection, schema: str, old: Installed) -> str:
    _drop(conn, schema, old.name, old.function)
    return f"Source {old.name} is no longer in the settings, so its trigger on {old.table_name} is removed."


def _drop(conn: psycopg.Connection, schema: str, source: str, function: str) -> None:
    conn.execute(statement("drop_capture", schema, function=quoted(function)))
    conn.execute(statement("forget_source", schema), [source])


def _body(mapping: Mapping) -> str:
    schema, delete, delete_or_warn = mapping.schema, "", ""
    if mapping.deletes_rows:
        delete = statement("capture_delete", schema, table=mapping.table.sql)
        delete_or_warn = statement("capture_delete_or_warn", schema, delete=delete)
    if truncation := mapping.send_truncation():
        truncation = f"\n    {statement('capture_truncation', schema, send=truncation)}"
    return statement(
        "capture_body",
        schema,
        note=f"Written by relay migrate, to capture each {', '.join(mapping.operations)}.",
        truncation=truncation or "",
        send=mapping.send(IN_TRIGGER),
        send_or_refuse=mapping.send_or_refuse(IN_TRIGGER),
        delete=delete and f"\n        {delete}",
        delete_or_warn=delete and f"\n        {delete_or_warn}",
    )


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def _patiently(conn: psycopg.Connection, schema: str, table: str, work: Callable[[], T]) -> T:
    """In a transaction of its own, and in one migration at a time."""
    for _ in range(LOCK_TRIES):
        try:
            with conn.transaction():
                conn.execute(statement("lock_migrations", schema), [schema])
                with transaction(conn):
                    return work()
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            time.sleep(random.uniform(0.2, 0.6))
    raise RelayError(
        f"Another session holds a lock on {table} or one of its rows, so its trigger was not changed. "
        "Run relay migrate again when that has ended."
    )
