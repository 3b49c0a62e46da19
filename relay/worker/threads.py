"""Runners on threads, for plain handlers. A thread takes message after message without the loop's help."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from inspect import isawaitable
from queue import SimpleQueue
from time import monotonic
from types import FrameType
from typing import Any

from pool.logs import log_context
from relay.worker.calls import Call
from relay.worker.context import WorkerContext
from relay.worker.route_work import RouteWork
from relay.worker.runners import Runner, Runners

TURN = 0.05
"""How long a thread stays with one route."""
PATIENCE = 0.1
"""A route that has had no thread for this long gets one beyond the pool's size."""
REVIEW_EVERY = 0.004
QUICK = 20_000
"""Messages a second. A thread this fast is computing, and a second would only fight it for the GIL."""


class ThreadPool:
    """Shared by a worker's routes. Its threads last, since each may hold an ORM's connection."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.busy = 0
        self.routes: deque[ThreadRunners] = deque()
        self._started = 0
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, job: Callable[[], None]) -> None:
        self.busy += 1
        self._jobs.put(job)
        if self.busy > self._started:
            try:
                threading.Thread(target=self._serve, name=f"handler-{self._started + 1}", daemon=True).start()
                self._started += 1
            except RuntimeError:  # the system allows no more, so the job waits for one of those running
                if not self._started:
                    raise

    def release(self) -> None:
        self.busy -= 1
        self.routes.rotate()
        for runners in self.routes:
            runners.staff()

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


class ThreadRunners(Runners):
    def __init__(self, work: RouteWork, call: Call, context: WorkerContext, threads: ThreadPool) -> None:
        super().__init__(work, call, context)
        self._threads = threads
        self._variables = copy_context()
        self._review: asyncio.TimerHandle | None = None
        self._waiting_since = self._reviewed_at = 0.0
        self._acknowledged_at_review = 0
        threads.routes.append(self)

    def staff(self, *, stalled: bool = False) -> None:
        if not self._may_start():
            self._waiting_since = 0.0
            return
        now = monotonic()
        self._waiting_since = self._waiting_since or now
        room = self._threads.size - self._threads.busy
        if not self.active and now - self._waiting_since > PATIENCE:
            room = max(room, 1)
        if not stalled and self.work.pace.rate > QUICK:
            room = min(room, 1 - len(self.active))
        with self.work.lock:
            room = min(room, len(self._free_slots), self.work.claimed.startable())
        for _ in range(room):
            self._waiting_since = 0.0
            self._threads.submit(partial(self._variables.copy().run, self._run, self._enlist()))
        if self._review is None and self._free_slots:
            self._reviewed_at, self._acknowledged_at_review = now, self.work.claimed.acknowledged
            self._review = self._loop.call_later(REVIEW_EVERY, self._review_staff)

    def _review_staff(self) -> None:
        self._review = None
        done = self.work.claimed.acknowledged - self._acknowledged_at_review
        self.staff(stalled=done < QUICK / 4 * (monotonic() - self._reviewed_at))

    def _run(self, runner: Runner) -> None:
        log_context.set(runner.log_fields)
        runner.thread = threading.get_ident()
        try:
            (self._deliver_batch if self._call.batch else self._deliver)(runner, copy_context())
        except Exception as fault:
            self._rescue(runner, fault)
        finally:
            self._marks.deadlines[runner.slot] = 0.0
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._leave, runner, context=self._variables)

    def _frame_of(self, runner: Runner) -> FrameType | None:
        return sys._current_frames().get(runner.thread)

    def _leave(self, runner: Runner) -> None:
        self._dismiss(runner)
        self._threads.release()

    def _deliver(self, runner: Runner, clean: Context) -> None:
        claimed, lock, timeout = self.work.claimed, self.work.lock, self.work.options.timeout
        deliver, slot = self._call.function, runner.slot
        deadlines, tags = self._marks.deadlines, self._marks.tags
        took, delivered = self._meter.durations.append, self._meter.enqueued.append
        now = monotonic()
        turn_end = min(now + TURN, self._context.lease())
        succeeded = None
        while True:
            with lock:
                if succeeded is not None:
                    claimed.acknowledge(succeeded)
                    delivered(succeeded._enqueued)
                # A fresh turn keeps a context variable that was set from the next message.
                if not claimed.ready or now > turn_end or runner.given_up or copy_context() != clean:
                    deadlines[slot] = 0.0
                    return
                runner.message = succeeded = message = claimed.take()
                if message.expires <= now:
                    claimed.expire(message)
                    succeeded = None
                    continue
                tags[slot] = message.seq
                deadlines[slot] = now + timeout
            try:
                if (result := deliver(message)) is not None:
                    self._resolve(result)
            except BaseException as error:
                succeeded = None
                with lock:
                    self.work.fail(message, error, monotonic() - now)
            began, now = now, monotonic()
            took(now - began)

    def _deliver_batch(self, runner: Runner, _: Context) -> None:
        began = monotonic()
        with self.work.lock:
            batch = self._take_batch(runner, began + self.work.options.timeout)
        if batch:
            try:
                results = self._resolve(self._call.function(batch.copy()))
            except BaseException as error:
                results = [error] * len(batch)
            with self.work.lock:
                self._finish_batch(runner, results, monotonic() - began)

    def _resolve(self, result: Any) -> object:
        """An async function behind a plain decorator has not run yet when it returns."""
        if not isawaitable(result):
            return result

        async def wait() -> object:
            return await result

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
