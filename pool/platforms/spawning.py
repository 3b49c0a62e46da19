"""Starting a fresh Python process."""

import os
import signal
import sys
import types
from collections.abc import Callable
from typing import Protocol

from pool.platforms.processes import signals_held


class Process(Protocol):
    @property
    def pid(self) -> int: ...
    @property
    def exitcode(self) -> int | None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


def spawn(name: str, target: Callable[..., object], *arguments: object) -> Process:
    import multiprocess

    # Never fork: a forked child shares the sockets and locks of whatever the app opened on import.
    process: multiprocess.Process = multiprocess.get_context("spawn").Process(
        target=target, args=arguments, name=name
    )
    _do_without_tracker()
    # multiprocess would have the child run our main script first, outside all error handling.
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        with signals_held():
            process.start()
    finally:
        sys.modules["__main__"] = main
    return process  # type: ignore[no-any-return]


def describe_exit(code: int) -> str:
    try:
        return f"signal {signal.Signals(-code).name}"
    except ValueError:
        return f"exit code {code}"


def _do_without_tracker() -> None:
    """We share no named resources, and the process that tracks them would cost 15 MB and outlive us."""
    if sys.platform != "win32":
        from multiprocess.resource_tracker import _resource_tracker

        if _resource_tracker._fd is None:
            _resource_tracker._fd = os.open(os.devnull, os.O_WRONLY)
