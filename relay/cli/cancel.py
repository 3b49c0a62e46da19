from pathlib import Path

import click
import orjson

from relay.admin import Admin
from relay.cli.common import config_option, database
from relay.jobs.results import outcomes
from relay.producer import cancel


@click.command("cancel")
@click.argument("given", metavar="ID")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
@config_option
def command(given: str, as_json: bool, config: Path | None) -> None:
    """Cancel a message that is delayed, waiting or running. Exits with 1 if it had already ended.

    Example: relay cancel 6f1c0f0e-8a54-4c0b-9d53-0c2f6f3f7a11
    """
    with database(config) as (conn, options):
        id = Admin(options.url, options.schema).messages.whole_id(given)
        cancelled = cancel(conn, id=id, schema=options.schema)
        states = {outcome.state for outcome in outcomes(conn, id, schema=options.schema)}
    if as_json:
        click.echo(orjson.dumps({"id": id, "cancelled": cancelled, "running": "running" in states}))
    elif "running" in states:
        click.echo(f"Message {id} is cancelled, and still running. It will not start again.")
    elif cancelled:
        click.echo(f"Message {id} is cancelled.")
    else:
        click.echo(f"Message {id} had already ended: {', '.join(sorted(states))}.", err=True)
    if not (cancelled or "running" in states):
        raise SystemExit(1)
