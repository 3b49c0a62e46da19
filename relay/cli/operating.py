"""What the operating commands share: their options, and asking before they act."""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from pool import parse_duration, printable
from relay.admin import Admin
from relay.admin.encoding import to_json
from relay.admin.findings import MAX_AGE
from relay.admin.session import Progress
from relay.admin.wording import counted
from relay.cli.common import config_option, load_options

Command = Callable[..., None]
BAR_FROM = 100

max_age_option = click.option(
    "--max-age",
    type=parse_duration,
    default=MAX_AGE,
    metavar="DURATION",
    help="A longer wait is a problem. [default: 5m]",
)


def with_admin(command: Command) -> Command:
    """Adds --config and --json, and passes the command `admin` and `as_json`."""

    @click.option(
        "--json/--text", "as_json", default=None, help="How to report. [default: text on a terminal]"
    )
    @config_option
    @wraps(command)
    def run(config: Path | None, as_json: bool | None, **arguments: Any) -> None:
        as_json = not sys.stdout.isatty() if as_json is None else as_json
        command(admin=_admin(config), as_json=as_json, **arguments)

    return run


def with_consent(command: Command) -> Command:
    command = click.option("--yes", "-y", is_flag=True, help="Do not ask.")(command)
    return click.option("--dry-run", is_flag=True, help="Count, and change nothing.")(command)


def complete_route(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    try:
        routes = _admin(ctx.params.get("config")).routes.all()
    except Exception:  # an error would garble the line being typed
        return []
    return [route["name"] for route in routes if route["name"].startswith(start)]


def carry_out(
    act: Callable[[Progress], int],
    count: int,
    verbs: tuple[str, str],
    noun: str,
    where: str = "",
    *,
    as_json: bool,
    dry_run: bool,
    yes: bool,
    scripts_need_yes: bool = True,
) -> None:
    """Shows the count, asks, acts behind a progress bar, and reports. `verbs` is as ("retry", "retried")."""
    verb, past = verbs
    plan = printable(f"{verb} {counted(count, noun)}{where}")
    if dry_run:
        click.echo(to_json({past: 0, "matched": count, "dry_run": True}) if as_json else f"Would {plan}.")
        return
    if not yes and sys.stdin.isatty():
        click.confirm(f"{plan[0].upper()}{plan[1:]}?", abort=True, err=True)
    elif not yes and scripts_need_yes:
        raise click.ClickException(f"This would {plan}. There is no terminal to ask on, so add --yes.")
    hidden = count < BAR_FROM or not sys.stderr.isatty()
    with click.progressbar(length=count, file=sys.stderr, show_pos=True, hidden=hidden) as bar:
        done = act(bar.update)
    told = printable(f"{past.capitalize()} {counted(done, noun)}{where}.")
    click.echo(to_json({past: done, "matched": count, "dry_run": False}) if as_json else told)


def _admin(config: Path | None) -> Admin:
    options = load_options(config)
    return Admin(options.url, options.schema)
