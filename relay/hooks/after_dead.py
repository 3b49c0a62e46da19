"""`@app.after_dead`: the handler of a route of its own, which gets a copy of each dead letter.

The copy is made in the transaction that makes the dead letter: see `sql/functions/features/hooks.sql`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import orjson

from relay.message import Message

HEADER = "relay-last-attempt"
OPTIONS: dict[str, Any] = {"topics": "relay.after-dead", "ordered": False}
"""Copies name their route, so the topic only has to be one that nobody sends."""


@dataclass(frozen=True)
class LastAttempt:
    """How a message died. An `after_dead` function may ask for it."""

    route: str = ""
    number: int = 0
    error: str = ""
    traceback: str | None = None


def last_attempt(message: Message) -> LastAttempt:
    return LastAttempt(**orjson.loads(message.headers.get(HEADER, "{}")))


def route_name(route: str, function: Callable[..., Any], taken: Collection[str]) -> str:
    first = f"{route}-after-dead"
    return f"{first}-{function.__name__}" if first in taken else first
