"""`@app.middleware`: a generator that goes round each attempt."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, copy_context
from functools import wraps
from typing import Any

from pool import Scopes, StartError, is_async
from relay.message import Message
from relay.routing.handlers import Deliver
from relay.worker.route_work import results_of

Resume = Callable[[Any, object], Awaitable[bool]]
"""Runs a generator on, with a result or an error for its `yield`. False once it has ended."""


class Middleware:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", repr(function))
        self._is_async = inspect.isasyncgenfunction(function)
        signature = inspect.signature(function)
        if not (self._is_async or inspect.isgeneratorfunction(function)) or not signature.parameters:
            raise StartError(
                f"The middleware {self._name} must take the message, and `yield` where the handler is to run."
            )
        self._takes_route = "route" in signature.parameters
        injected = [parameter for name, parameter in signature.parameters.items() if name != "route"]
        self._signature = signature.replace(parameters=injected)

    def as_injected(self, caller: Callable[..., Any]) -> Callable[..., Any]:
        """`caller`, which will be given what the middleware asks for."""
        disguised: Any = wraps(self._function)(caller)
        disguised.__signature__ = self._signature
        return caller

    def wrap(self, route: str, given: object, call: Deliver, scopes: Scopes) -> Deliver:
        named = {"route": route} if self._takes_route else {}

        async def on_loop(message: Any, /, **injected: object) -> object:
            return await self._run(message, named | injected, _resume, call)

        def on_thread(message: Any, /, **injected: object) -> object:
            # One context throughout, so that what async middleware sets on the loop reaches the handler.
            context = copy_context()

            async def resume(generator: Any, outcome: object) -> bool:
                step = _resume(generator, outcome)
                return bool(_wait(step, scopes, context) if self._is_async else context.run(_inline, step))

            async def deliver(message: object) -> object:
                result = context.run(call, message)
                # An async function behind a plain decorator has not run yet.
                return _wait(result, scopes, context) if inspect.isawaitable(result) else result

            return _inline(self._run(message, named | injected, resume, deliver))

        return scopes.bind(self.as_injected(on_loop if is_async(call) else on_thread), given)

    async def _run(self, given: Any, injected: dict[str, Any], resume: Resume, call: Deliver) -> object:
        """In a batch, each message has a generator and an outcome of its own."""
        is_batch = isinstance(given, list)
        messages: list[Message] = list(given) if is_batch else [given]
        outcomes: dict[Message, object] = {}
        started = {}
        for message in messages:
            try:
                if not await resume(generator := self._function(message, **injected), None):
                    raise RuntimeError(f"The middleware {self._name} ended without yielding.")
                started[message] = generator
            except Exception as error:
                outcomes[message] = error
        fatal = None
        if admitted := list(started):
            try:
                result = await call(admitted.copy() if is_batch else given)
                outcomes.update(
                    zip(
                        admitted,
                        results_of(admitted, result) if is_batch else [_Returned(result)],
                        strict=True,
                    )
                )
            except BaseException as error:
                fatal = None if isinstance(error, Exception) else error
                outcomes.update(dict.fromkeys(admitted, error))
        for message, generator in reversed(started.items()):
            try:
                if await resume(generator, outcomes[message]):
                    raise RuntimeError(f"The middleware {self._name} must yield only once.")
            except BaseException as error:
                fatal = fatal or (None if isinstance(error, Exception) else error)
                outcomes[message] = error
        if fatal:  # such as the cancellation at a timeout
            raise fatal
        if is_batch:
            return [outcomes[message] for message in messages]
        if isinstance(outcome := outcomes[given], _Returned):
            return outcome.value
        assert isinstance(outcome, BaseException)
        raise outcome


class _Returned:
    def __init__(self, value: object) -> None:
        self.value = value


async def _resume(generator: Any, outcome: object) -> bool:
    is_error = isinstance(outcome, BaseException)
    value = outcome.value if isinstance(outcome, _Returned) else outcome
    try:
        if inspect.isasyncgen(generator):
            await (generator.athrow if is_error else generator.asend)(value)  # type: ignore[operator]
        else:
            (generator.throw if is_error else generator.send)(value)
    except (StopIteration, StopAsyncIteration):
        return False
    return True


def _inline(work: Coroutine[Any, Any, object]) -> object:
    """Runs a coroutine that never suspends, so that threads and the loop can share one `_run`."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("Middleware on a thread never suspends.")


def _wait(work: Any, scopes: Scopes, context: Context) -> object:
    async def in_context() -> object:
        return await scopes.loop.create_task(_awaited(work), context=context)

    return asyncio.run_coroutine_threadsafe(in_context(), scopes.loop).result()


async def _awaited(work: Awaitable[object]) -> object:
    return await work
