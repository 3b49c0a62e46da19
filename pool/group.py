"""The services on one event loop: start in order, run, stop in reverse, dispose."""

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pool.dependencies import Scopes
from pool.errors import StartError, describe
from pool.lifetime import Lifetime
from pool.options import FLUSH_SECONDS
from pool.service import STEADY_SECONDS, BackgroundService, Declaration, backoff, call_off_loop, defines

log = logging.getLogger("pool")


@dataclass
class _Member:
    declared: Declaration
    service: BackgroundService
    task: "asyncio.Task[None] | None" = None
    quiet: float = 0.0
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True
        if self.task:
            self.task.cancel()


class ServiceGroup:
    def __init__(self, declarations: Sequence[Declaration], lifetime: Lifetime) -> None:
        self._declarations = declarations
        self._lifetime = lifetime
        self._stopping = lifetime.stopping
        self._members: list[_Member] = []
        self.problems: list[str] = []
        """What overran or failed while stopping."""

    async def run(self, scopes: Scopes) -> None:
        """Returns when all is stopped. After a failed start, stops what had started and raises StartError."""
        try:
            for declared in self._declarations:
                if not self._stopping.is_set():
                    await self._start(declared, scopes)
            if not self._stopping.is_set():
                for member in self._members:
                    member.task = asyncio.create_task(self._run(member), name=member.declared.name)
                self._lifetime.started.set()
                await self._stopping.wait()
        finally:
            if not self._stopping.is_set():
                self._stopping.set(time.monotonic() + FLUSH_SECONDS)
            await self._stop_in_reverse()
            await self._finish("disposing of singletons", scopes.aclose)
            self._lifetime.stopped.set()

    def find_stuck(self, elapsed: float) -> Iterator[str]:
        """Yields, once, why each service that has stopped beating is stuck, and then cancels it."""
        for member in self._members:
            limit = member.declared.stuck_after
            if limit is None or member.cancelled or not member.task or member.task.done():
                continue
            member.quiet = 0.0 if member.service._beaten else member.quiet + elapsed
            member.service._beaten = False
            if member.quiet > limit:
                yield f"{member.declared.name} has not beaten for {limit:g} s (stuck_after)"
                member.cancel()

    async def _start(self, declared: Declaration, scopes: Scopes) -> None:
        # A thread cannot be interrupted, so a plain start() finishes and is then stopped like the rest.
        plain = not inspect.iscoroutinefunction(declared.cls.start) and defines(declared.cls, "start")
        try:
            async with contextlib.nullcontext() if plain else self._stopping.interrupt():
                service = await scopes.create(declared.cls)
                if defines(declared.cls, "start"):
                    await call_off_loop(service.start)
                self._members.append(_Member(declared, service))
        except StartError:
            raise
        except (Exception, SystemExit) as error:
            raise StartError(f"{declared.name} failed to start: {describe(error)}") from error

    async def _run(self, member: _Member) -> None:
        declared, failures = member.declared, 0
        while defines(declared.cls, "run"):
            began = time.monotonic()
            try:
                await call_off_loop(member.service.run, self._stopping)
                return
            except GeneratorExit:
                raise
            except BaseException as error:
                if member.cancelled and isinstance(error, asyncio.CancelledError):
                    return
                self._report(declared, error)
            if declared.on_error == "stop":
                self._lifetime.stop(1)
            failures = 1 if time.monotonic() - began > STEADY_SECONDS else failures + 1
            delay = backoff(failures + 1)
            member.service._beaten, member.quiet = False, -delay  # it owes no beats while it backs off
            if declared.on_error != "restart" or not await self._stopping.sleep(delay):
                return

    def _report(self, declared: Declaration, error: BaseException) -> None:
        outcome = {"stop": "the host stops", "restart": "it will restart", "ignore": "it stays stopped"}
        log.error(
            "%s failed, so %s: %s",
            declared.name,
            outcome[declared.on_error],
            describe(error),
            exc_info=None if isinstance(error, StartError) else error,
            extra={"event": "service.failed"},
        )

    async def _stop_in_reverse(self) -> None:
        for member in reversed(self._members):
            await self._end_run(member)
            if defines(member.declared.cls, "stop"):
                await self._finish(f"{member.declared.name}.stop", member.service.stop)

    async def _end_run(self, member: _Member) -> None:
        if not member.task or member.task.done():
            return
        if not member.cancelled:
            await asyncio.wait([member.task], timeout=self._stopping.remaining())
        if not member.task.done() and not member.cancelled:
            for late in self._members:
                if late.task and not late.task.done() and not late.cancelled:
                    self.problems.append(f"{late.declared.name}.run overran")
                    late.cancel()
        await asyncio.wait([member.task], timeout=FLUSH_SECONDS / 4)  # for its `finally` blocks

    async def _finish(self, name: str, step: Callable[[], object]) -> None:
        """A step gets the time to the deadline or a flush's worth, and a moment even after one that hung."""
        left = self._stopping.deadline - time.monotonic()
        try:
            async with asyncio.timeout(max(left, min(FLUSH_SECONDS, left + FLUSH_SECONDS), 0.1)) as limit:
                await call_off_loop(step)
        except (Exception, SystemExit):
            self.problems.append(f"{name} {'overran' if limit.expired() else 'failed'}")
            if not limit.expired():
                log.exception("%s failed", name, extra={"event": "service.stop_failed"})
