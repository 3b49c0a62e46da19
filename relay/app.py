"""A host that has routes."""

from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pool import Host, StartError
from relay.hooks import after_dead
from relay.options import DashboardOptions, RelayOptions
from relay.parent.maintenance import Maintenance
from relay.routing.features import Declaration, PlugIn, Setup
from relay.routing.handlers import Handler, taking_a_message
from relay.routing.routes import Route, Routing, build_routes, choose_served
from relay.worker.dispatcher import Dispatcher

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
        self._decorated: dict[str, list[Declaration]] = {}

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

    def cron(
        self,
        expression: str | None = None,
        *,
        every: float | str | None = None,
        timezone: str | None = None,
        name: str | None = None,
        topic: str | None = None,
        key: str | None = None,
        overlap: bool | None = None,
        priority: int | None = None,
        expires_in: float | str | None = None,
        **options: object,
    ) -> Callable[[F], F]:
        """Declares a schedule and the handler of its messages, under one name. Takes any route option."""
        from relay.schedules.definitions import default_topic

        if callable(expression):
            raise StartError('Write @app.cron("0 3 * * *"), with the times at which it runs.')

        def register(function: F) -> F:
            called = name or function.__name__
            its_topic = topic or default_topic(called)
            self.handler(its_topic, name=called, **options)(taking_a_message(function))
            given = {"cron": expression, "every": every, "timezone": timezone, "topic": its_topic, "key": key}
            given |= {"overlap": overlap, "priority": priority, "expires_in": expires_in}
            timing = {setting: value for setting, value in given.items() if value is not None}
            return self._decorate("cron", called, **timing)(function)

        return register

    def middleware(self, function: F) -> F:
        """Declares a generator that goes round each attempt of every handler, which runs at its `yield`."""
        return self._decorate("middleware", None)(function)

    def after_dead(self, route: str, **options: object) -> Callable[[F], F]:
        """Declares a handler for each message that dies on a route. Takes any route option."""
        if callable(route):
            raise StartError('Write @app.after_dead("name"), with the name of a route.')

        def register(function: F) -> F:
            name = after_dead.route_name(route, function, self.handlers)
            self.handler(name=name, **after_dead.OPTIONS | options)(function)
            return self._decorate("after_dead", route, route=name)(function)

        return register

    def transform(self, route: str) -> Callable[[F], F]:
        """Declares a function that changes each message for a webhook or a broker, or returns None."""
        if callable(route):
            raise StartError('Write @app.transform("name"), with the name of a route.')
        return self._decorate("transform", route)

    def _decorate(self, decorator: str, name: str | None, /, **options: object) -> Callable[[F], F]:
        def register(function: F) -> F:
            self._decorated.setdefault(decorator, []).append(Declaration(name, function, options))
            return function

        return register

    def prepare(self) -> None:
        self.relay_options = self.settings.bind(RelayOptions)
        self.instance(RelayOptions, self.relay_options)
        self.settings.bind(DashboardOptions, "dashboard")  # so that one file can serve both commands
        self.setup = Setup(self, self.relay_options, self._decorated, self.skip_handlers)
        routes = build_routes(self.settings, self.handlers, skip_handlers=self.skip_handlers)
        for route in routes:
            if isinstance(route.target, Handler):
                self.requires(route.target.function, route.target.given)
        routing = Routing(routes)
        for feature in self._features(routes):
            plug_in: PlugIn = import_module(f"{feature}.wiring").plug_in
            routing = plug_in(self.setup, routing)
        self.routing = routing = choose_served(routing, self.settings, skip_handlers=self.skip_handlers)
        self.routes = routing.routes
        self.instance(Routing, routing)
        # Declared last, so that it starts after the user's services and drains before they stop.
        self.service(per="supervisor")(Maintenance)
        self.service(per="worker", spare=True)(Dispatcher)

    def _features(self, routes: list[Route]) -> Iterator[str]:
        """In the order that they plug in. Those that are slow to import are left out unless they are used."""
        asked = {getattr(kind, "__module__", "") for route in routes for kind in self.setup.asked_by(route)}
        if set(self.settings.names("routes")) - {route.name for route in routes}:
            yield "relay.endpoints"
        yield "relay.sources"  # even with none, since migrate removes the trigger of the last one
        if any(module.startswith("relay.transactions.") for module in asked):
            yield "relay.transactions"
        yield "relay.isolation"
        yield "relay.hooks"
        yield "relay.jobs"
        yield "relay.schedules"
