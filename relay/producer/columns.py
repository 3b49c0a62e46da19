"""A message as the outbox's columns. Whatever a constraint would refuse is refused here, before any SQL."""

import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from uuid import UUID, SafeUUID

import orjson

from relay.errors import InvalidMessage, seconds
from relay.payloads import check_size, encode

Key = str | int | UUID
Delay = float | str | timedelta
Columns = dict[str, str | bytes]

BINARY = (bytes, bytearray, memoryview)
_MAX_TOPIC, _MAX_KEY, _MAX_HEADERS = 255, 1024, 16384
_EARLIEST, _TOO_LATE = datetime(1900, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
_LATEST_DELAYED = datetime(8999, 1, 1, tzinfo=UTC).timestamp()  # leaves room for the server's clock
_VERSION_4 = bytes(byte & 0x0F | 0x40 for byte in range(256))
_VARIANT = bytes(byte & 0x3F | 0x80 for byte in range(256))
_new, _set, _UNKNOWN = object.__new__, object.__setattr__, SafeUUID.unknown


def columns(
    topic: str,
    payload: object,
    key: Key | None = None,
    headers: Mapping[str, str] | None = None,
    delay: Delay | None = None,
    deliver_at: datetime | None = None,
    dedupe_key: Key | None = None,
    priority: int | None = None,
    tenant: Key | None = None,
    expires_in: Delay | None = None,
    expires_at: datetime | None = None,
    debounce: Key | None = None,
    *,
    context: Mapping[str, str] | None = None,
) -> Columns:
    """Only what was given, since each parameter of a statement costs time.

    `context` holds headers that give way to the message's own.
    """
    row: Columns = {"topic": topic_text(topic)}
    if isinstance(payload, BINARY):
        row["payload_bytes"] = body = bytes(payload)
        check_size(body)
    else:
        row["payload"] = encode(payload).decode()
    if key is not None:
        row["key"] = key_text(key)
    if headers is not None or tenant is not None or context:
        row["headers"] = headers_text(headers, tenant, context)
    if dedupe_key is not None:
        row["dedupe_key"] = name_text(dedupe_key, "dedupe_key")
    if debounce is not None:
        if dedupe_key is not None:
            raise InvalidMessage("Give debounce, which keeps the newest, or dedupe_key, not both.")
        row["debounce"] = name_text(debounce, "debounce")
    if priority is not None:
        row["priority"] = _priority_text(priority)
    if delay is not None or deliver_at is not None:
        row |= _moment("delay", delay, "deliver_at", deliver_at)
    if expires_in is not None or expires_at is not None:
        row |= _moment("expires_in", expires_in, "expires_at", expires_at)
    return row


def topic_text(topic: str) -> str:
    if topic == "":
        raise InvalidMessage("The topic is empty. Give a name such as 'order.placed'.")
    return _text("The topic", topic, _MAX_TOPIC)


def key_text(key: Key, what: str = "The key") -> str:
    if type(key) is str:
        if len(key) <= _MAX_KEY // 4 and key.isprintable():  # so it has no NUL and no surrogate
            return key
    elif isinstance(key, int | UUID) and not isinstance(key, bool):
        key = str(key)
    return _text(what, key, _MAX_KEY)


def name_text(name: Key, argument: str) -> str:
    if name == "":  # usually an unset value, which would lump unrelated messages together
        raise InvalidMessage(f"The {argument} is empty. Give None for a message that has none.")
    return key_text(name, f"The {argument}")


def given_id(id: UUID | str) -> UUID:
    try:
        return id if isinstance(id, UUID) else UUID(id)
    except (ValueError, TypeError, AttributeError):
        raise InvalidMessage("The id is not a UUID. For an identifier of your own, use dedupe_key.") from None


def random_ids(count: int) -> bytearray:
    """Version 4 UUIDs, end to end."""
    ids = bytearray(os.urandom(16 * count))
    ids[6::16] = ids[6::16].translate(_VERSION_4)
    ids[8::16] = ids[8::16].translate(_VARIANT)
    return ids


def random_id() -> bytearray:
    id = bytearray(os.urandom(16))
    id[6], id[8] = _VERSION_4[id[6]], _VARIANT[id[8]]
    return id


def as_uuid(raw: bytes | bytearray) -> UUID:
    """What unpickling does. The constructor's checks would cost as much as encoding the payload."""
    id = _new(UUID)
    _set(id, "int", int.from_bytes(raw))
    _set(id, "is_safe", _UNKNOWN)
    return id


def _text(what: str, value: object, limit: int) -> str:
    if type(value) is not str:
        if not isinstance(value, str):
            raise InvalidMessage(f"{what} must be a string, not {type(value).__name__}.")
        value = str.__str__(value)  # a driver would send an Enum's name
    try:
        size = len(value) if value.isascii() else len(value.encode())
    except UnicodeEncodeError:
        raise InvalidMessage(f"{what} holds half a surrogate pair, which is not valid Unicode.") from None
    if size > limit:
        raise InvalidMessage(f"{what} is {size:,} bytes, and the limit is {limit:,}. Shorten it.")
    if "\0" in value:
        raise InvalidMessage(f"{what} holds a NUL character, which PostgreSQL cannot store. Remove it.")
    return value


def headers_text(
    headers: Mapping[str, str] | None, tenant: Key | None = None, context: Mapping[str, str] | None = None
) -> str:
    if headers is None:
        headers = {}
    elif not isinstance(headers, Mapping):
        raise InvalidMessage(f"headers must be a dict of strings, not {type(headers).__name__}.")
    if tenant is not None:
        tenant = name_text(tenant, "tenant")
        if headers.get("tenant", tenant) != tenant:
            raise InvalidMessage("tenant and the header 'tenant' differ. Give one of them.")
        headers = {**headers, "tenant": tenant}
    if context:
        headers = {**context, **headers}
    checked = {
        _text("A header's name", name, _MAX_HEADERS): _text(f"Header {name[:60]!r}", value, _MAX_HEADERS)
        for name, value in headers.items()
    }
    text = orjson.dumps(checked)
    size = len(text) + 2 * len(checked) - 1  # jsonb prints a space after each colon and comma
    if size > _MAX_HEADERS:
        raise InvalidMessage(
            f"The headers are {size:,} bytes, and the limit is 16 KB. Move some to the payload."
        )
    return text.decode()


def _priority_text(priority: int) -> str:
    if not isinstance(priority, int) or isinstance(priority, bool) or not -100 <= priority <= 100:
        raise InvalidMessage(f"The priority must be a whole number from -100 to 100, not {priority!r:.60}.")
    return str(int(priority))


def _moment(relative: str, length: Delay | None, absolute: str, moment: datetime | None) -> Columns:
    """A time that was given in one of two ways, under the name of that argument."""
    if length is None:
        return {absolute: _time_text(absolute, moment)}
    if moment is not None:
        raise InvalidMessage(f"Give {relative} or {absolute}, not both.")
    return {relative: _seconds_text(relative, length)}


def _time_text(name: str, moment: object) -> str:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidMessage(f"{name} must be a datetime with a time zone, such as datetime.now(UTC).")
    if not _EARLIEST <= moment < _TOO_LATE:
        raise InvalidMessage(f"{name} is in the year {moment.year}. It must be from 1900 to 8999.")
    return moment.astimezone(UTC).isoformat()


def _seconds_text(name: str, duration: Delay) -> str:
    try:
        length = seconds(duration)
    except (ValueError, TypeError, OverflowError):
        raise InvalidMessage(
            f"The {name} {duration!r:.60} is not a duration. Give seconds, a timedelta or text such as '5m'."
        ) from None
    if time.time() + length >= _LATEST_DELAYED:
        raise InvalidMessage(f"The {name} ends after the year 8998. A number counts seconds.")
    return f"{length:.6f}"
