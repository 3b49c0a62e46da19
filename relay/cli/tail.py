from contextlib import suppress
from itertools import islice

import click

from relay.admin import Admin
from relay.admin.encoding import embed_payload, to_json
from relay.admin.session import Row
from relay.cli import layout
from relay.cli.operating import complete_route, with_admin

PAYLOAD_SHOWN = 200


@click.command("tail")
@click.option("--route", metavar="NAME", shell_complete=complete_route, help="Only this route's.")
@click.option("--topic", metavar="PATTERN", help="Only these topics, such as 'order.*'.")
@click.option("--key", help="Only this key's.")
@click.option("--since", metavar="T", help="Start at a time, or a duration ago. [default: now]")
@click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", help="Exit after this many.")
@with_admin
def command(admin: Admin, as_json: bool, limit: int | None, **matching: str | None) -> None:
    """Follow messages as hosts take them in, one a line, until Ctrl-C.

    Example: relay tail --topic 'order.*' --since 5m
    """
    with suppress(KeyboardInterrupt):
        for message in islice(admin.messages.tail(**matching), limit):
            click.echo(to_json(embed_payload(message)) if as_json else _line(message))


def _line(message: Row) -> str:
    return "  ".join(
        [
            click.style(f"{message['taken_at']:%H:%M:%S} {message['id']}", dim=True),
            click.style(layout.text(message["topic"]), bold=True),
            layout.text(message["key"]),
            f"-> {layout.text(message['routes'] or 'unrouted')}",
            layout.text(layout.payload(message)[:PAYLOAD_SHOWN]),
        ]
    )
