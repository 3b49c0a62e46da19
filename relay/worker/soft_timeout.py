"""Gives each attempt a `Stopping` of its own, which a drain sets, and so does the route's soft timeout."""

import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from pool import Stopping, is_async
from relay.options import RouteOptions


def with_soft_timeout(function: Callable[..., Any], options: RouteOptions) -> Callable[..., Any]:
    """A handler that does not ask for `Stopping` is returned as it is."""
    parameters = inspect.signature(function).parameters.values()
    if not any("Stopping" in str(parameter.annotation) for parameter in parameters):  # which may be text
        return function
    timer = _Timer(options.stop_after, options.timeout)

    def own(injected: dict[str, object], attempt: ExitStack) -> dict[str, object]:
        return {
            name: attempt.enter_context(timer.linked(value)) if isinstance(value, Stopping) else value
            for name, value in injected.items()
        }

    async def finish(result: Awaitable[object], attempt: ExitStack) -> object:
        with attempt:
            return await result

    async def await_it(message: object, /, **injected: object) -> object:
        with ExitStack() as attempt:
            return await function(message, **own(injected, attempt))

    def call_it(message: object, /, **injected: object) -> object:
        with ExitStack() as attempt:
            result = function(message, **own(injected, attempt))
            # An async function behind a plain decorator has not run yet.
            return finish(result, attempt.pop_all()) if inspect.iscoroutine(result) else result

    return wraps(function)(await_it if is_async(function) else call_it)


class _Timer:
    """One thread for a route. All its attempts get the same time, so they come due in order."""

    def __init__(self, stop_after: float, timeout: float) -> None:
        self._stop_after = stop_after
        self._timeout = timeout
        self._lock = threading.Lock()
        self._began: dict[Stopping, float] = {}
        self._running = False

    @contextmanager
    def linked(self, of_worker: Stopping) -> Iterator[Stopping]:
        with of_worker.linked() as stopping:
            with self._lock:
                if not self._running:
                    threading.Thread(target=self._run, name="soft-timeout", daemon=True).start()
                self._began[stopping], self._running = time.monotonic(), True
            try:
                yield stopping
            finally:
                with self._lock:
                    self._began.pop(stopping, None)

    def _run(self) -> None:
        time.sleep(min(self._stop_after, 1.0))  # or a stream of quick attempts would each start a thread
        while True:
            with self._lock:
                if not self._began:
                    self._running = False
                    return
                stopping, began = next(iter(self._began.items()))
                if (left := began + self._stop_after - time.monotonic()) <= 0:
                    del self._began[stopping]
            if left > 0:
                time.sleep(min(left, 60.0))
            else:
                stopping.set(began + self._timeout)
