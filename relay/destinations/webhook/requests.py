"""The bytes of a webhook request: its headers, signature and body."""

import hmac
import re
from base64 import b64decode
from binascii import b2a_base64
from collections.abc import Mapping, Sequence
from functools import lru_cache
from time import time
from typing import Literal
from uuid import NAMESPACE_OID, uuid5

import orjson

from relay.destinations.envelope import envelope
from relay.destinations.headers import ascii_headers, escaped, folded, is_name, is_value
from relay.destinations.http import Url
from relay.destinations.http.connection import Request
from relay.destinations.template import Template
from relay.message import Message

Format = Literal["plain", "standard", "cloudevents"]

LARGE_BODY = 64 * 1024
JSON = "content-type: application/json\r\n"
BYTES = "content-type: application/octet-stream\r\n"
FRAMING = r"host|content-length|transfer-encoding|connection|keep-alive|upgrade|te|trailer|expect"
CLOUDEVENTS = frozenset(
    f"ce-{name}"
    for name in ("specversion", "id", "source", "type", "time", "partitionkey", "datacontenttype")
)

_is_reserved = re.compile(rf"{FRAMING}|(webhook|relay|proxy)-.*").fullmatch


class Requests:
    """Writes the requests for one URL. Whatever is the same in all of them is prepared once.

    `line` is from `HttpClient.request_line`. With `target`, each message has a path and query of its own.
    """

    def __init__(
        self,
        url: Url,
        line: tuple[str, str],
        secrets: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
        *,
        format: Format = "plain",
        source: str = "",
        target: Template | None = None,
    ) -> None:
        self._signers = [hmac.new(signing_key(secret), digestmod="sha256") for secret in secrets]
        self._format = format
        self._target = target
        fixed = {"user-agent": "outbox-relay"}
        if url.authorization:
            fixed["authorization"] = url.authorization
        if format == "standard":
            fixed["content-type"] = "application/json"
        fixed |= {name.lower(): value.strip() for name, value in (headers or {}).items()}
        self._taken = frozenset(map(folded, fixed))
        if format == "cloudevents":
            if clash := self._taken & CLOUDEVENTS:
                raise ValueError(f"headers cannot set {min(clash)}, which the relay writes itself")
            fixed |= {"ce-specversion": "1.0", "ce-source": escaped(source)}
            self._taken |= CLOUDEVENTS
        self._before = line[0]
        self._after = line[1] + "".join(f"{name}: {value}\r\n" for name, value in fixed.items())
        self._start = self._before + url.target + self._after
        self._json, self._bytes = ("", "") if "content-type" in fixed else (JSON, BYTES)

    def single(self, message: Message) -> Request:
        return self.with_fields(message, message.key, message.headers)

    def with_fields(self, message: Message, key: str | None, headers: Mapping[str, str]) -> Request:
        """The request for a message, with this key and these headers in place of its own."""
        body, lines = message.body, self._bytes if message.binary else self._json
        if headers:
            lines = self._message_headers(headers, lines)
        if key is not None:
            lines += f"relay-key: {escaped(key)}\r\n"
        if self._format == "cloudevents":
            lines += _cloudevent(message, key)
        elif self._format == "standard":
            body = _standard_body(message)
        start = self._start if self._target is None else self._before + self._target(message) + self._after
        return self._request(start, message.id_text, lines + _topic_line(message.topic), body)

    def batch(self, messages: Sequence[Message]) -> Request:
        batch_id = uuid5(NAMESPACE_OID, "".join([message.id_text for message in messages]))
        body = b"[%b]" % b",".join(map(envelope, messages))
        return self._request(self._start, str(batch_id), self._json, body)

    def _request(self, start: str, webhook_id: str, lines: str, body: bytes) -> Request:
        now = str(int(time()))
        if self._signers:
            signed = f"{webhook_id}.{now}.".encode()
            lines += "webhook-signature:"
            for signer in self._signers:
                signer = signer.copy()
                signer.update(signed)
                signer.update(body)
                lines += f" v1,{b2a_base64(signer.digest(), newline=False).decode()}"
            lines += "\r\n"
        head = (
            f"{start}webhook-id: {webhook_id}\r\nwebhook-timestamp: {now}\r\n"
            f"{lines}content-length: {len(body)}\r\n\r\n"
        ).encode()
        return head + body if len(body) < LARGE_BODY else (head, body)

    def _message_headers(self, headers: Mapping[str, str], content_type: str) -> str:
        lines = ""
        for name, value in ascii_headers(headers, self._is_taken).items():
            if (plain := name.lower()) == "content-type":
                content_type = ""
            elif plain.startswith("ce-"):  # a CloudEvents receiver decodes these, whatever they hold
                value = escaped(headers[name])
            lines += f"{name}: {value}\r\n"
        return content_type + lines

    def _is_taken(self, name: str) -> bool:
        return name in self._taken or bool(_is_reserved(name))


def signing_key(secret: str) -> bytes:
    try:
        text = secret.strip().removeprefix("whsec_").rstrip("=")
        if key := b64decode(text + "=" * (-len(text) % 4), validate=True):
            return key
    except ValueError:
        pass
    raise ValueError(
        'secret must be whsec_ and then base64. Make one: echo "whsec_$(openssl rand -base64 32)"'
    )


def check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not is_name(name):
            raise ValueError(f"headers has {name!r}, which is not a valid name for an HTTP header")
        if _is_reserved(folded(name)):
            raise ValueError(f"headers cannot set {name}, which the relay keeps for itself")
        if not is_value(value.strip()):
            raise ValueError(f"headers.{name} must be one line of printable ASCII")


@lru_cache(maxsize=1024)
def _topic_line(topic: str) -> str:
    return f"relay-topic: {escaped(topic)}\r\n"


def _standard_body(message: Message) -> bytes:
    start = orjson.dumps({"type": message.topic, "timestamp": message.enqueued_at}, option=orjson.OPT_UTC_Z)
    if message.binary:
        return b'%b,"data_base64":"%b"}' % (start[:-1], b2a_base64(message.body, newline=False))
    return b'%b,"data":%b}' % (start[:-1], message.body)


def _cloudevent(message: Message, key: str | None) -> str:
    lines = (
        f"ce-id: {message.id_text}\r\nce-type: {escaped(message.topic)}\r\n"
        f"ce-time: {message.enqueued_at.isoformat()}\r\n"
    )
    return lines + f"ce-partitionkey: {escaped(key)}\r\n" if key else lines
