"""Runners on the event loop, for async handlers and for destinations.

A task or a timer for each message would cost more than all the rest of its delivery. So one task
takes message after message, more join it only while the others are waiting, and one timer
watches every deadline.
"""

import asyncio
import math
from contextvars import Context, copy_context
from time import monotonic

from pool.logs import log_context
from relay.errors import Interrupted
from relay.worker.calls import Call
from relay.worker.context import WorkerContext
from relay.worker.route_work import RouteWork
from relay.worker.runners import Runner, Runners

SLICE = 0.002
"""How long handlers that never wait may keep the loop."""
OVERRUN = 0.01
"""How much longer runners whose replies came together may keep it, to spare each a second wait."""
LONG_BLOCK = 0.02
MOST_WAITING = 128
"""Runners that may wait for the next slice. Any more leave, since waking them all would be for nothing."""


class TaskRunners(Runners):
    def __init__(self, work: RouteWork, call: Call, context: WorkerContext) -> None:
        super().__init__(work, call, context)
        self._variables = copy_context()
        self._slice_end = 0.0
        """0.0 until a message starts in this turn of the loop."""
        self._gate: asyncio.Event | None = None
        self._waiting = 0
        self._is_busy = False
        """Whether the latest slice was used up, so that many more runners would only wait."""

    def staff(self) -> None:
        if self._gate is None and self._may_start():
            room = min(len(self._free_slots), len(self.work.claimed.ready) * 8, MOST_WAITING)
            for _ in range(min(1 if self._is_busy else len(self.active) or 1, room)):
                runner = self._enlist()
                runner.task = self._loop.create_task(self._run(runner), context=self._variables.copy())

    def interrupt(self, runner: Runner) -> None:
        assert runner.task is not None
        runner.timed_out = True
        runner.task.cancel()

    async def _run(self, runner: Runner) -> None:
        log_context.set(runner.log_fields)
        try:
            await (self._deliver_batches if self._call.batch else self._deliver)(runner, copy_context())
        except Exception as fault:
            self._rescue(runner, fault)
        finally:
            self._marks.deadlines[runner.slot] = 0.0
            self._dismiss(runner)
            if not self._slice_end:
                self.staff()

    async def _deliver(self, runner: Runner, clean: Context) -> None:
        claimed, deliver, timeout = self.work.claimed, self._call.function, self.work.options.timeout
        take, acknowledge = claimed.take, claimed.acknowledge
        deadlines, tags, slot = self._marks.deadlines, self._marks.tags, runner.slot
        took, delivered = self._meter.durations.append, self._meter.enqueued.append
        began, now = math.inf, monotonic()  # of its last message, if it has had one since it last yielded
        while claimed.ready:
            if now > self._slice_end and not self._begin_slice(now):
                self._is_busy = True
                has_waited = began < self._slice_end - SLICE
                if not has_waited or now > self._slice_end + OVERRUN:
                    deadlines[slot] = 0.0
                    is_surplus = began == math.inf and now <= self._slice_end + LONG_BLOCK
                    if is_surplus or not await self._yield_loop(now):
                        return
                    began, now = math.inf, monotonic()
                    continue
            runner.message = message = take()
            if message.expires <= now:
                claimed.expire(message)
                continue
            tags[slot] = message.seq
            deadlines[slot] = now + timeout
            try:
                await deliver(message)
            except BaseException as error:
                self.work.fail(message, self._explain(error, runner), monotonic() - now)
            else:
                acknowledge(message)
                delivered(message._enqueued)
            began, now = now, monotonic()
            took(now - began)
            # A fresh task keeps a cancellation, or a context variable that was set, from the next message.
            if runner.timed_out or copy_context() != clean:
                return

    async def _deliver_batches(self, runner: Runner, clean: Context) -> None:
        while self.work.claimed.ready:
            now = monotonic()
            if now > self._slice_end and not self._begin_slice(now):
                if await self._yield_loop(now):
                    continue
                return
            batch = self._take_batch(runner, now + self.work.options.timeout)
            if not batch:
                continue
            try:
                results = await self._call.function(batch.copy())
            except BaseException as error:
                results = [self._explain(error, runner)] * len(batch)
            self._finish_batch(runner, results, monotonic() - now)
            if runner.timed_out or copy_context() != clean:
                return

    def _explain(self, error: BaseException, runner: Runner) -> BaseException:
        if isinstance(error, GeneratorExit) and asyncio.current_task(self._loop) is not runner.task:
            raise error  # the task is being destroyed; a handler's own is a failure like any other
        if runner.timed_out and self._context.out_of_time:
            return Interrupted()
        if runner.timed_out and isinstance(error, asyncio.CancelledError):
            return self._timeout_error(error.__traceback__)  # shows where it was waiting
        return error

    def _begin_slice(self, now: float) -> bool:
        if self._slice_end or self._gate or now >= self._context.lease():
            return False
        self._slice_end, self._is_busy = now + SLICE, False
        self._loop.call_soon(self._end_slice, context=self._variables)
        return True

    def _end_slice(self) -> None:
        self._slice_end = 0.0
        if self.work.may_have_work and self._free_slots and not self.work.claimed.ready:
            self._context.nudge()
        self.staff()

    async def _yield_loop(self, now: float) -> bool:
        """Lets the claim loop have a turn. False if the runner is to leave instead."""
        if self._waiting >= MOST_WAITING or now >= self._context.lease():
            return False
        self._waiting += 1
        if self._gate is None:
            self._gate = asyncio.Event()
            blocked = now - self._slice_end
            # After a long block one turn is not enough to record what has finished and to see a signal.
            self._loop.call_later(min(blocked / 20, 0.02) if blocked > LONG_BLOCK else 0, self._open_gate)
        await self._gate.wait()
        return True

    def _open_gate(self) -> None:
        assert self._gate is not None
        self._gate.set()
        self._gate, self._waiting = None, 0
        # Handlers that compute and then wait need company too, but not the ones that only compute.
        if len(self.work.claimed.flying) >= len(self.active) - 1 > 0:
            self.staff()
