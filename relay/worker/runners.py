"""Runners start a route's messages and hold them to their deadlines. `tasks` and `threads` are the kinds."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping, Sequence
from types import FrameType, TracebackType

from pool import Slots, WatchedTime
from relay.failures import Verdict, backoff
from relay.message import Message
from relay.store.claimed_runs import ClaimedRun
from relay.worker.calls import Call
from relay.worker.context import WorkerContext
from relay.worker.route_work import RouteWork, results_of
from relay.worker.verdict import GRACE

log = logging.getLogger("relay")

WATCH_EVERY = 0.05
LONGEST_GAP = 0.25
"""Of a longer gap between two looks the rest is not counted, since the attempt could not run either."""


class Runner:
    """Delivers one message or batch after another. It owns the slots from `slot` on, one for each."""

    __slots__ = (
        "batch", "given_up", "message", "missed", "overdue", "route", "slot", "task", "thread", "timed_out",
    )  # fmt: skip

    def __init__(self, route: str, slot: int) -> None:
        self.route = route
        self.slot = slot
        self.message: Message | None = None
        self.batch: Sequence[Message] = ()
        self.task: asyncio.Task[None] | None = None
        self.thread = 0
        self.timed_out = False
        """It takes no further message."""
        self.given_up = False
        """Its attempt is recorded as timed out, though it is still running."""
        self.missed = self.overdue = 0.0
        """The last deadline that it missed, and for how long it has been watched since."""

    @property
    def in_hand(self) -> Sequence[Message]:
        return [self.message] if self.message else self.batch

    def log_fields(self) -> Mapping[str, object]:
        return {"route": self.route} | ({"message_id": self.message.id_text} if self.message else {})


class Runners:
    _marks: Slots
    """In memory that the parent reads when this worker stalls or dies."""

    def __init__(self, work: RouteWork, call: Call, context: WorkerContext) -> None:
        self.work = work
        self.active: set[Runner] = set()
        self._call = call
        self._context = context
        self._meter = context.sheet.meter(work.options.timeout)
        self._width = min(call.batch or 1, work.slots)
        self._free_slots = list(range(0, work.slots - self._width + 1, self._width))
        self._loop = asyncio.get_running_loop()
        self._watch: asyncio.TimerHandle | None = None
        self._watched = WatchedTime(LONGEST_GAP)
        self._busy_seconds = self._busy_since = self._blocked_until = 0.0
        self._counted = 0
        self._retired = False

    def serve(self, route_id: int) -> None:
        if route_id != self.work.claimed.route:
            self.work.claimed.route = route_id
            self._marks = self._context.worker.reserve(self.work.slots, route_id)
        self.staff()

    def expect(self, runs: Sequence[ClaimedRun]) -> None:
        if self._call.expect:
            self._call.expect(run.todo[-1] for run in runs if run.todo)

    def staff(self) -> None:
        """Starts runners for the messages that are ready."""
        raise NotImplementedError

    def interrupt(self, runner: Runner) -> None:
        """Ends an attempt early, where that can be done."""

    def measure(self) -> None:
        busy = self._busy_seconds + (time.monotonic() - self._busy_since if self.active else 0.0)
        finished = self.work.claimed.acknowledged + self.work.claimed.failed
        self.work.pace.observe(finished, busy)
        self._context.worker.count(finished - self._counted)
        self._counted = finished

    def write_counters(self) -> None:
        claimed = self.work.claimed
        self._meter.write(claimed.route, claimed.acknowledged, self.work.failures, claimed.dead)

    def overdue(self, by: float = GRACE) -> list[Runner]:
        """Those still running so long past their timeout. By default, those that count as stuck."""
        return [r for r in self.active if r.overdue >= by and 0 < r.missed == self._marks.deadlines[r.slot]]

    def has_healthy_work(self) -> bool:
        return len(self.active) > len(self.overdue()) + sum(runner.given_up for runner in self.active)

    def give_up(self, runner: Runner) -> None:
        """Records the attempt as timed out. Whatever it does from now on is ignored."""
        error = self._timeout_error(_as_traceback(self._frame_of(runner)))
        with self.work.lock:
            if runner.missed != self._marks.deadlines[runner.slot]:
                return  # its thread has just gone on to another message
            runner.timed_out = runner.given_up = True
            self.work.lost_slots += self._width
            self._unmark(runner)
            for message in runner.in_hand:
                self.work.fail(message, error, time.monotonic() - runner.missed + self.work.options.timeout)
        self._context.nudge()

    def _frame_of(self, runner: Runner) -> FrameType | None:
        return None

    def _timeout_error(self, where: TracebackType | None) -> TimeoutError:
        error = TimeoutError(f"no result within the route's timeout of {self.work.options.timeout:g} s")
        return error.with_traceback(where)

    def _may_start(self) -> bool:
        return bool(self.work.claimed.ready and self._free_slots) and time.monotonic() < self._context.lease()

    def _enlist(self) -> Runner:
        if not self.active:
            self._busy_since = time.monotonic()
        if self._watch is None:
            self._watched.look(time.monotonic())
            self._watch = self._loop.call_later(WATCH_EVERY, self._check_deadlines)
        runner = Runner(self.work.name, self._free_slots.pop())
        self.active.add(runner)
        return runner

    def _dismiss(self, runner: Runner) -> None:
        self.active.remove(runner)
        # Or a cycle keeps its last payload until the collector comes by.
        runner.message, runner.batch, runner.task = None, (), None
        self._free_slots.append(runner.slot)
        if runner.given_up:
            self.work.lost_slots -= self._width
        if not self.active:
            self._busy_seconds += time.monotonic() - self._busy_since
        self._context.nudge()

    def _unmark(self, runner: Runner) -> None:
        count = len(runner.batch) or 1
        self._marks.deadlines[runner.slot : runner.slot + count] = memoryview(bytes(8 * count)).cast("d")

    def _rescue(self, runner: Runner, fault: BaseException) -> None:
        """After an exception in the relay's own handling, fails what is in hand in the plainest way."""
        claimed, options = self.work.claimed, self.work.options
        reason = f"The relay could not handle an attempt's result: {type(fault).__name__}"
        with self.work.lock:
            self._unmark(runner)
            for message in runner.in_hand:
                if message in claimed.flying:
                    self.work.failures += 1
                    delay = backoff(message.attempt, options.backoff, options.backoff_max, 0.0)
                    claimed.fail(
                        message, Verdict(True, delay, message.attempt >= options.max_attempts, reason)
                    )
        log.error("%s", reason, exc_info=fault, extra={"event": "worker.fault", "route": self.work.name})

    def _take_batch(self, runner: Runner, deadline: float) -> list[Message]:
        batch = self.work.claimed.take_batch(
            self._width, several_of_a_key=self._call.keeps_order, now=time.monotonic()
        )
        runner.batch, deadlines, tags = batch, self._marks.deadlines, self._marks.tags
        for slot, message in enumerate(batch, runner.slot):
            tags[slot] = message.seq
            deadlines[slot] = deadline
        return batch

    def _finish_batch(self, runner: Runner, returned: object, seconds: float) -> None:
        self._unmark(runner)
        if not runner.given_up:
            batch, results = runner.batch, results_of(runner.batch, returned)
            self._meter.durations.append(seconds)
            self._meter.enqueued += [m._enqueued for m, r in zip(batch, results, strict=True) if r is None]
            self.work.finish_batch(batch, results, seconds)

    def _check_deadlines(self) -> None:
        self._watch = self._loop.call_later(WATCH_EVERY, self._check_deadlines) if self.active else None
        now = time.monotonic()
        watched, deadlines = self._watched.look(now), self._marks.deadlines
        late = [
            (runner, deadline) for runner in self.active if 0 < (deadline := deadlines[runner.slot]) < now
        ]
        if self._call.sends and self.work.health.fails_as_a_whole:  # a handler may well take all its time
            soonest = min(filter(None, [deadlines[runner.slot] for runner in self.active]), default=math.inf)
            self.work.health.notice_silence(soonest - self.work.options.timeout, now)
        if watched >= LONGEST_GAP:
            self._blocked_until = now
        # A blocked loop has read no replies. Cancelling a request that did arrive would repeat its message.
        patience = LONGEST_GAP if self._call.sends and now < self._blocked_until + LONGEST_GAP else 0.0
        for runner, deadline in late:
            runner.overdue = runner.overdue + watched if deadline == runner.missed else 0.0
            runner.missed = deadline
            if not runner.timed_out and runner.overdue >= patience:
                self.interrupt(runner)
            if runner.overdue >= GRACE:
                self._retire_for(runner)
                if not self._must_end_first(runner):
                    self.give_up(runner)

    def _retire_for(self, runner: Runner) -> None:
        if not self._retired:
            self._retired = True
            what = f"message {message.id_text}" if (message := runner.message) else "a batch"
            timeout = f"routes.{self.work.name}.timeout = {self.work.options.timeout:g}"
            self._context.worker.retire(f"{what} is still running past {timeout}", stuck=True)

    def _must_end_first(self, runner: Runner) -> bool:
        """Whether settling a stuck attempt would let something start that must not run beside it."""
        options = self.work.options
        return options.max_in_flight is not None or any(
            options.ordered
            and message.key is not None
            and not (message.attempt >= options.max_attempts and options.on_dead == "hold")
            for message in runner.in_hand
        )


def _as_traceback(frame: FrameType | None) -> TracebackType | None:
    traceback = None
    while frame and frame.f_globals.get("__name__") != "threading":
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
        frame = frame.f_back
    return traceback
