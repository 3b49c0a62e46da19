"""One connection's deliveries from a RabbitMQ queue. Their tags mean nothing on the next."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from relay.destinations.link import Lost
from relay.destinations.rabbitmq import Session, explain
from relay.sources.source import BYTES_IN_HAND, CONNECT_SECONDS, FETCH_SECONDS

OFFSET = "x-stream-offset"
Delivery = tuple[Any, Any, bytes]


class Consumer:
    def __init__(self, queue: str, prefetch: int) -> None:
        self.session = Session(lambda reason: self._lose(explain(reason)))
        self.tag = ""
        self.is_stream = False
        self._oldest: Delivery | None = None
        self._queue, self._prefetch = queue, prefetch
        self._arrived: deque[Delivery] = deque()
        self._bytes = 0
        self._news = asyncio.Event()
        self._lost: str | None = None
        self._is_cancelled = False
        self._waiting: int | None = None
        self._gate: _Gate | None = None

    @property
    def has_more(self) -> bool:
        return bool(self._arrived)

    async def start(self, settings: Any) -> None:
        async def prepare() -> None:
            channel = self.session.channel
            channel.add_on_cancel_callback(lambda _: self._lose(f"the queue {self._queue} is gone"))
            _keep_unreadable(channel)
            self._gate = _Gate(self.session.connection)
            await self.others()
            await self._find_whether_stream()
            await self._ask(channel.basic_qos, prefetch_count=self._prefetch)

        # By default pika drops the connection at 64 MB, and such a message would then block its queue.
        settings.max_inbound_message_body_size = settings.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT
        await self.session.open(settings, CONNECT_SECONDS, prepare)

    async def others(self) -> int:
        """How many consumers the queue has."""
        reply = await self._ask(self.session.channel.queue_declare, self._queue, passive=True)
        self._waiting = reply.message_count
        return int(reply.consumer_count)

    async def consume(self, after: int | None) -> None:
        """`after` is an offset, which only a stream has."""
        start = {OFFSET: "first" if after is None else after + 1} if self.is_stream else None
        reply = await self._ask(
            self.session.channel.basic_consume, self._queue, self._deliver, arguments=start
        )
        self.tag = reply.consumer_tag

    async def oldest(self) -> Delivery | None:
        """A stream's, or None if it has had no message yet."""
        if not self._oldest:
            await self._await_news()
        return self._oldest

    async def take(self, most: int) -> list[Delivery]:
        if self._is_cancelled and not self._arrived:
            raise Lost("the consumer was cancelled for a rest")
        if not self._arrived:
            await self._await_news()
        self._require_open()
        taken = [self._arrived.popleft() for _ in range(min(most, len(self._arrived)))]
        self._bytes -= sum(len(body) for _, _, body in taken)
        if self._gate and self._bytes < BYTES_IN_HAND:
            self._gate.open()
        return taken

    def acknowledge(self, last_tag: int) -> None:
        self._require_open()
        self.session.channel.basic_ack(last_tag, multiple=True)

    def waiting(self) -> int | None:
        """As of the last time, since the answer comes behind all deliveries that are on their way."""
        if self.is_stream:  # its count includes what has been read
            return None
        self._require_open()

        def note(frame: Any) -> None:
            self._waiting = frame.method.message_count

        self.session.channel.queue_declare(self._queue, passive=True, callback=note)
        return self._waiting

    async def cancel(self) -> None:
        """pika hands back whatever arrives from now on."""
        if not self._is_cancelled:
            self._is_cancelled = True
            if self._gate:
                self._gate.open()
            await self._ask(self.session.channel.basic_cancel, self.tag)

    async def close(self) -> None:
        if self._gate:
            self._gate.open()
        await self.session.close()

    async def _await_news(self) -> None:
        if not self._lost:
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), FETCH_SECONDS)
        self._require_open()

    async def _find_whether_stream(self) -> None:
        """AMQP cannot ask. But only a stream takes an offset, and others close the channel over it."""
        probe = await self.session.call(lambda done: self.session.connection.channel(on_open_callback=done))
        await self._ask(probe.basic_qos, prefetch_count=1)
        probe.add_on_cancel_callback(lambda _: self._lose(f"the queue {self._queue} is gone"))
        _keep_unreadable(probe)

        def note(_: object, method: Any, properties: Any, body: bytes) -> None:
            self._oldest = method, properties, body
            self._news.set()
            probe.close()

        def try_offset(done: Callable[[None], None]) -> None:
            def taken(_: object) -> None:
                self.is_stream = True
                done(None)

            probe.add_on_close_callback(lambda *_: None if self.is_stream else done(None))
            probe.basic_consume(self._queue, note, arguments={OFFSET: "first"}, callback=taken)

        await self.session.call(try_offset)

    async def _ask(self, method: Any, *arguments: object, **named: object) -> Any:
        async with asyncio.timeout(CONNECT_SECONDS):
            return (await self.session.call(lambda done: method(*arguments, **named, callback=done))).method

    def _require_open(self) -> None:
        if self._lost:
            raise Lost(f"the connection to RabbitMQ was lost: {self._lost}")

    def _deliver(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        self._arrived.append((method, properties, body))
        self._bytes += len(body)
        if self._gate and self._bytes >= BYTES_IN_HAND:
            self._gate.shut()
        self._news.set()

    def _lose(self, why: str) -> None:
        self._lost = why
        self._news.set()


class _Gate:
    """Stops reading the socket. RabbitMQ limits deliveries only by their number, and pika cannot pause."""

    def __init__(self, connection: Any) -> None:
        self._transport = transport = connection._transport
        self._is_shut = self._is_paused = False
        consume = transport._consume

        def consume_unless_shut() -> None:
            if self._is_shut:
                self._is_paused = True
                transport._nbio.remove_reader(transport._sock.fileno())
            else:
                consume()

        transport._consume = consume_unless_shut

    def shut(self) -> None:
        self._is_shut = True

    def open(self) -> None:
        transport, was_paused = self._transport, self._is_paused
        self._is_shut = self._is_paused = False
        if was_paused and transport._state == transport._STATE_ACTIVE:
            transport._nbio.set_reader(transport._sock.fileno(), transport._on_socket_readable)
            transport._nbio.add_callback_threadsafe(transport._on_socket_readable)  # TLS may hold some


def _keep_unreadable(channel: Any) -> None:
    """pika rejects a message whose headers it will not decode, and so deletes it. It has no hook for this."""
    deliver = channel._on_deliver

    def on_deliver(method_frame: Any, header_frame: Any, body: bytes) -> None:
        if header_frame.decode_error is not None:
            header_frame.properties.fault = f"its headers could not be read: {header_frame.decode_error}"
            header_frame.decode_error = None
        deliver(method_frame, header_frame, body)

    channel._on_deliver = on_deliver
