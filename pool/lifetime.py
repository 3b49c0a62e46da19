"""The events of a host's life, and the way to ask for its end."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator

log = logging.getLogger("pool")


class Event:
    """Happens once. Any thread and any event loop may wait for it."""

    def __init__(self) -> None:
        self._flag = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: dict[object, Callable[[], object]] = {}

    def is_set(self) -> bool:
        return self._flag.is_set()

    def set(self) -> None:
        with self._lock:
            self._flag.set()
            callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks.values():
            try:
                callback()
            except Exception:
                log.exception("A lifetime callback failed", extra={"event": "lifetime.callback_failed"})

    def on_set(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Call `callback` when this happens, or now if it has. Returns a function that unsubscribes."""
        key = object()
        with self._lock:
            waiting = not self.is_set()
            if waiting:
                self._callbacks[key] = callback
        if not waiting:
            callback()
        return lambda: self._unsubscribe(key)

    def _unsubscribe(self, key: object) -> None:
        with self._lock:
            self._callbacks.pop(key, None)

    async def wait(self) -> None:
        await self._wait(None)

    def wait_sync(self, timeout: float | None = None) -> bool:
        """Block this thread until the event happens. False if `timeout` passed first."""
        return self._flag.wait(timeout)

    async def _wait(self, timeout: float | None) -> None:
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, resolve, woken)
        unsubscribe = self.on_set(lambda: loop.call_soon_threadsafe(resolve, woken))
        try:
            await woken
        finally:
            unsubscribe()
            if timer:
                timer.cancel()


def resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class Stopping(Event):
    """The first of two signals: stop waiting and start nothing new. The second is `deadline`."""

    deadline = math.inf
    """The `time.monotonic()` at which work in hand is cancelled."""

    def set(self, deadline: float = math.inf) -> None:
        self.deadline = min(self.deadline, deadline)
        super().set()

    async def sleep(self, seconds: float) -> bool:
        """True after a full sleep; False, at once, when the host is stopping."""
        await self._wait(None if seconds == math.inf else seconds)
        return not self.is_set()

    def sleep_sync(self, seconds: float) -> bool:
        """`sleep` for plain functions and threads."""
        return not self.wait_sync(min(seconds, threading.TIMEOUT_MAX))

    @contextlib.asynccontextmanager
    async def interrupt(self) -> AsyncIterator[None]:
        """Cancel what the block awaits when the host is stopping, and carry on after the block."""
        loop = asyncio.get_running_loop()
        inside = True

        def expire() -> None:
            if inside:
                timeout.reschedule(-math.inf)

        try:
            async with asyncio.timeout(None) as timeout:
                unsubscribe = self.on_set(lambda: loop.call_soon_threadsafe(expire))
                try:
                    yield
                finally:
                    inside = False
                    unsubscribe()
        except TimeoutError:
            if not timeout.expired():
                raise

    @contextlib.contextmanager
    def linked(self) -> Iterator["Stopping"]:
        """A `Stopping` that is set with this one, and that the caller may also set alone."""
        child = Stopping()
        unsubscribe = self.on_set(lambda: child.set(self.deadline))
        try:
            yield child
        finally:
            unsubscribe()

    def remaining(self) -> float:
        """Seconds until the deadline."""
        return max(0.0, self.deadline - time.monotonic())


class Lifetime:
    """The events of this process's services, and `stop` for the whole host."""

    def __init__(self, request_stop: Callable[[int], None]) -> None:
        self.started = Event()
        self.stopping = Stopping()
        self.stopped = Event()
        self._request_stop = request_stop

    def stop(self, exit_code: int = 0) -> None:
        """Ask the whole host to drain and exit. Safe from any process and thread."""
        self._request_stop(exit_code)
