import sys
from collections.abc import Callable, Iterable
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from typing import Any

import click

from relay.admin import Admin, Which
from relay.admin.dead import EVERY
from relay.admin.encoding import embed_payload, to_json
from relay.admin.session import Progress, Row
from relay.admin.wording import counted
from relay.cli import layout
from relay.cli.operating import BAR_FROM, Command, carry_out, complete_route, with_admin, with_consent

ROWS_IN_A_TABLE = 50
SHOWN = ["id", "route", "endpoint", "topic", "task", "key", "created_at", "died_at", "attempts", "holds_key"]
SHOWN += ["error", "place", "fingerprint"]
FILTERS = ("route", "topic", "key", "error", "since", "until", "fingerprint")


def with_filter(command: Command) -> Command:
    """Passes the command `which`."""

    @click.argument("ids", metavar="[ID]...", nargs=-1)
    @click.option("--route", metavar="NAME", shell_complete=complete_route, help="Only this route's.")
    @click.option("--topic", "--task", "topic", metavar="PATTERN", help="Topics or tasks, such as 'order.*'.")
    @click.option("--key", help="Only this key's.")
    @click.option("--error", metavar="TEXT", help="Only those whose error holds this text.")
    @click.option("--fingerprint", metavar="F", help="Only one group, as list --group names it.")
    @click.option("--since", metavar="T", help="Only those that died since a time, or a duration ago.")
    @click.option("--until", metavar="T", help="Only those that died before.")
    @click.option("--all", "every", is_flag=True, help="Every dead letter.")
    @wraps(command)
    def run(ids: tuple[str, ...], every: bool, **arguments: Any) -> None:
        which = Which(ids or None, **{name: arguments.pop(name) for name in FILTERS})
        if which == EVERY and not every and click.get_current_context().info_name not in ("list", "export"):
            raise click.UsageError("Say which: give ids, a filter such as --route NAME, or --all.")
        command(which=which, **arguments)

    return run


@click.group("dead")
def command() -> None:
    """List, show, export, retry or discard dead letters.

    Example: relay dead retry --route billing --error timeout
    """


@command.command("list")
@with_filter
@click.option("--group", is_flag=True, help="Count them by the type and place of their errors.")
@click.option(
    "--limit", type=click.IntRange(1, 10**9), metavar="N", help="[default: 50 as text, all as JSON]"
)
@with_admin
def list_letters(admin: Admin, as_json: bool, which: Which, group: bool, limit: int | None) -> None:
    """List dead letters, by route and then oldest first.

    Example: relay dead list --since 2h --group
    """
    if group:
        groups = admin.dead.groups(which, limit=limit or (None if as_json else ROWS_IN_A_TABLE))
        headings = ["count", "route", "fingerprint", "first", "last", "error"]
        click.echo(to_json(groups) if as_json else layout.table(headings, map(_group_row, groups)))
    elif as_json:
        _echo_array(islice(admin.dead.find(which), limit))
    else:
        letters = list(islice(admin.dead.find(which), limit or ROWS_IN_A_TABLE))
        if letters:
            click.echo(layout.table(["id", "route", "topic", "key", "died_at", "error"], map(_row, letters)))
        if (total := admin.dead.count(which)) > len(letters):
            click.echo(f"{len(letters):,} of {total:,}. Raise --limit, or count them by error with --group.")
        elif not letters:
            click.echo("No dead letters.")


@command.command()
@with_filter
@with_admin
def show(admin: Admin, as_json: bool, which: Which) -> None:
    """Show dead letters in full. One message can be dead on several routes.

    Example: relay dead show 0b9c1f6e-5d0a-4c57-9a39-2f6c1f3f8f41
    """
    letters = admin.dead.find(which, contents=True)
    if as_json:
        _echo_array(map(embed_payload, letters))
        return
    for letter in letters:
        facts = {name: letter[name] for name in SHOWN} | layout.contents(letter)
        click.echo(f"{layout.record(facts)}{layout.failures(letter['failures'])}\n")


@command.command()
@with_filter
@click.option(
    "--output",
    "-o",
    default="-",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="[default: standard output]",
)
@with_admin
def export(admin: Admin, as_json: bool, which: Which, output: Path) -> None:
    """Write dead letters with their payloads, as JSON Lines.

    Example: relay dead export --route billing > billing.jsonl
    """
    count = admin.dead.count(which)
    hidden = count < BAR_FROM or not sys.stderr.isatty() or (str(output) == "-" and sys.stdout.isatty())
    written = 0
    try:
        with (
            click.open_file(output, "wb") as file,
            click.progressbar(length=count, file=sys.stderr, hidden=hidden, update_min_steps=100) as bar,
        ):
            for letter in admin.dead.find(which, contents=True):
                file.write(f"{to_json(embed_payload(letter))}\n".encode())
                written += 1
                bar.update(1)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error.strerror}.") from None
    click.echo(f"Exported {counted(written, 'dead letter')}.", err=True)


@command.command()
@with_filter
@with_consent
@with_admin
def retry(admin: Admin, which: Which, **manner: bool) -> None:
    """Send dead letters again, with their ids and a fresh set of attempts.

    Example: relay dead retry --route billing
    """
    _resolve(admin, which, admin.dead.retry, ("retry", "retried"), manner)


@command.command()
@with_filter
@with_consent
@with_admin
def discard(admin: Admin, which: Which, **manner: bool) -> None:
    """Give dead letters up. The keys that they hold go on.

    Example: relay dead discard --error 'no such customer' --dry-run
    """
    _resolve(admin, which, admin.dead.discard, ("discard", "discarded"), manner)


def _resolve(
    admin: Admin,
    which: Which,
    act: Callable[[Which, Progress], int],
    verbs: tuple[str, str],
    manner: dict[str, Any],
) -> None:
    which = admin.dead.as_of_now(which)
    count = admin.dead.count(which)
    manner["yes"] |= count == 0
    carry_out(partial(act, which), count, verbs, "dead letter", scripts_need_yes=False, **manner)


def _row(letter: Row) -> list[object]:
    what = letter["task"] or letter["topic"]
    return [letter["id"], letter["route"], what, letter["message_key"], letter["died_at"], letter["error"]]


def _group_row(group: Row) -> list[object]:
    where = group["task"] or group["place"]
    error = f"{group['error']} ({where})" if where else group["error"]
    return [*(group[name] for name in ("count", "route", "fingerprint", "first_at", "last_at")), error]


def _echo_array(items: Iterable[Row]) -> None:
    """Streamed, so that memory does not grow with their number."""
    opening = "["
    for item in items:
        click.echo(f"{opening}{to_json(item)}", nl=False)
        opening = ",\n"
    click.echo("[]" if opening == "[" else "]")
