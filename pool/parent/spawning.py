"""Starting a child process."""

import os
import socket
import sys
import types
from typing import TYPE_CHECKING, Protocol

from pool.child.main import child_main
from pool.child.worker import Identity
from pool.ipc.shared_state import SharedState
from pool.loading import locate
from pool.platforms.processes import signals_held

if TYPE_CHECKING:
    from pool.host import Host


class Process(Protocol):
    @property
    def pid(self) -> int: ...
    @property
    def exitcode(self) -> int | None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


def spawn(
    host: "Host", identity: Identity, board: SharedState, connection: socket.socket, bell: socket.socket
) -> Process:
    import multiprocess

    # Never fork: a forked child shares the sockets and locks of whatever the app opened on import.
    process: multiprocess.Process = multiprocess.get_context("spawn").Process(
        target=child_main,
        args=(locate(host), host._config, host._overrides, identity, board.arena, connection, bell),
        name=str(identity),
    )
    _do_without_tracker()
    # multiprocess would have the child run our main script first, outside all error handling.
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        with signals_held(), connection, bell:
            process.start()
    finally:
        sys.modules["__main__"] = main
    return process  # type: ignore[no-any-return]


def _do_without_tracker() -> None:
    """We share no named resources, and the process that tracks them would cost 15 MB and outlive us."""
    if sys.platform != "win32":
        from multiprocess.resource_tracker import _resource_tracker

        if _resource_tracker._fd is None:
            _resource_tracker._fd = os.open(os.devnull, os.O_WRONLY)
