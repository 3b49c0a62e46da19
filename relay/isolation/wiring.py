"""Sets an app up for the handlers that have `isolate`."""

import sys
from dataclasses import dataclass, replace
from functools import partial

from pool import BackgroundService, Isolator, SettingsError, Size, Worker
from relay.isolation.attempts import in_own_process
from relay.routing.features import Setup
from relay.routing.handlers import Handler, Layer
from relay.routing.routes import Route, Routing


@dataclass(frozen=True)
class IsolationOptions:
    isolate: bool = False
    memory_limit: Size | None = None

    def __post_init__(self) -> None:
        if self.memory_limit is not None and not self.isolate:
            raise ValueError("memory_limit needs isolate = true")
        if self.memory_limit is not None and sys.platform != "linux":
            raise ValueError("memory_limit works only on Linux")
        if self.memory_limit == 0:
            raise ValueError("memory_limit must be more than 0")


def plug_in(setup: Setup, routing: Routing) -> Routing:
    routes = [_with_options(setup, route) for route in routing.routes]
    if any(map(_is_isolated, routes)):
        setup.host.service(per="worker")(WarmUp)
    return replace(routing, routes=routes)


def _with_options(setup: Setup, route: Route) -> Route:
    handler, settings, path = route.target, setup.host.settings, f"routes.{route.name}"
    if not isinstance(handler, Handler):
        return route
    options = settings.bind(IsolationOptions, path, defaults=handler.options)
    if not options.isolate:
        return route
    if {Worker, Isolator} & setup.asked_by(route):
        raise SettingsError(f"{path} has isolate, so its handler runs in no worker and cannot ask for one.")
    concurrency = route.options.concurrency
    if handler.options.get("concurrency") is None and settings.get(f"{path}.concurrency") is None:
        concurrency = min(concurrency, setup.options.threads * (handler.batch or 1))  # each is a process
    has_transaction = Layer.TRANSACTION in dict(handler.wrappers)
    return replace(
        route,
        options=replace(route.options, concurrency=concurrency),
        target=handler.wrapped(
            Layer.ISOLATION, partial(in_own_process, route.name, handler.is_async, options.memory_limit)
        ),
        connections=route.connections + concurrency * has_transaction,
    )


def _is_isolated(route: Route) -> bool:
    return isinstance(route.target, Handler) and Layer.ISOLATION in dict(route.target.wrappers)


class WarmUp(BackgroundService):
    """A worker claims nothing until an attempt can start at once."""

    def __init__(self, routing: Routing, isolator: Isolator) -> None:
        self._is_needed = any(map(_is_isolated, routing.served))
        self._isolator = isolator

    async def start(self) -> None:
        if self._is_needed:
            await self._isolator.warm_up()
