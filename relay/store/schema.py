"""Creates, upgrades and checks the schema.

A migration changes tables. The functions are replaced whole after the last one, so a release that
changes a function also adds a migration, even an empty one.
"""

import random
import time

import psycopg
from psycopg import errors

from relay.errors import RelayError
from relay.store.connection import connect
from relay.store.sql_files import fill, functions, migrations, statement

# Waiting for a table lock makes producers queue behind us, so a step gives up quickly and tries again.
LOCK_TIMEOUT = "SET LOCAL lock_timeout = '250ms'"
LOCK_TRIES = 8
# Hosts wait for the locks of these transactions, which a client that is cut off would hold for hours.
IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '5s'"


def latest_version() -> int:
    return len(migrations())


def script(schema: str = "relay", start: int = 0, end: int | None = None) -> str:
    """The SQL that takes the schema from version `start` to `end`, to be run in one transaction."""
    steps = migrations()
    end = len(steps) if end is None else end
    if not 0 <= start <= end <= len(steps):
        raise RelayError(f"Cannot go from version {start} to {end}: versions rise from 0 to {len(steps)}.")
    parts = [statement("prepare_schema", schema)] if start == 0 < end else []
    for version in range(start + 1, end + 1):
        parts += [fill(steps[version - 1], schema), statement("record_version", schema, version=version)]
    if start < end == len(steps):
        parts += [fill(text, schema) for text in functions()]
    return "".join(f"{part.strip()}\n\n" for part in parts)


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


def require_current(conn: psycopg.Connection, schema: str) -> None:
    version = installed_version(conn, schema)
    if version == 0:
        raise RelayError(f"Database {conn.info.dbname} has no schema {schema} yet. Run: relay migrate")
    if version < latest_version():
        raise RelayError(
            f"Schema {schema} is at version {version} and this release needs {latest_version()}. "
            "Run: relay migrate"
        )


def migrate(conn: psycopg.Connection, schema: str = "relay") -> int:
    """Brings the schema up to date and returns the version that it had. Safe from many hosts at once."""
    if conn.info.server_version < 140000:
        raise RelayError("outbox-relay needs PostgreSQL 14 or later. Upgrade the server.")
    for _ in range(LOCK_TRIES):
        try:
            with conn.transaction():
                conn.execute(IDLE_TIMEOUT)
                conn.execute(statement("lock_migrations", schema), [schema])
                version = installed_version(conn, schema)
                if version < latest_version():
                    conn.execute(LOCK_TIMEOUT)
                    conn.execute(script(schema, version))
                return version
        except errors.LockNotAvailable:
            time.sleep(random.uniform(0.2, 0.6))
    raise RelayError(
        "Another session, perhaps a backup, holds a lock on the relay's tables. Nothing was changed. "
        "Run relay migrate again when it has ended."
    )


def register(conn: psycopg.Connection, schema: str, definitions: bytes) -> None:
    """From now on these routes are owed the messages that match them."""
    with conn.transaction():
        conn.execute(IDLE_TIMEOUT)
        conn.execute(statement("register", schema), [definitions.decode()])


def migrate_sync(url: str, schema: str = "relay") -> int:
    with connect(url) as conn:
        return migrate(conn, schema)
