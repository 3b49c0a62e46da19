"""`amqp://` and `amqps://`: a RabbitMQ queue."""

import asyncio
import contextlib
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
        if not consumer.arrived and not consumer.lost:
            consumer.news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(consumer.news.wait(), FETCH_SECONDS)
        consumer.require_open()
        return [_incoming(*consumer.arrived.popleft()) for _ in range(min(most, len(consumer.arrived)))]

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

    async def start(self, settings: Any, queue: str, prefetch: int) -> None:
        async def consume() -> None:
            channel, call = self.session.channel, self.session.call
            channel.add_on_cancel_callback(lambda _: self._lose(f"the queue {queue} is gone"))
            await call(lambda done: channel.basic_qos(prefetch_count=prefetch, callback=done))
            await call(lambda done: channel.basic_consume(queue, self._deliver, callback=done))

        await self.session.open(settings, CONNECT_SECONDS, consume)

    def require_open(self) -> None:
        if self.lost:
            raise Lost(f"the connection to RabbitMQ was lost: {self.lost}")

    def _deliver(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        self.arrived.append((method, properties, body))
        self.news.set()

    def _lose(self, why: str) -> None:
        self.lost = why
        self.news.set()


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
        receipt=method.delivery_tag,
    )
