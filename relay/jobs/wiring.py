"""Tracks the handlers that ask for it, and gives the parent its duties."""

from dataclasses import dataclass, replace
from functools import partial

from pool import Duration, StartError
from relay.jobs.duties import Groups, PruneJobs, groups_at_rest
from relay.jobs.job import Job
from relay.routing.features import Setup
from relay.routing.handlers import Handler, Layer
from relay.routing.routes import Route, Routing


@dataclass(frozen=True)
class TrackOptions:
    track: bool = False


@dataclass(frozen=True)
class JobsOptions:
    retention: Duration | None = None
    """By default that of the log."""


def plug_in(setup: Setup, routing: Routing) -> Routing:
    retention = setup.host.settings.bind(JobsOptions, "jobs").retention
    prune = partial(PruneJobs, retention=setup.options.retention if retention is None else retention)
    routes = [_tracked(setup, route) for route in routing.routes]
    if any_tracked := any(route.definition.get("track") for route in routes):
        _provide(setup)
    return replace(
        routing,
        routes=routes,
        shared_connections=routing.shared_connections + any_tracked,
        duties=[*routing.duties, Groups, prune],
        inlets_empty=[*routing.inlets_empty, groups_at_rest],
    )


def _tracked(setup: Setup, route: Route) -> Route:
    handler = route.target
    if not isinstance(handler, Handler):
        return route
    options = setup.host.settings.bind(TrackOptions, f"routes.{route.name}", defaults=handler.options)
    has_job = Job in setup.asked_by(route)
    if not (options.track or has_job):
        return route
    if handler.batch:
        raise StartError(
            f"The handler {route.name} has batch, so its messages have no results of their own. "
            "Remove batch, or track and relay.Job."
        )
    from relay.jobs.committing import with_value_committed
    from relay.jobs.starting import with_job
    from relay.jobs.tracking import tracked

    layers = dict(handler.wrappers)
    handler = handler.wrapped(Layer.OUTCOME, partial(tracked, route.name, has_job))
    if Layer.TRANSACTION in layers:
        committing = partial(with_value_committed, route.name, setup.options.schema)
        handler = handler.wrapped(Layer.BEFORE_COMMIT, committing)
    if has_job:
        handler = handler.wrapped(Layer.JOB, partial(with_job, route.name, Layer.TRANSACTION in layers))
        if Layer.ISOLATION in layers:  # each attempt saves from its own process
            route = replace(route, connections=route.connections + route.options.concurrency)
    return replace(route, target=handler, definition={**route.definition, "track": True})


def _provide(setup: Setup) -> None:
    from relay.jobs.link import Link, open_link
    from relay.jobs.starting import current_job
    from relay.jobs.tracking import Tracker, open_tracker
    from relay.worker.settling import BeforeSettle

    setup.host.singleton(BeforeSettle)
    setup.host.singleton(Link, open_link)
    setup.host.singleton(Tracker, open_tracker)
    setup.host.scoped(Job, current_job)
