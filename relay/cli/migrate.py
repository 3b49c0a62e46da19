from pathlib import Path

import click

from relay.cli.common import app_argument, checked, config_option, load_app
from relay.routing.routes import deploy
from relay.store import schema
from relay.store.connection import connect


@click.command("migrate")
@app_argument
@config_option
@click.option("--sql", is_flag=True, help="Print the SQL, to be run in one transaction, and change nothing.")
@click.option(
    "--from", "start", type=int, metavar="VERSION", help="With --sql: the version there. [default: 0]"
)
@click.option(
    "--to", "end", type=int, metavar="VERSION", help="With --sql: the version wanted. [default: latest]"
)
def command(target: str | None, config: Path | None, sql: bool, start: int | None, end: int | None) -> None:
    """Create or upgrade the schema, and register the routes. Safe to repeat, and from several hosts at once.

    Example: relay migrate shop.outbox:app
    """
    if not sql and (start, end) != (None, None):
        raise click.UsageError("--from and --to go with --sql.")
    app = checked(load_app(target, config))
    name = app.relay_options.schema
    if sql:
        click.echo(schema.script(name, start or 0, end), nl=False)
        return
    with connect(app.relay_options.url) as conn:
        (before, changed), latest = schema.migrate_and_repair(conn, name), schema.latest_version()
        notes = deploy(conn, name, app.routing)
    state = f"is now at version {latest}" if changed else f"is up to date, at version {before}"
    if changed and before == latest:
        state = f"is at version {latest}, and its functions are now this release's"
    routes = f" Routes: {', '.join(route.name for route in app.routes)}." if app.routes else ""
    click.echo(f"Schema {name} {state}.{routes}")
    for note in notes:
        click.echo(note)
