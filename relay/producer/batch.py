"""Many messages as the parameters of one statement."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from datetime import datetime
from operator import attrgetter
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
    headers_text,
    key_text,
    random_ids,
    topic_text,
)
from relay.producer.context import carried
from relay.telemetry.propagation import current_trace, with_trace

MAX_BYTES = 400 * 1024 * 1024  # even with every character escaped, under the 1 GB of one statement
_SEPARATOR, _NULL = "\x01", "\x02"  # JSON text never holds these
_NOT_AN_ITEM = "Give a relay.Outgoing or a (topic, payload) pair."
_UNSET = (None,) * 10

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
    priority: int | None = None
    tenant: Key | None = None
    expires_in: Delay | None = None
    expires_at: datetime | None = None
    debounce: Key | None = None

    def columns(self, context: Mapping[str, str] | None = None) -> Columns:
        return columns(self.topic, self.payload, self.key, *_rare_fields(self)[1:], context=context)


_rare_fields = attrgetter(*(field.name for field in fields(Outgoing)[3:]))

Item = Outgoing | tuple[str, object]


def as_outgoing(item: Item) -> Outgoing:
    if isinstance(item, Outgoing):
        return item
    if isinstance(item, tuple | list) and len(item) == 2:
        return Outgoing(*item)
    raise InvalidMessage(_NOT_AN_ITEM)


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
        self._context = carried()
        self._add_all(items)
        if self._context:
            usual = dict.fromkeys(range(len(self)), headers_text(self._context))
            self._rare["headers"] = usual | self._rare.get("headers", {})
        if trace := current_trace():
            given = self._rare.get("headers", {})
            self._rare["headers"] = {index: with_trace(given.get(index), trace) for index in range(len(self))}
        self._ids = random_ids(len(self))
        for index, id in self._given_ids.items():
            self._ids[16 * index : 16 * index + 16] = id.bytes

    def __len__(self) -> int:
        return len(self._topics)

    def uses(self, column: str) -> bool:
        return column in self._rare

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
                    usual = _rare_fields(item) == _UNSET
                elif isinstance(item, tuple | list) and len(item) == 2:
                    (given_topic, payload), key, usual = item, None, True
                else:
                    raise InvalidMessage(_NOT_AN_ITEM)
                if usual and not isinstance(payload, BINARY):
                    if given_topic is not topic or not topic:
                        topic, checked_topic = given_topic, topic_text(given_topic)
                    body = encode(payload)
                    keys.append(None if key is None else key_text(key))
                    bodies.append(body.decode())
                    topics.append(checked_topic)
                    total += len(body)
                else:
                    total += self._add(as_outgoing(item))
            except InvalidMessage as error:
                raise InvalidMessage(f"messages[{len(topics)}]: {error}") from None
            if total > MAX_BYTES:
                _check_total(total)

    def _add(self, item: Outgoing) -> int:
        row = item.columns(self._context)
        index = len(self)
        if item.id is not None:
            self._given_ids[index] = given_id(item.id)
        texts = {
            name: value if isinstance(value, str) else "\\x" + value.hex() for name, value in row.items()
        }
        size = sum(map(len, texts.values()))
        self._topics.append(texts.pop("topic"))
        self._keys.append(texts.pop("key", None))
        self._bodies.append(texts.pop("payload", _NULL))
        for name, value in texts.items():
            self._rare.setdefault(name, {})[index] = value
        return size


def _join(texts: Fields) -> tuple[str, str, str]:
    separator, null = _SEPARATOR, _NULL
    everything = "".join(filter(None, texts))
    if separator in everything or null in everything:
        separator, null = f"<{secrets.token_hex(16)}>", secrets.token_hex(16)
    return separator.join([null if text is None else text for text in texts]), separator, null


def _check_total(size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidMessage(
            "The messages are more than 400 MB together. Enqueue them in several calls, in one transaction."
        )
