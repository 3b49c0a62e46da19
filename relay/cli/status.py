import click

from relay.admin import Admin
from relay.admin.encoding import to_json
from relay.cli.layout import table
from relay.cli.operating import with_admin


@click.command("status")
@with_admin
def command(admin: Admin, as_json: bool) -> None:
    """Show each route's backlog and each worker.

    Example: relay status
    """
    status = admin.status()
    rows = [(name, r["pending"], r["in_flight"], r["dead"]) for name, r in status["routes"].items()]
    click.echo(to_json(status) if as_json else table(["route", "pending", "in flight", "dead"], rows))
