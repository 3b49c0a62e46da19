"""Plays one of `check_replay`'s histories to the handlers."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from relay.errors import Cancelled, Interrupted, Reject, Snooze
from relay.failures import describe as describe_error
from relay.message import Message
from relay.routing.routes import Route
from relay.testing.calling import Caller, has_transaction
from relay.testing.histories import Arrival, Delivery, together
from relay.testing.outbox import describe

PATIENCE = 3
"""Rounds of retries with no success, after which the failing messages count as dead letters."""


@dataclass
class Ending:
    state: object = None
    dead: set[Delivery] = field(default_factory=set)
    story: list[str] = field(default_factory=list, compare=False)
    error: BaseException | None = field(default=None, compare=False)


class JobRecords:
    """Stands in for the connection on which jobs save, so that no database is needed."""

    def __init__(self) -> None:
        self.saves_left: dict[tuple[str, int], int] = {}
        """For an attempt that is to be handed over."""
        self._checkpoints: dict[tuple[str, int], bytes] = {}

    def submit(self, statement: str, *arguments: Any) -> Future[list[Any]]:
        reply: Future[list[Any]] = Future()
        answers: Any = {"jobs_read": self._read, "jobs_save": self._save, "jobs_cancelled": lambda _: []}
        reply.set_result(answers[statement](*arguments))
        return reply

    def _read(self, route: str, seqs: list[int]) -> list[Any]:
        return [(seq, self._checkpoints.get((route, seq)), None) for seq in seqs]

    def _save(self, route: str, seq: int, _saver: int, _me: int, body: bytes | None, _: float) -> list[Any]:
        job = route, seq
        if body is not None:
            self._checkpoints[job] = body
        self.saves_left[job] = left = self.saves_left.get(job, 0) - 1
        return [("overtaken" if left == 0 else "saved",)]


class Playing:
    """An attempt that fails is retried after the rest, and holds its key and its group meanwhile."""

    def __init__(
        self,
        messages: Sequence[Message],
        routes: Mapping[str, Route],
        first: Caller,
        successor: Caller,
        records: JobRecords,
    ) -> None:
        self._messages, self._routes, self._records = messages, routes, records
        self._callers = {False: first, True: successor}
        self._ending = Ending()
        self._tries: Counter[Delivery] = Counter()
        self._failures: Counter[Delivery] = Counter()
        self._errors: dict[Delivery, BaseException] = {}
        self._parts: set[Delivery] = set()
        self._dropped: set[Delivery] = set()
        self._counts: dict[str, str] = {}

    async def play(self, waiting: list[Arrival]) -> Ending:
        self._parts = {each.delivery for each in waiting if not each.delivery.is_then}
        fruitless = 0
        while waiting:
            before, waiting = len(waiting), await self._round(waiting)
            fruitless = fruitless + 1 if len(waiting) == before else 0
            if fruitless == PATIENCE:
                exhausted = {each.delivery for each in waiting} & self._errors.keys() - self._ending.dead
                if not exhausted:
                    break  # the rest are held by dead letters
                self._ending.dead |= exhausted
                self._ending.error = self._errors[min(exhausted, key=lambda each: each.message)]
                fruitless = 0
        return self._ending

    async def _round(self, arrivals: list[Arrival]) -> list[Arrival]:
        left: list[Arrival] = []
        for group in together(arrivals):
            free = [arrival for arrival in group if not self._is_held(arrival, left)]
            left += [arrival for arrival in group if arrival not in free]
            ended = await asyncio.gather(*(self._attempt(each, nth > 0) for nth, each in enumerate(free)))
            left += [arrival for arrival, is_over in zip(free, ended, strict=True) if not is_over]
        return sorted(left, key=arrivals.index)

    def _is_held(self, arrival: Arrival, left: list[Arrival]) -> bool:
        delivery, dead = arrival.delivery, self._ending.dead
        owed = {each.delivery for each in left if not each.is_repeat} - dead
        if delivery.is_then and not all(each.is_then or self._is_behind_dead(each) for each in owed):
            return True
        if self._routes[delivery.route].options.on_dead == "hold":
            owed |= dead
        ahead = (each for each in owed if each.lane == delivery.lane)
        return not arrival.is_lost and (
            delivery in dead or any(each.message <= delivery.message for each in ahead)
        )

    def _is_behind_dead(self, delivery: Delivery) -> bool:
        ahead = (each for each in self._ending.dead if each.lane == delivery.lane)
        holds = self._routes[delivery.route].options.on_dead == "hold"
        return holds and any(each.message < delivery.message for each in ahead)

    async def _attempt(self, arrival: Arrival, overlaps: bool) -> bool:
        """Whether the arrival is over."""
        delivery, story = arrival.delivery, self._ending.story
        route, message = self._routes[delivery.route], self._message(delivery)
        if arrival.is_lost:
            story.append(
                f"  {route.name} never gets message {delivery.message + 1}, which expired or was cancelled"
            )
            self._dropped.add(delivery)
            return True
        if has_transaction(route):
            if arrival.is_repeat:  # it would find its receipt
                return True
            message.seq = 0  # it is not from the log, so it takes none
        if not (arrival.is_repeat or self._tries[delivery]):
            self._records.saves_left[route.name, message.seq] = arrival.stops_at_save
        self._tries[delivery] += 1
        line = len(story)
        notes = [", again" * arrival.is_repeat, ", while the one above is running" * overlaps]
        story.append(f"  {route.name} gets message {delivery.message + 1}{''.join(notes)}: ")
        story[line] += describe(deepcopy(message))
        results: Any = await self._callers[arrival.is_repeat].call(route, [message])
        if (error := results[0]) is None:
            self._errors.pop(delivery, None)
            return True
        if isinstance(error, Interrupted):
            story[line] += "\n    and stops at a save, for a deploy"
            return False
        story[line] += f"\n    and raises {describe_error(error)}"
        self._failures[delivery] += not isinstance(error, Snooze)
        self._errors[delivery] = error
        if isinstance(error, Reject):
            self._ending.dead.add(delivery)
        elif isinstance(error, Cancelled) and not arrival.is_repeat:
            self._dropped.add(delivery)
        return isinstance(error, Reject | Cancelled)

    def _message(self, delivery: Delivery) -> Message:
        message = deepcopy(self._messages[delivery.message])
        message.attempt = 1 + self._failures[delivery]
        message.seq = delivery.message + 1
        if delivery.is_then:
            if not self._counts:  # it is enqueued once, so a repeat has the same
                lost = self._dropped | self._ending.dead
                failed = {each.message for each in self._parts if each in lost or self._is_behind_dead(each)}
                succeeded = {each.message for each in self._parts} - failed
                self._counts = {"group-succeeded": str(len(succeeded)), "group-failed": str(len(failed))}
            message.headers.update(self._counts)
        return message
