"""Results as JSON."""

import base64
import codecs
import re

import orjson

from relay.admin.session import Row

# JSON allows these bare in a string, but a terminal obeys them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f]")


def to_json(value: object) -> str:
    """One line."""
    text = orjson.dumps(value, option=orjson.OPT_UTC_Z).decode()
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def as_text(body: bytes, *, is_cut: bool = False) -> str | None:
    """Bytes that are UTF-8 text, as that text. With `is_cut`, the last character may be incomplete."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(body, final=not is_cut)
    except UnicodeDecodeError:
        return None
    return None if _CONTROL.search(text) else text


def embed_payload(message: Row) -> Row:
    """Has the payload written as the JSON that it is, digit for digit, or else as `payload_base64`."""
    if "payload" not in message:
        return message
    rest = {name: value for name, value in message.items() if name not in ("payload", "payload_bytes")}
    if message["payload"] is None and message["payload_bytes"] is None:  # dropped before it was logged
        return rest
    if message["payload"] is None:
        return rest | {"payload_base64": base64.b64encode(message["payload_bytes"]).decode()}
    # A bare line break can only stand between JSON's tokens.
    return rest | {"payload": orjson.Fragment(message["payload"].replace("\n", " ").replace("\r", " "))}
