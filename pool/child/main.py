"""The whole life of a child process."""

import logging
import signal
import socket
import sys
from typing import Any

from pool.child.runtime import ChildRuntime
from pool.child.worker import Identity
from pool.errors import StartError, describe
from pool.ipc.channel import Channel
from pool.ipc.shared_state import SharedState
from pool.loading import Recipe
from pool.options import FLUSH_SECONDS
from pool.platforms import processes
from pool.platforms.loops import new_loop

log = logging.getLogger("pool")

STUCK_EXIT_SECONDS = 5.0
"""A stuck worker's `atexit` functions may be waiting for the very thread that hangs."""


def child_main(
    recipe: Recipe, identity: Identity, arena: Any, connection: socket.socket, bell: socket.socket
) -> None:
    identity.family.join()
    processes.become_child()
    channel, shared = Channel(connection, send_timeout=5), SharedState(arena)
    shared.record_stacks()
    try:
        plan = recipe.follow(identity.id)
        loop = new_loop()
        runtime = ChildRuntime(plan, identity, shared, channel, bell, loop)
        if sys.platform == "win32":
            from pool.platforms.windows import join_service

            join_service()
        else:
            loop.add_signal_handler(signal.SIGTERM, runtime.terminated)
            processes.reset_signals_in_forks()
        loop.run_until_complete(runtime.run())
    except StartError as error:
        log.debug("The %s cannot start", identity, exc_info=error, extra={"event": "worker.start_failed"})
        channel.send("failed", describe(error))
        processes.leave(1)
    except BaseException:
        log.exception("The %s failed", identity, extra={"event": "worker.failed"})
        processes.leave(1)
    seconds = max(runtime.lifetime.stopping.remaining(), FLUSH_SECONDS)
    if runtime.retirement.stuck:
        seconds = min(seconds, STUCK_EXIT_SECONDS)
    processes.leave(0, seconds, lambda: channel.send("problems", ["an atexit function overran"]))
