"""A host that has routes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pool import Host, StartError
from relay.dispatch.dispatcher import Dispatcher
from relay.handlers import Around, Handler
from relay.options import RelayOptions
from relay.routes import Route, Routing, build_routes
from relay.supervision.keeper import Keeper

F = TypeVar("F", bound=Callable[..., Any])


class App(Host):
    """Relays the outbox to the routes in `relay.toml` and to the handlers declared on it."""

    fallbacks: ClassVar[Mapping[str, str]] = {**Host.fallbacks, "database_url": "DATABASE_URL"}

    def __init__(self, name: str = "relay", *, root: Path | str | None = None) -> None:
        super().__init__(name, root=root)
        self.handlers: dict[str, Handler] = {}
        self.routes: list[Route] = []
        """Built by `check()`."""
        self.skip_handlers = False
        """For commands that read the settings without the user's app."""
        self._around: list[Around] = []

    def handler(self, *topics: str, name: str | None = None, **options: object) -> Callable[[F], F]:
        """Makes a function the destination of a route, named after it by default. Takes any route option."""
        if topics and callable(topics[0]):
            raise StartError('Write @app.handler("topic.*"), with the topics that it takes.')

        def register(function: F) -> F:
            route = name or function.__name__
            if route in self.handlers:
                raise StartError(f'Two handlers are named {route}. Give one name="...".')
            self.handlers[route] = Handler(
                function, {"topics": list(topics), **options} if topics else options
            )
            return function

        return register

    def around_handlers(self, enter: Around) -> None:
        """Each call of a plain handler runs inside `with enter():`, on the handler's thread."""
        self._around.append(enter)

    def prepare(self) -> None:
        self.relay_options = self.settings.bind(RelayOptions)
        self.routes = build_routes(self.settings, self.handlers, skip_handlers=self.skip_handlers)
        for route in self.routes:
            if isinstance(route.target, Handler):
                self.requires(route.target.function, route.target.given)
        self.instance(RelayOptions, self.relay_options)
        self.instance(Routing, Routing(self.routes, self._around))
        # Declared last, so that it starts after the user's services and drains before they stop.
        self.service(per="supervisor")(Keeper)
        self.service(per="worker", spare=True)(Dispatcher)
