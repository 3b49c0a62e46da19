import time

import click

from relay.admin import Admin, findings
from relay.admin.encoding import to_json
from relay.admin.session import Row
from relay.admin.wording import age
from relay.cli import layout
from relay.cli.layout import Coloured
from relay.cli.operating import max_age_option, with_admin
from relay.store.connection import Unavailable

WATCH_EVERY = 2.0
ROUTE_HEADINGS = ["route", "state", "in/s", "out/s", "pending", "oldest"]
ROUTE_HEADINGS += ["due", "in flight", "retrying", "held keys", "dead"]
WORKER_COLOURS = {"running": "green", "stale": "red", "stuck": "red"}


@click.command("status")
@click.option("--watch", is_flag=True, help="Report every 2 seconds, until Ctrl-C.")
@click.option("--check", is_flag=True, help="For monitors: name what is wrong, and exit 1 if anything is.")
@max_age_option
@click.option(
    "--max-dead",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Dead letters that --check allows a route. [default: 0]",
)
@with_admin
def command(admin: Admin, as_json: bool, watch: bool, check: bool, max_age: float, max_dead: int) -> None:
    """Show each route's backlog and each worker.

    Example: relay status --check --max-age 10m
    """
    if watch and check:
        raise click.UsageError("--check reports once and exits. Leave out --watch.")
    status = admin.status()
    if watch:
        _watch(admin, status, as_json)
    elif check:
        found = findings.in_status(status, max_age=max_age, max_dead=max_dead)
        problems = [finding for finding in found if finding.level == "problem"]
        click.echo(to_json(status | {"problems": problems}) if as_json else layout.findings(problems))
        raise SystemExit(1 if problems else 0)
    else:
        click.echo(to_json(status) if as_json else _describe(status))


def _watch(admin: Admin, status: Row, as_json: bool) -> None:
    try:
        while True:
            if not as_json:
                click.clear()
            click.echo(to_json(status) if as_json else _describe(status))
            status = _next_status(admin)
    except KeyboardInterrupt:
        return


def _next_status(admin: Admin) -> Row:
    """An outage is when somebody is watching, so the watch outlasts it."""
    while True:
        time.sleep(WATCH_EVERY)
        try:
            return admin.status()
        except Unavailable as error:
            click.echo(layout.text(error), err=True)


def _describe(status: Row) -> str:
    routes, workers = status["routes"], status["workers"]
    outbox = f"Outbox {status['outbox']:,}"
    if status["outbox"]:
        outbox += f" (oldest {age(status['outbox_oldest_seconds'])})"
    errors = [(name, r["last_error_at"], r["last_error"]) for name, r in routes.items() if r["last_error"]]
    parts = [
        layout.table(ROUTE_HEADINGS, map(_route_row, routes, routes.values())) if routes else "No routes.",
        f"{outbox}, delayed {status['delayed']:,}, unrouted {status['unrouted']:,}",
        errors and layout.table(["route", "at", "last error"], errors),
        layout.table(["host", "pid", "state", "doing"], map(_worker_row, workers))
        if workers
        else "No workers.",
        findings.in_status(status) and "For causes and fixes: relay doctor",
    ]
    return "\n\n".join(part for part in parts if isinstance(part, str))


def _route_row(name: str, route: Row) -> list[object]:
    colour = {"ok": "green", "paused": "yellow"}.get(route["state"], "red")
    return [
        name,
        Coloured(route["state"].replace("_", " "), colour),
        *(route[field] for field in ("rate_in", "rate_out", "pending")),
        age(route["oldest_seconds"]) if route["oldest_seconds"] else None,
        *(route[field] for field in ("due", "in_flight", "retrying")),
        *(Coloured(route[field], "red" if route[field] else None) for field in ("held_keys", "dead")),
    ]


def _worker_row(worker: Row) -> list[object]:
    busy = [
        f"{name}: {doing['in_flight']:,} in flight, longest {age(doing['oldest_seconds'])}"
        for name, doing in worker["activity"].items()
    ]
    silent = f"no heartbeat for {age(worker['silent_seconds'])}"
    state = Coloured(worker["state"], WORKER_COLOURS.get(worker["state"], "yellow"))
    return [
        worker["host"],
        str(worker["pid"]),
        state,
        silent if state.value == "stale" else "; ".join(busy) or "idle",
    ]
