"""`mqtt://` and `mqtts://`: MQTT 5, acknowledged by the broker's PUBACK."""

import asyncio
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from socket import SHUT_RDWR
from typing import Any
from urllib.parse import unquote
from uuid import uuid4

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from relay.destinations.addresses import split_cluster_url
from relay.destinations.broker import Broker
from relay.destinations.headers import ascii_headers, escaped
from relay.destinations.link import Answers, BrokerError, Link, Lost, Result, Suspect
from relay.destinations.network import TlsOptions, connecting
from relay.destinations.template import template
from relay.errors import Reject, Unreachable
from relay.message import Message

EXAMPLE = "mqtt://user:password@host:1883"
MAX_PACKET_BYTES = 2**28 - 1
KEEPALIVE_SECONDS = 30
NO_SUBSCRIBERS, NOT_AUTHORIZED, QUOTA_EXCEEDED = 0x10, 0x87, 0x97
# An invalid topic, a packet that is too large, an invalid payload.
HOPELESS = (0x90, 0x95, 0x99)
_is_topic = re.compile("[^+#\x00-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe\uffff]+").fullmatch


@dataclass(frozen=True)
class MqttOptions(TlsOptions):
    mqtt_topic: str = "{topic}"
    retain: bool = False
    require_subscriber: bool = True


class Mqtt(Broker):
    Options = MqttOptions

    def configure(self, address: str, options: MqttOptions) -> None:
        self._parts, servers = split_cluster_url(address, EXAMPLE)
        if len(servers) > 1:
            raise ValueError("the address may name only one server")
        options.check_tls(in_use=self._parts.scheme == "mqtts")
        self._place = f"MQTT at {servers[0]}"
        self._topic = template("mqtt_topic", options.mqtt_topic)

    async def connect(self) -> Link:
        parts, is_secure = self._parts, self._parts.scheme == "mqtts"
        link = _Publisher(self._checked_topic, self.options)
        if parts.username or parts.password:
            link.client.username_pw_set(
                unquote(parts.username or ""), parts.password and unquote(parts.password)
            )
        if is_secure:
            link.client.tls_set_context(self.options.tls_context())
        async with connecting(self._place, self.patience, Lost):
            try:
                await link.connect(parts.hostname or "", parts.port or (8883 if is_secure else 1883))
            except BaseException:
                await link.close()
                raise
        return link

    def _checked_topic(self, message: Message) -> str:
        if not _is_topic(topic := self._topic(message)) or len(topic.encode()) > 65535:
            raise Reject(f"{topic[:300]!r} is not an MQTT topic: text without +, # or control characters")
        # Otherwise a topic could be a command, such as $CONTROL/dynamic-security/v1.
        if topic[0] == "$" and not self.options.mqtt_topic.startswith("$"):
            raise Reject(f"{topic!r} starts with $, which MQTT keeps for the broker's own topics")
        return topic


class _Publisher(Link):
    """paho runs on a thread of its own, and each of its callbacks is passed to the loop."""

    def __init__(self, topic: Callable[[Message], str], options: MqttOptions) -> None:
        super().__init__()
        self._topic, self._options = topic, options
        self._loop = asyncio.get_running_loop()
        self._accepted: asyncio.Future[Any] = self._loop.create_future()
        self._unanswered: dict[int, tuple[Answers, int, str]] = {}
        self.client = client = Client(
            CallbackAPIVersion.VERSION2,
            f"relay{uuid4().hex[:18]}",  # a broker ends the session of another client with the same id
            protocol=MQTTProtocolVersion.MQTTv5,
            reconnect_on_failure=False,
        )
        client.max_inflight_messages = 0  # `publish` keeps to the broker's own limit
        client.on_connect = lambda _, __, ___, code, limits: self._on_loop(self._connected, code, limits)
        client.on_publish = lambda _, __, mid, code, ___: self._on_loop(self._answered, mid, code)
        client.on_disconnect = lambda _, __, ___, code, ____: self._on_loop(self._disconnected, code)

    async def connect(self, host: str, port: int) -> None:
        threading.Thread(target=self._run, args=(host, port), name="relay-mqtt", daemon=True).start()
        limits = await self._accepted
        if isinstance(limits, Exception):
            raise limits
        if getattr(limits, "MaximumQoS", 2) < 1:
            raise Lost("it takes only QoS 0, and so acknowledges nothing")
        if self._options.retain and not getattr(limits, "RetainAvailable", 1):
            raise Lost("it retains no messages, and the route has retain = true")
        self._room = asyncio.Semaphore(min(getattr(limits, "ReceiveMaximum", 1000), 1000))
        self._max_bytes = getattr(limits, "MaximumPacketSize", MAX_PACKET_BYTES)

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        for index, message in enumerate(messages):
            try:
                topic, properties = self._topic(message), _properties(message)
                size = 9 + len(topic.encode()) + len(properties.pack()) + len(message.body)
                if size > self._max_bytes:
                    raise Reject(f"its {size} bytes are over the broker's limit of {self._max_bytes}")
            except Reject as error:
                answers.give(index, error)
                continue
            await self._room.acquire()
            if not self.open:
                return
            sent = self.client.publish(topic, message.body, 1, self._options.retain, properties)
            self._unanswered[sent.mid] = answers, index, topic

    async def close(self) -> None:
        self.open = False
        self.client.disconnect()
        if connection := self.client.socket():  # a broker that hangs would never let the thread end
            with suppress(OSError):
                connection.shutdown(SHUT_RDWR)  # type: ignore[attr-defined]

    def _run(self, host: str, port: int) -> None:
        try:
            self.client.connect(host, port, KEEPALIVE_SECONDS, clean_start=True)
            self.client.loop_start() if self.open else self.client.disconnect()
        except Exception as error:
            self._on_loop(self._settle_connecting, error if isinstance(error, OSError) else Lost(repr(error)))

    def _on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)

    def _settle_connecting(self, outcome: object) -> None:
        if not self._accepted.done():
            self._accepted.set_result(outcome)

    def _connected(self, code: Any, limits: object) -> None:
        self._settle_connecting(Lost(f"it refused the connection: {code}") if code.is_failure else limits)

    def _disconnected(self, code: Any) -> None:
        error = Lost(f"the connection to the MQTT broker was lost: {code}")
        self._settle_connecting(error)
        # A broker may hang up on one message rather than refuse it.
        self.lose(Suspect(Reject(str(error))) if code.value in HOPELESS else error)

    def _answered(self, mid: int, code: Any) -> None:
        if sent := self._unanswered.pop(mid, None):
            self._room.release()
            answers, index, topic = sent
            answers.give(index, self._result(code, topic))

    def _result(self, code: Any, topic: str) -> Result:
        options = self._options
        if code.value == NO_SUBSCRIBERS and options.require_subscriber and not options.retain:
            return BrokerError(f"nobody subscribes to the MQTT topic {topic!r}, so the broker dropped it")
        if not code.is_failure:
            return None
        text = f"the MQTT broker refused it for {topic!r}: {code}"
        if code.value == QUOTA_EXCEEDED or (code.value == NOT_AUTHORIZED and "{" not in options.mqtt_topic):
            return Unreachable(text)
        return (Reject if code.value in HOPELESS else BrokerError)(text)


def _properties(message: Message) -> Any:
    """Values are percent-encoded, since a broker may hang up on text with control characters."""
    headers = {"relay-id": message.id_text, "relay-topic": escaped(message.topic)}
    if message.key is not None:
        headers["relay-key"] = escaped(message.key)
    properties: Any = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
    properties.ContentType = "application/octet-stream" if message.binary else "application/json"
    properties.UserProperty = [*headers.items(), *ascii_headers(message.headers, lambda _: False).items()]
    return properties
