"""`amqp://` and `amqps://`: persistent, mandatory messages, acknowledged by publisher confirms."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import pika
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.channel import Channel
from pika.exceptions import ChannelClosedByBroker, ShortStringTooLong
from pika.spec import Basic

from relay.destinations.addresses import query_of
from relay.destinations.broker import Broker
from relay.destinations.headers import folded, unicode_headers
from relay.destinations.link import Answers, BrokerError, Link, Lost, Suspect
from relay.destinations.network import TlsOptions, connecting, describe, split_url
from relay.destinations.template import Template, template
from relay.errors import Reject, Unreachable
from relay.message import Message

# pika logs each failed connection as several tracebacks. The relay reports it once.
logging.getLogger("pika").setLevel(logging.CRITICAL)

ACCESS_REFUSED, PRECONDITION_FAILED = 403, 406
PIKA_QUERY = [name.removeprefix("_set_url_") for name in vars(pika.URLParameters) if "_set_url_" in name]
# As RabbitMQ's own tools write them.
FILES_IN_QUERY = {"cacertfile": "ca_file", "certfile": "cert_file", "keyfile": "key_file"}
OTHER_QUERY = ("connection_timeout", "verify", "server_name_indication", "auth_mechanism")
ROUTING_HEADERS = ("CC", "BCC")
PROPERTY_HEADERS = ("content-type", "content-encoding", "correlation-id", "reply-to")


@dataclass(frozen=True)
class RabbitMQOptions(TlsOptions):
    exchange: str = ""
    routing_key: str = "{topic}"


class RabbitMQ(Broker):
    Options = RabbitMQOptions

    def configure(self, address: str, options: RabbitMQOptions) -> None:
        self._parameters = parameters(address, options)
        self._routing_key = template("routing_key", options.routing_key)
        if len(options.exchange.encode()) > 255:
            raise ValueError("exchange must be at most 255 bytes long")

    async def connect(self) -> Link:
        link = _Publisher(self.options.exchange, self._routing_key, self.patience)
        await link.session.open(self._parameters, self.patience, link.prepare)
        return link


def parameters(url: str, tls: TlsOptions) -> pika.URLParameters:
    """Raises ValueError. The URL's query takes pika's settings, such as `heartbeat`, and RabbitMQ's."""
    parts = split_url(url, "amqp://user:password@host:5672/vhost")
    query = query_of(parts, [*PIKA_QUERY, *FILES_IN_QUERY, *OTHER_QUERY])
    files: dict[str, Any] = {
        FILES_IN_QUERY[name]: Path(query[name]) for name in FILES_IN_QUERY if name in query
    }
    tls = replace(tls, **files, tls_verify=tls.tls_verify and query.get("verify") != "verify_none")
    tls.check_tls(in_use=parts.scheme == "amqps")
    own = {name: value for name, value in query.items() if name in PIKA_QUERY}
    path = "/" if parts.path == "//" else parts.path  # Celery's way to write the default virtual host
    if "/" in path[1:]:
        raise ValueError("the address's virtual host has a /. Write it as %2F")
    try:
        result = pika.URLParameters(parts._replace(path=path, query=urlencode(own)).geturl())
    except (ValueError, TypeError, SyntaxError):
        raise ValueError(f"pika does not accept the value of {' or '.join(own)} in the address") from None
    if (mechanism := query.get("auth_mechanism", "plain").lower()) == "external":
        result.credentials = pika.credentials.ExternalCredentials()
    elif mechanism not in ("plain", "amqplain"):
        raise ValueError("the address's auth_mechanism must be plain or external")
    if parts.scheme == "amqps":
        server_name = query.get("server_name_indication") or parts.hostname
        result.ssl_options = pika.SSLOptions(tls.tls_context(), server_name)
    result.client_properties = {"connection_name": "outbox-relay", **(result.client_properties or {})}
    return result


class Session:
    """A connection with one channel, as awaitables. `on_lost` is told when either of them ends."""

    connection: AsyncioConnection
    channel: Channel

    def __init__(self, on_lost: Callable[[BaseException], None]) -> None:
        self._on_lost = on_lost
        self._ended: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._disconnected = asyncio.Event()

    async def open(self, settings: pika.URLParameters, seconds: float, prepare: Callable[[], Any]) -> None:
        """Connects and awaits `prepare()`, or raises `Unreachable`."""

        def connect(opened: Callable[..., None]) -> None:
            self.connection = AsyncioConnection(settings, opened, self._closed, self._closed)

        async with connecting(f"RabbitMQ at {settings.host}:{settings.port}", seconds, Lost):
            try:
                await self.call(connect)
                self.channel = await self.call(lambda done: self.connection.channel(on_open_callback=done))
                self.channel.add_on_close_callback(self._end)
                await prepare()
            except BaseException:
                self._start_closing()
                raise

    async def call(self, start: Callable[[Callable[..., None]], object]) -> Any:
        """Gives `start` a callback, and returns what pika passes to it. Raises `Lost`."""
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if not self._ended.done():
            start(answer.set_result)
        await asyncio.wait([answer, self._ended], return_when=asyncio.FIRST_COMPLETED)
        if self._ended.done():
            raise Lost(explain(self._ended.result()))
        return answer.result()

    async def close(self) -> None:
        self._start_closing()
        await self._disconnected.wait()

    def _start_closing(self) -> None:
        if not (self.connection.is_closing or self.connection.is_closed):
            self.connection.close()

    def _closed(self, connection: object, reason: BaseException) -> None:
        self._disconnected.set()
        self._end(connection, reason)

    def _end(self, _: object, reason: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_result(reason)
            self._on_lost(reason)


def explain(reason: BaseException) -> str:
    """pika wraps the cause of a failure in several layers."""
    layers = [*reason.args, getattr(reason, "exception", None), *getattr(reason, "exceptions", ())]
    if causes := [layer for layer in layers if isinstance(layer, BaseException)]:
        return explain(causes[-1])
    return getattr(reason, "reply_text", None) or describe(reason)


class _Unconfirmed(NamedTuple):
    answers: Answers
    position: int
    message_id: str
    routing_key: str


class _Publisher(Link):
    def __init__(self, exchange: str, routing_key: Template, patience: float) -> None:
        super().__init__()
        self.session = Session(self._lost)
        self._exchange = exchange
        self._routing_key = routing_key
        self._patience = patience
        self._tag = 0
        self._unconfirmed: dict[int, _Unconfirmed] = {}
        self._alarm: Unreachable | None = None

    async def prepare(self) -> None:
        connection, channel = self.session.connection, self.session.channel
        connection.add_on_connection_blocked_callback(self._blocked)
        connection.add_on_connection_unblocked_callback(self._unblocked)
        channel.add_on_return_callback(self._returned)
        await self.session.call(lambda done: channel.confirm_delivery(self._confirmed, done))
        if self._exchange:
            await self.session.call(
                lambda done: channel.exchange_declare(self._exchange, passive=True, callback=done)
            )

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        if self._alarm:
            answers.give_rest(self._alarm)
            return
        publish = self.session.channel.basic_publish
        for index, message in enumerate(messages):
            try:
                routing_key = self._routing_key(message)
                publish(self._exchange, routing_key, message.body, _properties(message), mandatory=True)
            except Reject as error:
                answers.give(index, error)
            except ShortStringTooLong:
                answers.give(index, Reject("a routing key, header name or property is over AMQP's 255 bytes"))
            else:
                self._tag += 1
                self._unconfirmed[self._tag] = _Unconfirmed(answers, index, message.id_text, routing_key)

    async def close(self) -> None:
        await self.session.close()

    def _confirmed(self, frame: Any) -> None:
        method = frame.method
        result = (
            None if isinstance(method, Basic.Ack) else Unreachable("RabbitMQ refused it: is a queue full?")
        )
        last = method.delivery_tag
        for tag in list(takewhile(lambda tag: tag <= last, self._unconfirmed)) if method.multiple else [last]:
            if sent := self._unconfirmed.pop(tag, None):
                sent.answers.give(sent.position, result)

    def _returned(self, _: object, method: Any, properties: Any, body: bytes) -> None:
        """An unroutable message is confirmed too, but only after this."""
        error = BrokerError(
            f"{method.reply_text}: no queue is bound to exchange {self._exchange!r} "
            f"for routing key {method.routing_key!r}"
        )
        for sent in self._unconfirmed.values():
            if sent.message_id == properties.message_id and sent.routing_key == method.routing_key:
                sent.answers.give(sent.position, error)

    def _blocked(self, _: object, frame: Any) -> None:
        """The link stays, since each new one would leave another copy for when the alarm ends."""
        alarm = self._alarm = Unreachable(
            f"RabbitMQ blocks publishers during an alarm: {frame.method.reason}"
        )

        def give_up() -> None:
            if self._alarm is alarm:
                self.fail_waiting(alarm)

        asyncio.get_running_loop().call_later(self._patience, give_up)

    def _unblocked(self, *_: object) -> None:
        self._alarm = None

    def _lost(self, reason: BaseException) -> None:
        text = explain(reason)
        if not isinstance(reason, ChannelClosedByBroker):
            self.lose(Lost(f"the connection to RabbitMQ was lost: {text}"))
            return
        if reason.reply_code == ACCESS_REFUSED and "to topic" not in text:  # the latter is one routing key's
            self.lose(Unreachable(f"RabbitMQ refused it: {text}"))
            return
        too_large = reason.reply_code == PRECONDITION_FAILED and "message size" in text
        self.lose(Suspect((Reject if too_large else BrokerError)(f"RabbitMQ refused it: {text}")))


def _properties(message: Message) -> pika.BasicProperties:
    headers: dict[str, Any] = {"relay-topic": message.topic}
    if message.key is not None:
        headers["relay-key"] = message.key
    properties = pika.BasicProperties(
        content_type="application/octet-stream" if message.binary else "application/json",
        delivery_mode=2,
        message_id=message.id_text,
        type=message.topic,
        headers=headers,
    )
    if own := message.headers:
        headers |= unicode_headers(own, ROUTING_HEADERS)
        for name, value in own.items():
            if folded(name) in PROPERTY_HEADERS:
                setattr(properties, folded(name).replace("-", "_"), value)
    return properties
