"""The form of an entry and of a reply that SQS and SNS share."""

import json
import re
from base64 import b64encode
from hashlib import sha256
from typing import Any, ClassVar

from relay.destinations.aws import AwsBroker, Entry, Errors
from relay.destinations.broker import dedupe_id
from relay.destinations.headers import escaped
from relay.message import Message

MAX_ATTRIBUTES = 10
_has_illegal_text = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]").search
_is_attribute = re.compile(r"(?i)(?!aws\.|amazon\.|relay-)[\w-]+(\.[\w-]+)*", re.ASCII).fullmatch
_is_group = re.compile(r"[!-~]{1,128}").fullmatch


class QueueOrTopic(AwsBroker):
    body_field: ClassVar[str]

    def entry(self, message: Message) -> Entry:
        body, attributes = _body_and_attributes(message)
        size = len(body.encode()) + sum(
            len(f"{name}String{text}".encode()) for name, text in attributes.items()
        )
        typed = {name: {"DataType": "String", "StringValue": text} for name, text in attributes.items()}
        fields = {self.body_field: body, "MessageAttributes": typed}
        if self.target.name.endswith(".fifo"):
            group = message.id_text if message.key is None else message.key
            fields["MessageGroupId"] = group if _is_group(group) else sha256(group.encode()).hexdigest()
            fields["MessageDeduplicationId"] = dedupe_id(self.name, message)
        return Entry(size, fields)


def numbered(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"Id": str(n), **fields} for n, fields in enumerate(entries)]


def errors_of(reply: dict[str, Any]) -> Errors:
    sent: Errors = {int(entry["Id"]): None for entry in reply.get("Successful", ())}
    return sent | {int(e["Id"]): (e.get("Code"), e.get("Message")) for e in reply.get("Failed", ())}


def _body_and_attributes(message: Message) -> tuple[str, dict[str, str]]:
    """A body or an attribute must be text that XML allows, and must not be empty."""
    attributes = {"relay-id": message.id_text, "relay-topic": escaped(message.topic)}
    if message.key:
        attributes["relay-key"] = escaped(message.key)
    if not message.body:
        body, attributes["relay-encoding"] = "-", "empty"
    elif message.binary or _has_illegal_text(body := message.body.decode()):
        body, attributes["relay-encoding"] = b64encode(message.body).decode(), "base64"
    headers = message.headers
    if len(attributes) + len(headers) <= MAX_ATTRIBUTES and all(
        len(name) <= 256 and _is_attribute(name) and value and not _has_illegal_text(value)
        for name, value in headers.items()
    ):
        return body, attributes | headers
    return body, attributes | {"relay-headers": json.dumps(headers)}
