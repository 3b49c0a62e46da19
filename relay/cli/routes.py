from functools import partial

import click

from relay.admin import Admin
from relay.admin.encoding import to_json
from relay.cli.layout import table
from relay.cli.operating import carry_out, complete_route, with_admin, with_consent

route_argument = click.argument("name", shell_complete=complete_route)


@click.group("routes")
def command() -> None:
    """List, pause, resume, rename, purge or remove routes.

    Example: relay routes pause billing
    """


@command.command("list")
@with_admin
def list_routes(admin: Admin, as_json: bool) -> None:
    """List the routes that the database knows, and the live hosts that serve each.

    Example: relay routes list --json
    """
    routes = admin.routes.all()
    rows = [
        (r["name"], r["paused"], r["ordered"], r["on_dead"], r["hosts"] or None, r["topics"]) for r in routes
    ]
    click.echo(
        to_json(routes)
        if as_json
        else table(["route", "paused", "ordered", "on dead", "hosts", "topics"], rows)
    )


@command.command()
@route_argument
@with_admin
def pause(admin: Admin, as_json: bool, name: str) -> None:
    """Stop delivering on a route, on every host. Its messages wait.

    Example: relay routes pause billing
    """
    admin.routes.pause(name)
    told = f"Route {name} is paused. To go on: relay routes resume {name}"
    click.echo(to_json({"route": name, "paused": True}) if as_json else told)


@command.command()
@route_argument
@with_admin
def resume(admin: Admin, as_json: bool, name: str) -> None:
    """Deliver on a paused route again.

    Example: relay routes resume billing
    """
    admin.routes.resume(name)
    click.echo(to_json({"route": name, "paused": False}) if as_json else f"Route {name} is resumed.")


@command.command("retry-now")
@route_argument
@with_consent
@with_admin
def retry_now(admin: Admin, name: str, **manner: bool) -> None:
    """End the back-off of a route's failed messages. Each then uses its next attempt.

    Example: relay routes retry-now billing
    """
    count, hurry = admin.routes.owed(name)["backing_off"], partial(admin.routes.retry_now, name)
    carry_out(hurry, count, ("retry", "retried"), "message", f" of {name}", scripts_need_yes=False, **manner)


@command.command()
@route_argument
@click.argument("new_name")
@with_admin
def rename(admin: Admin, as_json: bool, name: str, new_name: str) -> None:
    """Rename a route, keeping its backlog and dead letters. Stop the hosts that serve it first.

    Example: relay routes rename billing invoices
    """
    admin.routes.rename(name, new_name)
    told = f"Route {name} is now {new_name}. Rename it in the settings too, before a host starts."
    click.echo(to_json({"route": new_name, "was": name}) if as_json else told)


@command.command()
@route_argument
@with_consent
@with_admin
def purge(admin: Admin, name: str, **manner: bool) -> None:
    """Drop a route's pending messages. Its dead letters, and what is in flight, stay.

    Example: relay routes purge search --dry-run
    """
    count, drop = admin.routes.owed(name)["pending"], partial(admin.routes.purge, name)
    carry_out(drop, count, ("purge", "purged"), "pending message", f" from {name}", **manner)


@command.command()
@route_argument
@with_consent
@with_admin
def remove(admin: Admin, name: str, **manner: bool) -> None:
    """Delete a route that no live host serves, with its backlog and dead letters.

    Example: relay routes remove old-crm --yes
    """
    admin.routes.check_removable(name)
    owed = admin.routes.owed(name)
    count, delete = owed["pending"] + owed["in_flight"] + owed["dead"], partial(admin.routes.remove, name)
    carry_out(delete, count, ("remove", "removed"), "undelivered message", f" and route {name}", **manner)
