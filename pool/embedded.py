"""A host inside another app's process: on its event loop, or on a thread beside it."""

import asyncio
import atexit
import concurrent.futures
import concurrent.futures.thread  # registers its exit hook before ours, which therefore runs first
import contextlib
import dataclasses
import logging
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator
from typing import Self

from pool.child.runtime import ChildRuntime
from pool.child.worker import Identity
from pool.errors import StartError, describe
from pool.ipc.channel import Channel
from pool.ipc.shared_state import SharedState
from pool.lifetime import resolve
from pool.parent.supervisor import Supervisor
from pool.plan import Plan
from pool.platforms import processes
from pool.platforms.loops import new_loop
from pool.service import call_off_loop


class _Guest:
    """Stands in for a child process, so that the same supervisor and runtime serve here too."""

    def __init__(self, plan: Plan, loop: asyncio.AbstractEventLoop) -> None:
        self.pid = os.getpid()
        self.exitcode: int | None = None
        self._plan, self._loop = plan, loop

    def launch(
        self, identity: Identity, shared: SharedState, connection: socket.socket, bell: socket.socket
    ) -> Self:
        serving = self._serve(identity, shared, Channel(connection, send_timeout=5), bell)
        self._serving = asyncio.run_coroutine_threadsafe(serving, self._loop)
        return self

    async def _serve(
        self, identity: Identity, shared: SharedState, channel: Channel, bell: socket.socket
    ) -> None:
        with bell, contextlib.closing(channel):
            try:
                await ChildRuntime(self._plan, identity, shared, channel, bell, self._loop).run()
            except Exception as error:
                channel.send("failed", describe(error))
            finally:
                self.exitcode = 0

    def terminate(self) -> None:
        """The order to drain reaches it by its channel."""

    def kill(self) -> None:
        self.exitcode = 1
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._serving.cancel()

    def close(self) -> None:
        """It holds nothing of its own."""


@contextlib.asynccontextmanager
async def lifespan(plan: Plan) -> AsyncIterator[Supervisor]:
    if plan.health:
        raise StartError(f"The host {plan.name} is already running in this process.")
    if not logging.getLogger().handlers:  # otherwise the app has its own arrangement
        plan.configure_logs()
    plan.protect_logs()
    plan.check()
    configured, plan.options = plan.options, dataclasses.replace(plan.options, workers=1)
    loop = asyncio.get_running_loop()
    supervisor = Supervisor(plan, embed=_Guest(plan, loop).launch)
    running = asyncio.ensure_future(call_off_loop(supervisor.run))
    ready = loop.create_future()
    supervisor.ready.on_set(lambda: loop.call_soon_threadsafe(resolve, ready))
    try:
        await asyncio.wait([ready, running], return_when=asyncio.FIRST_COMPLETED)
        if supervisor.ready.is_set() or not supervisor.exit_code:
            running.add_done_callback(_stop_the_server)
            yield supervisor
    finally:
        running.remove_done_callback(_stop_the_server)
        supervisor.stop()
        await running
        plan.options = configured
    if supervisor.exit_code:
        raise StartError(supervisor.failure or f"{plan.name} stopped with exit code {supervisor.exit_code}.")


def _stop_the_server(_: object) -> None:
    """A web app must not go on as if its services still ran. A server is known by its SIGTERM handler."""
    if callable(signal.getsignal(signal.SIGTERM)):
        # raise_signal would reach only this thread, and os.kill is a hard kill on Windows.
        if hasattr(signal, "pthread_kill"):
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)


class HostThread:
    """A host that runs on a thread until `stop`, the end of a `with` block, or the process's exit."""

    def __init__(self, plan: Plan) -> None:
        self._pid = os.getpid()
        self._leave: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(plan,), name=plan.name, daemon=True)
        if processes.is_child:  # a spare worker that imports the WSGI module must not start a second host
            return
        self._thread.start()
        self._started.result()
        # Before executors refuse work, which services may still need as they drain.
        getattr(threading, "_register_atexit", atexit.register)(self._drain)

    def stop(self) -> None:
        """Drain and wait. Raises StartError if the host had failed."""
        self._drain()
        if self._failure:
            raise self._failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _drain(self) -> None:
        if self._thread.is_alive() and os.getpid() == self._pid:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self._leave.set_result(None)
            self._thread.join(self._longest_drain)

    def _run(self, plan: Plan) -> None:
        async def serve() -> None:
            async with lifespan(plan):
                self._longest_drain = plan.options.shutdown_timeout + 4
                self._started.set_result(None)
                await asyncio.wrap_future(self._leave)

        with contextlib.closing(new_loop()) as loop:
            try:
                loop.run_until_complete(serve())
            except BaseException as error:
                self._failure = error
                if not self._started.done():
                    self._started.set_exception(error)
