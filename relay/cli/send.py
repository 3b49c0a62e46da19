from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click
import orjson
from psycopg.errors import UndefinedTable

from relay.cli.common import config_option, load_options
from relay.errors import InvalidMessage
from relay.payloads import MAX_BYTES, RawJSON
from relay.producer import Outgoing, enqueue_many
from relay.store.connection import connect
from relay.store.schema import require_current

BATCH_MESSAGES, BATCH_BYTES = 5000, 4 * 1024 * 1024
header_option = click.option(
    "--header", "pairs", multiple=True, metavar="NAME=VALUE", help="May be repeated."
)


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text.upper())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@click.command("send")
@click.argument("topic")
@click.argument("payload", required=False)
@click.option("--key", help="Messages with one key arrive in order.")
@click.option(
    "--file",
    type=click.File(encoding="utf-8-sig", errors="surrogateescape"),  # a bad byte is named with its line
    help="JSON Lines: one payload a line, all in one transaction. - reads standard input.",
)
@header_option
@click.option("--delay", metavar="DURATION", help="Deliver after this long, such as 90 or 5m.")
@click.option("--dedupe-key", help="Drop the message if one with this key came lately.")
@click.option("--debounce", metavar="NAME", help="Replace the waiting message that has this name.")
@click.option("--priority", type=click.IntRange(-100, 100), help="Higher starts first. By default 0.")
@click.option("--tenant", help="Tenants take turns.")
@click.option("--expires-in", metavar="DURATION", help="Do not start it after this long.")
@click.option("--expires-at", type=_moment, metavar="TIME", help="The same, as a time: 2027-01-03T09:00Z.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
@config_option
def command(
    topic: str,
    payload: str | None,
    file: TextIO | None,
    pairs: tuple[str, ...],
    as_json: bool,
    config: Path | None,
    **options: Any,
) -> None:
    """Enqueue one message and print its id, or enqueue a file of them. PAYLOAD is JSON, by default {}.

    Example: relay send order.placed '{"total": 12}' --key order-7
    """
    if file and payload is not None:
        raise click.UsageError("Give PAYLOAD or --file, not both.")
    for name, kept in ("dedupe_key", "first"), ("debounce", "last"):
        if file and options[name] is not None:
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} would drop every line of --file but the {kept}. Leave one out.")
    message: Callable[[object], Outgoing] = partial(Outgoing, topic, headers=headers_from(pairs), **options)
    message(None).columns()  # so that no line is blamed for an option
    batches = _batches(file) if file else [[RawJSON("{}" if payload is None else payload)]]
    count, last_id = _enqueue(config, message, batches)
    if as_json:
        click.echo(orjson.dumps({"enqueued": count} if file else {"enqueued": count, "id": last_id}))
    else:
        click.echo(f"Enqueued {count:,} message{'' if count == 1 else 's'}." if file else last_id)


def _enqueue(
    config: Path | None, message: Callable[[RawJSON], Outgoing], batches: Iterable[list[RawJSON]]
) -> tuple[int, str | None]:
    options = load_options(config)
    count, last_id = 0, None
    with connect(options.url) as conn:
        try:
            with conn.transaction():
                for batch in batches:
                    ids = enqueue_many(conn, map(message, batch), schema=options.schema)
                    count, last_id = count + len(ids), str(ids[-1])
        except UndefinedTable:
            require_current(conn, options.schema)  # only now, as a producer's role may not read the version
            raise
    return count, last_id


def headers_from(pairs: tuple[str, ...]) -> dict[str, str] | None:
    headers = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals or ": " in name or name in headers:
            raise click.UsageError("Write each --header as NAME=VALUE, and give each name once.")
        headers[name] = value
    return headers or None


def _batches(file: TextIO) -> Iterator[list[RawJSON]]:
    batch: list[RawJSON] = []
    size = 0
    name = getattr(file, "name", "<stdin>").replace("<stdin>", "standard input")
    for number, line in enumerate(iter(partial(file.readline, MAX_BYTES + 1), ""), start=1):
        text = line.removesuffix("\n")
        try:
            if len(text) > MAX_BYTES:
                raise InvalidMessage("The payload is over the limit of 16 MB.")
            if not text.strip():
                continue
            batch.append(RawJSON(text))
        except InvalidMessage as error:
            raise InvalidMessage(
                f"{name}, line {number}: {error} Give one JSON value a line. Nothing was enqueued."
            ) from None
        size += len(text)
        if len(batch) == BATCH_MESSAGES or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
