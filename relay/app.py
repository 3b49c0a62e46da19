"""A host that has routes."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pool import Host, StartError
from relay.dispatch.dispatcher import Dispatcher
from relay.handlers import Around, Handler, taking_a_message
from relay.options import DashboardOptions, RelayOptions
from relay.routes import Route, Routing, build_routes
from relay.supervision.keeper import Keeper

if TYPE_CHECKING:
    from relay.schedules import Schedule
    from relay.sources.source import Source

F = TypeVar("F", bound=Callable[..., Any])


class App(Host):
    """Relays the outbox to the routes in `relay.toml` and to the handlers declared on it."""

    fallbacks: ClassVar[Mapping[str, str]] = {**Host.fallbacks, "database_url": "DATABASE_URL"}

    def __init__(self, name: str = "relay", *, root: Path | str | None = None) -> None:
        super().__init__(name, root=root)
        self.handlers: dict[str, Handler] = {}
        self.routes: list[Route] = []
        """Built by `check()`."""
        self.schedules: Sequence[Schedule] = ()
        self.sources: Sequence[Source] = ()
        self.skip_handlers = False
        """For commands that read the settings without the user's app."""
        self._around: list[Around] = []
        self._crons: dict[str, dict[str, object]] = {}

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
        **options: object,
    ) -> Callable[[F], F]:
        """Declares a schedule and the handler of its messages, under one name. Takes any route option."""
        from relay.schedules import default_topic

        if callable(expression):
            raise StartError('Write @app.cron("0 3 * * *"), with the times at which it runs.')

        def register(function: F) -> F:
            called = name or function.__name__
            its_topic = topic or default_topic(called)
            self.handler(its_topic, name=called, **options)(taking_a_message(function))
            given = {"cron": expression, "every": every, "timezone": timezone, "topic": its_topic, "key": key}
            self._crons[called] = {setting: value for setting, value in given.items() if value is not None}
            return function

        return register

    def around_handlers(self, enter: Around) -> None:
        """Each call of a plain handler runs inside `with enter():`, on the handler's thread."""
        self._around.append(enter)

    def prepare(self) -> None:
        self.relay_options = self.settings.bind(RelayOptions)
        self.settings.bind(DashboardOptions, "dashboard")  # so that one file can serve both commands
        self.routes = build_routes(self.settings, self.handlers, skip_handlers=self.skip_handlers)
        for route in self.routes:
            if isinstance(route.target, Handler):
                self.requires(route.target.function, route.target.given)
        self.instance(RelayOptions, self.relay_options)
        self.schedules = self._build_schedules()
        if self.settings.names("sources"):
            self._prepare_sources()
        routing = self._with_transactions(Routing(self.routes, self._around, self.schedules, self.sources))
        self.routes = routing.routes
        self.instance(Routing, routing)
        # Declared last, so that it starts after the user's services and drains before they stop.
        self.service(per="supervisor")(Keeper)
        self.service(per="worker", spare=True)(Dispatcher)

    def _with_transactions(self, routing: Routing) -> Routing:
        needs = {
            route.name: self._registry.asked_by(route.target.function, route.target.given)
            for route in routing.routes
            if isinstance(route.target, Handler)
        }
        if "relay.transactions" not in sys.modules:  # reading an annotation that names one has loaded it
            return routing
        from relay.transactions.wiring import with_transactions

        return with_transactions(self, routing, needs, self.relay_options)

    def _prepare_sources(self) -> None:
        from relay.sources import build_sources
        from relay.sources.services import Sources

        self.sources = build_sources(self.settings)
        if not self.sources:
            return
        self.service(per="host")(Sources)
        if any(source.takes_requests for source in self.sources):
            from relay.sources.replies import Replies, with_replies

            self.routes = [with_replies(route, self.sources) for route in self.routes]
            self.service(per="worker", spare=True)(Replies)

    def _build_schedules(self) -> Sequence["Schedule"]:
        if not (self._crons or self.settings.names("schedules")):
            return ()
        from relay.schedules import build_schedules

        return build_schedules(self.settings, self._crons, skip_handlers=self.skip_handlers)
