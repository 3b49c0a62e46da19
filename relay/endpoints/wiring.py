"""Makes the two routes that `to = "endpoints:"` stands for."""

import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from pool import Settings, SettingsError
from relay import destinations
from relay.endpoints.delivery import Delivery
from relay.endpoints.directory import Directory
from relay.endpoints.fan_out import FanOut
from relay.endpoints.options import EndpointOptions
from relay.errors import RelayError
from relay.options import RelayOptions, RouteOptions
from relay.routing.features import Setup
from relay.routing.routes import Route, Routing

# An endpoint that hangs takes one slot. A hundred attempts outlast the default `disable_after`.
DEFAULTS = {"concurrency": 2000, "timeout": 15, "max_attempts": 100}
FAN_OUT_TIMEOUT = 3600.0
"""Each of its statements has a deadline. This is for a large message to very many endpoints."""
MOST_IDLE = 5000
OTHER_DESCRIPTORS = 256


@dataclass(frozen=True)
class _ForCopies(RouteOptions):
    """With no topics, a route is owed only the copies that name it."""

    def __post_init__(self) -> None:
        pass


def plug_in(setup: Setup, routing: Routing) -> Routing:
    settings, routes = setup.host.settings, list(routing.routes)
    taken = {*settings.names("routes"), *(route.name for route in routes)}
    for name in settings.names("routes"):
        if destinations.is_endpoints(str(settings.get(f"routes.{name}.to") or "")):
            routes += endpoint_routes(settings, name, taken)
    return replace(routing, routes=routes)


def endpoint_routes(settings: Settings, name: str, taken: Collection[str]) -> list[Route]:
    path, companion = f"routes.{name}", f"{name}-delivery"
    given = settings.bind(RouteOptions, path, defaults=DEFAULTS)
    options, relay_options = settings.bind(EndpointOptions, path), settings.bind(RelayOptions)
    if companion in taken:
        raise SettingsError(f"{path} needs the name {companion} for itself. Give that route another name.")
    if not given.ordered:
        raise SettingsError(
            f"{path}: ordered must be true, or one endpoint that hangs would take every slot."
        )

    sockets = _socket_budget(given.concurrency + MOST_IDLE)
    concurrency = min(given.concurrency, sockets * 7 // 8)
    directory = Directory(relay_options)
    try:
        delivery = Delivery(companion, given, options, directory, min(sockets - concurrency, MOST_IDLE))
    except (ValueError, RelayError) as error:
        raise SettingsError(f"{path}: {error}") from None
    fanning = RouteOptions(
        given.topics, given.to, FAN_OUT_TIMEOUT, 2 * FanOut.batch_size, start_from=given.start_from
    )
    delivering = replace(
        _ForCopies(**vars(given)),
        topics=(),
        start_from=None,
        concurrency=concurrency,
        # The request has a timeout of its own, so that waiting for the database is no endpoint's failure.
        timeout=given.timeout + 6 * relay_options.database_timeout,
    )
    return [
        Route(name, fanning, FanOut(name, fanning, options, directory), connections=1),
        Route(companion, delivering, delivery),
    ]


def _socket_budget(wanted: int) -> int:
    """Raises the limit on open files by as much as is wanted and allowed, and says how many that gives."""
    if sys.platform == "win32":
        return 512 - OTHER_DESCRIPTORS // 2  # what select() can watch there
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    with suppress(ValueError, OSError):
        raised = soft + wanted if hard == resource.RLIM_INFINITY else min(soft + wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return max(min(wanted, soft - OTHER_DESCRIPTORS), 8)
