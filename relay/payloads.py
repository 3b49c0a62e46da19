"""JSON payloads that keep their value."""

from typing import Any

import orjson


def decode(body: bytes) -> Any:
    return orjson.loads(body)
