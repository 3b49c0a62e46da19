"""Which of Django's databases holds the outbox, and how the relay reaches it."""

import os
from typing import Any
from urllib.parse import quote, urlencode

from django.conf import settings
from django.core import mail
from django.db import DEFAULT_DB_ALIAS, connections
from psycopg import RawCursor, pq

from relay.errors import RelayError
from relay.producer.statements import default_schema
from relay.shadowing import refuse_another_pool


def outbox_alias() -> str:
    return str(getattr(settings, "RELAY_DATABASE", DEFAULT_DB_ALIAS))


def is_testing() -> bool:
    """Whether Django's test runner, or pytest-django, has set up its environment."""
    return hasattr(mail, "outbox")


def database_url(alias: str | None = None) -> str:
    connection = connections[alias or outbox_alias()]
    if connection.vendor != "postgresql":
        raise RelayError(
            f"The outbox needs PostgreSQL, and the database {connection.alias!r} is {connection.vendor}. "
            "Name another in settings.RELAY_DATABASE."
        )
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    given = {name: str(value) for name, value in connection.get_connection_params().items() if name in known}
    user, password, name = (quote(given.pop(part, ""), safe="") for part in ("user", "password", "dbname"))
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        given["options"] = f"{given.get('options', '')} -c role={escaped}"
    return f"postgresql://{user}:{password}@/{name}?{urlencode(given, quote_via=quote)}"


def share_database_url() -> None:
    """Make Django's database the relay's, here and in the workers, unless the variable is already set."""
    if not os.environ.get("RELAY_DATABASE_URL"):
        os.environ["RELAY_DATABASE_URL"] = database_url()


def migrate_schema(apps: object, editor: Any) -> None:
    """What each of this app's migrations runs, on any alias. After `relay migrate` it finds nothing to do."""
    if editor.connection.vendor != "postgresql":
        return
    refuse_another_pool()
    from relay.store.schema import migrate

    editor.connection.ensure_connection()
    connection = editor.connection.connection
    factory, connection.cursor_factory = connection.cursor_factory, RawCursor
    try:
        migrate(connection, default_schema())
    finally:
        connection.cursor_factory = factory
