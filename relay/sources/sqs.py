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

from pool import call_off_loop
from relay.destinations.aws import AwsOptions, make_client
from relay.destinations.link import BrokerError
from relay.destinations.network import connecting
from relay.destinations.sqs import parse_queue, queue_url
from relay.sources.rows import Incoming
from relay.sources.source import BYTES_IN_HAND, CONNECT_SECONDS, Source, SourceOptions
from relay.store.database import Database

PER_CALL = 10
MOST_CALLS = 16
WAIT_SECONDS = 2
"""A drain lets a long poll end: one that was abandoned would still take messages, and hide them."""
LEAST_VISIBILITY, USUAL_VISIBILITY = 5, 30


@dataclass(frozen=True)
class SqsOptions(SourceOptions, AwsOptions):
    pass


class Sqs(Source):
    Options = SqsOptions
    kind = "sqs"
    counts_returns = True

    def __init__(self, name: str, address: str, options: SqsOptions) -> None:
        super().__init__(name, address, options)
        self._queue = parse_queue(self.settings_now()[0])
        self._client: Any = None
        self._calls = 1
        self._in_hand: list[str] = []
        self._hiding: asyncio.Task[None] | None = None

    async def open(self, database: Database) -> None:
        async with connecting(f"SQS {self._queue.name}", CONNECT_SECONDS, BotoCoreError, ClientError):
            self._client, self._url = await call_off_loop(self._connect)
            visibility = await call_off_loop(self._attribute, "VisibilityTimeout")
        self._visibility = USUAL_VISIBILITY if visibility is None else max(visibility, LEAST_VISIBILITY)

    async def fetch(self, most: int) -> list[Incoming]:
        """More calls at once while they come back full and small. A FIFO queue gives a group to one."""
        most = min(most, PER_CALL * self._calls)
        wait = WAIT_SECONDS if most <= PER_CALL else 0
        counts = [min(PER_CALL, most - before) for before in range(0, most, PER_CALL)]
        replies = await asyncio.gather(*(call_off_loop(self._receive, count, wait) for count in counts))
        messages = [_incoming(record, self._queue.name) for records in replies for record in records]
        fitting = BYTES_IN_HAND // (PER_CALL * max([1, *(len(message.body) for message in messages)]))
        self._calls = max(min(2 * (len(messages) // PER_CALL), fitting, MOST_CALLS), 1)
        if messages:
            self._hiding = asyncio.create_task(self._keep_hidden())
        return messages

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        self._stop_hiding()
        await self._for_all_in_hand(self._client.delete_message_batch)
        self._in_hand = []

    async def waiting(self) -> int | None:
        count: int | None = await call_off_loop(self._attribute, "ApproximateNumberOfMessages")
        return count

    async def close(self) -> None:
        self._stop_hiding()
        client, self._client, self._calls = self._client, None, 1
        if client:
            try:  # or else they would stay hidden until the queue's visibility timeout
                await self._for_all_in_hand(client.change_message_visibility_batch, VisibilityTimeout=0)
            finally:
                self._in_hand = []
                client.close()

    async def _keep_hidden(self) -> None:
        """Each further receive would count towards the queue's own dead-letter queue."""
        extend = self._client.change_message_visibility_batch
        while True:
            await asyncio.sleep(self._visibility / 3)
            with contextlib.suppress(BotoCoreError, ClientError, BrokerError):  # at worst they come again
                await self._for_all_in_hand(extend, VisibilityTimeout=self._visibility)

    def _stop_hiding(self) -> None:
        if self._hiding:
            self._hiding.cancel()

    async def _for_all_in_hand(self, batch_call: Callable[..., Any], **fields: object) -> None:
        entries = [
            {"Id": str(n), "ReceiptHandle": receipt, **fields} for n, receipt in enumerate(self._in_hand)
        ]
        calls = [
            partial(batch_call, QueueUrl=self._url, Entries=entries[start : start + PER_CALL])
            for start in range(0, len(entries), PER_CALL)
        ]
        for reply in await asyncio.gather(*map(call_off_loop, calls)):
            if failed := reply.get("Failed"):
                raise BrokerError(
                    f"SQS refused a receipt, and its message will come again: {failed[0]['Code']}"
                )

    def _connect(self) -> tuple[Any, str]:
        seconds, (_, options) = CONNECT_SECONDS, self.settings_now()
        client = make_client("sqs", self._queue.region, options, connect=seconds, read=2 * seconds)
        return client, queue_url(client, self._queue)

    def _attribute(self, name: str) -> int | None:
        """None for a role that may not ask."""
        with contextlib.suppress(ClientError, KeyError):
            reply = self._client.get_queue_attributes(QueueUrl=self._url, AttributeNames=[name])
            return int(reply["Attributes"][name])
        return None

    def _receive(self, count: int, wait: int) -> Any:
        in_hand = self._in_hand  # a call that outlives `close` must not add to the next connection's
        reply = self._client.receive_message(
            QueueUrl=self._url,
            MaxNumberOfMessages=count,
            WaitTimeSeconds=wait,
            VisibilityTimeout=self._visibility,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["MessageGroupId", "SentTimestamp"],
        )
        records = reply.get("Messages", [])
        in_hand += [record["ReceiptHandle"] for record in records]
        return records


def _incoming(record: dict[str, Any], queue: str) -> Incoming:
    attributes = record.get("MessageAttributes", {})
    headers = {name: value.get("StringValue", value.get("BinaryValue")) for name, value in attributes.items()}
    system = record.get("Attributes", {})
    group, is_fifo = system.get("MessageGroupId"), queue.endswith(".fifo")
    message = Incoming(
        topic=unquote(headers.get("relay-topic", queue)),
        body=record["Body"].encode(errors="surrogatepass"),
        key=group if is_fifo else None,
        headers=headers,
        upstream_id=headers.get("relay-id", record["MessageId"]),
        sent_at=int(system.get("SentTimestamp", 0)) / 1000 or None,
    )
    if "relay-id" in headers:
        message.fault = "its relay- attributes are not as a relay writes them"
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            _unwrap(message, headers)
            message.fault = None
    if group and not is_fifo:  # a standard queue keeps no order, and takes turns between groups
        message.headers = {"tenant": group, **message.headers}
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
