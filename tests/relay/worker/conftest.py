import asyncio
import math
import time
from types import SimpleNamespace

import pytest

from pool import Slots, Stopping
from relay import Message, RouteOptions
from relay.store.claimed_runs import ClaimedRun, Settlement
from relay.telemetry.meter import Sheet
from relay.worker.calls import Call
from relay.worker.context import WorkerContext
from relay.worker.pace import Window
from relay.worker.route_work import RouteWork
from relay.worker.tasks import TaskRunners


class Bench:
    """A route's real runners, with runs handed to them by the test in place of the database."""

    def __init__(
        self, function, kind=TaskRunners, *extra, batch=None, keeps_order=False, sends=False, **options
    ):
        options, self.retired, self._seq = RouteOptions(**options), [], 0
        slots = options.concurrency
        self.marks = Slots(*(memoryview(bytearray(8 * slots)).cast(code) for code in "dq"))
        worker = SimpleNamespace(
            lease=math.inf, reserve=lambda *_: self.marks, retire=lambda why, stuck: self.retired.append(why)
        )
        self.counters = memoryview(bytearray(8000)).cast("d")
        context = WorkerContext(worker, Stopping(), lambda: None, Sheet(self.counters))
        self.work = RouteWork("r", options, slots, Window(slots, slots, 0), context.stopping)
        self.claimed = self.work.claimed
        self.runners = kind(self.work, Call(function, batch, keeps_order, sends=sends), context, *extra)
        self.runners.serve(1)

    def give(self, *payloads, key=None, priority=0, expired=(), **fields):
        seqs = range(self._seq + 1, self._seq + 1 + len(payloads))
        messages = [
            Message("t", b"%d" % payload, key, seq=seq, enqueued=time.time())
            for payload, seq in zip(payloads, seqs, strict=True)
        ]
        for message in messages:
            message.priority, message.expires = priority, 0.0 if message.payload in expired else math.inf
        self._seq = seqs[-1]
        run = ClaimedRun(-seqs[0] if key else seqs[-1], 1, messages[::-1], **fields)
        self.work.receive([run], time.monotonic())
        self.runners.staff()
        return messages

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.005)

    async def outcomes(self):
        """Waits for every message to end."""
        await self.until(lambda: not self.claimed.flying and not self.claimed.ready)
        self.settlement = Settlement(2)
        with self.work.lock:
            self.claimed.report(self.settlement, progress=True)
        return self.settlement.outcomes


@pytest.fixture
def bench():
    return Bench
