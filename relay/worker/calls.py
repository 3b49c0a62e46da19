"""Turns a route's target into the one function that its runners call."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from pool import Scopes, is_async
from relay.destination import Destination
from relay.message import Message
from relay.routing.routes import Route
from relay.worker.soft_timeout import with_soft_timeout


@dataclass(frozen=True)
class Call:
    function: Callable[[Any], Any]
    """Takes one message, or with `batch` a list of up to so many."""
    batch: int | None = None
    keeps_order: bool = False
    on_threads: bool = False
    sends: bool = False
    """Whether it is a destination's, and not a handler's."""
    expect: Callable[[Iterable[Message]], None] | None = None


def call_for(route: Route, scopes: Scopes) -> Call:
    call = _bare_call(route, scopes)
    return _traced(call, route) if "opentelemetry.trace" in sys.modules else call


def _traced(call: Call, route: Route) -> Call:
    from relay.telemetry.spans import Spans, has_provider

    if not has_provider():
        return call
    spans = Spans(route.name, sends=call.sends)
    if call.sends and call.batch:
        return replace(call, function=spans.around_each(call.function))
    return replace(call, function=spans.around(call.function, on_threads=call.on_threads))


def _bare_call(route: Route, scopes: Scopes) -> Call:
    target = route.target
    if not isinstance(target, Destination):
        handler = replace(target, function=with_soft_timeout(target.function, route.options))
        bound = handler.bind(scopes)
        return Call(bound, target.batch, on_threads=not is_async(bound))
    if target.batch_size > 1:
        return Call(
            target.send_batch, target.batch_size, target.keeps_order, sends=True, expect=target.expect
        )
    return Call(target.send, sends=True, expect=target.expect)
