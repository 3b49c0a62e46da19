"""Keeps the database's record of sources, and their triggers, in step with the settings."""

import psycopg

from pool import Settings
from relay.errors import RelayError
from relay.sources.capture import triggers
from relay.sources.settings import SourceList, build_sources
from relay.store.sql_files import statement


def set_up(conn: psycopg.Connection, schema: str, settings: Settings, routes: list[str]) -> list[str]:
    """For `relay migrate`. Returns a line for each thing that it did."""
    sources = build_sources(settings)
    has_file = any(file.name != ".env" for file in settings.files)
    app = triggers.Migrator(routes, settings.names("sources"), has_file)
    lines = list(triggers.install(conn, schema, sources.captures, app))
    names, kinds = [source.name for source in sources.brokers], [source.kind for source in sources.brokers]
    conn.execute(statement("record_brokers", schema), [names, kinds])
    return lines


def require_triggers(schema: str, sources: SourceList, conn: psycopg.Connection) -> None:
    for capture in sources.captures:
        triggers.fit_installed(conn, schema, capture)


def faults(conn: psycopg.Connection, schema: str, settings: Settings) -> list[tuple[str, str, str]]:
    """For `relay doctor`: the name, cause and fix of each source whose trigger would stop a start."""
    found = []
    for capture in build_sources(settings).captures:
        try:
            triggers.fit_installed(conn, schema, capture)
        except RelayError as error:
            cause, _, fix = str(error).rpartition(". ")
            found.append((capture.name, f"{cause}.", fix))
    return found
