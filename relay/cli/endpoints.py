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
topics_option = click.option(
    "--topic", "topics", multiple=True, help="A shell-style pattern. Repeat for more."
)
description_option = click.option("--description", help="A note of your own.")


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
        del endpoint["attempts"]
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
@topics_option
@description_option
@route_option
@with_shell
def add(shell: Shell, url: str, topics: tuple[str, ...], route: str | None, **fields: str | None) -> None:
    """Add an endpoint, and print it with its secret.

    Example: relay endpoints add https://acme.example/hooks --tenant acme --topic 'order.*'
    """
    endpoint = shell.with_keys(route).add(url, topics=topics or "*", route=route, **fields)
    shell.tell(endpoint, _record(endpoint))


@command.command("list")
@click.option("--route", help="Only this route's.")
@click.option("--tenant", help="Only this tenant's.")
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
    """Show an endpoint and its recent attempts.

    Example: relay endpoints show ID
    """
    endpoint = shell.endpoints.get(id)
    columns = ["at", "message_id", "topic", "attempt", "status", "seconds", "error"]
    attempts = table(columns, [[attempt[column] for column in columns] for attempt in endpoint["attempts"]])
    shell.tell(endpoint, f"{_record(endpoint)}\n\n{attempts}")


@command.command()
@id_argument
@click.option("--url", help="Its backlog is tried there at once.")
@topics_option
@description_option
@with_shell
def update(shell: Shell, id: str, topics: tuple[str, ...], **fields: str | None) -> None:
    """Change an endpoint's URL, topics or description.

    Example: relay endpoints update ID --url https://acme.example/v2/hooks
    """
    shell.endpoints.update(id, topics=topics or None, **fields)
    shell.tell_state(id)


@command.command()
@id_argument
@with_shell
def disable(shell: Shell, id: str) -> None:
    """Give an endpoint no more messages. Its backlog is kept.

    Example: relay endpoints disable ID
    """
    shell.endpoints.disable(id)
    shell.tell_state(id)


@command.command()
@id_argument
@with_shell
def enable(shell: Shell, id: str) -> None:
    """Try an endpoint's dead letters and backlog now, and give it new messages again.

    Example: relay endpoints enable ID
    """
    shell.endpoints.enable(id)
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
    return record({name: value for name, value in endpoint.items() if name != "attempts"})
