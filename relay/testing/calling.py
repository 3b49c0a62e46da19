"""Calls handlers in the test's own process, as a worker would."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from inspect import isawaitable
from typing import Any, TypeVar

from pool import Scopes
from relay.app import App
from relay.errors import RelayError
from relay.message import Message
from relay.routing.handlers import Handler, Layer
from relay.routing.routes import Route, Routing
from relay.worker.calls import Call, call_for

T = TypeVar("T")


OffLoop = Callable[[Callable[[Any], Any], object], Awaitable[object]]


class Caller:
    def __init__(self, scopes: Scopes, calls: dict[str, Call], off_loop: OffLoop) -> None:
        self.scopes = scopes
        self.calls = calls
        self._off_loop = off_loop

    async def call(self, route: Route, messages: list[Message]) -> object:
        """One result for each message, None or an exception, unless a batch handler returns otherwise."""
        call = self.calls[route.name]
        given = messages.copy() if call.batch else messages[0]
        try:
            result = await self._off_loop(call.function, given) if call.on_threads else call.function(given)
            if isawaitable(result):
                # In a task, so that a context variable that it sets reaches no other message.
                result = await asyncio.wait_for(asyncio.ensure_future(result), route.options.timeout)
        except Exception as error:
            return [error] * len(messages)
        return result if call.batch and result is not None else [None] * len(messages)


async def bind_routes(
    scopes: Scopes, *, without: Collection[Layer] = (), refusing: bool = False
) -> dict[str, Call]:
    """Isolated handlers run in this process too. `refusing` fails those that ask for a transaction."""
    routing, calls = await scopes.get(Routing), {}
    for route in routing.routes:
        if isinstance(handler := route.target, Handler):
            kept = tuple(each for each in handler.wrappers if each[0] not in (Layer.ISOLATION, *without))
            route = replace(route, target=replace(handler, wrappers=kept))
        is_refused = refusing and has_transaction(route)
        calls[route.name] = Call(_refuse) if is_refused else call_for(route, scopes)
    return calls


def has_transaction(route: Route) -> bool:
    return isinstance(route.target, Handler) and Layer.TRANSACTION in dict(route.target.wrappers)


async def _refuse(_: Message) -> None:
    raise RelayError(
        "This handler has a transaction of its own, which cannot see the test's. Use TransactionTestCase."
    )


@asynccontextmanager
async def new_caller(app: App) -> AsyncIterator[Caller]:
    """It has singletons of its own, as a new worker has."""
    async with app.scopes() as scopes:
        with ThreadPoolExecutor(1, "handler") as thread:

            def off_loop(function: Callable[[Any], Any], given: object) -> Awaitable[object]:
                return asyncio.get_running_loop().run_in_executor(thread, copy_context().run, function, given)

            yield Caller(scopes, await bind_routes(scopes), off_loop)


def blocking(work: Callable[[], Coroutine[Any, Any, T]], advice: str) -> T:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise RelayError(f"An event loop is already running here. {advice}")
    # Given a factory, the runner leaves the thread's current loop alone. psycopg needs a selector.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(work())
