"""A child's side of supervision: run its services, show that it lives, and obey the parent."""

import asyncio
import faulthandler
import inspect
import math
import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from pool import metrics
from pool.checks import Probe, run_checks
from pool.child.isolator import Isolator
from pool.child.retirement import Retirement
from pool.child.worker import Identity, Worker
from pool.group import ServiceGroup
from pool.ipc.channel import Channel, hush
from pool.ipc.shared_state import TICK, SharedState
from pool.lifetime import Lifetime
from pool.plan import Plan
from pool.service import call_off_loop
from pool.watching import WatchedTime


class ChildRuntime:
    def __init__(
        self,
        plan: Plan,
        identity: Identity,
        shared: SharedState,
        channel: Channel,
        bell: socket.socket,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._plan, self._identity, self._shared = plan, identity, shared
        self._channel, self._bell, self._loop = channel, bell, loop
        self._options = plan.options
        self._watched = WatchedTime(2 * TICK)
        self._may_start = asyncio.Event()
        self._checking: set[asyncio.Task[None]] = set()
        self._plain_checks: dict[object, asyncio.Task[object]] = {}
        self.lifetime = Lifetime(lambda exit_code: channel.send("stop", exit_code))
        self._worker = Worker(identity, shared, self._options.recycle, self._ask_to_retire, channel)
        self._isolator = Isolator(plan, identity, self.lifetime)
        self.retirement = Retirement(identity, shared, channel, self._worker.retiring, self._drain)
        declarations = plan.declared(identity.per, spare=identity.spare)
        self._group = ServiceGroup(declarations, self.lifetime)
        shared.patience = max([self._options.longest_pause, *(d.stuck_after or 0 for d in declarations)])
        bell.set_inheritable(False)
        bell.setblocking(False)

    async def run(self) -> None:
        self._scopes = self._plan.scopes(self.lifetime, {Worker: self._worker, Isolator: self._isolator})
        self._deafen = _watch(self._loop, self._channel.socket, self._obey)
        self._mute = _watch(self._loop, self._bell, self._wake)
        self._shared.turned_at = time.monotonic()
        self._tick()
        self._channel.send("loaded", self._plan.placements())
        self.lifetime.started.on_set(lambda: self._channel.send("started"))
        self.lifetime.stopping.on_set(self._worker.retiring.set)
        self.lifetime.stopping.on_set(self._may_start.set)
        try:
            await self._may_start.wait()
            await self._group.run(self._scopes)
        finally:
            self._isolator.close()
            self._channel.send("problems", self._group.problems)
            self._channel.send("answer", "metrics", self._metrics())
            self.retirement.draining = True
            self._ticker.cancel()
            self._deafen()
            self._mute()

    def terminated(self) -> None:
        """Platforms signal every process, in any order and more than once."""
        if not self.lifetime.stopping.is_set():
            self._channel.send("draining", None, False)
            self._drain()

    def _drain(self, deadline: float = math.inf) -> None:
        self._worker.retiring.set()
        self.retirement.draining = True
        self.lifetime.stopping.set(min(deadline, time.monotonic() + self._options.shutdown_timeout))

    def _obey(self) -> None:
        for order, *arguments in self._channel.receive():
            if order == "start":
                self._may_start.set()
            elif order == "drain":
                self._drain(*arguments)
            elif order == "linger":
                self.retirement.linger()
            elif arguments == ["metrics"]:
                self._channel.send("answer", "metrics", self._metrics())
            elif order == "ask":
                task = asyncio.create_task(self._check(*arguments))
                self._checking.add(task)
                task.add_done_callback(self._checking.discard)
        if self._channel.closed:
            self._deafen()
            self._drain(time.monotonic())

    def _wake(self) -> None:
        if hush(self._bell):
            self._worker._woken()
        else:
            self._mute()

    def _tick(self) -> None:
        self._ticker = self._loop.call_later(TICK, self._tick)
        now = time.monotonic()
        # Time in which this loop did not turn counts against no service: they could not beat.
        elapsed = self._watched.look(now)
        self._shared.turned_at = now
        if sys.platform == "win32" and self._identity.replaceable:  # no signal can ask for the stack there
            faulthandler.dump_traceback_later(self._shared.patience)
        if self.lifetime.started.is_set() and not self.lifetime.stopping.is_set():
            for reason in self._group.find_stuck(elapsed):
                self.retirement.ask(reason, stuck=True)
            if self._identity.per == ("worker",):
                self._worker._recycle_if_due()

    def _ask_to_retire(self, reason: str, stuck: bool) -> None:
        self._loop.call_soon_threadsafe(self.retirement.ask, reason, stuck)

    def _metrics(self) -> metrics.Snapshot:
        totals = metrics.Totals()
        totals.add(metrics.snapshot(), {})
        totals.add(self._isolator.metrics.snapshot())
        return totals.snapshot()

    async def _check(self, question: str) -> None:
        tag = question.removeprefix("health/")
        checks = {
            check.name: self._checker(check.function)
            for check in self._plan.checks
            if tag in check.tags and check.per in self._identity.per
        }
        self._channel.send("answer", question, await run_checks(checks, self._options.health.timeout))

    def _checker(self, function: Callable[..., Any]) -> Probe:
        bound = self._scopes.bind(function)
        if inspect.iscoroutinefunction(bound):
            return bound
        # A thread cannot be cancelled, so later probes wait for one that hangs, and start no more.
        if function not in self._plain_checks or self._plain_checks[function].done():
            self._plain_checks[function] = asyncio.create_task(call_off_loop(bound))
        return lambda: asyncio.shield(self._plain_checks[function])


def _watch(
    loop: asyncio.AbstractEventLoop, readable: socket.socket, callback: Callable[[], None]
) -> Callable[[], object]:
    """Call back whenever the socket can be read. Returns a function that stops that."""
    descriptor = readable.fileno()
    try:
        loop.add_reader(descriptor, callback)
    except NotImplementedError:  # a web server's loop on Windows

        async def poll() -> None:
            while True:
                await asyncio.sleep(0.02)
                if select.select([readable], [], [], 0)[0]:
                    callback()

        return loop.create_task(poll()).cancel
    return lambda: loop.remove_reader(descriptor)
