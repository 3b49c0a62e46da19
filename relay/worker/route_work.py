"""One route inside one worker: what it holds, and what becomes of a failure."""

import gc
import random
from collections.abc import Sequence

from pool import Stopping
from relay.errors import Cancelled, Snooze
from relay.failures import Verdict, fingerprint, traceback_of
from relay.message import Message
from relay.options import RouteOptions, per_second
from relay.store.claimed_runs import ClaimedRun, ClaimedRuns
from relay.worker.failure_log import FailureLog
from relay.worker.pace import Pace, Window
from relay.worker.planning import MOST_AHEAD, MOST_BYTES_HELD, RouteState
from relay.worker.route_health import RouteHealth
from relay.worker.verdict import age_of, judge

RATE_AHEAD = 0.05
"""Seconds' worth of a rate limit that a worker may hold. If its handlers stall, these start in a burst."""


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
        self.health = RouteHealth(name, options, self.claimed, fails_as_a_whole=fails_as_a_whole)
        self.may_have_work = True
        self.bytes_held = 0
        """At least what is in hand. It grows with each claim, until `weigh` makes it exact."""
        self.lost_slots = 0
        """Those of attempts that were given up on, and are still running."""
        self.failures = 0
        """Attempts that went wrong, as against those that snoozed or gave way."""
        self._stopping = stopping
        self._window = window
        self._log = FailureLog(name)
        self._most_ahead = MOST_AHEAD
        if options.rate_limit:
            self._most_ahead = min(MOST_AHEAD, int(per_second(options.rate_limit) * RATE_AHEAD))
        self._message_bytes = 0

    def state(self, now: float) -> RouteState:
        claimed = self.claimed
        with self.lock:
            holding, in_flight = bool(claimed.runs), len(claimed.flying) + self.lost_slots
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
                self.health.allowed(now),
                self.options.tenant_max_in_flight is not None,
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
            if not self.health.admit(now):
                self.claimed.hand_back()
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
        self.health.notice_failure(message, error, verdict)
        is_logged = verdict.charged or (isinstance(error, Snooze) and error.is_fault)
        self.failures += is_logged or not isinstance(error, Snooze | Cancelled)
        if is_logged:
            self._log.write(message, error, verdict)
        # Tracebacks tie failed messages into cycles, and Python schedules collections by count, not size.
        RouteWork._failed_bytes += len(message.body)
        if RouteWork._failed_bytes >= MOST_BYTES_HELD:
            RouteWork._failed_bytes = 0
            gc.collect()

    def _judge(self, message: Message, error: BaseException) -> Verdict:
        draining, chance, age = self._stopping.is_set(), random.random(), age_of(message)
        return judge(error, message.attempt, self.options, draining=draining, chance=chance, age=age)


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
