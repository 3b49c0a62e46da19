"""A host that has its process to itself: signals, the exit code, and the platform around it."""

import asyncio
import contextlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from pool import logs
from pool.errors import StartError
from pool.loading import locate, refuse_green_threads, refuse_shadows
from pool.parent.log import flush
from pool.parent.supervisor import Supervisor
from pool.plan import Plan
from pool.platforms import processes
from pool.reloading import watching
from pool.service import call_off_loop

log = logging.getLogger("pool")

INTERRUPTED = 130
_OUR_THREADS = {"MainThread", "pool.parent.log", "log writer"}


def run(plan: Plan) -> NoReturn:
    if processes.is_child:
        raise StartError("Workers import the app, so call host.run() under `if __name__ == '__main__':`.")
    stop_began: list[float] = []

    def supervise(attach: Callable[[Supervisor], object] = lambda _: None) -> int:
        with _Signals(restore=False) as signals, _supervisor(plan, owns_process=True) as supervisor:
            if supervisor is None:
                return 1
            supervisor.stopping.on_set(lambda: stop_began.append(time.monotonic()))
            signals.attach(supervisor)
            attach(supervisor)
            return supervisor.run()

    if sys.platform == "win32":
        from pool.platforms import windows

        exit_code = windows.run_if_service(plan.name, supervise)
    else:
        exit_code = supervise()
    # Python's own exit would wait on a blocked stderr, or on an executor's hung name look-up.
    if not flush(0.1):
        processes.leave(exit_code)
    if {thread.name for thread in threading.enumerate()} - _OUR_THREADS:
        left = stop_began[0] + plan.options.shutdown_timeout - time.monotonic() if stop_began else 0
        message, extra = "An atexit function overran, and was cut off", {"event": "host.atexit_overran"}
        processes.leave(exit_code, max(left, 1), lambda: log.warning(message, extra=extra))
    sys.exit(exit_code)


async def serve(plan: Plan) -> int:
    with _Signals(restore=True) as signals, _supervisor(plan, owns_process=False) as supervisor:
        if supervisor is None:
            return 1
        signals.attach(supervisor)
        running = asyncio.ensure_future(call_off_loop(supervisor.run))
        try:
            exit_code: int = await asyncio.shield(running)
        except asyncio.CancelledError:
            supervisor.stop()
            await running
            raise
        return exit_code


@contextlib.contextmanager
def _supervisor(plan: Plan, *, owns_process: bool) -> Iterator[Supervisor | None]:
    """None, with the cause logged, when the host cannot start."""
    with contextlib.ExitStack() as stack:
        supervisor: Supervisor | None
        logs.configure()
        try:
            plan.configure_logs()
            refuse_shadows()
            refuse_green_threads()
            plan.check()
            if {"host", "worker"} & set(plan.placements()):
                plan.address = locate(plan)
            supervisor = Supervisor(plan, owns_process=owns_process)
            if plan.options.reload:
                stack.enter_context(watching(plan, supervisor.reload))
        except StartError as error:
            log.error("%s", error, extra={"event": "host.failed"})
            supervisor = None
        yield supervisor


class _Signals:
    """Turns signals into requests. Those that come before there is a supervisor are kept for it."""

    def __init__(self, *, restore: bool) -> None:
        # Without restoring, a repeated SIGTERM cannot turn a finished drain into a death by signal.
        self._restore = restore
        self._supervisor: Supervisor | None = None
        self._early: list[int] = []
        self._interrupts = 0

    def __enter__(self) -> "_Signals":
        numbers = [*processes.STOP_SIGNALS, *filter(None, [getattr(signal, "SIGBREAK", None)])]
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.signal(number, self._handle) for number in numbers if on_main_thread}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler if self._restore else signal.SIG_IGN)

    def attach(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        for number in self._early:
            self._handle(number)

    def _handle(self, number: int, frame: object = None) -> None:
        if self._supervisor is None:
            self._early.append(number)
        elif number == getattr(signal, "SIGHUP", None):
            self._supervisor.reload()
        elif number == signal.SIGINT and self._interrupts:
            self._supervisor.stop_now(INTERRUPTED)
        else:
            self._interrupts += number == signal.SIGINT
            self._supervisor.stop()
