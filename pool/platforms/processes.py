"""No orphans and no zombies."""

import atexit
import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Container, Iterator
from typing import NoReturn

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]

is_child = False
"""Whether a host spawned this process."""

_PR_SET_PDEATHSIG = 1
_PR_GET_CHILD_SUBREAPER = 37


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """A process spawned in this block gets no stop signal until it calls `release_signals`."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def release_signals() -> None:
    """Leave Ctrl-C and hang-ups, which a terminal sends to every process, to the parent."""
    for number in STOP_SIGNALS:
        # A handler, because the programs that a worker starts would inherit SIG_IGN.
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else lambda *_: None)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def reset_signals_in_forks() -> None:
    """A fork inherits the loop's handler: it would ignore its own SIGTERM, and pass it on to this process."""

    def in_the_fork() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    if sys.platform != "win32":
        os.register_at_fork(
            before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
            after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]),
            after_in_child=in_the_fork,
        )


def die_with_parent() -> None:
    import multiprocess

    parent = multiprocess.parent_process()
    if sys.platform == "linux":
        import ctypes

        # The kernel does it, so it works while the GIL is held.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent.pid:
            os._exit(1)
    else:

        def watch() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=watch, name="parent watch", daemon=True).start()


def adopts_orphans() -> bool:
    """Whether this process is PID 1 or a subreaper."""
    if sys.platform != "linux":
        return False
    import ctypes

    subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper))
    return os.getpid() == 1 or bool(subreaper.value)


def reap_strangers(own: Container[int]) -> None:
    """Collect adopted processes that have ended, leaving the exit status of our `own` untouched."""
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
                if ended.si_pid in own:
                    return
                os.waitpid(ended.si_pid, 0)


def leave(exit_code: int, seconds: float = 1.0, overran: Callable[[], object] = lambda: None) -> NoReturn:
    """Exit without waiting for threads, after giving `atexit` functions so many seconds."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    if not _finishes(atexit._run_exitfuncs, seconds):
        _finishes(overran, 0.2)
    _finishes(flush, 0.2)
    os._exit(exit_code)


def _finishes(step: Callable[[], object], seconds: float) -> bool:
    thread = threading.Thread(target=step, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def become_child() -> None:
    """The first steps of a process that a host has spawned."""
    global is_child
    die_with_parent()
    release_signals()
    is_child = True
    if isinstance(sys.stdout, io.TextIOWrapper):  # or a kill would lose what was printed
        sys.stdout.reconfigure(line_buffering=True)
