"""Runners for a destination that reports each message of a batch as its own acknowledgement arrives.

Each message has a slot of its own, and frees it when it is reported. So a batch that waits for one
slow message takes up one slot, and new batches go on starting.
"""

from itertools import pairwise
from time import monotonic

from relay.message import Message
from relay.worker.calls import Call
from relay.worker.context import WorkerContext
from relay.worker.route_work import RouteWork, results_of
from relay.worker.runners import Runner
from relay.worker.tasks import TaskRunners


class _Batch:
    def __init__(self, runner: Runner, slots: dict[Message, int]) -> None:
        self.runner = runner
        self.began = monotonic()
        self.slots = slots
        """Of the messages that are not yet settled."""
        self.reported: dict[Message, BaseException | None] = {}
        self.before: dict[Message, Message] = {}
        self.after: dict[Message, Message] = {}
        """A message's neighbours of the same key, with which it is settled in order."""


class ReportingRunners(TaskRunners):
    def __init__(self, work: RouteWork, call: Call, context: WorkerContext) -> None:
        super().__init__(work, call, context)
        self._most, self._width = self._width, 1
        self._free_slots = list(range(work.slots))
        self._batches: dict[Runner, _Batch] = {}
        self._batch_of: dict[Message, _Batch] = {}
        self._restaffing = False

    def report(self, message: Message, result: BaseException | None) -> None:
        batch = self._batch_of.get(message)
        if batch is None or message in batch.reported:
            return
        batch.reported[message] = result
        if batch.before.get(message) in batch.slots:
            return
        turn: Message | None = message
        while turn in batch.reported:
            assert turn is not None
            self._settle(batch, turn, batch.reported[turn])
            turn = batch.after.get(turn)
        if not self._restaffing:  # once for all the reports that arrive together
            self._restaffing = True
            self._loop.call_soon(self._restaff, context=self._variables)

    def _restaff(self) -> None:
        self._restaffing = False
        self.staff()
        self._context.nudge()

    def _settle(self, batch: _Batch, message: Message, result: BaseException | None) -> None:
        del self._batch_of[message]
        slot = batch.slots.pop(message)
        if batch.slots:  # else the runner keeps this slot, whose deadline bounds the rest of its call
            self._marks.deadlines[slot] = 0.0
            self._free_slots.append(slot)
            if slot == batch.runner.slot:
                batch.runner.slot = next(reversed(batch.slots.values()))
        if result is None:
            self._meter.enqueued.append(message._enqueued)
            self.work.claimed.acknowledge(message)
        else:
            self.work.fail(message, result, monotonic() - batch.began)

    def _take_batch(self, runner: Runner, deadline: float) -> list[Message]:
        claimed, free = self.work.claimed, self._free_slots
        most = min(self._most, len(free) + 1)
        runner.batch = messages = claimed.take_batch(
            most, several_of_a_key=self._call.keeps_order, now=monotonic()
        )
        if not messages:
            return messages
        slots = [*(free.pop() for _ in messages[1:]), runner.slot]
        batch = self._batches[runner] = _Batch(runner, dict(zip(messages, slots, strict=True)))
        self._batch_of.update(dict.fromkeys(messages, batch))
        deadlines, tags = self._marks.deadlines, self._marks.tags
        for message, slot in batch.slots.items():
            tags[slot] = message.seq
            deadlines[slot] = deadline
        if self._call.keeps_order:  # a key's messages stand together in a batch
            for one, following in pairwise(messages):
                if (run := claimed.flying[one]).lane < 0 and run is claimed.flying[following]:
                    batch.after[one], batch.before[following] = following, one
        return messages

    def _finish_batch(self, runner: Runner, returned: object, seconds: float) -> None:
        if batch := self._batches.get(runner):
            self._meter.durations.append(seconds)
            for message, result in zip(runner.batch, results_of(runner.batch, returned), strict=True):
                if message in batch.slots:
                    self._settle(batch, message, batch.reported.get(message, result))
        self._unmark(runner)

    def _unmark(self, runner: Runner) -> None:
        self._marks.deadlines[runner.slot] = 0.0
        if batch := self._batches.pop(runner, None):
            for message, slot in batch.slots.items():
                del self._batch_of[message]
                self._marks.deadlines[slot] = 0.0
                if slot != runner.slot:
                    self._free_slots.append(slot)
