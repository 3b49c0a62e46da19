"""Writes to a stream that several processes share, and that its reader may stop reading."""

import atexit
import errno
import functools
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

MOST_WAITING_BYTES = 4 << 20
LONGEST_WAIT = 0.25
WAITING_SHARE = 0.05
"""Callers wait for a slow reader for no more than this share of the time."""
_LOCK_POLLS = 500  # a millisecond apart


class LineWriter:
    """Never holds a caller for long. What cannot be written at once waits for a thread, or is dropped.

    A pipe keeps only short writes whole, so processes take turns through a lock on the pipe itself.
    The kernel frees that lock when its holder dies.
    """

    def __init__(self, descriptor: int) -> None:
        self.describe_loss: Callable[[int], str] = "{} log lines were dropped\n".format
        self._descriptor = descriptor
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._dropped = 0
        self._lock_polls = _LOCK_POLLS
        self._credit, self._credited_at = LONGEST_WAIT, time.monotonic()

    def write(self, data: bytes) -> None:
        with self._changed:
            if not self._waiting and self._write_at_once(data):
                return
            if self._waiting and self._waiting_bytes + len(data) > MOST_WAITING_BYTES:
                self._dropped += 1
                return
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            if len(self._waiting) == 1:
                threading.Thread(target=self._write_waiting, name="log writer", daemon=True).start()
            # A short wait, so that a crash just after this does not take the line with it.
            began = time.monotonic()
            self._credit = min(LONGEST_WAIT, self._credit + (began - self._credited_at) * WAITING_SHARE)
            self._credited_at = began
            if self._credit > 0.01:
                self._changed.wait_for(lambda: not self._waiting, self._credit)
                self._credit -= time.monotonic() - began

    def finish(self) -> None:
        """Waits for the lines that are waiting, as long as the reader keeps taking them."""
        with self._changed:
            while self._waiting and self._changed.wait(2 * LONGEST_WAIT + _LOCK_POLLS / 1000):
                pass

    def _write_at_once(self, data: bytes) -> bool:
        try:
            if stat.S_ISREG(os.fstat(self._descriptor).st_mode):
                self._write_all(data)
            elif sys.platform == "win32" or len(data) > select.PIPE_BUF or not self._lock():
                return False
            else:
                try:
                    if not self._has_room():
                        return False
                    self._write_all(data)
                finally:
                    self._unlock()
        except OSError:  # a closed stream must not stop the work
            pass
        return True

    def _write_waiting(self) -> None:
        while True:
            with suppress(OSError):
                self._take_turn()
                try:
                    self._write_all(self._waiting[0])
                finally:
                    self._unlock()
            with self._changed:
                self._waiting_bytes -= len(self._waiting.popleft())
                if self._dropped and not self._waiting:
                    self._waiting.append(notice := self.describe_loss(self._dropped).encode())
                    self._waiting_bytes, self._dropped = len(notice), 0
                self._changed.notify_all()
                if not self._waiting:
                    return

    def _write_all(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            try:
                left = left[os.write(self._descriptor, left) :]
            except BlockingIOError:  # another process made the shared pipe non-blocking
                select.select([], [self._descriptor], [])

    def _has_room(self) -> bool:
        return bool(select.select([], [self._descriptor], [], 0)[1])

    def _take_turn(self) -> None:
        """A holder that has room to write and does not is frozen, and must not freeze the rest."""
        polls = 0
        while not self._lock():
            if polls >= self._lock_polls:
                self._lock_polls = 0
                return
            has_room = self._has_room()
            polls = polls + 1 if has_room else 0
            time.sleep(0.001 if has_room else 0.005)
        self._lock_polls = _LOCK_POLLS

    def _lock(self) -> bool:
        """False only if another process has the lock. Some kinds of file have none."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def _unlock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


@functools.cache
def writer_for(descriptor: int) -> LineWriter:
    writer = LineWriter(descriptor)
    atexit.register(writer.finish)
    return writer


class UnblockingStream:
    """Stands in for stderr or stdout in a logging handler."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.writer: LineWriter | None = None
        with suppress(AttributeError, OSError, ValueError):  # not a real file, as under a test runner
            self.writer = writer_for(stream.fileno())

    def write(self, text: str) -> None:
        if self.writer:
            self.writer.write(text.encode(self.stream.encoding or "utf-8", "backslashreplace"))
        else:
            with suppress(AttributeError, OSError, ValueError):
                self.stream.write(text)
                self.stream.flush()

    def flush(self) -> None:
        """Each write has gone as far as it can."""

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)
