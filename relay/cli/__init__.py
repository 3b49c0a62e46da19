"""The `relay` command. Each subcommand is a module here, imported only when it is used."""

from importlib import import_module
from typing import Any

import click

# The module of each has a click command named `command`.
COMMANDS = {
    "demo": "See the whole system work, on an embedded PostgreSQL.",
    "new": "Write a working project.",
    "migrate": "Create or upgrade the schema, and register the routes.",
    "run": "Relay messages until stopped.",
    "send": "Enqueue one message, or a file of them.",
    "status": "Show each route's backlog and each worker.",
    "dead": "List, show, retry or discard dead letters.",
    "routes": "List, pause, resume, rename, purge or remove routes.",
    "doctor": "Name what is wrong, and how to mend it.",
    "show": "Tell one message's story on every route.",
    "tail": "Follow live traffic.",
    "cancel": "Cancel a message that is delayed, waiting or running.",
    "schedules": "List, add, pause, resume, fire or remove schedules.",
    "sources": "List sources, backfill a table, or retry refused messages.",
    "replay": "Send retained history again.",
    "erase": "Delete a key's payloads everywhere.",
    "endpoints": "Manage customers' webhook endpoints.",
    "dashboard": "Serve the dashboard.",
    "config": "Show each setting and where it came from.",
    "service": "Print a systemd unit, or manage the Windows service.",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"relay.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(COMMANDS.items())

    def invoke(self, ctx: click.Context) -> Any:
        from pool import StartError, printable, redact
        from relay.errors import InvalidMessage, RelayError

        try:
            return super().invoke(ctx)
        except (StartError, RelayError, InvalidMessage) as error:
            raise click.ClickException(printable(redact(str(error)))) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="outbox-relay")
def main() -> None:
    """Relay a PostgreSQL outbox to handlers, webhooks and brokers.

    Example: relay migrate && relay run
    """
