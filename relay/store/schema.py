"""Creates, upgrades and checks the schema.

A migration changes tables. The functions are installed whole after the last one, and again whenever
the database's record of them shows that they are not this release's. See `docs/upgrading.md`.
"""

import re
from collections.abc import Sequence
from typing import Any

import orjson
import psycopg
from psycopg import errors
from psycopg.sql import Literal

from relay.errors import RelayError
from relay.store.connection import connect
from relay.store.functions import release_digest, signature_digests
from relay.store.sql_files import fill, functions, migrations, released_functions, statement

LOCK_TRIES = 12
# Hosts wait for the locks of these transactions, which a client that is cut off would hold for hours.
IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '5s'"


def latest_version() -> int:
    return len(migrations())


def script(schema: str = "relay", start: int = 0, end: int | None = None) -> str:
    """The SQL that takes the schema from version `start` to `end`, to be run in one transaction.

    From the latest version to itself, it installs the functions again.
    """
    steps = migrations()
    end = len(steps) if end is None else end
    if not 0 <= start <= end <= len(steps):
        raise RelayError(f"Cannot go from version {start} to {end}: versions rise from 0 to {len(steps)}.")
    if start == end < len(steps):
        return ""
    parts = [_lock_tables(schema, steps[:start]) if start else statement("prepare_schema", schema)]
    for version in range(start + 1, end + 1):
        parts += [fill(steps[version - 1], schema), statement("record_version", schema, version=version)]
    parts += _install_functions(schema) if end == len(steps) else [fill(released_functions(end), schema)]
    return "".join(f"{part.strip()}\n\n" for part in parts)


def _lock_tables(schema: str, applied: Sequence[str]) -> str:
    tables = re.findall(r"CREATE TABLE \{schema\}\.(\w+)", "".join(applied))  # the outbox is first
    return statement("lock_tables", schema, tables=Literal(tables).as_string(), tries=LOCK_TRIES)


def _install_functions(schema: str) -> list[str]:
    signatures = Literal(orjson.dumps(signature_digests()).decode()).as_string()
    return [
        statement("drop_outdated_functions", schema, signatures=signatures),
        *(fill(text, schema) for text in functions()),
        statement("record_functions", schema, signatures=signatures, release=release_digest()),
    ]


def installed_version(conn: psycopg.Connection, schema: str) -> int:
    """0 where there is no schema. Refuses one that this release cannot run on."""
    if conn.execute(statement("has_schema", schema), [schema]).fetchall() == [(False,)]:
        return 0
    [(version, oldest_reader)] = conn.execute(statement("schema_version", schema)).fetchall()
    if oldest_reader > latest_version():
        raise RelayError(
            f"Schema {schema} is at version {version}, too new for this release, which knows version "
            f"{latest_version()}. Upgrade outbox-relay."
        )
    return int(version)


def _stale_functions(conn: psycopg.Connection, schema: str) -> list[Any]:
    return conn.execute(statement("stale_functions", schema), [release_digest()]).fetchall()


def require_current(conn: psycopg.Connection, schema: str) -> None:
    """A later version that admits this release also vouches for the functions that it calls."""
    version = installed_version(conn, schema)
    if version == 0:
        raise RelayError(f"Database {conn.info.dbname} has no schema {schema} yet. Run: relay migrate")
    if version < latest_version():
        raise RelayError(
            f"Schema {schema} is at version {version} and this release needs {latest_version()}. "
            "Run: relay migrate"
        )
    if version == latest_version() and (stale := [name for (name,) in _stale_functions(conn, schema)]):
        which = "functions" if len(stale) > 5 else f"functions ({', '.join(stale)})"
        raise RelayError(
            f"Schema {schema} has {which} that are missing, changed or another release's. Run: relay migrate"
        )


def migrate(conn: psycopg.Connection, schema: str = "relay") -> int:
    """Brings the schema up to date and returns the version that it had. Safe from many hosts at once."""
    return migrate_and_repair(conn, schema)[0]


def migrate_and_repair(conn: psycopg.Connection, schema: str) -> tuple[int, bool]:
    """The version that the schema had, and whether anything had to change."""
    if conn.info.server_version < 140000:
        raise RelayError("outbox-relay needs PostgreSQL 14 or later. Upgrade the server.")
    try:
        with conn.transaction():
            conn.execute(IDLE_TIMEOUT)
            conn.execute(statement("lock_migrations", schema), [schema])
            version, latest = installed_version(conn, schema), latest_version()
            behind = version < latest or (version == latest and bool(_stale_functions(conn, schema)))
            if behind:
                conn.execute(script(schema, version))
            return version, behind
    except errors.LockNotAvailable:
        raise RelayError(
            "Another session, perhaps a backup, holds a lock on the relay's tables. Nothing was changed. "
            "Run relay migrate again when it has ended."
        ) from None
    except errors.DependentObjectsStillExist as error:
        raise RelayError(
            f"This release changes functions that your own objects use: {error.diag.message_detail}. "
            "Nothing was changed. Drop those, run relay migrate, and create them again."
        ) from None


def register(conn: psycopg.Connection, schema: str, definitions: bytes) -> None:
    """From now on these routes are owed the messages that match them."""
    with conn.transaction():
        conn.execute(IDLE_TIMEOUT)
        conn.execute(statement("register", schema), [definitions.decode()])


def migrate_sync(url: str, schema: str = "relay") -> int:
    with connect(url) as conn:
        return migrate(conn, schema)
