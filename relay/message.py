"""One message, as a handler or a destination sees it."""

import math
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import orjson

from relay.payloads import decode

NO_ID = "00000000-0000-0000-0000-000000000000"
_NEVER = math.inf


class Message:
    """Whatever costs time to parse is parsed on first use.

    `body` is the stored bytes; `binary` says that they came from `payload_bytes` and are not JSON.
    `seq` is the message's place in the log. A repeat keeps it, while a replay gets a new one.
    `expires` is `expires_at` on this process's monotonic clock, as the database's clock had it at the claim.
    """

    __slots__ = (
        "_enqueued",
        "_expiry",
        "_headers",
        "_payload",
        "attempt",
        "binary",
        "body",
        "expires",
        "id_text",
        "key",
        "priority",
        "seq",
        "topic",
    )
    _payload: Any

    def __init__(
        self,
        topic: str,
        body: bytes,
        key: str | None = None,
        headers: dict[str, str] | str | None = None,
        binary: bool = False,
        id_text: str = NO_ID,
        seq: int = 0,
        enqueued: float = 0.0,
        attempt: int = 1,
        priority: int = 0,
        expiry: float | None = None,
    ) -> None:
        self.topic = topic
        self.body = body
        self.key = key
        self._headers = headers
        self.binary = binary
        self.id_text = id_text
        self.seq = seq
        self._enqueued = enqueued
        self.attempt = attempt
        self.priority = priority
        self._expiry = expiry
        self.expires = _NEVER
        self._payload = ...  # not parsed yet; None is a valid payload

    @property
    def id(self) -> UUID:
        return UUID(self.id_text)

    @property
    def enqueued_at(self) -> datetime:
        return datetime.fromtimestamp(self._enqueued, UTC)

    @property
    def expires_at(self) -> datetime | None:
        return None if self._expiry is None else datetime.fromtimestamp(self._expiry, UTC)

    @property
    def tenant(self) -> str | None:
        headers = self.headers
        return headers.get("tenant", headers.get("Tenant")) or None

    @property
    def headers(self) -> dict[str, str]:
        headers = self._headers
        if not isinstance(headers, dict):
            self._headers = headers = dict(orjson.loads(headers)) if headers else {}
        return headers

    @property
    def payload(self) -> Any:
        """The parsed JSON, or the bytes of a binary message."""
        payload = self._payload
        if payload is ...:
            payload = self._payload = self.body if self.binary else decode(self.body)
        return payload

    def __repr__(self) -> str:
        return f"Message(id={self.id_text}, topic={self.topic!r}, key={self.key!r}, attempt={self.attempt})"
