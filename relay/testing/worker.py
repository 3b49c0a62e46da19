"""A worker made of the real statements, claimed runs and verdicts, which makes one attempt at a time."""

import secrets
import time
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from pool import Stopping
from relay.app import App
from relay.destination import Destination
from relay.errors import RelayError, SlowDown, Unreachable
from relay.message import Message
from relay.routing.routes import Route, definitions
from relay.store.claims import Ask, Claims
from relay.store.database import Database
from relay.testing.calling import Caller, new_caller
from relay.worker.pace import Window
from relay.worker.reporter import tell_news
from relay.worker.route_work import RouteWork
from relay.worker.settling import BeforeSettle

CLAIM = 1000
MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Attempt:
    route: str
    message: Message
    error: BaseException | None = None


@dataclass(frozen=True)
class _Hooks:
    before_settle: BeforeSettle | None = None


class _WatchedWork(RouteWork):
    def __init__(self, route: Route) -> None:
        super().__init__(route.name, route.options, 1, Window(1, 1, 0.0), Stopping(), fails_as_a_whole=False)
        self.route = route
        self.errors: dict[Message, BaseException] = {}

    def fail(self, message: Message, error: BaseException, seconds: float | None = None) -> None:
        self.errors[message] = error
        super().fail(message, error, seconds)

    @property
    def is_held(self) -> bool:
        return any(isinstance(error, Unreachable | SlowDown) for error in self.errors.values())


class SerialWorker:
    def __init__(
        self,
        app: App,
        send: Collection[str],
        database: Database | None = None,
        new_caller: Callable[[App], AbstractAsyncContextManager[Caller]] = new_caller,
    ) -> None:
        options = app.relay_options
        self._app = app
        self._send = send
        self._new_caller = new_caller
        self._database = database or Database(options.url, options.schema, options.database_timeout)
        # A rate limit goes by the real clock, and would leave messages that are due.
        routes = [replace(route, options=replace(route.options, rate_limit=None)) for route in app.routes]
        self._claims = Claims(self._database, f"test-{secrets.token_hex(4)}", definitions(routes), 3600)
        self._claims.commits = database is None  # one that is given is inside a test's own transaction
        self._works = [_WatchedWork(route) for route in app.routes]
        self._attempts: list[Attempt] = []

    async def run(self) -> list[Attempt]:
        await self._database.connect()
        try:
            await self._claims.join([work.claimed for work in self._works])
            for work in self._works:
                work.claimed.route = self._claims.route_ids[work.name]
            async with self._new_caller(self._app) as caller:
                self._before_settle = (await caller.scopes.create(_Hooks)).before_settle
                for _ in range(MOST_ROUNDS):
                    if not await self._round(caller):
                        return self._attempts
            raise RelayError(
                f"Still busy after {MOST_ROUNDS:,} rounds. Does a handler enqueue its own topic?"
            )
        finally:
            await self._leave()

    async def _round(self, caller: Caller) -> bool:
        [began] = await self._database.one("testing_now")
        works = [work for work in self._works if not work.is_held]
        asks = [Ask(work.claimed.route, CLAIM, 1) for work in works]
        got = await self._claims.exchange(asks, CLAIM, self._app.relay_options.dedupe_window)
        if got.intake_error:
            raise got.intake_error
        for work in works:
            if runs := got.runs.get(work.claimed.route):
                work.receive(runs, time.monotonic())
                await self._deliver(work, caller)
        await self._claims.settle(
            [work.claimed for work in works], progress=True, before_send=self._before_settle
        )
        await self._database.all("testing_park_retries", began)
        return bool(got.runs or got.taken or got.more)

    async def _deliver(self, work: _WatchedWork, caller: Caller) -> None:
        call = caller.calls[work.name]
        is_called = work.name in self._send or not isinstance(work.route.target, Destination)
        while work.claimed.ready:
            batch = work.claimed.take_batch(call.batch or 1, several_of_a_key=call.keeps_order)
            work.finish_batch(batch, await caller.call(work.route, batch) if is_called else None)
            self._attempts += [Attempt(work.name, message, work.errors.get(message)) for message in batch]
        if work.health.news:  # a rest would go by the real clock, and outlast the test
            work.health.news = replace(work.health.news, slow_until=0.0)
            await tell_news(self._database, work)

    async def _leave(self) -> None:
        try:
            if self._database.connected:
                await self._database.one("evict", self._claims.worker, None, [], [], "", None)
        finally:
            self._database.close()
            for route in self._app.routes:
                if route.name in self._send and isinstance(route.target, Destination):
                    await route.target.close()
