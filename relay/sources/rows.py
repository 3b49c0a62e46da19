"""Makes a row of whatever a sender wrote. The outbox's own constraints then judge it."""

from base64 import b64encode
from hashlib import sha256
from typing import Any
from urllib.parse import quote
from uuid import UUID, uuid4, uuid5

import orjson

from relay.errors import InvalidMessage
from relay.payloads import RawJSON
from relay.sources.source import Incoming

MAX_KEY_BYTES = 1024
_NAMESPACE = UUID("6d1c7f0e-3b0a-4c55-9a77-52e8b1f4d0c3")


def as_row(message: Incoming, id: UUID) -> dict[str, Any]:
    headers = {text(name): text(value) for name, value in message.headers.items()}
    if message.upstream_id and message.id is None:
        headers["source-id"] = text(message.upstream_id)
    row = {
        "id": id,
        "topic": None if message.topic is None else text(message.topic),
        "key": None if message.key is None else text(message.key),
        "headers": headers,
        "fault": message.fault,
    }
    if message.binary or not _is_json(message.body):
        return row | {"base64": b64encode(message.body).decode()}
    return row | {"payload": message.body.decode()}


def shorten_key(row: dict[str, Any]) -> dict[str, Any]:
    """A hash keeps the order of a key that is too long."""
    key = row["key"]
    if key and len(key.encode()) > MAX_KEY_BYTES:
        row["key"], row["headers"]["source-key"] = sha256(key.encode()).hexdigest(), key
    return row


def derived_id(source: str, identity: object) -> UUID:
    """The same for each repeat, and never the same for two sources."""
    return uuid5(_NAMESPACE, f"{source} {identity!a}") if identity else uuid4()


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
