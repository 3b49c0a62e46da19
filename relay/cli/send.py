from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import click
import orjson
from psycopg.errors import UndefinedTable

from relay.cli.common import config_option, load_options
from relay.errors import InvalidMessage
from relay.payloads import MAX_BYTES, RawJSON
from relay.producer import Outgoing, enqueue_many
from relay.producer.columns import columns
from relay.store.connection import connect
from relay.store.schema import require_current

BATCH_MESSAGES, BATCH_BYTES = 5000, 4 * 1024 * 1024


@click.command("send")
@click.argument("topic")
@click.argument("payload", required=False)
@click.option("--key", help="Messages with one key arrive in order.")
@click.option(
    "--file",
    type=click.File(encoding="utf-8-sig", errors="surrogateescape"),  # a bad byte is named with its line
    help="JSON Lines: one payload a line, all in one transaction. - reads standard input.",
)
@click.option("--header", "pairs", multiple=True, metavar="NAME=VALUE", help="May be repeated.")
@click.option("--delay", metavar="DURATION", help="Deliver after this long, such as 90 or 5m.")
@click.option("--dedupe-key", help="Drop the message if one with this key came lately.")
@click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
@config_option
def command(
    topic: str,
    payload: str | None,
    key: str | None,
    file: TextIO | None,
    pairs: tuple[str, ...],
    delay: str | None,
    dedupe_key: str | None,
    as_json: bool,
    config: Path | None,
) -> None:
    """Enqueue one message and print its id, or enqueue a file of them. PAYLOAD is JSON, by default {}.

    Example: relay send order.placed '{"total": 12}' --key order-7
    """
    if file and payload is not None:
        raise click.UsageError("Give PAYLOAD or --file, not both.")
    if file and dedupe_key is not None:
        raise click.UsageError("--dedupe-key would drop every line of --file but the first. Leave one out.")
    headers = _headers(pairs)
    columns(topic, None, key, headers, delay, None, dedupe_key)  # so that no line is blamed for an option
    message = partial(Outgoing, topic, key=key, headers=headers, delay=delay, dedupe_key=dedupe_key)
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


def _headers(pairs: tuple[str, ...]) -> dict[str, str] | None:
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
