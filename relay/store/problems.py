"""What this process knows to be stopped or dropped, kept in step with the table `problem`."""

import math
import os
import socket
import time
from typing import NamedTuple

from pool import redact
from relay.store.connection import Refused
from relay.store.database import Database

RENEW_EVERY = 5.0
LAPSES_AFTER = 20.0


def host_name() -> str:
    return os.environ.get("DYNO") or socket.gethostname()


class Problem(NamedTuple):
    cause: str
    fix: str
    stops_host: bool


class Problems:
    """`report` and `clear` do no I/O, and any thread may call them. `write` tells the database."""

    def __init__(self) -> None:
        self.current: dict[str, Problem] = {}
        self._written: set[str] = set()
        self._due = math.inf

    @property
    def due(self) -> float:
        """When, on the monotonic clock, `write` next has something to do."""
        return self._due

    def report(self, subject: str, cause: str, fix: str, *, stops_host: bool = False) -> None:
        """It stands until it is cleared or the process ends. With `stops_host`, the host is not ready."""
        is_new = subject not in self.current
        self.current[subject] = Problem(_storable(cause), _storable(fix), stops_host)
        if is_new:
            self._due = 0.0

    def clear(self, subject: str) -> None:
        if self.current.pop(subject, None):
            self._due = 0.0

    async def write(self, database: Database) -> None:
        """Free when nothing is due. If the table is locked or broken, it tries again later."""
        if self._due > time.monotonic():
            return
        self._due = time.monotonic() + RENEW_EVERY
        me, current = (host_name(), os.getpid()), self.current.copy()
        try:
            for subject in self._written - current.keys():
                await database.briefly("clear_problem", subject, *me)
                self._written.discard(subject)
            for subject, (cause, fix, stops_host) in current.items():
                self._written.add(subject)
                await database.briefly("report_problem", subject, cause, fix, LAPSES_AFTER, *me, stops_host)
        except Refused:
            return
        if not self._written and not self.current:
            self._due = math.inf


def _storable(text: str) -> str:
    return redact(text).replace("\0", "").encode(errors="replace").decode()
