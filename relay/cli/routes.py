import click

from relay.admin import Admin
from relay.admin.encoding import to_json
from relay.cli.layout import table
from relay.cli.operating import complete_route, with_admin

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
