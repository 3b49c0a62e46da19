"""Gives a host its sources. Without any, it imports nothing of them until `relay migrate` runs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import psycopg

from relay.routing.features import Setup
from relay.routing.routes import Routing


def plug_in(setup: Setup, routing: Routing) -> Routing:
    host, routes = setup.host, routing.routes
    set_up = partial(_set_up, setup, [route.name for route in routes])
    routing = replace(routing, on_migrate=[*routing.on_migrate, set_up])
    if not host.settings.names("sources"):
        return routing

    from relay.sources.installing import require_triggers
    from relay.sources.service import Sources
    from relay.sources.settings import SourceList, build_sources

    sources = build_sources(host.settings)
    if sources.brokers:
        host.instance(SourceList, sources)
        host.service(per="host")(Sources)
    if any(source.takes_requests for source in sources.brokers):
        from relay.sources.replies import Repliers, Replies

        repliers = Repliers(sources.brokers)
        routes = [repliers.added_to(route) for route in routes]
        host.instance(Repliers, repliers)
        host.service(per="worker", spare=True)(Replies)
    return replace(
        routing,
        routes=routes,
        host_connections=routing.host_connections + len(sources.brokers),
        on_start=[*routing.on_start, partial(require_triggers, setup.options.schema, sources)],
    )


def _set_up(setup: Setup, routes: list[str], conn: psycopg.Connection) -> Sequence[str]:
    from relay.sources.installing import set_up

    return set_up(conn, setup.options.schema, setup.host.settings, routes)
