from functools import wraps
from typing import Any, NamedTuple

import click
import psycopg
from psycopg.rows import dict_row

from pool import printable
from relay.admin import Admin
from relay.admin.encoding import to_json
from relay.admin.session import open_session
from relay.app import App
from relay.cli import layout
from relay.cli.operating import Command, carry_out, with_admin, with_consent
from relay.sources import refused
from relay.sources.capture import backfill, triggers
from relay.sources.capture.mapping import Capture
from relay.sources.settings import build_sources
from relay.store.sql_files import statement


class Opened(NamedTuple):
    conn: psycopg.Connection
    schema: str
    captures: list[Capture]

    def rows(self, name: str, *arguments: object) -> list[dict[str, Any]]:
        cursor = self.conn.cursor(row_factory=dict_row)
        return cursor.execute(statement(name, self.schema), arguments).fetchall()


def with_sources(command: Command) -> Command:
    """Adds --config and --json, and passes the command `opened` and `as_json`."""

    @with_admin
    @wraps(command)
    def run(admin: Admin, **arguments: Any) -> None:
        app = App()
        app.configure(config=click.get_current_context().params["config"])
        with open_session(admin.url, admin.schema) as session:
            command(
                opened=Opened(session.conn, admin.schema, build_sources(app.settings).captures), **arguments
            )

    return run


def with_choice(command: Command) -> Command:
    """Passes the command `chosen`."""

    @click.argument("positions", metavar="[POSITION]...", type=click.IntRange(1, 2**63 - 1), nargs=-1)
    @click.option("--source", metavar="NAME", help="Only this source's.")
    @click.option("--all", "every", is_flag=True, help="Every refused message.")
    @wraps(command)
    def run(positions: tuple[int, ...], source: str | None, every: bool, **arguments: Any) -> None:
        if not (positions or source or every or click.get_current_context().info_name == "list"):
            raise click.UsageError("Say which: give positions, --source NAME, or --all.")
        command(chosen=refused.Chosen(source, list(positions) or None), **arguments)

    return run


@click.group("sources")
def command() -> None:
    """List sources, backfill a table, or retry refused messages.

    Example: relay sources backfill orders
    """


@command.command("list")
@with_sources
def list_sources(opened: Opened, as_json: bool) -> None:
    """Show each source's state and lag.

    Example: relay sources list
    """
    states = opened.rows("source_states")
    if as_json:
        click.echo(to_json(states))
        return
    columns = ["name", "kind", "state", "waiting", "lag_seconds", "refused"]
    rows = ([state[name] for name in columns] for state in states)
    click.echo(layout.table(columns, rows) if states else "No sources.")
    for state in states:
        if state["cause"]:
            click.echo("\n" + layout.record({"problem": state["cause"], "fix": state["fix"]}))


@command.command("backfill")
@click.argument("name")
@click.option("--restart", is_flag=True, help="Begin again, though an earlier backfill was interrupted.")
@with_consent
@with_sources
def backfill_table(opened: Opened, name: str, restart: bool, **consent: Any) -> None:
    """Send the rows that a captured table already has. NAME is the source's, or its table's.

    Example: relay sources backfill orders --yes
    """
    conn, schema, captures = opened
    found = [c for c in captures if c.name == name] or [c for c in captures if str(c.table_name) == name]
    if len(found) != 1:
        known = ", ".join(capture.name for capture in captures) or "the settings have none"
        raise click.ClickException(f"Name a source whose from starts with table: or changes: ({known}).")
    mapping = triggers.fit_installed(conn, schema, found[0])
    carry_out(
        lambda progress: backfill.backfill(conn, mapping, progress, restart=restart),
        backfill.count(conn, mapping, restart=restart),
        ("send", "sent"),
        "row",
        f" of {mapping.table.sql}",
        **consent,
    )


@command.group("refused")
def refused_messages() -> None:
    """List, retry or discard what a source received and the outbox would not take.

    Example: relay sources refused retry --source orders
    """


@refused_messages.command("list")
@with_choice
@click.option("--limit", type=click.IntRange(1, 10**9), default=50, metavar="N", help="[default: 50]")
@with_sources
def list_refused(opened: Opened, as_json: bool, chosen: refused.Chosen, limit: int) -> None:
    """List refused messages, oldest first.

    Example: relay sources refused list --source orders
    """
    rows = opened.rows("refused_list", *chosen, limit)
    if as_json:
        click.echo(to_json(rows))
        return
    click.echo(layout.table(list(rows[0]), (list(row.values()) for row in rows)) if rows else "None.")
    if (total := refused.count(opened.conn, opened.schema, chosen)[0]) > len(rows):
        click.echo(f"{len(rows):,} of {total:,}. Raise --limit for more.")


@refused_messages.command()
@with_choice
@click.option("--topic", help="Give a broker's messages this topic.")
@click.option("--drop-headers", is_flag=True, help="Send a broker's messages without their headers.")
@with_consent
@with_sources
def retry(
    opened: Opened, chosen: refused.Chosen, topic: str | None, drop_headers: bool, **consent: Any
) -> None:
    """Offer them to the outbox again. A table's rows are mapped by the settings as they are now.

    Example: relay sources refused retry --source orders --yes
    """
    count, last = refused.count(opened.conn, opened.schema, chosen)
    mending = refused.Mending(topic, drop_headers)
    carry_out(
        lambda progress: refused.retry(*opened, chosen, mending, progress),
        count,
        ("retry", "retried"),
        "refused message",
        **consent,
    )
    left = opened.rows("refused_list", *chosen, 1)
    if left and left[0]["position"] <= last and not consent["dry_run"]:
        raise click.ClickException(
            f"Some were refused again. The first reason: {printable(left[0]['reason'])}"
        )


@refused_messages.command()
@with_choice
@with_consent
@with_sources
def discard(opened: Opened, chosen: refused.Chosen, **consent: Any) -> None:
    """Delete refused messages for good.

    Example: relay sources refused discard 12 13
    """
    conn, schema, _ = opened
    count, last = refused.count(conn, schema, chosen)
    carry_out(
        lambda _: conn.execute(statement("refused_discard", schema), [*chosen, last]).rowcount,
        count,
        ("discard", "discarded"),
        "refused message",
        **consent,
    )
