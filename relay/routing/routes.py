"""Builds routes from settings and from handlers declared in code."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from fnmatch import fnmatchcase

import orjson
import psycopg

from pool import MOST_SLOTS, Settings, SettingsError
from relay import destinations
from relay.destination import Destination
from relay.options import RouteOptions, moment_or_age, per_second
from relay.routing.handlers import Handler, HandlerOptions
from relay.store import schema
from relay.store.database import Database
from relay.store.duty import Duty
from relay.store.sql_files import statement

MOST_ROUTES = 1000
ROUTE_NAME = re.compile(r"\w[\w-]{0,99}")


@dataclass(frozen=True)
class Route:
    name: str
    options: RouteOptions
    target: Destination | Handler
    connections: int = 0
    """To the database, of its own, in each worker."""
    definition: Mapping[str, object] = field(default_factory=dict)
    """A feature's own keys for the registered definition. SQL finds them in `route.definition`."""
    part_of: str | None = None
    """The route that a feature made this one for. `serve` and `skip` treat the two as one."""
    served: bool = True
    """Whether this host's workers deliver its messages."""


@dataclass(frozen=True)
class ServeOptions:
    """Patterns over route names."""

    serve: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()


@dataclass(frozen=True)
class Routing:
    """What an app hands to its services."""

    routes: list[Route]
    shared_connections: int = 0
    """The most that a worker opens for handlers' transactions."""
    duties: Sequence[Callable[[Database], Duty]] = ()
    host_connections: int = 0
    """Those that features open once in each host."""
    inlets_empty: Sequence[Callable[[Database], Awaitable[bool]]] = ()
    """For `until_empty`: whether each outside source of messages has no more."""
    on_migrate: Sequence[Callable[[psycopg.Connection], Sequence[str] | None]] = ()
    """What features set up in the database, on an autocommit connection. Each may return lines to show."""
    on_start: Sequence[Callable[[psycopg.Connection], object]] = ()
    """What features check in the database as a host starts. A RelayError stops the start."""

    @property
    def served(self) -> list[Route]:
        return [route for route in self.routes if route.served]

    @property
    def worker_connections(self) -> int:
        return 1 + self.shared_connections + sum(route.connections for route in self.served)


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


def choose_served(routing: Routing, settings: Settings, *, skip_handlers: bool) -> Routing:
    """Applies `serve` and `skip`. With `skip_handlers`, a pattern may be for a handler that is not loaded."""
    options = settings.bind(ServeOptions)

    def matches(route: Route, patterns: Iterable[str]) -> bool:
        names = route.name, route.part_of or route.name
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    routes = [
        replace(route, served=matches(route, options.serve or "*") and not matches(route, options.skip))
        for route in routing.routes
    ]
    routing = replace(routing, routes=routes)
    if not skip_handlers:
        known = ", ".join(route.name for route in routes) or "none"
        for setting, patterns in vars(options).items():
            for pattern in patterns:
                if not any(matches(route, [pattern]) for route in routes):
                    raise SettingsError(
                        f"{setting} has {pattern!r}, which matches no route. Routes: {known}."
                    )
        if routes and not routing.served:
            raise SettingsError(f"serve and skip leave this host no route to serve. Routes: {known}.")
    check_limits(routing.served)
    _check_former_names(routes)
    return routing


def check_limits(routes: Sequence[Route]) -> None:
    if len(routes) > MOST_ROUTES:
        raise SettingsError(f"A host serves at most {MOST_ROUTES} routes. Spread them over several hosts.")
    if (slots := sum(route.options.concurrency for route in routes)) > MOST_SLOTS:
        raise SettingsError(
            f"The routes' concurrency adds up to {slots:,}, and the limit is {MOST_SLOTS:,}. Lower some."
        )


def _check_former_names(routes: Sequence[Route]) -> None:
    taken = {route.name for route in routes}
    for route in routes:
        for name in route.options.formerly:
            if name in taken:
                raise SettingsError(
                    f"routes.{route.name}.formerly has {name!r}, which another route has too. Remove one."
                )
            taken.add(name)


def _destination_route(settings: Settings, name: str, to: str) -> Route:
    path = f"routes.{name}"
    try:
        kind = destinations.find(to)
        options = settings.bind(RouteOptions, path, defaults={"concurrency": kind.concurrency})
        return Route(name, options, kind(name, options, settings.bind(kind.Options, path)))
    except ValueError as error:
        raise SettingsError(f"{path}: {error}") from None


def deploy(conn: psycopg.Connection, schema_name: str, routing: Routing) -> list[str]:
    """The last step of a migration: these definitions overrule every host's. Returns lines to show."""
    schema.register(conn, schema_name, definitions(routing.routes))
    return [line for set_up in routing.on_migrate for line in set_up(conn) or ()]


def register_host(conn: psycopg.Connection, schema_name: str, routing: Routing) -> list[str]:
    """For a host that starts. Returns the routes for which a newer deploy stays in effect."""
    with conn.transaction():
        conn.execute(schema.IDLE_TIMEOUT)
        given = [definitions(routing.routes).decode()]
        [(overruled,)] = conn.execute(statement("register_host", schema_name), given).fetchall()
    return list(overruled)


def definitions(routes: Iterable[Route]) -> bytes:
    """What the database knows of routes, as `register` in `sql/functions` takes it."""
    return orjson.dumps([_definition(route) for route in routes])


def _definition(route: Route) -> dict[str, object]:
    options = route.options
    start = None if options.start_from is None else moment_or_age(options.start_from)
    return {
        **route.definition,
        "name": route.name,
        "served": route.served,
        "topics": options.topics,
        "ordered": options.ordered,
        "dead_holds_key": options.on_dead == "hold",
        "rate_limit": options.rate_limit and per_second(options.rate_limit),
        "max_in_flight": options.max_in_flight,
        "max_attempts": options.max_attempts,
        "tenant_max_in_flight": options.tenant_max_in_flight,
        **({"formerly": options.formerly} if options.formerly else {}),
        "since" if isinstance(start, datetime) else "ago": start,
    }
