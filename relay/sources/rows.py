"""Makes a row of whatever a sender wrote. The outbox's own constraints then judge it."""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any
from urllib.parse import quote
from uuid import UUID, uuid4, uuid5

import orjson

from relay.destinations.template import template
from relay.errors import InvalidMessage, Reject
from relay.message import Message
from relay.payloads import RawJSON
from relay.producer.columns import topic_text

MAX_KEY_BYTES = 1024
_NAMESPACE = UUID("6d1c7f0e-3b0a-4c55-9a77-52e8b1f4d0c3")
# Headers that a broker or a tracer writes afresh for a repeat.
_is_about_the_journey = re.compile(
    r"x-(delivery-count|acquired-count|(first-|last-)?death.*|stream-offset|received-from|shovelled.*)"
    r"|timestamp_in_ms|traceparent|tracestate"
).fullmatch


@dataclass(slots=True)
class Incoming:
    """A message as its sender wrote it. Its text may be anything, since `RowMaker` makes it fit to store."""

    topic: str | bytes | None
    body: bytes
    key: str | bytes | None = None
    headers: Mapping[Any, object] = field(default_factory=dict)
    upstream_id: str | bytes | None = None
    identity: object = None
    """What a repeat has too, where that is more than `upstream_id`."""
    binary: bool = False
    """Whether the body is known not to be JSON."""
    sent_at: float | None = None
    """In seconds since the epoch, if the broker says."""
    own_headers: Mapping[str, str] = field(default_factory=dict)
    """Those that the source adds. Unlike the sender's, they may start with `relay-`."""
    fault: str | None = None
    """Why it must be kept among the refused."""
    receipt: Any = None
    """Whatever the source needs in order to acknowledge it."""


class RowMaker:
    """Gives a source's messages their id, topic and key."""

    def __init__(self, source: str, topic: str, key: str, *, dedupe: bool) -> None:
        self.fixed_topic = None if "{" in topic else topic_text(topic)
        """The topic of all its messages, if they have the same."""
        self._source, self._dedupe = source, dedupe
        self._topic, self._key = template("topic", topic), template("key", key) if key else None

    def row(self, message: Incoming) -> dict[str, Any]:
        """The message as `receive` in `sql/functions` takes it."""
        identity = (message.identity or message.upstream_id) if self._dedupe else None
        # A relay's own words about the message start with `relay-`, and no sender may pose as this one.
        named = ((text(name), value) for name, value in message.headers.items())
        headers = {name: text(value) for name, value in named if not name.startswith("relay-")}
        id = self._id_of_content(identity, message, headers) if identity else uuid4()
        headers |= message.own_headers
        if message.upstream_id:
            headers["source-id"] = text(message.upstream_id)

        their_key = None if message.key is None else text(message.key)
        as_sent = Message(text(message.topic), b"", their_key, headers, id_text=str(id))
        row: dict[str, Any] = {"id": id, "key": self._key_of(as_sent), "fault": message.fault}
        try:
            row["topic"] = self._topic(as_sent)
        except Reject as error:
            row["topic"], row["fault"] = None, message.fault or str(error)
            headers["source-topic"] = as_sent.topic
        row["dedupe_key"], row["headers"] = f"source:{id}" if identity else None, headers or None
        if message.binary or not _is_json(message.body):
            return row | {"base64": b64encode(message.body).decode()}
        return row | {"payload": message.body.decode()}

    def _id_of_content(self, identity: object, message: Incoming, headers: dict[str, str]) -> UUID:
        """A repeat has the same id and the same content."""
        lasting = sorted(header for header in headers.items() if not _is_about_the_journey(header[0]))
        content = message.topic, message.key, lasting, sha256(message.body).hexdigest()
        return uuid5(_NAMESPACE, f"{self._source} {identity!a} {content!a}")

    def _key_of(self, as_sent: Message) -> str | None:
        try:
            key = self._key and self._key(as_sent)
        except Reject:
            return None
        if key and len(key.encode()) > MAX_KEY_BYTES:  # a hash keeps its order
            as_sent.headers["source-key"] = key
            return sha256(key.encode()).hexdigest()
        return key


def text(value: object) -> str:
    """What PostgreSQL's text cannot hold is percent-encoded whole, and a structure becomes JSON."""
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray):
        try:
            return quote(value, safe="") if b"\0" in value else value.decode()
        except UnicodeDecodeError:
            return quote(value, safe="")
    if isinstance(value, bool | dict | list):
        try:
            return orjson.dumps(value, default=text).decode()
        except TypeError:
            return ascii(value)
    return "" if value is None else str(value)


def _is_json(body: bytes) -> bool:
    try:
        RawJSON(body)
    except InvalidMessage:
        return False
    return True
