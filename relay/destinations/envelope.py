"""A whole message as one line of JSON, for destinations that have no headers to put its fields in."""

from base64 import b64encode

import orjson

from relay.message import Message


def envelope(message: Message) -> bytes:
    fields = {"id": message.id_text, "topic": message.topic, "key": message.key, "headers": message.headers}
    start = orjson.dumps(fields)[:-1]
    if message.binary:
        return b'%b,"payload_base64":"%b"}' % (start, b64encode(message.body))
    # JSON allows a raw line break only between tokens, where a space means the same.
    return b'%b,"payload":%b}' % (start, message.body.replace(b"\n", b" ").replace(b"\r", b" "))
