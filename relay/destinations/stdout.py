"""`stdout:` writes each message as one line of JSON."""

import asyncio
import os
import select
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue

from relay.destination import Destination
from relay.destinations.batches import within
from relay.destinations.envelope import envelope
from relay.errors import Unreachable
from relay.message import Message

STDOUT = 1
# A pipe never splits a write this short, even for writers that take no lock, such as the log.
ATOMIC_BYTES = getattr(select, "PIPE_BUF", 512)


class Stdout(Destination):
    concurrency = 1024
    batch_size = 256
    keeps_order = True

    async def send_batch(self, messages: Sequence[Message]) -> Sequence[BaseException | None]:
        if sys.__stdout__ is None:  # its descriptor may be some other file's by now
            raise Unreachable("standard output is closed")
        job = _Job([envelope(message) + b"\n" for message in messages])
        _jobs().put(job)
        try:
            await asyncio.wrap_future(job.written)
        except OSError as error:
            raise Unreachable(f"cannot write to standard output: {error.strerror}") from None
        finally:
            job.lines.clear()  # after a timeout, what is still unwritten stays so
        return [None] * len(messages)


class _Job:
    def __init__(self, lines: list[bytes]) -> None:
        self.lines = lines
        self.written: Future[None] = Future()

    def run(self) -> None:
        if not self.written.set_running_or_notify_cancel():
            return
        try:
            with _other_workers_excluded():
                for lines in within(ATOMIC_BYTES, self.lines.copy(), len):
                    if self.lines:
                        _write(b"".join(lines))
        except OSError as error:
            self.written.set_exception(error)
        else:
            self.written.set_result(None)


@cache
def _jobs() -> SimpleQueue[_Job]:
    """One thread writes for all routes. It is a daemon, so that a full pipe cannot hold up an exit."""
    jobs: SimpleQueue[_Job] = SimpleQueue()

    def work() -> None:
        while True:
            jobs.get().run()

    threading.Thread(target=work, name="relay-stdout", daemon=True).start()
    return jobs


@contextmanager
def _other_workers_excluded() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with suppress(OSError):  # Linux can lock any kind of output; other systems only files
        fcntl.lockf(STDOUT, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with suppress(OSError):
            fcntl.lockf(STDOUT, fcntl.LOCK_UN)


_line_is_open = False


def _write(data: bytes) -> None:
    """After a write that failed halfway, as on a full disk, the next starts a line of its own."""
    global _line_is_open
    rest = memoryview(b"\n" + data if _line_is_open else data)
    while rest:
        try:
            rest = rest[os.write(STDOUT, rest) :]
            _line_is_open = bool(rest)
        except BlockingIOError:  # whoever shares the pipe has made it non-blocking
            select.select([], [STDOUT], [])
