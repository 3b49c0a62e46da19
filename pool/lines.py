"""Writes that stay whole when several processes share one pipe."""

import errno
import os
import select
import sys
import time
from typing import TextIO

_PATIENCE = 500  # polls, a millisecond apart


class LineWriter:
    """A pipe keeps only short writes whole, so writers take turns through a lock on the pipe itself.

    The kernel frees that lock when its holder dies. It does not exclude threads, so callers must.
    """

    def __init__(self) -> None:
        self._patience = _PATIENCE

    def write(self, stream: TextIO, text: str) -> None:
        try:
            descriptor = stream.fileno()
        except (AttributeError, OSError):
            descriptor = None
        if sys.platform == "win32" or descriptor is None:
            stream.write(text)
            stream.flush()
        else:
            import fcntl

            data = memoryview(text.encode(stream.encoding or "utf-8", "backslashreplace"))
            locked = self._take_turn(descriptor)
            try:
                while data:
                    try:
                        data = data[os.write(descriptor, data) :]
                    except BlockingIOError:  # another process made the shared pipe non-blocking
                        select.select([], [descriptor], [])
            finally:
                if locked:
                    fcntl.lockf(descriptor, fcntl.LOCK_UN)

    if sys.platform != "win32":

        def _take_turn(self, descriptor: int) -> bool:
            import fcntl

            polls = 0
            while True:
                try:
                    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError as error:
                    if error.errno not in (errno.EAGAIN, errno.EACCES):
                        return False  # this kind of file has no locks
                else:
                    self._patience = _PATIENCE
                    return True
                # A holder that has room to write and does not is frozen, and must not freeze the rest.
                if polls >= self._patience:
                    self._patience = 0
                    return False
                has_room = select.select([], [descriptor], [], 0)[1]
                polls = polls + 1 if has_room else 0
                time.sleep(0.001)
