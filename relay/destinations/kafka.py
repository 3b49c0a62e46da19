"""`kafka://` and `kafkas://`: an idempotent producer, acknowledged by every in-sync replica."""

import asyncio
import logging
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal
from urllib.parse import unquote

from confluent_kafka import KafkaError, KafkaException, Producer

from pool import Secret
from relay.destinations.broker import Broker
from relay.destinations.headers import unicode_headers
from relay.destinations.link import Answers, BrokerError, Link, Lost, Suspect
from relay.destinations.network import TlsOptions, connecting, split_cluster_url
from relay.destinations.template import Template, template
from relay.errors import Reject
from relay.message import Message
from relay.options import RouteOptions

# librdkafka logs every failed connection. The relay reports it once.
client_log = logging.getLogger("librdkafka")
client_log.setLevel(logging.CRITICAL)

EXAMPLE = "kafka://user:password@host:9092,other:9092"
BUSY_POLL_SECONDS = 0.001
IDLE_POLL_SECONDS = 1.0
# Each of these would let a message count as delivered without the replicas' acknowledgement.
FIXED = ("acks", "request.required.acks", "delivery.report.only.error", "transactional.id")
# A broker gives these for a whole record batch, whichever of its records is at fault.
BATCH_FAULTS = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE, KafkaError.INVALID_RECORD)
_is_topic = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}").fullmatch


@dataclass(frozen=True)
class KafkaClientOptions(TlsOptions):
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    client: dict[str, Secret | int | bool] = field(default_factory=dict)


@dataclass(frozen=True)
class KafkaOptions(KafkaClientOptions):
    kafka_topic: str = "{topic}"
    tombstones: bool = False


class Kafka(Broker):
    Options = KafkaOptions

    def __init__(self, name: str, route: RouteOptions, options: KafkaOptions) -> None:
        super().__init__(name, route, options)
        self._topic = template("kafka_topic", options.kafka_topic)
        self.settings = {
            "enable.idempotence": True,
            "acks": "all",
            "partitioner": "murmur2_random",  # Java's, so that keys keep their partitions
            "linger.ms": 1,  # time to hand over a batch; with 0 it leaves in scraps
            "message.timeout.ms": min(max(int(route.timeout * 800), 1), 2**31 - 1),
            "topic.metadata.propagation.max.ms": 1000,  # how long a missing topic holds up its batch
            "topic.metadata.refresh.interval.ms": 10_000,  # and how soon it is found once it exists
            **client_settings(route.to, options),
        }
        if fixed := [name for name in _passed_through(options) if name.removeprefix("topic.") in FIXED]:
            raise ValueError(f"client cannot set {fixed[0]}: the relay always waits for acks=all")
        if options.client:
            try:
                Producer({**self.settings, "bootstrap.servers": "", "metadata.broker.list": ""})
            except KafkaException as error:
                raise ValueError(f"client: {error.args[0].str()}") from None

    async def connect(self) -> Link:
        link = _Producer(self.settings, self._topic, self.options.tombstones)
        async with connecting(f"Kafka at {self.settings['bootstrap.servers']}", self.patience, Lost):
            try:
                await link.wait_for_cluster()
            except BaseException:
                await link.close()
                raise
        return link


def client_settings(url: str | None, options: KafkaClientOptions) -> dict[str, Any]:
    """librdkafka's settings for reaching a cluster, for a producer or a consumer. Raises ValueError."""
    parts, servers = split_cluster_url(url, EXAMPLE)
    secure = parts.scheme == "kafkas"
    options.check_tls(in_use=secure)
    protocol = "ssl" if secure else "plaintext"
    settings: dict[str, Any] = {
        "bootstrap.servers": ",".join(servers),
        "client.id": "outbox-relay",
        "security.protocol": f"sasl_{protocol}" if parts.username else protocol,
        "socket.keepalive.enable": True,
        "logger": client_log,
    }
    if parts.username:
        settings["sasl.mechanism"] = options.sasl_mechanism
        settings["sasl.username"] = unquote(parts.username)
        settings["sasl.password"] = unquote(parts.password or "")
    files = {
        "ca": options.ca_file,
        "certificate": options.cert_file,
        "key": options.key_file or options.cert_file,
    }
    settings |= {f"ssl.{name}.location": str(path) for name, path in files.items() if path}
    if not options.tls_verify:
        settings["enable.ssl.certificate.verification"] = False
        settings["ssl.endpoint.identification.algorithm"] = "none"
    return settings | _passed_through(options)


def _passed_through(options: KafkaClientOptions) -> dict[str, str]:
    """An environment variable's name cannot hold dots."""
    return {name.lower().replace("_", "."): str(value) for name, value in options.client.items()}


class _Producer(Link):
    """Polls on the loop. A polling thread would wait for the GIL once for each delivery report."""

    def __init__(self, settings: dict[str, Any], topic: Template, tombstones: bool) -> None:
        super().__init__()
        self._topic = topic
        self._tombstones = tombstones
        self._last_error = ""
        self._all_down = False
        self._producer = Producer({**settings, "error_cb": self._failed})
        self._loop = asyncio.get_running_loop()
        self._polling = self._loop.call_later(IDLE_POLL_SECONDS, self._poll)

    async def wait_for_cluster(self) -> None:
        while True:
            try:
                self._producer.cluster_id(timeout=0)
            except (KafkaException, RuntimeError):
                self._producer.poll(0)
            else:
                return
            if self._all_down:
                raise Lost(self._last_error or "no broker answers")
            await asyncio.sleep(0.005)

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        produce, reported = self._producer.produce, self._reported
        topics = set()
        for index, message in enumerate(messages):
            headers: list[Any] = [("id", message.id_text), ("relay-topic", message.topic)]
            if message.headers:
                headers += unicode_headers(message.headers, ("id",)).items()
            value = None if self._tombstones and _is_empty(message) else message.body
            try:
                topic = self._topic(message)
                if topic not in topics and not _is_topic(topic):
                    raise Reject(
                        f"{topic!r} is not a Kafka topic: up to 249 letters, digits, '.', '_' and '-'"
                    )
                topics.add(topic)
                produce(
                    topic, value, message.key, headers=headers, callback=partial(reported, answers, index)
                )
            except (Reject, BufferError) as error:
                answers.give(index, error)
            except KafkaException as refusal:
                cause = refusal.args[0]
                kind = Reject if cause.code() == KafkaError.MSG_SIZE_TOO_LARGE else BrokerError
                answers.give(index, kind(f"Kafka topic {topic!r}: {cause.str()}"))
        self._polling.cancel()
        self._poll()

    async def close(self) -> None:
        self._polling.cancel()
        self._producer.purge(blocking=False)
        # Closing joins librdkafka's threads, and one of them may be waiting for DNS.
        threading.Thread(target=self._producer.close, name="relay-kafka-close", daemon=True).start()

    def _poll(self) -> None:
        self._producer.poll(0)
        if self.open:
            busy = any(not answers.complete.done() for answers in self.waiting)
            self._polling = self._loop.call_later(
                BUSY_POLL_SECONDS if busy else IDLE_POLL_SECONDS, self._poll
            )

    def _reported(self, answers: Answers, index: int, error: KafkaError | None, record: Any) -> None:
        if error is None:
            answers.give(index, None)
            return
        text = f"Kafka topic {record.topic()!r}: {error.str()}"
        answers.give(index, Suspect(Reject(text)) if error.code() in BATCH_FAULTS else BrokerError(text))

    def _failed(self, error: KafkaError) -> None:
        if error.fatal():
            self.lose(Lost(f"the Kafka producer failed: {error.str()}"))
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._all_down = True
        else:
            self._last_error = error.str()


def _is_empty(message: Message) -> bool:
    return not message.body if message.binary else message.body.strip() == b"null"
