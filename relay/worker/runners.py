"""Runners start a route's messages and hold them to their deadlines. `tasks` and `threads` are the kinds."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pool import Slots, Stopping, Worker
from relay.message import Message
from relay.worker.calls import Call
from relay.worker.route_work import RouteWork

WATCH_EVERY = 0.05
GRACE = 2.0
"""How long past its timeout an attempt may take to end, before its worker counts as stuck."""
LONGEST_GAP = 0.25
"""Of a longer gap between two looks the rest is not counted, since the attempt could not run either."""


@dataclass
class WorkerContext:
    """What the runners of all routes share with their dispatcher."""

    worker: Worker
    stopping: Stopping
    nudge: Callable[[], object]
    """Tells the dispatcher that there is something to settle, or room to claim."""
    own_lease: float = 0.0
    out_of_time: bool = False
    """The drain has expired. The clock cannot tell, since the timer that ends it may fire early."""

    def lease(self) -> float:
        """Until then no other host can have freed this worker's runs. After it, nothing may start."""
        return max(self.own_lease, self.worker.lease)


class Runner:
    """Delivers one message or batch after another. It owns the slots from `slot` on, one for each."""

    __slots__ = ("message", "missed", "overdue", "route", "slot", "task", "timed_out")

    def __init__(self, route: str, slot: int) -> None:
        self.route = route
        self.slot = slot
        self.message: Message | None = None
        self.task: asyncio.Task[None] | None = None
        self.timed_out = False
        self.missed = self.overdue = 0.0
        """The last deadline that it missed, and for how long it has been watched since."""

    def log_fields(self) -> Mapping[str, object]:
        return {"route": self.route} | ({"message_id": self.message.id_text} if self.message else {})


class Runners:
    _marks: Slots
    """In memory that the parent reads when this worker stalls or dies."""

    def __init__(self, feed: RouteWork, call: Call, shift: WorkerContext) -> None:
        self.feed = feed
        self.active: set[Runner] = set()
        self._call = call
        self._shift = shift
        self._width = min(call.batch or 1, feed.slots)
        self._free_slots = list(range(0, feed.slots - self._width + 1, self._width))
        self._loop = asyncio.get_running_loop()
        self._watch: asyncio.TimerHandle | None = None
        self._busy_seconds = self._busy_since = self._looked_at = 0.0
        self._counted = 0
        self._retired = False

    def serve(self, route_id: int) -> None:
        if route_id != self.feed.ledger.route:
            self.feed.ledger.route = route_id
            self._marks = self._shift.worker.reserve(self.feed.slots, route_id)
        self.staff()

    def staff(self) -> None:
        """Starts runners for the messages that are ready."""
        raise NotImplementedError

    def interrupt(self, runner: Runner) -> None:
        """Ends an attempt early, where that can be done."""

    def measure(self) -> None:
        busy = self._busy_seconds + (time.monotonic() - self._busy_since if self.active else 0.0)
        finished = self.feed.ledger.acknowledged + self.feed.ledger.failed
        self.feed.pace.observe(finished, busy)
        self._shift.worker.count(finished - self._counted)
        self._counted = finished

    def stuck(self) -> list[Runner]:
        return [r for r in self.active if r.overdue >= GRACE and r.missed == self._marks.deadlines[r.slot]]

    def _may_start(self) -> bool:
        return bool(self.feed.ledger.ready and self._free_slots) and time.monotonic() < self._shift.lease()

    def _enlist(self) -> Runner:
        if not self.active:
            self._busy_since = time.monotonic()
        if self._watch is None:
            self._watch = self._loop.call_later(WATCH_EVERY, self._check_deadlines)
        runner = Runner(self.feed.name, self._free_slots.pop())
        self.active.add(runner)
        return runner

    def _dismiss(self, runner: Runner) -> None:
        self.active.remove(runner)
        runner.message = runner.task = None  # or a cycle keeps its last payload until the collector comes by
        self._free_slots.append(runner.slot)
        if not self.active:
            self._busy_seconds += time.monotonic() - self._busy_since
        self._shift.nudge()

    def _take_batch(self, runner: Runner, deadline: float) -> list[Message]:
        batch = self.feed.ledger.take_batch(self._width, several_of_a_key=self._call.keeps_order)
        deadlines, tags = self._marks.deadlines, self._marks.tags
        for slot, message in enumerate(batch, runner.slot):
            tags[slot] = message.seq
            deadlines[slot] = deadline
        return batch

    def _finish_batch(self, runner: Runner, batch: list[Message], results: object) -> None:
        self._marks.deadlines[runner.slot : runner.slot + len(batch)] = _zeros(len(batch))
        self.feed.finish_batch(batch, results)

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        watched, self._looked_at = min(now - self._looked_at, LONGEST_GAP), now
        for runner in self.active:
            if 0.0 < (deadline := self._marks.deadlines[runner.slot]) < now:
                runner.overdue = runner.overdue + watched if deadline == runner.missed else 0.0
                runner.missed = deadline
                if not runner.timed_out:
                    self.interrupt(runner)
        if not self._retired and (stuck := self.stuck()):
            self._retired = True
            message = stuck[0].message
            what = f"message {message.id_text}" if message else "a batch"
            timeout = f"routes.{self.feed.name}.timeout = {self.feed.options.timeout:g}"
            self._shift.worker.retire(f"{what} is still running past {timeout}", stuck=True)
        self._watch = self._loop.call_later(WATCH_EVERY, self._check_deadlines) if self.active else None


def _zeros(count: int) -> "memoryview[float]":
    return memoryview(bytes(8 * count)).cast("d")
