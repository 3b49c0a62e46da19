import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from pool import parse_duration
from relay.admin.encoding import to_json
from relay.admin.session import Row
from relay.admin.wording import counted
from relay.app import App
from relay.cli.common import config_option, load_options
from relay.cli.layout import Coloured, record, table
from relay.cli.operating import carry_out, with_consent
from relay.endpoints import Endpoints
from relay.endpoints.managing import STATES
from relay.endpoints.options import EndpointOptions

COLOURS = {"failing": "yellow", "held": "red", "disabled": "red"}

id_argument = click.argument("id")
route_option = click.option("--route", help="Needed where several routes deliver to endpoints.")
FIELD_OPTIONS = [
    click.option("--topic", "topics", multiple=True, help="A shell-style pattern. Repeat for more."),
    click.option("--description", help="A note of your own."),
    click.option("--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="Repeat for more."),
    click.option(
        "--max-in-flight", type=click.IntRange(0), help="Requests at once; 0 for the route's default."
    ),
    click.option("--rate-limit", metavar="RATE", help="Such as 10/s; 0 for none."),
    click.option("--serial/--no-serial", default=None, help="Whether a failing message holds all others."),
]


def with_fields(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(topics: tuple[str, ...], headers: tuple[str, ...], **arguments: Any) -> None:
        pairs = [header.partition(":") for header in headers]
        if not all(colon for _, colon, _ in pairs):
            raise click.UsageError("Write each --header as 'NAME: VALUE'.")
        command(
            topics=topics or None,
            headers={name.strip(): value for name, _, value in pairs} or None,
            **arguments,
        )

    for option in reversed(FIELD_OPTIONS):
        run = option(run)
    return run


@dataclass(frozen=True)
class Shell:
    config: Path | None
    as_json: bool
    url: str
    schema: str

    @property
    def endpoints(self) -> Endpoints:
        return Endpoints(self.url, self.schema)

    def with_keys(self, route: str | None) -> Endpoints:
        app = App()
        app.configure(config=self.config)
        name = self.endpoints.route(route)
        options = app.settings.bind(EndpointOptions, f"routes.{name}")
        return Endpoints(self.url, self.schema, encryption_key=options.encryption_key)

    def with_keys_of(self, id: str) -> Endpoints:
        return self.with_keys(self.endpoints.get(id)["route"])

    def tell(self, data: object, text: str) -> None:
        click.echo(to_json(data) if self.as_json else text)

    def tell_state(self, id: str) -> None:
        endpoint = self.endpoints.get(id)
        del endpoint["attempts"], endpoint["stuck"]
        self.tell(endpoint, _record(endpoint))


def with_shell(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--json/--text", "as_json", default=None, help="How to report. [default: text on a terminal]"
    )
    @config_option
    @wraps(command)
    def run(config: Path | None, as_json: bool | None, **arguments: Any) -> None:
        options = load_options(config)
        as_json = not sys.stdout.isatty() if as_json is None else as_json
        command(Shell(config, as_json, options.url, options.schema), **arguments)

    return run


@click.group("endpoints")
def command() -> None:
    """Manage customers' webhook endpoints.

    Example: relay endpoints add https://acme.example/hooks --tenant acme
    """


@command.command()
@click.argument("url")
@click.option("--tenant", help="It gets only messages with this in their header `tenant`.")
@route_option
@with_fields
@with_shell
def add(shell: Shell, url: str, route: str | None, **fields: Any) -> None:
    """Add an endpoint, and print it with its secret.

    Example: relay endpoints add https://acme.example/hooks --tenant acme --topic 'order.*'
    """
    endpoint = shell.with_keys(route).add(url, route=route, **fields)
    shell.tell(endpoint, _record(endpoint))


@command.command("list")
@click.option("--route", help="Only this route's.")
@click.option("--tenant", help="Only this tenant's.")
@click.option("--search", help="Part of a tenant, host or description, or the start of an id.")
@click.option("--state", type=click.Choice(STATES), help="Only those in this state.")
@with_shell
def list_endpoints(shell: Shell, **filters: Any) -> None:
    """List endpoints, those in trouble first.

    Example: relay endpoints list --state disabled
    """
    found = shell.endpoints.all(**filters)
    rows = [
        (
            e["id"],
            e["tenant"],
            Coloured(e["state"], COLOURS.get(e["state"])),
            e["pending"],
            e["url"],
            e["topics"],
        )
        for e in found
    ]
    shell.tell(found, table(["id", "tenant", "state", "pending", "url", "topics"], rows))


@command.command()
@id_argument
@with_shell
def show(shell: Shell, id: str) -> None:
    """Show an endpoint, its failing messages and its recent attempts.

    Example: relay endpoints show ID
    """
    endpoint = shell.endpoints.get(id)
    tables = [_table(endpoint[name]) for name in ("stuck", "attempts") if endpoint[name]]
    shell.tell(endpoint, "\n\n".join([_record(endpoint), *tables]))


@command.command()
@id_argument
@click.option("--message", metavar="ID", help="Only this message's.")
@click.option("--failed", is_flag=True, help="Only those that failed.")
@click.option("--before", metavar="WHEN", help="A time, or a duration such as 2h.")
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
@with_shell
def attempts(shell: Shell, id: str, **filters: Any) -> None:
    """List an endpoint's attempts, newest first.

    Example: relay endpoints attempts ID --failed
    """
    found = shell.endpoints.attempts(id, **filters)
    shell.tell(found, _table(found) if found else "No attempts.")


@command.command()
@id_argument
@with_shell
def test(shell: Shell, id: str) -> None:
    """Have a worker send an endpoint one test event.

    Example: relay endpoints test ID
    """
    sent = shell.endpoints.test(id)
    shell.tell({"message_id": sent}, f"To see how it went: relay endpoints attempts {id} --message {sent}")


@command.command()
@id_argument
@click.argument("message")
@with_shell
def resend(shell: Shell, id: str, message: str) -> None:
    """Send one message to an endpoint again, or try a failing one now.

    Example: relay endpoints resend ID MESSAGE
    """
    shell.endpoints.resend(id, message)
    shell.tell({"resent": 1}, "It is on its way.")


@command.command()
@id_argument
@click.argument("message")
@with_shell
def skip(shell: Shell, id: str, message: str) -> None:
    """Give up on one message to an endpoint, so that the next of its key can go.

    Example: relay endpoints skip ID MESSAGE
    """
    shell.endpoints.skip(id, message)
    shell.tell({"skipped": 1}, "Skipped.")


@command.command()
@id_argument
@click.option("--url", help="Its backlog is tried there at once.")
@click.option("--no-headers", is_flag=True, help="Remove its headers.")
@with_fields
@with_shell
def update(shell: Shell, id: str, no_headers: bool, **fields: Any) -> None:
    """Change an endpoint. Topics and headers that are given replace all the old ones.

    Example: relay endpoints update ID --url https://acme.example/v2/hooks
    """
    if no_headers:
        fields["headers"] = {}
    (shell.endpoints if fields["headers"] is None else shell.with_keys_of(id)).update(id, **fields)
    shell.tell_state(id)


@command.command()
@id_argument
@with_shell
def disable(shell: Shell, id: str) -> None:
    """Stop sending to an endpoint. Its backlog is kept.

    Example: relay endpoints disable ID
    """
    shell.endpoints.disable(id)
    shell.tell_state(id)


@command.command()
@id_argument
@click.option(
    "--recover/--no-recover", default=True, help="Whether to send what passed it by. [default: yes]"
)
@with_shell
def enable(shell: Shell, id: str, recover: bool) -> None:
    """Send an endpoint its dead letters, its backlog and what passed it by, and then new messages.

    Example: relay endpoints enable ID
    """
    shell.endpoints.enable(id, recover=recover)
    shell.tell_state(id)


@command.command()
@id_argument
@with_consent
@with_shell
def remove(shell: Shell, id: str, **manner: bool) -> None:
    """Delete an endpoint, with its secret, backlog and dead letters.

    Example: relay endpoints remove ID --yes
    """
    backlog = f" and its {counted(shell.endpoints.get(id)['pending'], 'pending message')}"

    def delete(_: object) -> int:
        shell.endpoints.remove(id)
        return 1

    carry_out(delete, 1, ("remove", "removed"), "endpoint", backlog, as_json=shell.as_json, **manner)


@command.command()
@id_argument
@with_shell
def secret(shell: Shell, id: str) -> None:
    """Print the secret that an endpoint's requests are signed with.

    Example: relay endpoints secret ID
    """
    found = shell.with_keys_of(id).secret(id)
    shell.tell({"secret": found}, found)


@command.command()
@id_argument
@click.option(
    "--overlap",
    type=parse_duration,
    default="1d",
    metavar="DURATION",
    help="How long the old secret signs too. [default: 1d]",
)
@with_shell
def rotate(shell: Shell, id: str, overlap: float) -> None:
    """Give an endpoint a new secret, and print it.

    Example: relay endpoints rotate ID --overlap 1h
    """
    fresh = shell.with_keys_of(id).rotate(id, overlap=overlap)
    shell.tell({"secret": fresh}, fresh)


@command.command()
@route_option
@with_shell
def reencrypt(shell: Shell, route: str | None) -> None:
    """Encrypt every secret with the first encryption_key, so that the others can go.

    Example: relay endpoints reencrypt
    """
    count = shell.with_keys(route).reencrypt(route)
    shell.tell(
        {"reencrypted": count}, f"The first key now opens the secrets of {counted(count, 'endpoint')}."
    )


@command.command()
@id_argument
@click.option("--since", required=True, metavar="WHEN", help="A time, or a duration such as 2h.")
@click.option("--until", metavar="WHEN", help="[default: now]")
@with_consent
@with_shell
def replay(shell: Shell, id: str, since: str, until: str | None, **manner: bool) -> None:
    """Send one endpoint the retained history of its tenant and topics.

    Example: relay endpoints replay ID --since 2d --dry-run
    """
    count, send = (
        shell.endpoints.count_replay(id, since, until),
        partial(shell.endpoints.replay, id, since, until),
    )
    carry_out(send, count, ("replay", "replayed"), "message", f" to {id}", as_json=shell.as_json, **manner)


def _record(endpoint: Row) -> str:
    return record({name: value for name, value in endpoint.items() if name not in ("attempts", "stuck")})


def _table(rows: list[Row]) -> str:
    return table(list(rows[0]), [list(row.values()) for row in rows])
