"""Makes a call in a process of its own, which can be killed with all that it started."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pool import metrics
from pool.child.isolated import EXIT_SECONDS, import_app
from pool.child.worker import Identity
from pool.errors import StartError
from pool.ipc.frames import AsyncEnd
from pool.ipc.outcomes import unpack
from pool.lifetime import Lifetime, Stopping
from pool.loading import Recipe
from pool.logs import log_context
from pool.plan import Plan
from pool.platforms.families import Family
from pool.platforms.resources import memory_of
from pool.platforms.spawning import Process, describe_exit, spawn

log = logging.getLogger("pool")

LOOK_EVERY = 0.1


class ProcessDied(Exception):
    """The process of an isolated call ended with no result."""


@dataclass
class _Loaded:
    """A process that has imported the app."""

    process: Process
    end: AsyncEnd
    forks: socket.socket
    is_template: bool = False

    def close(self) -> None:
        self.process.kill()
        self.end.close()
        self.forks.close()


class Isolator:
    """Injectable in children. It starts no process until it is used."""

    def __init__(self, plan: Plan, identity: Identity, lifetime: Lifetime) -> None:
        self.metrics = metrics.Totals()
        """The app's own, from calls that have ended."""
        self._plan, self._identity, self._lifetime = plan, identity, lifetime
        self._warm: asyncio.Task[_Loaded] | None = None
        self._loaded: list[_Loaded] = []

    async def warm_up(self) -> None:
        """Returns once a call could start at once. Raises StartError if the app cannot be imported."""
        await self._wait_for_warm()

    async def run(
        self, function: Callable[..., Any], argument: object, *, stopping: Stopping, memory: int | None = None
    ) -> Any:
        """What `function(argument)` returns or raises in a new process. Cancelling this kills the process.

        Both must be fit to pickle. The function's other parameters are injected there, and its `Stopping`
        follows `stopping`. `memory` is the most bytes that it and its own processes may hold, on Linux.
        """
        loop, family = asyncio.get_running_loop(), self._identity.family.branch()
        context = log_context.get()
        with contextlib.ExitStack() as stack:
            call = _Call(family, *await self._take_process(stack), self.metrics, self._lifetime)
            stack.callback(self._identity.family.end, family)
            stack.callback(call.kill)
            await call.hear()
            call.end.send(family, function, argument, dict(context()) if context else {})
            stack.callback(
                stopping.on_set(lambda: loop.call_soon_threadsafe(call.end.send, stopping.deadline))
            )
            stack.callback(loop.create_task(call.watch(memory)).cancel)
            return await call.result()

    def close(self) -> None:
        if self._warm:
            self._warm.cancel()
        for loaded in self._loaded[:]:
            self._discard(loaded)

    async def _wait_for_warm(self) -> _Loaded:
        while True:
            warm = self._warm = self._warm or asyncio.create_task(self._load())
            await asyncio.wait([warm])
            if warm is not self._warm:  # another call took it
                continue
            if warm.exception() is None and warm.result().process.exitcode is None:
                return warm.result()
            self._warm = None
            self._discard(warm.result())

    async def _take_process(self, stack: contextlib.ExitStack) -> tuple[AsyncEnd, Process | None]:
        loaded = await self._wait_for_warm()
        if not loaded.is_template:
            self._warm = asyncio.create_task(self._load())
            stack.callback(self._discard, loaded)
            return loaded.end, loaded.process
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(loaded.forks, [b"!"], [theirs.fileno()])
        end = await AsyncEnd.of(ours)
        stack.callback(end.close)
        return end, None

    async def _load(self) -> _Loaded:
        (ours, theirs), (forks, their_forks) = socket.socketpair(), socket.socketpair()
        end = await AsyncEnd.of(ours)
        with theirs, their_forks:
            recipe = Recipe.of(self._plan)
            process = spawn("isolated", import_app, recipe, self._identity.id, theirs, their_forks)
        self._loaded.append(loaded := _Loaded(process, end, forks))
        try:
            kind, *reason = await asyncio.wait_for(end.receive(), self._plan.options.start_timeout) or (
                "died",
            )
        except TimeoutError:
            kind, reason = "failed", ["importing the app took longer than start_timeout"]
        if kind not in ("template", "single"):
            self._discard(loaded)
            raise StartError(f"A process for isolated calls cannot start: {''.join(reason) or 'it died'}")
        loaded.is_template = kind == "template"
        return loaded

    def _discard(self, loaded: _Loaded) -> None:
        loaded.close()
        self._loaded = [other for other in self._loaded if other is not loaded]


class _Call:
    def __init__(
        self,
        family: Family,
        end: AsyncEnd,
        process: Process | None,
        totals: metrics.Totals,
        lifetime: Lifetime,
    ) -> None:
        self.end = end
        self._family, self._process, self._totals, self._lifetime = family, process, totals, lifetime
        self._pid: int | None = None
        self._outcome: tuple[str, object] | None = None
        self._ended = False
        self._cause: str | None = None

    async def result(self) -> Any:
        while not self._outcome and not self._ended:
            await self.hear()
        if not self._outcome:
            if self._process and not self._cause:
                await asyncio.sleep(LOOK_EVERY)  # its socket closes just before it has an exit code
                self._cause = f"ended with {describe_exit(self._process.exitcode or 0)}"
            raise ProcessDied(f"Its process {self._cause or 'vanished'}")
        # The result stands, even if the clean-up after it is cut short.
        with contextlib.suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(EXIT_SECONDS):
                while not self._ended:
                    await self.hear()
        if not self._ended:
            log.warning(
                "The clean-up after an isolated call was cut off", extra={"event": "isolated.overran"}
            )
        kind, packed = self._outcome
        if kind == "raised":
            raise unpack(packed)
        return unpack(packed)

    async def hear(self) -> None:
        match await self.end.receive():
            case ("pid", pid):
                self._pid = pid
            case ("returned" | "raised", _) as outcome:
                self._outcome = outcome
            case ("metrics", snapshot):
                self._totals.add(snapshot)
            case ("stop", exit_code):
                self._lifetime.stop(exit_code)
            case ("exited", exit_code):
                self._ended, self._cause = True, self._cause or f"ended with {describe_exit(exit_code)}"
            case None:
                self._ended = True

    async def watch(self, memory: int | None) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            if self._process and self._process.exitcode is not None:
                self._family.kill()  # a fork of it would keep the socket open
            elif memory and (held := await asyncio.to_thread(self._weigh)) > memory:
                self._cause = f"was killed: it held {held >> 20} MB, over its limit of {memory >> 20} MB"
                self.kill()
                self._family.kill()
                return

    def _weigh(self) -> int:
        return memory_of(self._family.members())

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        elif self._pid and not self._ended and sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
