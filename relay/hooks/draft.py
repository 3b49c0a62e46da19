"""The message that a transform may change."""

from typing import Any

from relay.message import Message
from relay.payloads import decode, encode

_KEEP: Any = object()


class Draft(Message):
    """A copy, so a retry starts from the original. Change it in place, or with `replace`."""

    __slots__ = ("_parsed_from",)
    _parsed_from: bytes

    @classmethod
    def of(cls, message: Message) -> "Draft":
        draft = cls.__new__(cls)
        for name in Message.__slots__:
            setattr(draft, name, getattr(message, name))
        draft._headers, draft._payload, draft._parsed_from = dict(message.headers), ..., message.body
        return draft

    @property
    def headers(self) -> dict[str, str]:
        return super().headers

    @headers.setter
    def headers(self, headers: dict[str, str]) -> None:
        self._headers = dict(headers)

    @property
    def payload(self) -> Any:
        if self.body is not self._parsed_from:  # it was set directly
            self._payload, self._parsed_from = ..., self.body
        return super().payload

    @payload.setter
    def payload(self, value: object) -> None:
        self.binary = isinstance(value, bytes)
        self.body = self._parsed_from = value if isinstance(value, bytes) else encode(value)
        self._payload = ...

    def replace(
        self,
        *,
        topic: str = _KEEP,
        key: str | None = _KEEP,
        headers: dict[str, str] = _KEEP,
        payload: Any = _KEEP,
    ) -> "Draft":
        changed = Draft.of(self.finished())
        for name, value in (("topic", topic), ("key", key), ("headers", headers), ("payload", payload)):
            if value is not _KEEP:
                setattr(changed, name, value)
        return changed

    def finished(self) -> "Draft":
        """Brings `body` up to date. A payload that was only read keeps its exact bytes."""
        was_parsed = self._payload is not ... and not self.binary and self.body is self._parsed_from
        if was_parsed and (body := encode(self._payload)) != encode(decode(self.body)):
            self.body = self._parsed_from = body
        return self
