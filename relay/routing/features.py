"""How a feature plugs in. `relay/app.py` lists the features, and the core names none of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pool import Host
from relay.options import RelayOptions
from relay.routing.handlers import Handler
from relay.routing.routes import Route, Routing


class Declaration(NamedTuple):
    """One use of a decorator on the app."""

    name: str | None
    """The route or schedule that it names."""
    function: Callable[..., Any]
    options: Mapping[str, object]


@dataclass(frozen=True)
class Setup:
    """What a feature may use: it reads `host.settings`, and adds services and dependencies to `host`."""

    host: Host
    options: RelayOptions
    declared: Mapping[str, Sequence[Declaration]]
    """By the decorator's name."""
    skip_handlers: bool
    """The command did not load the user's app, so settings may name handlers that are not there."""

    def asked_by(self, route: Route) -> set[object]:
        """The types that the route's handler asks for, at any depth."""
        handler = route.target
        return self.host.asked_by(handler.function, handler.given) if isinstance(handler, Handler) else set()


PlugIn = Callable[[Setup, Routing], Routing]
"""A feature's `wiring.plug_in`. It returns the routing with its own routes, duties and connections."""
