"""`amqp://` and `amqps://`: a RabbitMQ queue."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relay.destinations.link import Lost
from relay.destinations.network import TlsOptions
from relay.destinations.rabbitmq import PROPERTY_HEADERS, Session, explain, parameters
from relay.sources.broker import CONNECT_SECONDS, BrokerOptions, BrokerSource
from relay.sources.rows import text
from relay.sources.source import FETCH_SECONDS, Incoming
from relay.store.database import Database

REPLY_VIA = "relay-reply-via"
"""On a request, the name of the source whose broker is to get the reply."""


@dataclass(frozen=True)
class RabbitMQOptions(BrokerOptions, TlsOptions):
    queue: str | None = None
    prefetch: int = 500


class RabbitMQ(BrokerSource):
    Options = RabbitMQOptions
    has_secret_address = True
    takes_requests = True
    one_reader = True
    counts_returns = True

    def __init__(self, name: str, address: str, options: RabbitMQOptions) -> None:
        super().__init__(name, address, options)
        self.address = address
        self._parameters = parameters(address, options)
        # By default pika drops the connection at 64 MB, and such a message would then block its queue.
        self._parameters.max_inbound_message_body_size = self._parameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
        self._queue = options.queue or name
        if len(self._queue.encode()) > 255:
            raise ValueError("queue must be at most 255 bytes long")
        if not 0 < options.prefetch < 65536:
            raise ValueError("prefetch must be 1 to 65535")

    async def open(self, database: Database) -> None:
        self._consumer = _Consumer()
        await self._consumer.start(self._parameters, self._queue, self.options.prefetch)

    async def fetch(self, most: int) -> list[Incoming]:
        consumer = self._consumer
        if not consumer.tag:
            if await self._last_reader_lingers():
                await asyncio.sleep(FETCH_SECONDS)
                return []
            await consumer.consume()
        if consumer.cancelled and not consumer.arrived:
            raise Lost("the consumer was cancelled for a rest")
        if not consumer.arrived and not consumer.lost:
            consumer.news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(consumer.news.wait(), FETCH_SECONDS)
        consumer.require_open()
        return [_incoming(*consumer.arrived.popleft()) for _ in range(min(most, len(consumer.arrived)))]

    async def _last_reader_lingers(self) -> bool:
        """Its messages return when RabbitMQ misses its heartbeats, and later ones must not overtake them."""
        heartbeat = self._consumer.session.connection.params.heartbeat
        patience = 3 * (heartbeat if isinstance(heartbeat, int) and heartbeat else 60)
        if self.usurped_at is None or time.monotonic() > self.usurped_at + patience:
            return False
        if not await self._consumer.others():
            self.usurped_at = None
        return self.usurped_at is not None

    async def fetch_last(self) -> list[Incoming]:
        await self._consumer.cancel()
        return await self.fetch(self.options.prefetch) if self._consumer.arrived else []

    def row(self, message: Incoming) -> dict[str, Any]:
        row = super().row(message)
        if row["headers"].get("reply-to"):
            row["headers"][REPLY_VIA] = self.name
        return row

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        self._consumer.require_open()
        self._consumer.session.channel.basic_ack(messages[-1].receipt, multiple=True)

    async def close(self) -> None:
        await self._consumer.session.close()


class _Consumer:
    """One connection's deliveries. Their tags mean nothing on the next."""

    def __init__(self) -> None:
        self.session = Session(lambda reason: self._lose(explain(reason)))
        self.arrived: deque[tuple[Any, Any, bytes]] = deque()
        self.news = asyncio.Event()
        self.lost: str | None = None
        self.tag = ""
        self.cancelled = False

    async def start(self, settings: Any, queue: str, prefetch: int) -> None:
        async def prepare() -> None:
            channel = self.session.channel
            channel.add_on_cancel_callback(lambda _: self._lose(f"the queue {queue} is gone"))
            _keep_unreadable(channel)
            await self._ask(channel.basic_qos, prefetch_count=prefetch)

        self._queue = queue
        await self.session.open(settings, CONNECT_SECONDS, prepare)

    async def others(self) -> int:
        reply = await self._ask(self.session.channel.queue_declare, self._queue, passive=True)
        return int(reply.consumer_count)

    async def consume(self) -> None:
        reply = await self._ask(self.session.channel.basic_consume, self._queue, self._deliver)
        self.tag = reply.consumer_tag

    async def cancel(self) -> None:
        if self.tag and not self.cancelled:
            self.cancelled = True
            await self._ask(self.session.channel.basic_cancel, self.tag)

    async def _ask(self, method: Any, *arguments: object, **named: object) -> Any:
        async with asyncio.timeout(CONNECT_SECONDS):
            return (await self.session.call(lambda done: method(*arguments, **named, callback=done))).method

    def require_open(self) -> None:
        if self.lost:
            raise Lost(f"the connection to RabbitMQ was lost: {self.lost}")

    def _deliver(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        self.arrived.append((method, properties, body))
        self.news.set()

    def _lose(self, why: str) -> None:
        self.lost = why
        self.news.set()


def _keep_unreadable(channel: Any) -> None:
    """pika rejects a message whose headers it will not decode, and so deletes it. It has no hook for this."""
    deliver = channel._on_deliver

    def on_deliver(method_frame: Any, header_frame: Any, body: bytes) -> None:
        if header_frame.decode_error is not None:
            header_frame.properties.fault = f"its headers could not be read: {header_frame.decode_error}"
            header_frame.decode_error = None
        deliver(method_frame, header_frame, body)

    channel._on_deliver = on_deliver


def _incoming(method: Any, properties: Any, body: bytes) -> Incoming:
    headers = dict(properties.headers or {})
    for name in PROPERTY_HEADERS:
        if (value := getattr(properties, name.replace("-", "_"))) is not None:
            headers[name] = value
    id, reply_to = properties.message_id, properties.reply_to
    return Incoming(
        topic=text(headers.get("relay-topic", method.routing_key)),
        body=body,
        key=text(headers["relay-key"]) if "relay-key" in headers else None,
        headers=headers,
        upstream_id=id,
        # A client that asks again from a new queue must be answered there.
        identity=(id, reply_to, properties.correlation_id) if id and reply_to else None,
        binary=properties.content_type == "application/octet-stream" and "relay-topic" in headers,
        fault=getattr(properties, "fault", None),
        receipt=method.delivery_tag,
    )
