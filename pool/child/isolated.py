"""The processes behind `Isolator`: one that imports the app, and one for each call.

Importing an app can take seconds. So where that is safe, the process that imported it stays as a template
and is forked for each call. Otherwise it makes one call itself.
"""

import asyncio
import contextlib
import contextvars
import inspect
import os
import select
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from pool import metrics
from pool.dependencies import Scopes
from pool.errors import StartError, describe
from pool.ipc.frames import BlockingEnd
from pool.ipc.outcomes import pack
from pool.lifetime import Lifetime
from pool.loading import Recipe
from pool.logs import log_context
from pool.plan import Plan
from pool.platforms import processes
from pool.platforms.families import Family
from pool.platforms.loops import new_loop

EXIT_SECONDS = 5.0
"""For clean-up and `atexit` functions, once a call has ended."""


def import_app(recipe: Recipe, worker: str, connection: socket.socket, forks: socket.socket) -> None:
    processes.become_child()
    signal.signal(signal.SIGTERM, lambda *_: None)  # a platform signals every process, but the worker decides
    end, before = BlockingEnd(connection), _open_files()
    forks.set_inheritable(False)
    try:
        plan = recipe.follow(worker)
    except StartError as error:
        end.send("failed", describe(error))
        processes.leave(1)
    if (
        sys.platform == "linux"
        and threading.active_count() == 1
        and all(map(_is_a_log, _open_files() - before))
    ):
        end.send("template")
        connection.close()
        _fork_on_request(plan, forks)
    end.send("single")
    _make_one_call(plan, end)


def _open_files() -> set[int]:
    listed = Path("/proc/self/fd").glob("*") if sys.platform == "linux" else ()
    return {int(link.name) for link in list(listed) if link.exists()}


def _is_a_log(descriptor: int) -> bool:
    """Forks can share a file that they only append to, but not a socket or a database file."""
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def _fork_on_request(plan: Plan, requests: socket.socket) -> NoReturn:
    """Each request is the socket for one call. Only this process can learn how a fork ended, so it tells."""
    running: dict[int, BlockingEnd] = {}
    ended, wake = socket.socketpair()
    wake.setblocking(False)
    requests.setblocking(True)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if ended in select.select([requests, ended], [], [])[0]:
            ended.recv(4096)
            for pid in list(running):
                if (status := os.waitpid(pid, os.WNOHANG))[0]:
                    with running[pid].socket:
                        running.pop(pid).send("exited", os.waitstatus_to_exitcode(status[1]))
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 1)[1]):
            processes.leave(0)
        end = BlockingEnd(socket.socket(fileno=descriptors[0]))
        if pid := os.fork():
            running[pid] = end
            continue
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (requests, ended, wake, *(other.socket for other in running.values())):
                inherited.close()
            _part_from_the_template()
            _make_one_call(plan, end)
        finally:
            os._exit(1)


def _part_from_the_template() -> None:
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False  # such as the removal of a temporary folder that later calls need
    if numbers := sys.modules.get("numpy.random"):  # unlike `random`, it would repeat itself in every fork
        numbers.seed()


def _make_one_call(plan: Plan, end: BlockingEnd) -> NoReturn:
    processes.reset_signals_in_forks()
    end.send("pid", os.getpid())
    if (request := end.receive()) is None:
        processes.leave(0)
    family, function, argument, log_fields = request
    family.join()
    lifetime = Lifetime(lambda exit_code: end.send("stop", exit_code))
    lifetime.started.set()
    threading.Thread(target=_obey, args=(end, lifetime, family), name="worker watch", daemon=True).start()
    # The loop is for async dependencies too. A plain function gets the main thread, and so may use signals.
    loop = new_loop()
    threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()

    def wait_for(work: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    async def open_scopes() -> Scopes:
        return plan.scopes(lifetime, {})

    scopes = wait_for(open_scopes())
    end.send(*contextvars.copy_context().run(_call, scopes, function, argument, log_fields, wait_for))
    wait_for(scopes.aclose())
    end.send("metrics", metrics.snapshot())
    processes.leave(0, EXIT_SECONDS)


def _call(
    scopes: Scopes,
    function: Callable[..., Any],
    argument: object,
    log_fields: Mapping[str, object],
    wait_for: Callable[[Any], Any],
) -> tuple[str, object]:
    async def finish(work: Any) -> tuple[str, object]:
        try:
            return "returned", pack(await work)
        except BaseException as error:  # even SystemExit, which would end the loop
            return "raised", pack(error)

    log_context.set(lambda: log_fields)
    try:
        result = scopes.bind(function, type(argument))(argument)
    except BaseException as error:
        return "raised", pack(error)
    return wait_for(finish(result)) if inspect.isawaitable(result) else ("returned", pack(result))


def _obey(end: BlockingEnd, lifetime: Lifetime, family: Family) -> None:
    while (order := end.receive()) is not None:
        lifetime.stopping.set(*order)
    with contextlib.suppress(Exception):  # the worker is gone
        family.kill()
    os._exit(1)
