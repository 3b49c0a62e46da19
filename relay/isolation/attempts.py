"""Both ends of an isolated attempt: the worker's, and that of the process which makes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import orjson

from pool import Isolator, Scopes, Stopping
from relay.errors import RelayError
from relay.routing.handlers import Deliver, Handler, Layer
from relay.routing.routes import Routing
from relay.telemetry.propagation import current_trace, w3c
from relay.worker.soft_timeout import with_soft_timeout


@dataclass(frozen=True)
class _Attempt:
    route: str
    message: object
    trace: str | None


def in_own_process(route: str, is_async: bool, memory: int | None, _: Deliver, scopes: Scopes) -> Deliver:
    """A wrapper that passes over the call that it is given: the other process binds its own."""
    make = _await_handler if is_async else _call_handler

    async def deliver(message: object) -> object:
        isolator, stopping = await scopes.get(Isolator), await scopes.get(Stopping)
        attempt = _Attempt(route, message, current_trace())
        return await isolator.run(make, attempt, stopping=stopping, memory=memory)

    return deliver


def _call_handler(attempt: _Attempt, routing: Routing, scopes: Scopes) -> object:
    with _in_trace(attempt.trace):
        return _bind(attempt.route, routing, scopes)(attempt.message)


async def _await_handler(attempt: _Attempt, routing: Routing, scopes: Scopes) -> object:
    with _in_trace(attempt.trace):
        return await _bind(attempt.route, routing, scopes)(attempt.message)


def _bind(name: str, routing: Routing, scopes: Scopes) -> Deliver:
    route = next((route for route in routing.routes if route.name == name), None)
    if route is None or not isinstance(handler := route.target, Handler):
        raise RelayError(
            f"The app's code has changed, and no longer has the handler {name}. Reload the host."
        )
    inner = tuple(wrapper for wrapper in handler.wrappers if wrapper[0] > Layer.ISOLATION)
    function = with_soft_timeout(handler.function, route.options)
    return replace(handler, function=function, wrappers=inner).bind(scopes)


@contextmanager
def _in_trace(trace: str | None) -> Iterator[None]:
    if trace is None:
        yield
        return
    from opentelemetry import context

    token = context.attach(w3c().extract(orjson.loads(trace)))
    try:
        yield
    finally:
        context.detach(token)
