"""Runners on threads, for plain handlers. A thread takes message after message without the loop's help."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from inspect import isawaitable
from queue import SimpleQueue
from time import monotonic
from typing import Any

from pool.logs import log_context
from relay.worker.calls import Call
from relay.worker.route_work import RouteWork
from relay.worker.runners import Runner, Runners, WorkerContext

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
            self._started += 1
            threading.Thread(target=self._serve, name=f"handler-{self._started}", daemon=True).start()

    def release(self) -> None:
        self.busy -= 1
        self.routes.rotate()
        for runners in self.routes:
            runners.staff()

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


class ThreadRunners(Runners):
    def __init__(self, feed: RouteWork, call: Call, shift: WorkerContext, threads: ThreadPool) -> None:
        super().__init__(feed, call, shift)
        self._threads = threads
        self._context = copy_context()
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
        if not stalled and self.feed.pace.rate > QUICK:
            room = min(room, 1 - len(self.active))
        with self.feed.lock:
            room = min(room, len(self._free_slots), self.feed.ledger.startable())
        for _ in range(room):
            self._waiting_since = 0.0
            self._threads.submit(partial(self._context.copy().run, self._run, self._enlist()))
        if self._review is None and self._free_slots:
            self._reviewed_at, self._acknowledged_at_review = now, self.feed.ledger.acknowledged
            self._review = self._loop.call_later(REVIEW_EVERY, self._review_staff)

    def _review_staff(self) -> None:
        self._review = None
        done = self.feed.ledger.acknowledged - self._acknowledged_at_review
        self.staff(stalled=done < QUICK / 4 * (monotonic() - self._reviewed_at))

    def _run(self, runner: Runner) -> None:
        log_context.set(runner.log_fields)
        try:
            (self._deliver_batch if self._call.batch else self._deliver)(runner, copy_context())
        finally:
            self._marks.deadlines[runner.slot] = 0.0
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._leave, runner, context=self._context)

    def _leave(self, runner: Runner) -> None:
        self._dismiss(runner)
        self._threads.release()

    def _deliver(self, runner: Runner, clean: Context) -> None:
        ledger, lock, timeout = self.feed.ledger, self.feed.lock, self.feed.options.timeout
        deliver, deadlines, tags, slot = (
            self._call.function,
            self._marks.deadlines,
            self._marks.tags,
            runner.slot,
        )
        turn_end = min(monotonic() + TURN, self._shift.lease())
        succeeded = None
        while True:
            now = monotonic()
            with lock:
                if succeeded is not None:
                    ledger.acknowledge(succeeded)
                # A fresh turn keeps a context variable that was set from the next message.
                if not ledger.ready or now > turn_end or copy_context() != clean:
                    return
                runner.message = succeeded = message = ledger.take()
            tags[slot] = message.seq
            deadlines[slot] = now + timeout
            try:
                if (result := deliver(message)) is not None:
                    self._resolve(result)
            except BaseException as error:
                succeeded = None
                with lock:
                    self.feed.fail(message, error)

    def _deliver_batch(self, runner: Runner, _: Context) -> None:
        with self.feed.lock:
            batch = self._take_batch(runner, monotonic() + self.feed.options.timeout)
        if batch:
            try:
                results = self._resolve(self._call.function(batch.copy()))
            except BaseException as error:
                results = [error] * len(batch)
            with self.feed.lock:
                self._finish_batch(runner, batch, results)

    def _resolve(self, result: Any) -> object:
        """An async function behind a plain decorator has not run yet when it returns."""
        if not isawaitable(result):
            return result

        async def wait() -> object:
            return await result

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
