"""`kafka://` and `kafkas://`: Kafka topics, read as a consumer group."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from pool.service import call as on_a_thread
from relay.destinations.kafka import KafkaClientOptions, client_settings
from relay.destinations.link import Lost
from relay.sources.broker import BrokerOptions, BrokerSource
from relay.sources.source import FETCH_SECONDS, Incoming
from relay.store.database import Database

log = logging.getLogger("relay")

# Either would let an offset be committed before its record is stored.
FIXED = {"enable.auto.commit": False, "enable.auto.offset.store": False}
# The partition has moved on. Its new reader gets these records again, and they are dropped as duplicates.
REBALANCED = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError._ASSIGNMENT_LOST,
)


@dataclass(frozen=True)
class KafkaOptions(BrokerOptions, KafkaClientOptions):
    kafka_topics: tuple[str, ...] = ()
    group: str = ""
    id_header: str | None = None


class Kafka(BrokerSource):
    Options = KafkaOptions
    has_secret_address = True

    def __init__(self, name: str, address: str, options: KafkaOptions) -> None:
        super().__init__(name, address, options)
        if not options.group:  # a default that two apps shared would give each only half of the records
            raise ValueError("set group to a consumer group that only this app uses")
        self._settings = {
            "group.id": options.group,
            "auto.offset.reset": "earliest",
            "queued.max.messages.kbytes": 16_384,
            "fetch.queue.backoff.ms": 20,
            **client_settings(address, options),
        }
        if fixed := [name for name in FIXED if name in self._settings]:
            raise ValueError(f"client cannot set {fixed[0]}: offsets are committed once records are stored")
        if options.client:
            try:
                Consumer({**self._settings, "bootstrap.servers": "", "metadata.broker.list": ""}).close()
            except KafkaException as error:
                raise ValueError(f"client: {error.args[0].str()}") from None
        self._member: _Member | None = None

    async def open(self, database: Database) -> None:
        self._member = _Member(self.name, self._settings | FIXED, self.options.kafka_topics or [self.name])

    async def fetch(self, most: int) -> list[Incoming]:
        assert self._member
        return [self._incoming(record) for record in await on_a_thread(self._member.take, most)]

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        assert self._member
        last = {(topic, partition): offset for topic, partition, offset in (m.receipt for m in messages)}
        await on_a_thread(self._member.commit, [TopicPartition(*place, last[place] + 1) for place in last])

    async def close(self) -> None:
        member, self._member = self._member, None
        if member:
            await on_a_thread(member.leave)

    def _incoming(self, record: Any) -> Incoming:
        place = record.topic(), record.partition(), record.offset()
        try:
            headers, fault = dict(record.headers() or ()), None
        except (UnicodeDecodeError, SystemError):
            headers, fault = {}, "the name of a header is not UTF-8"
        # In other producers' records, `id` may name the entity and not the message.
        id_header = self.options.id_header or ("id" if "relay-topic" in headers else None)
        id = headers.pop(id_header, None)
        return Incoming(
            topic=headers.get("relay-topic") or record.topic(),
            body=b"null" if record.value() is None else record.value(),
            key=record.key(),
            headers=headers,
            upstream_id=id or "/".join(map(str, place)),
            identity=id or (*place, record.timestamp()[1]),  # a topic made anew reuses its offsets
            fault=fault,
            receipt=place,
        )


class _Member:
    """Its calls block. The lock keeps `leave` from closing the consumer under one that was abandoned."""

    def __init__(self, source: str, settings: dict[str, Any], topics: Sequence[str]) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._fatal: str | None = None
        self._reported: set[int] = set()
        self._consumer = Consumer({**settings, "error_cb": self._failed})
        self._consumer.subscribe(list(topics))

    def take(self, most: int) -> list[Any]:
        with self._lock:
            first = self._consumer.poll(FETCH_SECONDS)
            records = [] if first is None else [first, *self._consumer.consume(most - 1, 0)]
        for error in filter(None, (record.error() for record in records)):
            self._failed(error)
        if self._fatal:
            raise Lost(f"the Kafka consumer failed: {self._fatal}")
        if records := [record for record in records if record.error() is None]:
            self._reported.clear()
        return records

    def commit(self, offsets: list[TopicPartition]) -> None:
        with self._lock:
            try:
                self._consumer.commit(offsets=offsets, asynchronous=False)
            except KafkaException as error:
                if error.args[0].code() not in REBALANCED:
                    raise Lost(f"Kafka did not commit the offsets: {error.args[0].str()}") from None

    def leave(self) -> None:
        with self._lock:
            self._consumer.close()

    def _failed(self, error: KafkaError) -> None:
        """The client backs off and reconnects by itself, and so keeps its place in the group."""
        if error.fatal():
            self._fatal = error.str()
        elif error.code() not in self._reported and error.code() != KafkaError._PARTITION_EOF:
            self._reported.add(error.code())
            extra = {"event": "source.lost", "source": self._source}
            log.warning("Source %s will be tried again: %s", self._source, error.str(), extra=extra)
