"""Puts the caller's OpenTelemetry trace into a message's headers. An app without it pays one dict look-up."""

import sys
from functools import cache
from typing import TYPE_CHECKING

import orjson

if TYPE_CHECKING:
    from opentelemetry.propagators.textmap import TextMapPropagator

_ROOM = 16_384  # the outbox's limit on headers


@cache
def w3c() -> "TextMapPropagator":
    """Not the app's own propagators: baggage must not reach a stranger's webhook unasked."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def current_trace() -> str | None:
    """`traceparent` and `tracestate` as a JSON object, if a span is open."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    headers: dict[str, str] = {}
    w3c().inject(headers)
    return orjson.dumps(headers).decode() if headers else None


def with_trace(headers: str | bytes | None, trace: str) -> str:
    """Both are JSON objects. A trace that the caller gave stays, and so do headers with no room to spare."""
    if headers is None:
        return trace
    given = orjson.loads(headers)
    both = given | orjson.loads(trace)
    printed_size = len(orjson.dumps(both)) + 2 * len(both)  # jsonb puts a space after each colon and comma
    is_traced = any(name.lower() == "traceparent" for name in given)
    return orjson.dumps(given if is_traced or printed_size > _ROOM else both).decode()
