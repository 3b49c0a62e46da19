"""`kafka://` and `kafkas://`: an idempotent producer, acknowledged by every in-sync replica."""

import asyncio
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from pool import call_off_loop
from relay.destinations.broker import Broker
from relay.destinations.headers import unicode_headers
from relay.destinations.kafka_client import (
    KafkaClientOptions,
    check_settings,
    client_settings,
    make_client,
    passed_through,
)
from relay.destinations.link import Answers, BrokerError, Link, Lost, Postponed, Result, Suspect
from relay.destinations.network import connecting
from relay.destinations.template import Template, template
from relay.errors import Reject, Unreachable
from relay.failures import describe
from relay.message import Message

BUSY_POLL_SECONDS = 0.001
IDLE_POLL_SECONDS = 1.0
LOOK_FOR_LEADERS_AFTER = 0.25
ASK_SECONDS = 2.0
# Each of these would let a message count as delivered without the replicas' acknowledgement.
FIXED = ("acks", "request.required.acks", "delivery.report.only.error", "transactional.id")
# A broker gives these for a whole record batch, whichever of its records is at fault.
BATCH_FAULTS = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE, KafkaError.INVALID_RECORD)
# A partition's own trouble. The client retries most of it until the record's time is up.
PARTITION_FAULTS = (
    *(KafkaError._MSG_TIMED_OUT, KafkaError.LEADER_NOT_AVAILABLE, KafkaError.NOT_LEADER_FOR_PARTITION),
    *(KafkaError.NOT_ENOUGH_REPLICAS, KafkaError.NOT_ENOUGH_REPLICAS_AFTER_APPEND),
    *(KafkaError.KAFKA_STORAGE_ERROR, KafkaError.THROTTLING_QUOTA_EXCEEDED),
)
TOPIC_FAULTS = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_TOPIC,
)
_is_topic = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}").fullmatch


@dataclass(frozen=True)
class KafkaOptions(KafkaClientOptions):
    kafka_topic: str = "{topic}"
    tombstones: bool = False
    timestamp_header: str | None = None


class Kafka(Broker):
    Options = KafkaOptions

    def configure(self, address: str, options: KafkaOptions) -> None:
        self._topic = template("kafka_topic", options.kafka_topic)
        # The client looks for overdue records once a second, and must report them before the attempt ends.
        seconds = max(0.8 * self.route.timeout - 1, 0.4 * self.route.timeout)
        self.settings = {
            "enable.idempotence": True,
            "acks": "all",
            "partitioner": "murmur2_random",  # Java's, so that keys keep their partitions
            "linger.ms": 1,  # time to hand over a batch; with 0 it leaves in scraps
            "message.timeout.ms": min(max(int(seconds * 1000), 2), 2**31 - 1),
            "topic.metadata.propagation.max.ms": 1000,  # how long a missing topic holds up its batch
            "topic.metadata.refresh.interval.ms": 10_000,  # and how soon it is found once it exists
            **client_settings(address, options),
        }
        if fixed := [name for name in passed_through(options) if name.removeprefix("topic.") in FIXED]:
            raise ValueError(f"client cannot set {fixed[0]}: the relay always waits for acks=all")
        if options.client:
            check_settings(Producer, self.settings)

    async def connect(self) -> Link:
        link = _Producer(self._topic, self.options)
        async with connecting(f"Kafka at {self.settings['bootstrap.servers']}", self.patience, Lost):
            try:
                await link.connect(self.settings)
            except BaseException:
                await link.close()
                raise
        return link


class _Producer(Link):
    """Polls on the loop. A polling thread would wait for the GIL once for each delivery report."""

    def __init__(self, topic: Template, options: KafkaOptions) -> None:
        super().__init__()
        self._topic, self._tombstones = topic, options.tombstones
        self._timestamp_header = options.timestamp_header
        self._has_one_topic = "{" not in options.kafka_topic
        self._last_error = ""
        self._cannot_connect = False
        self._loop = asyncio.get_running_loop()
        self._topics: set[str] = set()
        self._leaderless: set[tuple[str, int]] = set()
        self._purged: list[tuple[Answers, int, Message]] = []
        self._looking: asyncio.Task[None] | None = None
        self._producer: Any = None
        self._in_use = threading.Lock()
        """Keeps the client from being closed under a thread that asks it for leaders."""

    async def connect(self, settings: dict[str, Any]) -> None:
        self._producer = await call_off_loop(make_client, Producer, {**settings, "error_cb": self._failed})
        self._polling = self._loop.call_later(IDLE_POLL_SECONDS, self._poll)
        while True:
            try:
                self._producer.cluster_id(timeout=0)
            except (KafkaException, RuntimeError):
                self._producer.poll(0)
            else:
                return
            if self._cannot_connect:
                raise Lost(self._last_error or "no broker answers")
            await asyncio.sleep(0.005)

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        for index, message in enumerate(messages):
            self._produce(answers, index, message)
        self._polling.cancel()
        self._poll()
        while self.open and not (await asyncio.wait([answers.complete], timeout=LOOK_FOR_LEADERS_AFTER))[0]:
            if not self._looking or self._looking.done():
                self._looking = asyncio.create_task(self._free_leaderless())

    async def close(self) -> None:
        self.open = False
        if self._producer is not None:
            self._polling.cancel()
            self._producer.purge(blocking=False)
            # Closing joins librdkafka's threads, and one of them may be waiting for DNS.
            threading.Thread(target=self._close, name="relay-kafka-close", daemon=True).start()

    def _close(self) -> None:
        with self._in_use:
            self._producer.close()

    def _produce(self, answers: Answers, index: int, message: Message) -> None:
        headers: list[Any] = [("id", message.id_text), ("relay-topic", message.topic)]
        if message.headers:
            headers += unicode_headers(message.headers, ("id",)).items()
        value = None if self._tombstones and _is_empty(message) else message.body
        try:
            if (topic := self._topic(message)) not in self._topics:
                if not _is_topic(topic):
                    raise Reject(
                        f"{topic!r} is not a Kafka topic: up to 249 letters, digits, '.', '_' and '-'"
                    )
                self._topics.add(topic)
            reported = partial(self._reported, answers, index, message)
            at = _milliseconds(message.headers.get(self._timestamp_header)) if self._timestamp_header else 0
            self._producer.produce(
                topic, value, message.key, headers=headers, callback=reported, timestamp=at
            )
        except Reject as error:
            answers.give(index, error)
        except BufferError:
            answers.give(index, Postponed("the Kafka client's queue is full"))
        except KafkaException as refusal:
            result = self._refusal(refusal.args[0], topic)
            answers.give(index, result.verdict if isinstance(result, Suspect) else result)

    async def _free_leaderless(self) -> None:
        """Records would wait for a leader until their time is up, and in the end fill the route's slots.

        The client can only give back all that it has not sent yet. `_reported` sorts those out.
        """
        self._leaderless = await call_off_loop(self._find_leaderless, list(self._topics))
        if self._leaderless and self.open:
            self._producer.purge(in_flight=False, blocking=False)

    def _find_leaderless(self, topics: list[str]) -> set[tuple[str, int]]:
        found: set[tuple[str, int]] = set()
        with self._in_use, suppress(KafkaException):
            if self.open:
                cluster = self._producer.list_topics(topics[0] if len(topics) == 1 else None, ASK_SECONDS)
                for topic in cluster.topics.keys() & topics:
                    found |= {
                        (topic, p.id) for p in cluster.topics[topic].partitions.values() if p.leader < 0
                    }
        return found

    def _poll(self) -> None:
        try:
            self._producer.poll(0)
        except Exception as error:  # from the function that makes OAuth tokens
            self.lose(Unreachable(f"the Kafka client failed: {describe(error)}"))
        while self._purged and self.open:
            self._produce(*self._purged.pop(0))
        if self.open:
            busy = any(not answers.complete.done() for answers in self.waiting)
            self._polling = self._loop.call_later(
                BUSY_POLL_SECONDS if busy else IDLE_POLL_SECONDS, self._poll
            )

    def _reported(
        self, answers: Answers, index: int, message: Message, error: KafkaError | None, record: Any
    ) -> None:
        if not self.open:  # perhaps on the thread that closes
            return
        if error is None:
            answers.give(index, None)
        elif error.code() != KafkaError._PURGE_QUEUE:
            answers.give(index, self._refusal(error, record.topic()))
        elif (record.topic(), record.partition()) in self._leaderless:
            text = f"partition {record.partition()} of the Kafka topic {record.topic()!r} has no leader"
            answers.give(index, Postponed(text))
        else:
            self._purged.append((answers, index, message))

    def _refusal(self, error: KafkaError, topic: str) -> Result:
        code, text = error.code(), f"Kafka topic {topic!r}: {error.str()}"
        if code in BATCH_FAULTS:
            return Suspect(Reject(text))
        if code in PARTITION_FAULTS:
            return Postponed(text)
        if code == KafkaError.CLUSTER_AUTHORIZATION_FAILED or (self._has_one_topic and code in TOPIC_FAULTS):
            return Unreachable(text)
        return BrokerError(text)

    def _failed(self, error: KafkaError) -> None:
        if error.fatal() and self.open:
            kind = Unreachable if error.code() == KafkaError.CLUSTER_AUTHORIZATION_FAILED else Lost
            self.lose(kind(f"the Kafka producer failed: {error.str()}"))
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._cannot_connect = True
        else:
            self._last_error = error.str()
            self._cannot_connect |= error.code() == KafkaError._AUTHENTICATION


def _milliseconds(text: str | None) -> int:
    """Since the epoch. To the client, 0 means now."""
    if not text:
        return 0
    try:
        if text.isdecimal() and len(text) < 16:
            return int(text)
        moment = datetime.fromisoformat(text)
        return max(round((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000), 0)
    except ValueError:
        raise Reject(
            f"timestamp_header has {text[:40]!r}, which is neither ISO 8601 nor milliseconds"
        ) from None


def _is_empty(message: Message) -> bool:
    return not message.body if message.binary else message.body.strip() == b"null"
