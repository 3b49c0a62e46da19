"""How a route's destination is doing, as one worker sees it, and when the route holds back as a whole."""

import logging
import random
import time
from dataclasses import dataclass, replace
from typing import Any

from relay.errors import Interrupted, Pause, Reject, Retry, SlowDown, Snooze, Unreachable
from relay.failures import Verdict, describe
from relay.message import Message
from relay.options import RouteOptions
from relay.store.claimed_runs import ClaimedRuns
from relay.store.problems import Problems
from relay.worker.breaker import Breaker

log = logging.getLogger("relay")

TELLING_ATTEMPTS = 3
"""A message that fails more often than this is probably bad, and says nothing about its destination."""
SHORTEST_SILENCE = 10.0
FAULT_LASTS = 10.0
"""Snoozes for a fault are a problem once they have gone on this long, and until they stop for as long."""


@dataclass(frozen=True, slots=True)
class News:
    """About a route as a whole, for other workers and for `relay status`."""

    error: str | None = None
    unreachable: bool = False
    pause: bool = False
    slow_until: float = 0.0
    silent_since: float | None = None

    @property
    def stops_claims(self) -> bool:
        return self.pause or self.slow_until > 0


class RouteHealth:
    """Its users hold the lock of `claimed`."""

    def __init__(
        self, name: str, options: RouteOptions, claimed: ClaimedRuns, *, fails_as_a_whole: bool
    ) -> None:
        self.breaker = Breaker(min(options.backoff, options.backoff_max))
        self.news: News | None = None
        """What the database has yet to be told."""
        self.fails_as_a_whole = fails_as_a_whole
        self.fault: str | None = None
        """Why some of the route's messages have lately had to wait."""
        self._fault_since = self._fault_at = 0.0
        self._name = name
        self._claimed = claimed
        self._longest_silence = max(options.timeout / 2, SHORTEST_SILENCE)
        self._acknowledged_seen = 0
        self._answered_at = self._slowed_until = 0.0
        self._told_of_silence = False

    def allowed(self, now: float) -> int | None:
        """How many messages may be claimed now. None unless the route is held back."""
        self.notice_successes()
        if self.news and self.news.stops_claims:
            return 0
        return int(now >= self.breaker.probe_at) if self.breaker.cause else None

    def admit(self, now: float) -> bool:
        """Whether what was just claimed may start. The route may have been held back meanwhile."""
        allowed = self.allowed(now)
        if allowed:
            self.breaker.probed(now, random.random())
        return allowed != 0

    def notice_successes(self) -> None:
        """Acknowledging tells the breaker nothing, to keep that path short. This catches it up."""
        if self._claimed.acknowledged != self._acknowledged_seen:
            self._acknowledged_seen = self._claimed.acknowledged
            self._answered()

    def notice_silence(self, oldest_start: float, now: float) -> None:
        """A destination that hangs shows as failing well before its attempts time out."""
        self.notice_successes()
        since = max(oldest_start, self._answered_at)
        if now - since >= self._longest_silence and not self._told_of_silence:
            self._told_of_silence = True
            self._tell(error=f"no answer for {now - since:.0f} s", silent_since=since)

    def notice_failure(self, message: Message, error: BaseException, verdict: Verdict) -> None:
        self.notice_successes()
        now = time.monotonic()
        if isinstance(error, Pause):
            self._pause(describe(error))
        elif isinstance(error, Unreachable):
            self._wait_for_destination(describe(error), now)
        elif isinstance(error, SlowDown) and self.fails_as_a_whole:
            self._slow_down(describe(error), verdict.rest, now)
        elif verdict.charged:
            if isinstance(error, Retry | Reject) or not self.fails_as_a_whole:
                self._answered()
            else:
                self._count_failure(message, verdict, now)
            self._tell(error=verdict.error)
        elif not isinstance(error, Interrupted):  # which may never have reached the destination
            self._answered()
            if isinstance(error, Snooze) and error.is_fault:
                self._fault_since, self._fault_at = self._fault_since if self.fault else now, now
                self.fault = describe(error)
                self._tell(error=self.fault)

    def report_fault(self, problems: Problems, now: float) -> None:
        """While other messages flow, nothing else would show that some cannot."""
        if now - self._fault_at >= FAULT_LASTS:
            self.fault = None
            problems.clear(f"route {self._name}")
        elif self._fault_at - self._fault_since >= FAULT_LASTS:
            cause = f"Some messages of route {self._name} cannot be delivered: {self.fault}"
            problems.report(
                f"route {self._name}", cause, "Check its destination. They go on once it takes them."
            )

    def _pause(self, reason: str) -> None:
        self._claimed.hand_back()
        if not (self.news and self.news.pause):
            self._tell(error=reason, pause=True, unreachable=False)
            text = "Route %s is paused: %s. To go on, run: relay routes resume %s"
            self._log_event(logging.ERROR, "route.paused", text, reason, self._name)

    def _wait_for_destination(self, reason: str, now: float) -> None:
        self._claimed.hand_back()
        is_new = self.breaker.cause != "unreachable"
        self.breaker.unreachable(now)
        self._tell(error=reason, unreachable=True)
        if is_new:
            text = "Route %s cannot reach its destination, and waits for it: %s"
            self._log_event(logging.WARNING, "route.unreachable", text, reason)

    def _slow_down(self, reason: str, seconds: float, now: float) -> None:
        self._answered()
        self._claimed.hand_back()
        is_new, self._slowed_until = now >= self._slowed_until, max(self._slowed_until, now + seconds)
        self._tell(error=reason, slow_until=max(now + seconds, self.news.slow_until if self.news else 0.0))
        if is_new:
            text = "Route %s was told to slow down, and waits %.3g s: %s"
            self._log_event(logging.WARNING, "route.slowed", text, seconds, reason)

    def _count_failure(self, message: Message, verdict: Verdict, now: float) -> None:
        if self.breaker.cause == "unreachable":
            self._answered()
        if self.breaker.cause or verdict.dead or message.attempt > TELLING_ATTEMPTS:
            return
        self.breaker.failed(message.seq if message.key is None else message.key, now)
        if self.breaker.cause:
            self._claimed.hand_back()
            text = "Route %s fails for every key, so it backs off and probes with one message at a time: %s"
            self._log_event(logging.WARNING, "route.failing", text, verdict.error)

    def _answered(self) -> None:
        cause = self.breaker.cause
        if cause or not self._answered_at:  # the first also clears what an earlier worker reported
            self._tell(unreachable=False, silent_since=None)
        self._answered_at, self._told_of_silence = time.monotonic(), False
        self.breaker.answered(self._answered_at)
        if cause == "unreachable":
            self._log_event(logging.INFO, "route.reachable", "Route %s reaches its destination again")
        elif cause == "failing":
            self._log_event(logging.INFO, "route.recovered", "Route %s no longer fails for every key")

    def _tell(self, **changes: Any) -> None:
        if not (self.news and self.news.pause):  # whose reason must stand
            self.news = replace(self.news or News(), **changes)

    def _log_event(self, level: int, event: str, text: str, *arguments: object) -> None:
        log.log(level, text, self._name, *arguments, extra={"event": event, "route": self._name})
