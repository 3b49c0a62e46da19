"""Builds routes from settings and from handlers declared in code."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import orjson

from pool import Settings, SettingsError
from pool.ipc.shared_state import SLOTS
from relay import destinations
from relay.destination import Destination
from relay.options import RouteOptions, moment_or_age, per_second
from relay.routing.handlers import Around, Handler, HandlerOptions
from relay.store.database import Database
from relay.store.duty import Duty

MOST_ROUTES = 1000
ROUTE_NAME = re.compile(r"\w[\w-]{0,99}")


@dataclass(frozen=True)
class Route:
    name: str
    options: RouteOptions
    target: Destination | Handler
    connections: int = 0
    """To the database, of its own, in each worker."""


@dataclass(frozen=True)
class Routing:
    """What an app hands to its services."""

    routes: list[Route]
    around: list[Around]
    shared_connections: int = 0
    """The most that a worker opens for handlers' transactions."""
    duties: Sequence[Callable[[Database], Duty]] = ()
    host_connections: int = 0
    """Those that features open once in each host."""
    inlets_empty: Sequence[Callable[[Database], Awaitable[bool]]] = ()
    """For `until_empty`: whether each outside source of messages has no more."""

    @property
    def worker_connections(self) -> int:
        return 1 + self.shared_connections + sum(route.connections for route in self.routes)


def check_name(name: str, what: str) -> None:
    if not ROUTE_NAME.fullmatch(name):
        raise SettingsError(f"{name!r} cannot name a {what}. Use up to 100 letters, digits, _ and -.")


def pass_over(settings: Settings, path: str) -> None:
    """Makes a table's settings count as known, without checking them."""
    for setting in settings.names(path):
        settings.get(f"{path}.{setting}")


def build_routes(settings: Settings, handlers: Mapping[str, Handler], *, skip_handlers: bool) -> list[Route]:
    """With `skip_handlers`, a table with no `to` is taken for the settings of a handler not loaded."""
    routes = []
    names = dict.fromkeys([*handlers, *settings.names("routes", known=handlers)])
    for name in names:
        check_name(name, "route")
        path = f"routes.{name}"
        if handler := handlers.get(name):
            options = settings.bind(RouteOptions, path, defaults=handler.options)
            if options.to:
                raise SettingsError(f"{path} has both a handler and `to`. Give one of them another name.")
            own = settings.bind(HandlerOptions, path, defaults=handler.options)
            routes.append(Route(name, options, handler.with_options(own)))
        elif (to := settings.bind(RouteOptions, path).to) and destinations.is_endpoints(to):
            continue  # a feature builds it
        elif to:
            routes.append(_destination_route(settings, name, to))
        elif skip_handlers:
            pass_over(settings, path)
        else:
            raise SettingsError(
                f'{path} has no destination. Set to = "https://..." there, or name the app that has '
                "its handler: relay run MODULE:APP"
            )
    return routes


def check_limits(routes: Sequence[Route]) -> None:
    if len(routes) > MOST_ROUTES:
        raise SettingsError(f"A host serves at most {MOST_ROUTES} routes. Spread them over several hosts.")
    if (slots := sum(route.options.concurrency for route in routes)) > SLOTS:
        raise SettingsError(
            f"The routes' concurrency adds up to {slots:,}, and the limit is {SLOTS:,}. Lower it on some."
        )


def _destination_route(settings: Settings, name: str, to: str) -> Route:
    path = f"routes.{name}"
    try:
        kind = destinations.find(to)
        options = settings.bind(RouteOptions, path, defaults={"concurrency": kind.concurrency})
        return Route(name, options, kind(name, options, settings.bind(kind.Options, path)))
    except ValueError as error:
        raise SettingsError(f"{path}: {error}") from None


def definitions(routes: Iterable[Route]) -> bytes:
    """What the database knows of routes, as `register` in `sql/functions` takes it."""
    return orjson.dumps([_definition(route.name, route.options) for route in routes])


def _definition(name: str, options: RouteOptions) -> dict[str, object]:
    start = None if options.start_from is None else moment_or_age(options.start_from)
    return {
        "name": name,
        "topics": options.topics,
        "ordered": options.ordered,
        "dead_holds_key": options.on_dead == "hold",
        "rate_limit": options.rate_limit and per_second(options.rate_limit),
        "max_in_flight": options.max_in_flight,
        "since" if isinstance(start, datetime) else "ago": start,
    }
