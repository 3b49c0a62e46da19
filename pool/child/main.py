"""A child's side of supervision: run its services, show that it lives, and obey the parent."""

import asyncio
import faulthandler
import inspect
import io
import logging
import math
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pool.child.stacks import all_stacks
from pool.child.worker import Identity, Worker
from pool.errors import StartError
from pool.group import ServiceGroup
from pool.health import Probe, run_checks
from pool.ipc.channel import Channel, hush
from pool.ipc.shared_state import STAMP_EVERY, SharedState
from pool.lifetime import Lifetime
from pool.loading import Address, describe
from pool.platforms import processes
from pool.service import call

if TYPE_CHECKING:
    from pool.host import Host

log = logging.getLogger("pool")


def child_main(
    address: Address,
    config: Path | None,
    overrides: Mapping[str, object],
    identity: Identity,
    arena: Any,
    connection: socket.socket,
    bell: socket.socket,
) -> None:
    """The whole life of a child process."""
    processes.die_with_parent()
    processes.release_signals()
    processes.is_child = True
    channel, board = Channel(connection, send_timeout=5), SharedState(arena)
    board.record_stacks()
    if isinstance(sys.stdout, io.TextIOWrapper):  # or a kill would lose what was printed
        sys.stdout.reconfigure(line_buffering=True)
    try:
        host = address.load()
        host.configure(config=config, overrides=overrides)
        host._configure_logs(identity.id)
        host._check(quiet=True)
        loop = new_loop()
        runner = Runner(host, identity, board, channel, bell, loop)
        if sys.platform == "win32":
            from pool.platforms.windows import join_service

            join_service()
        else:
            loop.add_signal_handler(signal.SIGTERM, runner.terminated)
            processes.reset_signals_in_forks()
        loop.run_until_complete(runner.run())
    except StartError as error:
        log.debug("The %s cannot start", identity, exc_info=error, extra={"event": "worker.start_failed"})
        channel.send("failed", describe(error))
        processes.leave(1)
    except BaseException:
        log.exception("The %s failed", identity, extra={"event": "worker.failed"})
        processes.leave(1)
    processes.leave(0)


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.SelectorEventLoop()
    return new_event_loop()


class Runner:
    def __init__(
        self,
        host: "Host",
        identity: Identity,
        board: SharedState,
        channel: Channel,
        bell: socket.socket,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._host, self._identity, self._board = host, identity, board
        self._channel, self._bell, self._loop = channel, bell, loop
        self._options = host._options
        self._replaceable = len(identity.per) == 1
        self._retired: set[bool] = set()
        self._may_start = asyncio.Event()
        self._checking: set[asyncio.Task[None]] = set()
        self._plain_checks: dict[object, asyncio.Task[object]] = {}
        self.lifetime = Lifetime(lambda exit_code: channel.send("stop", exit_code))
        self._worker = Worker(identity, board, self._options.recycle, self._ask_to_retire)
        declarations = host._declared(identity.per, spare=identity.spare)
        self._group = ServiceGroup(declarations, self.lifetime)
        board.patience = max([self._options.longest_pause, *(d.stuck_after or 0 for d in declarations)])
        bell.set_inheritable(False)
        bell.setblocking(False)

    async def run(self) -> None:
        self._scopes = self._host._scopes(self.lifetime, {Worker: self._worker})
        self._deafen = _watch(self._loop, self._channel.socket, self._obey)
        self._mute = _watch(self._loop, self._bell, self._wake)
        self._board.stamp = time.monotonic()
        self._tick()
        self._channel.send("loaded", self._host._placements())
        self.lifetime.started.on_set(lambda: self._channel.send("started"))
        self.lifetime.stopping.on_set(self._worker.retiring.set)
        self.lifetime.stopping.on_set(self._may_start.set)
        try:
            await self._may_start.wait()
            await self._group.run(self._scopes)
        finally:
            self._channel.send("drained", self._group.problems)
            self._ticker.cancel()
            self._deafen()
            self._mute()

    def terminated(self) -> None:
        """Platforms signal every process, in any order and more than once."""
        if not self.lifetime.stopping.is_set():
            self._channel.send("draining", None, False)
            self._drain()

    def _drain(self, deadline: float = math.inf) -> None:
        self.lifetime.stopping.set(min(deadline, time.monotonic() + self._options.shutdown_timeout))

    def _obey(self) -> None:
        for order, *arguments in self._channel.receive():
            if order == "start":
                self._may_start.set()
            elif order == "drain":
                self._drain(*arguments)
            elif order == "check":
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
        self._ticker = self._loop.call_later(STAMP_EVERY, self._tick)
        now = time.monotonic()
        # Time in which this loop did not turn counts against no service: they could not beat.
        elapsed = min(now - self._board.stamp, 2 * STAMP_EVERY)
        self._board.stamp = now
        if sys.platform == "win32" and self._replaceable:  # no signal can ask for the stack there
            faulthandler.dump_traceback_later(self._board.patience)
        if self.lifetime.started.is_set() and not self.lifetime.stopping.is_set():
            for reason in self._group.find_stuck(elapsed):
                self._retire(reason, stuck=True)
            if self._identity.per == ("worker",):
                self._worker._recycle_if_due()

    def _ask_to_retire(self, reason: str, stuck: bool) -> None:
        self._loop.call_soon_threadsafe(self._retire, reason, stuck)

    def _retire(self, reason: str, stuck: bool) -> None:
        if stuck in self._retired:
            return
        self._retired.add(stuck)
        if stuck:
            extra = {"event": "worker.stuck"}
            log.error("The %s is stuck: %s\n%s", self._identity, reason, all_stacks(), extra=extra)
        if stuck or self._replaceable:
            self._channel.send("draining", reason, stuck)
        if self._replaceable:
            self._drain()

    async def _check(self, tag: str) -> None:
        checks = {
            check.name: self._checker(check.function)
            for check in self._host._checks
            if tag in check.tags and check.per in self._identity.per
        }
        self._channel.send("checked", tag, await run_checks(checks, self._options.health.timeout))

    def _checker(self, function: Callable[..., Any]) -> Probe:
        bound = self._scopes.bind(function)
        if inspect.iscoroutinefunction(bound):
            return bound
        # A thread cannot be cancelled, so later probes wait for one that hangs, and start no more.
        if function not in self._plain_checks or self._plain_checks[function].done():
            self._plain_checks[function] = asyncio.create_task(call(bound))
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
