"""`amqp://` and `amqps://`: a RabbitMQ queue."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from relay.destinations.network import TlsOptions
from relay.destinations.rabbitmq import PROPERTY_HEADERS, parameters
from relay.sources.rabbitmq_consumer import OFFSET, Consumer
from relay.sources.rows import Incoming, text
from relay.sources.source import FETCH_SECONDS, Source, SourceOptions
from relay.store.database import Database

REPLY_VIA = "relay-reply-via"
"""On a request, the name of the source whose broker is to get the reply."""


@dataclass(frozen=True)
class RabbitMQOptions(SourceOptions, TlsOptions):
    queue: str | None = None
    prefetch: int = 500


class RabbitMQ(Source):
    Options = RabbitMQOptions
    kind = "rabbitmq"
    has_secret_address = True
    takes_requests = True
    one_reader = True
    counts_returns = True

    def __init__(self, name: str, address: str, options: RabbitMQOptions) -> None:
        super().__init__(name, address, options)
        parameters(*self.settings_now())
        self._queue = options.queue or name
        if len(self._queue.encode()) > 255:
            raise ValueError("queue must be at most 255 bytes long")
        if not 0 < options.prefetch < 65536:
            raise ValueError("prefetch must be 1 to 65535")

    async def open(self, database: Database) -> None:
        self._database, self._consumer = database, Consumer(self._queue, self.options.prefetch)
        self._offset: int | None = None
        await self._consumer.start(parameters(*self.settings_now()))

    async def fetch(self, most: int) -> list[Incoming]:
        consumer = self._consumer
        if not consumer.tag:
            if consumer.is_stream and not await self._find_place():
                return []
            if await self._last_reader_lingers():
                await asyncio.sleep(FETCH_SECONDS)
                return []
            await consumer.consume(after=self._offset)
        messages = [self._incoming(*delivery) for delivery in await consumer.take(most)]
        if consumer.is_stream and messages and self._offset is not None:
            # Only at the start: later gaps may be the stream's own records of its readers.
            if (missed := (messages[0].receipt[1] or 0) - self._offset - 1) > 0:
                self.losses.append(f"RabbitMQ deleted up to {missed:,} of the stream {self._queue} unread.")
            self._offset = None
        return messages

    async def _find_place(self) -> bool:
        """False while the stream is empty. One that was made anew is known by its first message."""
        if not (delivery := await self._consumer.oldest()):
            return False
        oldest = self._incoming(*delivery)
        digest = sha256(ascii((oldest.upstream_id, oldest.sent_at)).encode() + oldest.body).hexdigest()
        self._head = digest if oldest.receipt[1] == 0 else None
        stored = await self._database.all("stream_offset", self.name, self._queue, self._head)
        self._offset = stored[0][0] if stored else None
        return True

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
        if not self._consumer.tag:
            return []
        await self._consumer.cancel()
        return await self.fetch(self.options.prefetch) if self._consumer.has_more else []

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        tag, offset = messages[-1].receipt
        if offset is not None:  # a stream does not remember its readers
            await self._database.all("save_stream_offset", self.name, self._queue, self._head, offset)
        self._consumer.acknowledge(tag)

    async def waiting(self) -> int | None:
        return self._consumer.waiting()

    async def close(self) -> None:
        await self._consumer.close()

    def _incoming(self, method: Any, properties: Any, body: bytes) -> Incoming:
        headers = dict(properties.headers or {})
        for name in PROPERTY_HEADERS:
            if (value := getattr(properties, name.replace("-", "_"))) is not None:
                headers[name] = value
        id, reply_to = properties.message_id, properties.reply_to
        offset = headers.get(OFFSET) if self._consumer.is_stream else None
        identity: object = None
        if id and reply_to:  # a client that asks again from a new queue must be answered there
            identity = id, reply_to, properties.correlation_id
        elif not id and offset is not None:
            identity = self._queue, offset
        return Incoming(
            topic=text(headers.get("relay-topic", method.routing_key)),
            body=body,
            key=text(headers["relay-key"]) if "relay-key" in headers else None,
            headers=headers,
            upstream_id=id,
            identity=identity,
            binary=properties.content_type == "application/octet-stream" and "relay-topic" in headers,
            sent_at=properties.timestamp,
            own_headers={REPLY_VIA: self.name} if headers.get("reply-to") else {},
            fault=getattr(properties, "fault", None),
            receipt=(method.delivery_tag, offset),
        )
