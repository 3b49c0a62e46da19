"""What the commands share: finding the app, its settings and its database."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import click
import psycopg

import pool
from relay.app import App
from relay.options import RelayOptions
from relay.store import schema
from relay.store.connection import connect

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The settings file. [default: relay.toml]",
)
app_argument = click.argument("target", metavar="[MODULE:APP]", required=False)


def load_app(target: str | None, config: Path | None, overrides: Mapping[str, object] = {}) -> pool.Host:
    """The app that `target` names, or else the `app` setting. Without either, one that has no handlers."""
    plain = pool.load("relay.app:App")
    plain.configure(config=config, overrides=overrides)
    named = target or plain.settings.get("app")
    if not named:
        return plain
    app = pool.load(str(named))
    app.configure(config=config, overrides=overrides)
    return app


def checked(app: pool.Host) -> App:
    """For commands that run no handler, and so do not mind the settings of handlers that are not loaded."""
    if not isinstance(app, App):
        raise click.ClickException("That host has no outbox. Make it a relay.App().")
    app.skip_handlers = not app.handlers
    app.check()
    return app


def load_options(config: Path | None) -> RelayOptions:
    """The checked settings, without importing the user's app."""
    app = App()
    app.configure(config=config)
    app.skip_handlers = True
    app.prepare()
    app.settings.bind(pool.HostOptions)
    app.settings.bind(pool.LogOptions, "log")
    app.settings.allow_other_tables()  # the app's own
    app.settings.check_unknown(quiet=True)
    return app.relay_options


@contextmanager
def database(config: Path | None) -> Iterator[tuple[psycopg.Connection, RelayOptions]]:
    """An autocommit connection to a current schema. Its statements take $1, $2 and so on."""
    options = load_options(config)
    with connect(options.url) as conn:
        schema.require_current(conn, options.schema)
        yield conn, options
