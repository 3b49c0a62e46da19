"""Calls handlers in the test's own process, as a worker would."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from inspect import isawaitable
from typing import Any, TypeVar

from pool import Scopes
from relay.app import App
from relay.errors import RelayError
from relay.message import Message
from relay.routing.routes import Route, Routing
from relay.worker.calls import Call, call_for

T = TypeVar("T")


class Caller:
    def __init__(self, scopes: Scopes, routing: Routing, thread: ThreadPoolExecutor) -> None:
        self.calls: dict[str, Call] = {r.name: call_for(r, routing, scopes) for r in routing.routes}
        self.scopes = scopes
        self._thread = thread

    async def call(self, route: Route, messages: list[Message]) -> object:
        """One result for each message, None or an exception, unless a batch handler returns otherwise."""
        call = self.calls[route.name]
        given = messages.copy() if call.batch else messages[0]
        try:
            if call.on_threads:
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(self._thread, copy_context().run, call.function, given)
            else:
                result = call.function(given)
            if isawaitable(result):
                # In a task, so that a context variable that it sets reaches no other message.
                result = await asyncio.wait_for(asyncio.ensure_future(result), route.options.timeout)
        except Exception as error:
            return [error] * len(messages)
        return result if call.batch and result is not None else [None] * len(messages)


@asynccontextmanager
async def new_caller(app: App) -> AsyncIterator[Caller]:
    """It has singletons of its own, as a new worker has."""
    async with app.scopes() as scopes:
        with ThreadPoolExecutor(1, "handler") as thread:
            yield Caller(scopes, await scopes.get(Routing), thread)


def blocking(work: Callable[[], Coroutine[Any, Any, T]], advice: str) -> T:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise RelayError(f"An event loop is already running here. {advice}")
    # Given a factory, the runner leaves the thread's current loop alone. psycopg needs a selector.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(work())
