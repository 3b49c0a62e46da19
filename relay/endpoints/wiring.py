"""Makes the two routes that `to = "endpoints:"` stands for."""

import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pool import Settings, SettingsError
from relay import destinations
from relay.destinations.http import Proxy
from relay.endpoints.delivery import Delivery
from relay.endpoints.fan_out import FanOut
from relay.endpoints.link import Link
from relay.endpoints.options import EndpointOptions
from relay.endpoints.patterns import names_something
from relay.endpoints.upkeep import EndpointChores, EndpointRetention, EndpointReview, all_tended
from relay.errors import RelayError
from relay.options import RelayOptions, RouteOptions
from relay.routing.features import Setup
from relay.routing.routes import Route, Routing
from relay.transactions.pruning import with_pruning

# Each request to an endpoint that hangs takes a slot. A hundred attempts outlast the default `disable_after`.
DEFAULTS = {"concurrency": 5000, "timeout": 15, "max_attempts": 100}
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
    duties, inlets_empty = list(routing.duties), list(routing.inlets_empty)
    taken = {*settings.names("routes"), *(route.name for route in routes)}
    for name in settings.names("routes"):
        if destinations.is_endpoints(str(settings.get(f"routes.{name}.to") or "")):
            options = settings.bind(EndpointOptions, f"routes.{name}")
            routes += endpoint_routes(settings, name, options, taken)
            duties = with_pruning(duties)
            for duty in EndpointChores, EndpointReview, EndpointRetention:
                duties.append(partial(duty, route=name, options=options))
            inlets_empty.append(partial(all_tended, name))
    return replace(routing, routes=routes, duties=duties, inlets_empty=inlets_empty)


def endpoint_routes(
    settings: Settings, name: str, options: EndpointOptions, taken: Collection[str]
) -> list[Route]:
    path, companion = f"routes.{name}", f"{name}-delivery"
    given, relay_options = settings.bind(RouteOptions, path, defaults=DEFAULTS), settings.bind(RelayOptions)
    if companion in taken:
        raise SettingsError(f"{path} needs the name {companion} for itself. Give that route another name.")
    _check(path, given)

    sockets = _socket_budget(given.concurrency + MOST_IDLE)
    concurrency = min(given.concurrency, sockets * 7 // 8)
    quick, slow = Link(relay_options, name), Link(relay_options, name)
    try:
        delivery = Delivery(companion, given, options, (quick, slow), min(sockets - concurrency, MOST_IDLE))
    except (ValueError, RelayError) as error:
        raise SettingsError(f"{path}: {error}") from None
    fanning = RouteOptions(
        given.topics,
        given.to,
        FAN_OUT_TIMEOUT,
        2 * FanOut.batch_size,
        start_from=given.start_from,
        formerly=given.formerly,
    )
    delivering = replace(
        _ForCopies(**vars(given)),
        topics=(),
        start_from=None,
        formerly=tuple(f"{former}-delivery" for former in given.formerly),
        concurrency=concurrency,
        tenant_max_in_flight=options.endpoint_max_in_flight,
        # The request has timeouts of its own, so that waiting for the database is no endpoint's failure.
        timeout=3 * given.timeout + 6 * relay_options.database_timeout,
    )
    # For `Endpoints.add`, which has no settings. A proxy does its own refusing.
    allowed = None if Proxy.parse(options.proxy or "") else list(map(str, options.networks()))
    return [
        Route(name, fanning, FanOut(name, fanning, options, slow), 2, {"allow_networks": allowed}),
        Route(companion, delivering, delivery, part_of=name),
    ]


def _check(path: str, given: RouteOptions) -> None:
    if not all(map(names_something, given.topics)):
        raise SettingsError(
            f"{path} sends to customers, so topics must name what they may get, such as "
            '["order.*", "invoice.paid"]. A pattern that takes everything would send them your own jobs too.'
        )
    if not given.ordered:
        raise SettingsError(f"{path}: ordered must be true. Messages with no key are sent in any order.")
    if given.tenant_max_in_flight:
        raise SettingsError(f"{path}: each endpoint has a limit, and no tenant. Use endpoint_max_in_flight.")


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
