"""Makes `manage.py migrate` do all that `relay migrate` does. A web process loads none of that code."""

import os
from typing import Any

from django.conf import settings
from django.core.management.base import CommandError
from django.db import connections, router

from relay.django.database import database_url, is_testing, outbox_alias
from relay.errors import RelayError
from relay.producer.statements import default_schema
from relay.shadowing import refuse_another_pool

WORKER_APP = "relay.django.worker:app"


def after_migrate(using: str, verbosity: int = 1, **signal: Any) -> None:
    """Repairs the functions and registers the routes, so that a new handler is owed what is sent from now."""
    is_migrate = "plan" in signal  # `flush` sends the signal too
    if not is_migrate or is_testing() or connections[using].vendor != "postgresql":
        return
    if not router.allow_migrate(using, "relay"):  # as in a tenant's own schema
        return
    refuse_another_pool()
    from pool import StartError

    try:
        lines = _deploy(using)
    except (RelayError, StartError) as error:
        raise CommandError(
            f"The migrations ran, but the relay's routes were not registered. {error}\n"
            "To leave that to `manage.py relay migrate`, set RELAY_MIGRATE_ROUTES = False."
        ) from None
    if lines and verbosity >= 1 and (stdout := signal.get("stdout")):
        stdout.write("\n".join(lines) + "\n")


def _deploy(alias: str) -> list[str]:
    from relay.cli.common import checked, load_app
    from relay.routing.routes import deploy
    from relay.store import schema
    from relay.store.connection import connect

    name = default_schema()
    with connect(database_url(alias)) as conn:
        if not schema.installed_version(conn, name):  # only other apps were migrated
            return []
        schema.migrate(conn, name)
        if alias != outbox_alias() or not getattr(settings, "RELAY_MIGRATE_ROUTES", True):
            return []
        app = checked(load_app(os.environ.get("RELAY_APP") or WORKER_APP, None))
        notes = deploy(conn, name, app.routing)
    names = ", ".join(route.name for route in app.routes)
    return [f"Relay routes: {names}.", *notes] if names else notes
