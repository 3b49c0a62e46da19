"""One route inside one worker: what it asks the database for, and what becomes of a failure."""

import gc
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pool import Stopping
from relay.errors import Pause, Reject, Retry, Unreachable
from relay.message import Message
from relay.options import RouteOptions
from relay.store.claimed_runs import ClaimedRun, ClaimedRuns
from relay.worker import pace
from relay.worker.verdict import Verdict, describe, judge

log = logging.getLogger("relay")

FAILURES_LOGGED_A_SECOND = 20


@dataclass(frozen=True, slots=True)
class Trouble:
    """News about a route as a whole, for `relay status`."""

    error: str | None = None
    unreachable: bool = False
    pause: bool = False


class RouteWork:
    def __init__(
        self, name: str, options: RouteOptions, slots: int, window: pace.Window, stopping: Stopping
    ) -> None:
        self.name = name
        self.options = options
        self.slots = slots
        self.ledger = ClaimedRuns()
        self.lock = self.ledger.lock
        self.pace = pace.Pace()
        self.may_have_work = True
        self.neighbours: Sequence[RouteWork] = (self,)
        """The routes that share this worker's memory, this one among them."""
        self.trouble: Trouble | None = None
        """What the database has yet to be told."""
        self._stopping = stopping
        self._window = window
        self._is_limited = bool(options.rate_limit or options.max_in_flight)
        self._breaker = pace.Breaker()
        self._acknowledged_when_tripped = 0
        self._reached_once = False
        self._message_bytes = self._failed_bytes = 0
        self._second = self._logged = self._unlogged = 0

    def wanted(self, now: float, horizon: float, *, regardless: bool = False) -> int:
        """How many messages to claim now: none while there is thought to be no work, unless `regardless`."""
        self._notice_recovery()
        if not (self.may_have_work or regardless):
            return 0
        if (held := self.bytes_held()) >= pace.OWN_BYTES:
            held += sum([feed.bytes_held() for feed in self.neighbours if feed is not self])
        with self.lock:
            free = self._window.free(now, len(self.ledger.flying), holding=bool(self.ledger.holds))
            if self._breaker.probes:
                return int(free > 0 and now >= self._breaker.probe_at)
            # What counts against a limit must start at once.
            ahead = 0 if self._is_limited else pace.ahead(self.pace.rate, horizon, self._message_bytes)
            startable = self.ledger.startable() if self.ledger.holds else 0
            return pace.wanted(free, startable, ahead, self._message_bytes, held)

    def spread(self) -> int:
        """Over how many keys. Fewer, with more of each, cost the database less, but no slot must go empty."""
        return max(self.slots - len(self.ledger.flying), self.slots // 2, 1)

    def bytes_held(self) -> int:
        if not self.ledger.holds:
            return 0
        with self.lock:
            return self.ledger.bytes_held()

    def receive(self, holds: list[ClaimedRun], now: float) -> None:
        with self.lock:
            self.ledger.add(holds)
            self._window.claimed(now)
            self._message_bytes = holds[0].weight
            if self._stopping.is_set() or (self.trouble and self.trouble.pause):
                self.ledger.hand_back()
            elif self._breaker.probes:
                self._breaker.probe(now, random.random())

    def finish_batch(self, batch: Sequence[Message], results: object) -> None:
        if results is None:
            results = [None] * len(batch)
        if not isinstance(results, Sequence) or len(results) != len(batch):
            wrong = TypeError(f"A batch of {len(batch)} needs a list of as many results, or None.")
            results = [wrong] * len(batch)
        for message, result in zip(batch, results, strict=True):
            if result is None:
                self.ledger.acknowledge(message)
            elif isinstance(result, BaseException):
                self.fail(message, result)
            else:
                self.fail(message, TypeError("A batch's result must be None or an exception."))

    def fail(self, message: Message, error: BaseException) -> None:
        draining = self._stopping.is_set()
        verdict = judge(error, message.attempt, self.options, draining=draining, chance=random.random())
        self.ledger.fail(message, verdict)
        if isinstance(error, Unreachable | Pause):
            self._stop_route(error)
        elif verdict.charged:
            self._acknowledged_when_tripped = -1  # a refusal is an answer too
            if not self._breaker.probes and not (self.trouble and self.trouble.pause):
                self.trouble = Trouble(verdict.error)
            self._log_failure(message, error, verdict)
        # Tracebacks tie failed messages into cycles, and Python schedules collections by count, not size.
        self._failed_bytes += len(message.body)
        if self._failed_bytes >= pace.MOST_BYTES_HELD:
            for feed in self.neighbours:
                feed._failed_bytes = 0
            gc.collect()

    def _stop_route(self, error: Unreachable | Pause) -> None:
        self.ledger.hand_back()
        reason, fields = describe(error), {"route": self.name}
        if self.trouble and self.trouble.pause:
            return
        if isinstance(error, Pause):
            self.trouble = Trouble(reason, pause=True)
            text = "Route %s is paused: %s. To go on, run: relay routes resume %s"
            log.error(text, self.name, reason, self.name, extra={"event": "route.paused", **fields})
            return
        if not self._breaker.probes:
            text = "Route %s cannot reach its destination, and waits for it: %s"
            log.warning(text, self.name, reason, extra={"event": "route.unreachable", **fields})
        self.trouble = Trouble(reason, unreachable=True)
        self._breaker.trip(time.monotonic())
        self._acknowledged_when_tripped = self.ledger.acknowledged

    def _notice_recovery(self) -> None:
        if self._reached_once and not self._breaker.probes:
            return
        with self.lock:
            if self.ledger.acknowledged <= self._acknowledged_when_tripped:
                return
            if self._breaker.probes:
                extra = {"event": "route.reachable", "route": self.name}
                log.info("Route %s reaches its destination again", self.name, extra=extra)
            # The first success also clears what an earlier worker may have reported.
            self._reached_once = self.may_have_work = True
            self._breaker.reset()
            if self.trouble is None or self.trouble.unreachable:
                self.trouble = Trouble()

    def _log_failure(self, message: Message, error: BaseException, verdict: Verdict) -> None:
        second = int(time.monotonic())
        if second != self._second:
            self._second, self._logged = second, 0
        self._logged += 1
        if self._logged > FAILURES_LOGGED_A_SECOND:
            self._unlogged += 1
            return
        fields = {"route": self.name, "message_id": message.id_text, "topic": message.topic}
        skipped, self._unlogged = {"failures_not_logged": self._unlogged} if self._unlogged else {}, 0
        deliberate = isinstance(error, Retry | Reject) or type(error).__module__.startswith("relay.")
        log.log(
            logging.ERROR if verdict.dead else logging.WARNING,
            "Attempt %d failed, %s: %s",
            message.attempt,
            "and it is now a dead letter" if verdict.dead else f"and is tried again in {verdict.delay:.3g} s",
            verdict.error,
            exc_info=None if deliberate or error.__traceback__ is None else error,
            extra={"event": "message.dead" if verdict.dead else "message.failed", **fields, **skipped},
        )
