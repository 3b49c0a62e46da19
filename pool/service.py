"""What a service is: the class that users extend, and how it was declared."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from pool.lifetime import Stopping

Placement = Literal["host", "worker", "supervisor"]
OnError = Literal["stop", "restart", "ignore"]

STEADY_SECONDS = 10.0
"""What has run for this long has its earlier failures forgotten."""


class BackgroundService:
    """Define any of `start`, `run` and `stop`. Each may be async, or plain to get a thread of its own."""

    _beaten = False

    def start(self) -> Awaitable[None] | None:
        """Get ready. The next service starts, and the host is ready, only after this returns."""
        return None

    def run(self, stopping: Stopping) -> Awaitable[None] | None:
        """Work until `stopping` is set. Cancelled at `stopping.deadline`."""
        return None

    def stop(self) -> Awaitable[None] | None:
        """Flush and close, after `run` has ended. Has about a second even if the deadline has passed."""
        return None

    def beat(self) -> None:
        """Show progress. A service declared with `stuck_after` must call this at least that often."""
        self._beaten = True


@dataclass(frozen=True)
class Declaration:
    cls: type[BackgroundService]
    name: str
    per: Placement
    spare: bool = False
    stuck_after: float | None = None
    on_error: OnError = "stop"


def defines(cls: type[BackgroundService], method: str) -> bool:
    return getattr(cls, method) is not getattr(BackgroundService, method)


async def call_off_loop(function: Callable[..., Any], *args: object) -> Any:
    """Await an async function; run a plain one on a daemon thread, which cannot hold up the exit."""
    try:
        result = (
            function(*args) if inspect.iscoroutinefunction(function) else await _on_thread(function, args)
        )
        # A plain decorator around an async function also hands back a coroutine.
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("it awaited something that was cancelled") from error


def _on_thread(function: Callable[..., Any], args: tuple[object, ...]) -> "asyncio.Future[Any]":
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*args))
        except (SystemExit, StopIteration) as error:  # an asyncio future cannot carry these
            failure = RuntimeError(f"{error!r} was raised")
            failure.__cause__ = error
            outcome.set_exception(failure)
        except BaseException as error:
            outcome.set_exception(error)

    name = getattr(function, "__qualname__", None)
    threading.Thread(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True).start()
    return asyncio.wrap_future(outcome)


def backoff(failures: int) -> float:
    """Seconds to wait after this many failures in a row: none after the first, then 0.1 doubling to 3."""
    return 0.0 if failures <= 1 else min(3.0, 0.1 * 2.0 ** min(failures - 2, 10))
