"""One route inside one worker: what it holds, what becomes of a failure, and when it holds back."""

import gc
import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pool import Stopping
from relay.errors import Cancelled, Pause, Reject, Retry, SlowDown, Snooze, Unreachable
from relay.failures import Verdict, describe, fingerprint, traceback_of
from relay.message import Message
from relay.options import RouteOptions, per_second
from relay.store.claimed_runs import ClaimedRun, ClaimedRuns
from relay.worker.breaker import Breaker
from relay.worker.failure_log import FailureLog
from relay.worker.pace import Pace, Window
from relay.worker.planning import MOST_AHEAD, MOST_BYTES_HELD, RouteState
from relay.worker.verdict import age_of, judge

log = logging.getLogger("relay")

RATE_AHEAD = 0.05
"""Seconds' worth of a rate limit that a worker may hold. If its handlers stall, these start in a burst."""


@dataclass(frozen=True, slots=True)
class News:
    """About a route as a whole, for other workers and for `relay status`."""

    error: str | None = None
    unreachable: bool = False
    pause: bool = False
    slow_until: float = 0.0

    @property
    def stops_claims(self) -> bool:
        return self.pause or self.slow_until > 0


class RouteWork:
    _failed_bytes = 0
    """Of all routes, since the last collection."""

    def __init__(
        self,
        name: str,
        options: RouteOptions,
        slots: int,
        window: Window,
        stopping: Stopping,
        *,
        fails_as_a_whole: bool = True,
    ) -> None:
        self.name = name
        self.options = options
        self.slots = slots
        self.claimed = ClaimedRuns()
        self.lock = self.claimed.lock
        self.pace = Pace()
        self.breaker = Breaker(min(options.backoff, options.backoff_max))
        self.may_have_work = True
        self.bytes_held = 0
        """At least what is in hand. It grows with each claim, until `weigh` makes it exact."""
        self.lost_slots = 0
        """Those of attempts that were given up on, and are still running."""
        self.failures = 0
        """Attempts that went wrong, as against those that snoozed or gave way."""
        self.news: News | None = None
        """What the database has yet to be told."""
        self._stopping = stopping
        self._window = window
        self._fails_as_a_whole = fails_as_a_whole
        self._log = FailureLog(name)
        self._most_ahead = MOST_AHEAD
        if options.rate_limit:
            self._most_ahead = min(MOST_AHEAD, int(per_second(options.rate_limit) * RATE_AHEAD))
        self._acknowledged_seen = self._message_bytes = 0
        self._has_answered = False
        self._slowed_until = 0.0

    def state(self, now: float) -> RouteState:
        claimed = self.claimed
        with self.lock:
            self.notice_successes()
            holding, in_flight = bool(claimed.runs), len(claimed.flying) + self.lost_slots
            allowed = None
            if self.news and self.news.stops_claims:
                allowed = 0
            elif self.breaker.cause:
                allowed = int(now >= self.breaker.probe_at)
            return RouteState(
                claimed.route,
                self.slots,
                self._window.free(now, in_flight, holding=holding or in_flight > 0),
                self.may_have_work,
                holding,
                in_flight,
                claimed.startable() if holding else 0,
                self.pace.rate if self.lost_slots < self.slots else 0.0,
                self._most_ahead,
                self._message_bytes,
                self.bytes_held if holding else 0,
                allowed,
            )

    def weigh(self) -> None:
        with self.lock:
            self.bytes_held = self.claimed.bytes_held()

    def receive(self, runs: list[ClaimedRun], now: float) -> int:
        """Returns how many messages the runs have."""
        count = sum([len(run.todo) for run in runs])
        with self.lock:
            self._message_bytes = runs[0].weight
            self.bytes_held = count * runs[0].weight + (self.bytes_held if self.claimed.runs else 0)
            self.claimed.add(runs)
            self._window.claimed(now)
            # Either may have come about while the claim was on its way.
            if (self.news and self.news.stops_claims) or (self.breaker.cause and now < self.breaker.probe_at):
                self.claimed.hand_back()
            elif self.breaker.cause:
                self.breaker.probed(now, random.random())
        return count

    def finish_batch(self, batch: Sequence[Message], results: object, seconds: float | None = None) -> None:
        for message, result in zip(batch, results_of(batch, results), strict=True):
            if result is None:
                self.claimed.acknowledge(message)
            else:
                self.fail(message, result, seconds)

    def fail(self, message: Message, error: BaseException, seconds: float | None = None) -> None:
        """Records an attempt that did not succeed, unless the message's result is already known."""
        if message not in self.claimed.flying:
            return
        try:
            verdict = self._judge(message, error)
        except Exception as fault:  # from the error's own attributes
            fault.add_note(f"It came up while the relay was handling a {type(error).__name__}.")
            error, verdict = fault, self._judge(message, fault)
        outcome = self.claimed.fail(message, verdict)
        if outcome and verdict.charged:
            outcome.seconds, outcome.fingerprint = seconds, fingerprint(error)
            outcome.traceback = traceback_of(error)
        self.failures += error.is_fault if isinstance(error, Snooze) else not isinstance(error, Cancelled)
        self._steer_route(message, error, verdict)
        if verdict.charged:
            self._log.write(message, error, verdict)
        # Tracebacks tie failed messages into cycles, and Python schedules collections by count, not size.
        RouteWork._failed_bytes += len(message.body)
        if RouteWork._failed_bytes >= MOST_BYTES_HELD:
            RouteWork._failed_bytes = 0
            gc.collect()

    def notice_successes(self) -> None:
        """Acknowledging tells the breaker nothing, to keep that path short. This catches it up."""
        if self.claimed.acknowledged != self._acknowledged_seen:
            self._acknowledged_seen = self.claimed.acknowledged
            self._answered()

    def _judge(self, message: Message, error: BaseException) -> Verdict:
        draining, chance, age = self._stopping.is_set(), random.random(), age_of(message)
        return judge(error, message.attempt, self.options, draining=draining, chance=chance, age=age)

    def _steer_route(self, message: Message, error: BaseException, verdict: Verdict) -> None:
        self.notice_successes()
        now = time.monotonic()
        if isinstance(error, Pause):
            self._pause(describe(error))
        elif isinstance(error, Unreachable):
            self._wait_for_destination(describe(error), now)
        elif isinstance(error, SlowDown) and self._fails_as_a_whole:
            self._slow_down(describe(error), verdict.rest, now)
        elif not verdict.charged:
            self._answered()
            if isinstance(error, Snooze) and error.is_fault:
                self._tell(error=(reason := describe(error)))
                self._log.write(message, error, replace(verdict, error=reason))
        else:
            if isinstance(error, Retry | Reject) or not self._fails_as_a_whole:
                self._answered()
            elif not verdict.dead or self.breaker.cause:
                self._count_failure(message, verdict.error, now)
            self._tell(error=verdict.error, unreachable=False)

    def _pause(self, reason: str) -> None:
        self.claimed.hand_back()
        if not (self.news and self.news.pause):
            self._tell(error=reason, pause=True, unreachable=False)
            text = "Route %s is paused: %s. To go on, run: relay routes resume %s"
            self._log_event(logging.ERROR, "route.paused", text, reason, self.name)

    def _wait_for_destination(self, reason: str, now: float) -> None:
        self.claimed.hand_back()
        is_new = self.breaker.cause != "unreachable"
        self.breaker.unreachable(now)
        self._tell(error=reason, unreachable=True)
        if is_new:
            text = "Route %s cannot reach its destination, and waits for it: %s"
            self._log_event(logging.WARNING, "route.unreachable", text, reason)

    def _slow_down(self, reason: str, seconds: float, now: float) -> None:
        self._answered()
        self.claimed.hand_back()
        is_new, self._slowed_until = now >= self._slowed_until, max(self._slowed_until, now + seconds)
        self._tell(error=reason, slow_until=max(now + seconds, self.news.slow_until if self.news else 0.0))
        if is_new:
            text = "Route %s was told to slow down, and waits %.3g s: %s"
            self._log_event(logging.WARNING, "route.slowed", text, seconds, reason)

    def _count_failure(self, message: Message, reason: str | None, now: float) -> None:
        before = self.breaker.cause
        if before == "unreachable":
            self._answered()
        self.breaker.failed(message.seq if message.key is None else message.key, now)
        if self.breaker.cause == "failing" != before:
            self.claimed.hand_back()
            text = "Route %s fails for every key, so it backs off and probes with one message at a time: %s"
            self._log_event(logging.WARNING, "route.failing", text, reason)

    def _answered(self) -> None:
        cause = self.breaker.cause
        self.breaker.answered(time.monotonic())
        if cause or not self._has_answered:  # the first also clears what an earlier worker reported
            self._has_answered = self.may_have_work = True
            self._tell(unreachable=False)
        if cause == "unreachable":
            self._log_event(logging.INFO, "route.reachable", "Route %s reaches its destination again")
        elif cause == "failing":
            self._log_event(logging.INFO, "route.recovered", "Route %s no longer fails for every key")

    def _tell(self, **changes: Any) -> None:
        if not (self.news and self.news.pause):  # whose reason must stand
            self.news = replace(self.news or News(), **changes)

    def _log_event(self, level: int, event: str, text: str, *arguments: object) -> None:
        log.log(level, text, self.name, *arguments, extra={"event": event, "route": self.name})


def results_of(batch: Sequence[Message], returned: object) -> list[BaseException | None]:
    """One for each message, whatever a batch's call returned."""
    if returned is None:
        return [None] * len(batch)
    if not isinstance(returned, Sequence) or len(returned) != len(batch):
        return [TypeError(f"A batch of {len(batch)} needs a list of as many results, or None.")] * len(batch)
    return [
        result
        if result is None or isinstance(result, BaseException)
        else TypeError("A batch's result must be None or an exception.")
        for result in returned
    ]
