"""`sqs://`: an Amazon SQS queue, standard or FIFO."""

import asyncio
import contextlib
import json
from base64 import b64decode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

from botocore.exceptions import BotoCoreError, ClientError

from pool.service import call as on_a_thread
from relay.destinations.aws import AwsOptions, make_client
from relay.destinations.link import BrokerError
from relay.destinations.network import connecting
from relay.destinations.sqs import Queue
from relay.sources.broker import CONNECT_SECONDS, BrokerOptions, BrokerSource
from relay.sources.source import Incoming
from relay.store.database import Database

PER_CALL = 10
MOST_CALLS = 16
WAIT_SECONDS = 2
"""A drain lets a long poll end: one that was abandoned would still take messages, and hide them."""


@dataclass(frozen=True)
class SqsOptions(BrokerOptions, AwsOptions):
    pass


class Sqs(BrokerSource):
    Options = SqsOptions

    def __init__(self, name: str, address: str, options: SqsOptions) -> None:
        super().__init__(name, address, options)
        self._queue = Queue.parse(address)
        self._client: Any = None
        self._last_count = 0
        self._in_hand: list[str] = []

    async def open(self, database: Database) -> None:
        async with connecting(f"SQS {self._queue.name}", CONNECT_SECONDS, BotoCoreError, ClientError):
            self._client, self._url = await on_a_thread(self._connect)

    async def fetch(self, most: int) -> list[Incoming]:
        """More calls at once while they come back full. A FIFO queue gives each group to only one."""
        most = min(most, PER_CALL * min(max(2 * (self._last_count // PER_CALL), 1), MOST_CALLS))
        wait = WAIT_SECONDS if most <= PER_CALL else 0
        counts = [min(PER_CALL, most - before) for before in range(0, most, PER_CALL)]
        replies = await asyncio.gather(*(on_a_thread(self._receive, count, wait) for count in counts))
        messages = [_incoming(record, self._queue.name) for records in replies for record in records]
        self._last_count = len(messages)
        return messages

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        await self._for_all_in_hand(self._client.delete_message_batch)

    async def close(self) -> None:
        client, self._client, self._last_count = self._client, None, 0
        if client:
            try:  # or else they would stay hidden until the queue's visibility timeout
                await self._for_all_in_hand(client.change_message_visibility_batch, VisibilityTimeout=0)
            finally:
                self._in_hand = []
                client.close()

    async def _for_all_in_hand(self, batch_call: Callable[..., Any], **fields: object) -> None:
        entries = [
            {"Id": str(n), "ReceiptHandle": receipt, **fields} for n, receipt in enumerate(self._in_hand)
        ]
        calls = [
            partial(batch_call, QueueUrl=self._url, Entries=entries[start : start + PER_CALL])
            for start in range(0, len(entries), PER_CALL)
        ]
        for reply in await asyncio.gather(*map(on_a_thread, calls)):
            if failed := reply.get("Failed"):
                raise BrokerError(
                    f"SQS refused a receipt, and its message will come again: {failed[0]['Code']}"
                )
        self._in_hand = []

    def _connect(self) -> tuple[Any, str]:
        seconds = CONNECT_SECONDS
        client = make_client("sqs", self._queue.region, self.options, connect=seconds, read=2 * seconds)
        return client, self._queue.url(client)

    def _receive(self, count: int, wait: int) -> Any:
        in_hand = self._in_hand  # a call that outlives `close` must not add to the next connection's
        reply = self._client.receive_message(
            QueueUrl=self._url,
            MaxNumberOfMessages=count,
            WaitTimeSeconds=wait,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["MessageGroupId"],
        )
        records = reply.get("Messages", [])
        in_hand += [record["ReceiptHandle"] for record in records]
        return records


def _incoming(record: dict[str, Any], queue: str) -> Incoming:
    attributes = record.get("MessageAttributes", {})
    headers = {name: value.get("StringValue", value.get("BinaryValue")) for name, value in attributes.items()}
    message = Incoming(
        topic=unquote(headers.get("relay-topic", queue)),
        body=record["Body"].encode(errors="surrogatepass"),
        key=record.get("Attributes", {}).get("MessageGroupId"),
        headers=headers,
        upstream_id=headers.get("relay-id", record["MessageId"]),
    )
    if "relay-id" in headers:
        message.fault = "its relay- attributes are not as a relay writes them"
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            _unwrap(message, headers)
            message.fault = None
    return message


def _unwrap(message: Incoming, attributes: dict[str, Any]) -> None:
    """Undoes what the SQS destination does to fit a message into SQS's limits."""
    message.key = unquote(attributes["relay-key"]) if "relay-key" in attributes else None
    if "relay-headers" in attributes:
        message.headers = dict(json.loads(attributes["relay-headers"]))
    match attributes.get("relay-encoding"):
        case "base64":
            message.body = b64decode(message.body, validate=True)
        case "empty":
            message.body = b""
