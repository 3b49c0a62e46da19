"""Puts an app's hooks, and the routes' header filters, in place."""

import inspect
from dataclasses import replace
from functools import partial

from pool import StartError
from relay.destination import Destination
from relay.hooks.after_dead import LastAttempt, last_attempt
from relay.hooks.middleware import Middleware
from relay.hooks.shaping import HeaderFilter, Shaped
from relay.routing.features import Setup
from relay.routing.handlers import Handler, Layer
from relay.routing.routes import Route, Routing


def plug_in(setup: Setup, routing: Routing) -> Routing:
    _check_routes_exist(setup, routing.routes)
    middleware = [Middleware(declared.function) for declared in setup.declared.get("middleware", ())]
    if setup.declared.get("after_dead"):
        setup.host.scoped(LastAttempt, last_attempt)
    routes = []
    for route in routing.routes:
        if isinstance(route.target, Handler):
            route = _with_middleware(setup, route, route.target, middleware)
            routes.append(_if_after_dead(setup, route, routing.routes))
        else:
            routes.append(_shaped(setup, route, route.target, routing.routes))
    return replace(routing, routes=routes)


def _check_routes_exist(setup: Setup, routes: list[Route]) -> None:
    destinations = [route for route in routes if isinstance(route.target, Destination)]
    for hook, fit, kind in (("after_dead", routes, "route"), ("transform", destinations, "route with `to`")):
        names = [route.name for route in fit]
        for declared in setup.declared.get(hook, ()):
            if declared.name not in names:
                raise StartError(
                    f"@app.{hook}({declared.name!r}) names no {kind}. Known: {', '.join(names) or 'none'}."
                )


def _with_middleware(setup: Setup, route: Route, handler: Handler, middleware: list[Middleware]) -> Route:
    for each in middleware:
        setup.host.requires(each.as_injected(lambda: None), handler.given)
        handler = handler.wrapped(Layer.MIDDLEWARE, partial(each.wrap, route.name, handler.given))
    return replace(route, target=handler)


def _if_after_dead(setup: Setup, route: Route, routes: list[Route]) -> Route:
    """Ties the route of an `after_dead` function to the one that it watches."""
    for declared in setup.declared.get("after_dead", ()):
        if declared.options["route"] == route.name:
            watched = _with_its_parts(str(declared.name), routes)
            [owner] = [each for each in routes if each.name == declared.name]
            ending = route.name.removeprefix(owner.name)
            formerly = (*route.options.formerly, *(name + ending for name in owner.options.formerly))
            return replace(
                route,
                options=replace(route.options, formerly=formerly),
                definition={**route.definition, "after_dead": watched},
                part_of=declared.name,
            )
    return route


def _with_its_parts(name: str, routes: list[Route]) -> list[str]:
    return [route.name for route in routes if name in (route.name, route.part_of)]


def _shaped(setup: Setup, route: Route, destination: Destination, routes: list[Route]) -> Route:
    name = route.part_of or route.name
    if any(each.part_of == route.name and isinstance(each.target, Destination) for each in routes):
        # It only makes copies, which its part sends out.
        return route
    headers = setup.host.settings.bind(HeaderFilter, f"routes.{name}")
    transforms = [
        declared.function for declared in setup.declared.get("transform", ()) if declared.name == name
    ]
    for transform in transforms:
        try:
            inspect.signature(transform).bind(None)
        except TypeError:
            raise StartError(
                f"The transform {transform.__name__} must take the message and nothing else."
            ) from None
    if not transforms and headers == HeaderFilter():
        return route
    return replace(route, target=Shaped(destination, transforms, headers, is_addressed=bool(route.part_of)))
