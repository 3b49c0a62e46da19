"""What a worker knows of the outbox, and of its own intakes from it."""

import logging
import math
import random
from time import monotonic

from relay.failures import backoff
from relay.store.connection import Refused
from relay.store.problems import Problems
from relay.worker.planning import MOST_AN_INTAKE_BESIDE_WORK, OutboxState, next_intake_size

log = logging.getLogger("relay")

EMPTY_FOR = 0.05
"""How long a worker that has messages to start trusts that the outbox is still empty."""
REPORTED_FROM = 7
"""Failures in a row, which take over a second. A brief lock on the outbox is no problem."""


class Intake:
    def __init__(self, problems: Problems, timeout: float) -> None:
        self.may_have_work = True
        self.was_busy = False
        self.retry_at = math.inf
        """When a failing intake is next tried."""
        self._problems = problems
        self._timeout = timeout
        self._size = self._size_before = MOST_AN_INTAKE_BESIDE_WORK
        self._empty_until = self._began = 0.0
        self._failures = 0

    def state(self, now: float) -> OutboxState:
        return OutboxState(
            self._size,
            self.may_have_work,
            self.was_busy,
            was_just_empty=now < self._empty_until,
            is_backing_off=now < self.retry_at < math.inf,
        )

    def begin(self) -> None:
        """The next one is smaller unless this one succeeds, since its size may be the cause."""
        self.may_have_work, self._began, self._size_before = False, monotonic(), self._size
        self._size = next_intake_size(self._size, 0, False, self._timeout, self._timeout)

    def succeeded(self, taken: int | None, more: bool, *, patient: bool) -> None:
        now = monotonic()
        self._size = next_intake_size(self._size_before, taken or 0, more, now - self._began, self._timeout)
        self.was_busy = taken is None and not patient
        self.may_have_work |= more
        self._empty_until = 0.0 if more else now + EMPTY_FOR
        if self._failures and taken is None:  # another worker's intake proves nothing
            self.may_have_work, self.retry_at = True, now + EMPTY_FOR
        elif self._failures:
            if self._failures >= REPORTED_FROM:
                log.info("New messages are taken in again", extra={"event": "intake.recovered"})
            self._failures, self.retry_at = 0, math.inf
            self._problems.clear("intake")

    def failed(self, error: Refused) -> None:
        self._failures += 1
        self.may_have_work = True
        self.retry_at = monotonic() + backoff(self._failures, 0.02, 1.0, random.random())
        if self._failures < REPORTED_FROM:
            return
        cause = f"New messages cannot be taken in from the outbox: {error}"
        self._problems.report("intake", cause, error.fix)
        if self._failures == REPORTED_FROM:
            log.error("%s. %s", cause, error.fix, extra={"event": "intake.failed"})
