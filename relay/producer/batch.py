"""Many messages as the parameters of one statement."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any, overload
from uuid import UUID

from relay.errors import InvalidMessage
from relay.payloads import encode
from relay.producer.columns import (
    BINARY,
    Columns,
    Delay,
    Key,
    as_uuid,
    columns,
    given_id,
    key_text,
    random_ids,
    topic_text,
)
from relay.telemetry.propagation import current_trace, with_trace

MAX_BYTES = 400 * 1024 * 1024  # even with every character escaped, under the 1 GB of one statement
_SEPARATOR, _NULL = "\x01", "\x02"  # JSON text never holds these
_UNSET = (None,) * 5

Fields = Sequence[str | None]


@dataclass(slots=True)
class Outgoing:
    """One message for `enqueue_many`. The fields are the arguments of `enqueue`."""

    topic: str
    payload: object
    _: KW_ONLY
    key: Key | None = None
    id: UUID | str | None = None
    headers: Mapping[str, str] | None = None
    delay: Delay | None = None
    deliver_at: datetime | None = None
    dedupe_key: Key | None = None


Item = Outgoing | tuple[str, object]


class Ids(Sequence[UUID]):
    """Makes each UUID when it is read. Most callers read none, and making all costs a tenth of a batch."""

    def __init__(self, raw: bytearray) -> None:
        self._raw = raw

    def __len__(self) -> int:
        return len(self._raw) // 16

    @overload
    def __getitem__(self, index: int) -> UUID: ...
    @overload
    def __getitem__(self, index: slice) -> list[UUID]: ...
    def __getitem__(self, index: int | slice) -> UUID | list[UUID]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        start = 16 * range(len(self))[index]
        return as_uuid(self._raw[start : start + 16])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Ids) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr(self[:])


class Batch:
    """Checked messages, column by column."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._topics: list[str] = []
        self._keys: list[str | None] = []
        self._bodies: list[str] = []  # not orjson's bytes, each of which holds on to 4 KB
        self._rare: dict[str, dict[int, str]] = {}  # the other columns, by the message's index
        self._given_ids: dict[int, UUID] = {}
        self._add_all(items)
        if trace := current_trace():
            given = self._rare.get("headers", {})
            self._rare["headers"] = {index: with_trace(given.get(index), trace) for index in range(len(self))}
        self._ids = random_ids(len(self))
        for index, id in self._given_ids.items():
            self._ids[16 * index : 16 * index + 16] = id.bytes

    def __len__(self) -> int:
        return len(self._topics)

    def ids(self) -> Ids:
        return Ids(self._ids)

    def parameters(self) -> tuple[list[str], tuple[str, ...]]:
        """The columns' names, and the parameters that `insert_many` takes for them."""
        joined: dict[str, tuple[str, ...]] = {
            "id": (self._ids.hex(_SEPARATOR, 16), _SEPARATOR, _NULL),
            "payload": (_SEPARATOR.join(self._bodies), _SEPARATOR, _NULL),
        }
        if self._topics.count(self._topics[0]) == len(self):
            joined["same_topic"] = (self._topics[0],)
        else:
            joined["topic"] = _join(self._topics)
        if self._keys.count(None) < len(self):
            joined["key"] = _join(self._keys)
        for name, values in self._rare.items():
            joined[name] = _join([values.get(index) for index in range(len(self))])
        _check_total(sum(len(text) if text.isascii() else len(text.encode()) for text, *_ in joined.values()))
        return list(joined), tuple(part for parts in joined.values() for part in parts)

    def _add_all(self, items: Iterable[Any]) -> None:
        topics, keys, bodies = self._topics, self._keys, self._bodies
        topic = checked_topic = ""
        total = 0
        for item in items:
            try:
                if isinstance(item, Outgoing):
                    given_topic, payload, key = item.topic, item.payload, item.key
                    usual = (item.id, item.headers, item.delay, item.deliver_at, item.dedupe_key) == _UNSET
                elif isinstance(item, tuple | list) and len(item) == 2:
                    (given_topic, payload), key, usual = item, None, True
                else:
                    raise InvalidMessage("Give a relay.Outgoing or a (topic, payload) pair.")
                if usual and not isinstance(payload, BINARY):
                    if given_topic is not topic or not topic:
                        topic, checked_topic = given_topic, topic_text(given_topic)
                    body = encode(payload)
                    keys.append(None if key is None else key_text(key))
                    bodies.append(body.decode())
                    topics.append(checked_topic)
                    total += len(body)
                else:
                    total += self._add(item if isinstance(item, Outgoing) else Outgoing(*item))
            except InvalidMessage as error:
                raise InvalidMessage(f"messages[{len(topics)}]: {error}") from None
            if total > MAX_BYTES:
                _check_total(total)

    def _add(self, item: Outgoing) -> int:
        row: Columns = columns(
            item.topic, item.payload, item.key, item.headers, item.delay, item.deliver_at, item.dedupe_key
        )
        index = len(self)
        if item.id is not None:
            self._given_ids[index] = given_id(item.id)
        fields = {
            name: value if isinstance(value, str) else "\\x" + value.hex() for name, value in row.items()
        }
        size = sum(map(len, fields.values()))
        self._topics.append(fields.pop("topic"))
        self._keys.append(fields.pop("key", None))
        self._bodies.append(fields.pop("payload", _NULL))
        for name, value in fields.items():
            self._rare.setdefault(name, {})[index] = value
        return size


def _join(fields: Fields) -> tuple[str, str, str]:
    separator, null = _SEPARATOR, _NULL
    everything = "".join(filter(None, fields))
    if separator in everything or null in everything:
        separator, null = f"<{secrets.token_hex(16)}>", secrets.token_hex(16)
    return separator.join([null if field is None else field for field in fields]), separator, null


def _check_total(size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidMessage(
            "The messages are more than 400 MB together. Enqueue them in several calls, in one transaction."
        )
