from functools import partial

import click

from relay.admin import Admin
from relay.cli.operating import carry_out, with_admin, with_consent


@click.command("erase")
@click.option("--key", required=True, help="The key, exactly.")
@with_consent
@with_admin
def command(admin: Admin, key: str, **manner: bool) -> None:
    """Delete a key's messages, delivered or not, from the outbox, the history and the dead letters.

    Example: relay erase --key customer-42 --dry-run
    """
    erase = partial(admin.messages.erase, key)
    carry_out(
        erase, admin.messages.count_key(key), ("erase", "erased"), "message", f" with key {key}", **manner
    )
