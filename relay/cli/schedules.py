from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from relay import schedules
from relay.admin.encoding import to_json
from relay.cli.common import config_option, database
from relay.cli.layout import table
from relay.cli.send import header_option, headers_from
from relay.errors import RelayError
from relay.payloads import RawJSON
from relay.store.sql_files import statement

name_argument = click.argument("name")


@click.group("schedules")
def command() -> None:
    """List, add, pause, resume, fire or remove schedules.

    Example: relay schedules pause nightly
    """


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
@config_option
def list_schedules(as_json: bool, config: Path | None) -> None:
    """List the schedules that hosts declare, and those that were added.

    Example: relay schedules list --json
    """
    with database(config) as (conn, options):
        cursor = conn.execute(statement("list_schedules", options.schema))
        names, rows = [column.name for column in cursor.description or ()], cursor.fetchall()
    records = [dict(zip(names, row, strict=True)) for row in rows]
    click.echo(to_json(records) if as_json else table([name.replace("_", " ") for name in names], rows))


@command.command()
@name_argument
@click.option("--cron", metavar="EXPRESSION", help='Such as "0 3 * * *".')
@click.option("--every", metavar="DURATION", help="In place of --cron.")
@click.option("--timezone", help="An IANA name. [default: UTC]")
@click.option("--topic", help="[default: schedule.NAME]")
@click.option("--payload", metavar="JSON")
@click.option("--key")
@header_option
@click.option("--priority", type=click.IntRange(-100, 100))
@click.option("--tenant")
@click.option("--expires-in", metavar="DURATION", help="Do not start a message after this long.")
@click.option("--overlap/--no-overlap", default=None, help="Whether to fire while the last is unfinished.")
@config_option
def add(
    name: str, payload: str | None, pairs: tuple[str, ...], config: Path | None, **definition: Any
) -> None:
    """Add a schedule, or change one that was added. Any running host fires it.

    Example: relay schedules add digest --cron "0 8 * * MON" --topic digest.due
    """
    definition |= {"payload": None if payload is None else RawJSON(payload), "headers": headers_from(pairs)}
    with database(config) as (conn, options):
        schedules.add(conn, name, schema=options.schema, **definition)
    click.echo(f"Schedule {name} is saved.")


def _acting(
    act: Callable[..., bool], help: str, done: str, missing: str = "There is no schedule {}."
) -> None:
    @command.command(act.__name__, help=f"{help}\n\nExample: relay schedules {act.__name__} nightly")
    @name_argument
    @config_option
    def run(name: str, config: Path | None) -> None:
        with database(config) as (conn, options):
            if not act(conn, name, schema=options.schema):
                raise RelayError(f"{missing.format(name)} See: relay schedules list")
        click.echo(f"Schedule {name} {done}.")


_acting(schedules.pause, "Let a schedule's times pass with no message.", "is paused")
_acting(schedules.resume, "Fire a paused schedule again, from its next time.", "is resumed")
_acting(schedules.fire, "Fire a schedule once, outside its times.", "will fire at a host's next look")
_acting(
    schedules.remove,
    "Remove a schedule that was added, or that no host declares any more.",
    "is removed",
    "There is no schedule {}, or a running host declares it.",
)
