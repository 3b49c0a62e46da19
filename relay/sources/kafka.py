"""`kafka://` and `kafkas://`: Kafka topics, read as a consumer group."""

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from pool import call_off_loop
from relay.destinations.kafka_client import KafkaClientOptions, check_settings, client_settings, make_client
from relay.destinations.link import Lost
from relay.sources.rows import Incoming
from relay.sources.source import BYTES_IN_HAND, FETCH_SECONDS, Source, SourceOptions
from relay.store.database import Database

ASK_SECONDS = 2.0
RECORDS_AT_ONCE = 32
# Either would let an offset be committed before its record is stored.
FIXED = {"enable.auto.commit": False, "enable.auto.offset.store": False}
# The partition has moved on. Its new reader gets these records again, and they are dropped as duplicates.
REBALANCED = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError._ASSIGNMENT_LOST,
)
# The client moves on by itself from an offset that is gone, and says so only in its log.
_find_reset = re.compile(r"(\S+) \[(\d+)\]: offset reset \(at offset (\d+).*out of range", re.I).search


@dataclass(frozen=True)
class KafkaOptions(SourceOptions, KafkaClientOptions):
    kafka_topics: tuple[str, ...] = ()
    group: str = ""
    id_header: str | None = None


class Kafka(Source):
    Options = KafkaOptions
    kind = "kafka"
    has_secret_address = True

    def __init__(self, name: str, address: str, options: KafkaOptions) -> None:
        super().__init__(name, address, options)
        if not options.group:  # a default that two apps shared would give each only half of the records
            raise ValueError("set group to a consumer group that only this app uses")
        settings = _consumer_settings(*self.settings_now())
        if fixed := [name for name in FIXED if name in settings]:
            raise ValueError(f"client cannot set {fixed[0]}: offsets are committed once records are stored")
        if options.client:
            check_settings(Consumer, settings)
        self._member: _Member | None = None

    async def open(self, database: Database) -> None:
        self._opened_with = self.settings_now()
        settings = _consumer_settings(*self._opened_with) | FIXED
        topics = self.options.kafka_topics or [self.name]
        self._member = await call_off_loop(_Member, settings, topics, self.losses.append)

    async def fetch(self, most: int) -> list[Incoming]:
        assert self._member
        return [self._incoming(record) for record in await call_off_loop(self._member.take, most)]

    async def acknowledge(self, messages: Sequence[Incoming]) -> None:
        assert self._member
        last = {(topic, partition): offset for topic, partition, offset in (m.receipt for m in messages)}
        await call_off_loop(self._member.commit, [TopicPartition(*place, last[place] + 1) for place in last])

    async def waiting(self) -> int | None:
        assert self._member
        self.trouble, waiting = await call_off_loop(self._member.look)
        if self.trouble and self.settings_now() != self._opened_with:
            raise Lost(self.trouble)  # to try the new credentials
        return None if self.trouble else int(waiting)

    async def close(self) -> None:
        member, self._member, self.trouble = self._member, None, None
        if member:
            await call_off_loop(member.leave)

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
            sent_at=record.timestamp()[1] / 1000 if record.timestamp()[1] > 0 else None,
            fault=fault,
            receipt=place,
        )


def _consumer_settings(address: str, options: KafkaOptions) -> dict[str, Any]:
    return {
        "group.id": options.group,
        "auto.offset.reset": "earliest",
        "queued.max.messages.kbytes": BYTES_IN_HAND // 1000,
        "fetch.max.bytes": BYTES_IN_HAND,
        "fetch.queue.backoff.ms": 20,
        **client_settings(address, options),
    }


class _Member:
    """Its calls block. The lock keeps `leave` from closing the consumer under one that was abandoned."""

    def __init__(self, settings: dict[str, Any], topics: Sequence[str], on_loss: Callable[[str], None]):
        self._topics, self._on_loss = topics, on_loss
        self._lock = threading.Lock()
        self._fatal: str | None = None
        self._errors: dict[int, str] = {}
        """Since the cluster was last found well. The client reconnects by itself."""
        self._is_known_well = False
        self._consumer = make_client(Consumer, {**settings, "error_cb": self._failed, "logger": self})
        self._consumer.subscribe(list(topics))

    def take(self, most: int) -> list[Any]:
        records: list[Any] = []
        with self._lock:
            first = self._consumer.poll(FETCH_SECONDS)
            more, size = [] if first is None else [first], 0
            while more:
                records += more
                size += (added := sum(map(len, more)))
                fitting = (BYTES_IN_HAND - size) * len(more) // max(added, 1)
                count = min(most - len(records), fitting, RECORDS_AT_ONCE)
                more = self._consumer.consume(count, 0) if count > 0 else []
        for error in filter(None, (record.error() for record in records)):
            self._failed(error)
        if self._fatal:
            raise Lost(f"the Kafka consumer failed: {self._fatal}")
        return [record for record in records if record.error() is None]

    def look(self) -> tuple[str | None, int]:
        """What keeps it from reading, if anything, and how many records its partitions have left."""
        with self._lock:
            if not self._is_known_well:
                if trouble := self._find_trouble():
                    return trouble, 0
                self._is_known_well, self._errors = True, {}
            waiting = 0
            for place in self._consumer.position(self._consumer.assignment()):
                _, end = self._consumer.get_watermark_offsets(place, cached=True)
                waiting += max(end - place.offset, 0) if place.offset >= 0 else 0
            return None, waiting

    def log(self, level: int, form: str, *arguments: object) -> None:
        """Stands in for the client's logger."""
        if reset := _find_reset(form % arguments):
            self._on_loss(f"Kafka no longer has offset {reset[3]} of {reset[1]}, partition {reset[2]}.")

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

    def _find_trouble(self) -> str | None:
        for topic in self._topics:
            try:
                named = None if topic.startswith("^") else topic  # or else it is a pattern
                found = self._consumer.list_topics(named, timeout=ASK_SECONDS).topics
            except KafkaException as error:
                return next(iter(self._errors.values()), error.args[0].str())
            if named and (fault := found[named].error if named in found else None):
                return f"Kafka topic {topic!r}: {fault.str()}"
        return (
            None if self._consumer.assignment() else self._errors.get(KafkaError.GROUP_AUTHORIZATION_FAILED)
        )

    def _failed(self, error: KafkaError) -> None:
        if error.fatal():
            self._fatal = error.str()
        elif error.code() != KafkaError._PARTITION_EOF:
            self._errors[error.code()] = error.str()
            self._is_known_well = False
