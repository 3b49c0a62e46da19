"""System checks."""

from importlib.util import find_spec

from django.core import checks
from django.db import connections


def check_driver(**_: object) -> list[checks.CheckMessage]:
    """Django prefers psycopg 3 wherever it is installed, and this package installs it."""
    if not find_spec("psycopg2") or all(
        connection.vendor != "postgresql" for connection in connections.all()
    ):
        return []
    return [
        checks.Warning(
            "psycopg2 is installed, but Django now uses psycopg 3, which outbox-relay brought with it.",
            hint="Look for code that imports psycopg2: its exceptions are no longer raised, its adapters and "
            "extras do not work on Django's connections, and raw SQL needs `= ANY(%s)` in place of `IN %s`. "
            "Then uninstall psycopg2, or add relay.W001 to SILENCED_SYSTEM_CHECKS.",
            id="relay.W001",
        )
    ]
