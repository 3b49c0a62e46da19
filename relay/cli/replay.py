from functools import partial

import click

from relay.admin import Admin, History
from relay.cli.operating import carry_out, complete_route, with_admin, with_consent


@click.command("replay")
@click.option("--route", required=True, metavar="NAME", shell_complete=complete_route, help="Who gets it.")
@click.option("--since", metavar="T", help="From a time, such as 2027-01-03T09:00Z, or a duration ago.")
@click.option("--until", metavar="T", help="Up to a time, or a duration ago. [default: now]")
@click.option("--topic", metavar="PATTERN", help="Only these topics, such as 'order.*'.")
@click.option("--key", help="Only this key's.")
@with_consent
@with_admin
def command(
    admin: Admin,
    route: str,
    since: str | None,
    until: str | None,
    topic: str | None,
    key: str | None,
    **manner: bool,
) -> None:
    """Send retained history to one route again, with the same ids and in order. Live traffic goes first.

    Example: relay replay --route search --since 2h --topic 'product.*'
    """
    if (since, until, topic, key) == (None, None, None, None):
        raise click.UsageError("Say what to replay: give --since, --until, --topic or --key.")
    history = History(route, since, until, topic, key)
    send = partial(admin.replay.send, history)
    carry_out(send, admin.replay.count(history), ("replay", "replayed"), "message", f" to {route}", **manner)
