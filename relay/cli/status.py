import time
from collections.abc import Iterable, Sequence

import click

from relay.admin import Admin, findings
from relay.admin.encoding import to_json
from relay.admin.session import Row
from relay.admin.wording import activity, age, counted, in_hand
from relay.cli import layout
from relay.cli.layout import Coloured
from relay.cli.operating import max_age_option, with_admin
from relay.errors import RelayError
from relay.store.connection import Unavailable

WATCH_EVERY = 2.0
ROUTE_HEADINGS = ["route", "state", "in/s", "out/s", "pending", "oldest"]
ROUTE_HEADINGS += ["due", "in flight", "retrying", "held", "held keys", "dead"]
SOURCE_HEADINGS = ["source", "state", "waiting", "lag", "refused", "trouble"]
EXITS_SHOWN = 5


@click.command("status")
@click.option("--watch", is_flag=True, help="Report every 2 seconds, until Ctrl-C.")
@click.option("--check", is_flag=True, help="For monitors: name what is wrong, and exit 1 if anything is.")
@click.option("--tenants", is_flag=True, help="Show the 50 largest backlogs of tenants instead.")
@max_age_option
@click.option(
    "--max-dead",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Dead letters that --check allows a route. [default: 0]",
)
@with_admin
def command(
    admin: Admin, as_json: bool, watch: bool, check: bool, tenants: bool, max_age: float, max_dead: int
) -> None:
    """Show each route's backlog, each source and each worker.

    Example: relay status --check --max-age 10m
    """
    if watch + check + tenants > 1:
        raise click.UsageError("Give only one of --watch, --check and --tenants.")
    if watch:
        _watch(admin, admin.status(), as_json)
    elif check:
        _check(admin, as_json, max_age, max_dead)
    elif tenants:
        click.echo((to_json if as_json else _describe_tenants)(admin.tenants()))
    else:
        click.echo((to_json if as_json else _describe)(admin.status()))


def _check(admin: Admin, as_json: bool, max_age: float, max_dead: int) -> None:
    try:
        status = admin.status()
        found = findings.in_status(status, max_age=max_age, max_dead=max_dead)
    except RelayError:  # a monitor gets its report in the same form
        status, found = {}, admin.doctor(max_age)
        if all(finding.level != "problem" for finding in found):
            raise
    problems = [finding for finding in found if finding.level == "problem"]
    click.echo(to_json(status | {"problems": problems}) if as_json else layout.findings(problems))
    raise SystemExit(1 if problems else 0)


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
    routes = status["routes"]
    outbox = f"Outbox {status['outbox']:,}"
    if status["outbox"]:
        outbox += f" (oldest {age(status['outbox_oldest_seconds'])})"
    errors = [(name, r["last_error_at"], r["last_error"]) for name, r in routes.items() if r["last_error"]]
    since = [(name, r["state"], r["since"]) for name, r in routes.items() if r["since"]]
    dropped = [(each["route"], each["how"], each["count"], each["last_at"]) for each in status["dropped"]]
    found = findings.in_status(status)
    problems = sum(finding.level == "problem" for finding in found)
    parts = [
        _table(ROUTE_HEADINGS, map(_route_row, routes, routes.values())) or "No routes.",
        f"{outbox}, delayed {status['delayed']:,}, unrouted {status['unrouted']:,}",
        _table(["route", "state", "since"], since),
        _table(["route", "at", "last error"], errors),
        _table(["route", "dropped as", "in all", "last"], dropped),
        _table(SOURCE_HEADINGS, map(_source_row, status["sources"].items())),
        _table(["host", "pid", "state", "doing"], map(_worker_row, status["workers"])) or "No workers.",
        _table(["host", "pid", "ended", "cause", "in hand"], map(_exit_row, status["exits"][:EXITS_SHOWN])),
        _table(["job", "route", "progress", "topic"], map(_job_row, status["jobs"])),
        found and f"{counted(problems, 'problem')}. For causes and fixes: relay doctor",
    ]
    return "\n\n".join(part for part in parts if part and isinstance(part, str))


def _describe_tenants(backlogs: list[Row]) -> str:
    rows = [
        (b["tenant"], b["route"], b["pending"], b["in_flight"], age(b["oldest_seconds"])) for b in backlogs
    ]
    return _table(["tenant", "route", "pending", "in flight", "oldest"], rows) or "No tenant has a backlog."


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    listed = list(rows)
    return layout.table(headings, listed) if listed else ""


def _route_row(name: str, route: Row) -> list[object]:
    return [
        name,
        layout.state(route["state"]),
        *(route[field] for field in ("rate_in", "rate_out", "pending")),
        age(route["oldest_seconds"]) if route["oldest_seconds"] else None,
        *(route[field] for field in ("due", "in_flight", "retrying")),
        *(Coloured(route[field], "red" if route[field] else None) for field in ("held", "held_keys", "dead")),
    ]


def _source_row(named: tuple[str, Row]) -> list[object]:
    name, source = named
    lag = None if source["lag_seconds"] is None else age(source["lag_seconds"])
    return [name, layout.state(source["state"]), source["waiting"], lag, source["refused"], source["cause"]]


def _worker_row(worker: Row) -> list[object]:
    silent = f"no heartbeat for {age(worker['silent_seconds'])}"
    doing = silent if worker["state"] == "stale" else activity(worker["activity"]) or "idle"
    return [worker["host"], str(worker["pid"]), layout.state(worker["state"]), doing]


def _exit_row(ended: Row) -> list[object]:
    cause = Coloured(f"{ended['cause']}: {ended['detail']}", "red")
    return [ended["host"], str(ended["pid"]), ended["at"], cause, in_hand(ended)]


def _job_row(job: Row) -> list[object]:
    return [job["message_id"], job["route"], layout.percent(job["progress"]), job["topic"]]
