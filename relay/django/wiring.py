"""Wraps every handler, also those that other features add."""

from dataclasses import replace

from django.db import connections

from relay.django.connections import is_tenant_aware, like_a_request
from relay.routing.features import Setup
from relay.routing.handlers import Handler, Layer
from relay.routing.routes import Route, Routing


def plug_in(setup: Setup, routing: Routing) -> Routing:
    return replace(routing, routes=[_wrapped(setup, route) for route in routing.routes])


def _wrapped(setup: Setup, route: Route) -> Route:
    handler, options = route.target, route.options
    if not isinstance(handler, Handler):
        return route
    is_chosen = "concurrency" in handler.options or setup.host.settings.get(
        f"routes.{route.name}.concurrency"
    )
    if handler.is_async and not is_chosen and any(map(is_tenant_aware, connections.all())):
        options = replace(options, concurrency=setup.options.threads)  # each has a connection
    return replace(route, options=options, target=handler.wrapped(Layer.FRAMEWORK, like_a_request))
