"""Finds the smallest history of deliveries that the relay may produce and that handlers get wrong."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from inspect import isawaitable
from typing import Any
from uuid import UUID

from pool.extras import how_to_install
from relay.app import App
from relay.errors import Reject, RelayError
from relay.failures import describe as describe_error
from relay.message import Message
from relay.producer.batch import Item, Outgoing
from relay.producer.columns import columns, given_id
from relay.routing.handlers import Handler
from relay.testing.calling import Caller, blocking, new_caller
from relay.testing.outbox import describe

try:
    import hypothesis
except ImportError:
    raise RelayError(f"check_replay needs Hypothesis. {how_to_install('testing')}") from None

from relay.testing.histories import Arrival, Delivery, histories, in_order, together

MOST_DELIVERIES = 100
PATIENCE = 3
"""Rounds of retries with no success, after which the failing messages count as dead letters."""


def check_replay(
    app: App,
    messages: Iterable[Message | Item],
    *,
    reset: Callable[[], object],
    state: Callable[[], object],
    max_examples: int = 200,
) -> None:
    """Fails unless the app's handlers end in the same `state()`, however the messages are delivered.

    `reset()` runs before each history. Either function may be async.
    """
    __tracebackhide__ = True
    app.check()
    trial = _Trial(app, [_as_message(given, nth) for nth, given in enumerate(messages, 1)], reset, state)
    trial.check_baseline()
    settings = hypothesis.settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    # A race that shows only now and then is a finding too, and `trial` remembers the smallest.
    with suppress(hypothesis.errors.NoSuchExample, hypothesis.errors.Flaky):
        hypothesis.find(histories(trial.deliveries), trial.goes_wrong, settings=settings)
    if trial.findings:
        raise AssertionError(min(trial.findings)[-1])


@dataclass
class _Ending:
    state: object = None
    dead: set[Delivery] = field(default_factory=set)
    story: list[str] = field(default_factory=list, compare=False)
    error: BaseException | None = field(default=None, compare=False)


class _Trial:
    def __init__(
        self, app: App, messages: list[Message], reset: Callable[[], object], state: Callable[[], object]
    ) -> None:
        self.app, self.messages, self._reset, self._state = app, messages, reset, state
        self.routes = {route.name: route for route in app.routes}
        self.deliveries = [
            Delivery(nth, name, (name, message.key if in_key_order else nth), route.target.is_async)
            for nth, message in enumerate(messages)
            for name, route in self.routes.items()
            if isinstance(route.target, Handler)
            and any(fnmatchcase(message.topic, pattern) for pattern in route.options.topics)
            for in_key_order in [route.options.ordered and message.key is not None]
        ]
        self.findings: list[tuple[int, int, str]] = []
        self._baselines: dict[tuple[Delivery, ...], _Ending] = {}

    def check_baseline(self) -> None:
        """Each of these would make the search prove nothing."""
        if not self.deliveries:
            raise RelayError("No handler of the app takes any of these messages. Check their topics.")
        if len(self.deliveries) > MOST_DELIVERIES:
            raise RelayError(
                f"That is over {MOST_DELIVERIES} deliveries, too many to search. Give a few messages."
            )
        untouched, first, second = (self._play(in_order(some)) for some in ([], *[self.deliveries] * 2))
        if first.error:
            raise RelayError(
                "A handler fails even when each message arrives once, in order."
            ) from first.error
        if first != second:
            raise RelayError(
                f"The same history ended in {first.state!r} and then in {second.state!r}. "
                "Have reset() undo every effect, and leave times and random values out of state()."
            )
        if first.state == untouched.state:
            raise RelayError(f"state() is {first.state!r} with or without the messages. Show their effects.")

    def goes_wrong(self, history: list[Arrival]) -> bool:
        arriving = {arrival.delivery for arrival in history}
        kept = tuple(delivery for delivery in self.deliveries if delivery in arriving)
        if kept not in self._baselines:
            self._baselines[kept] = self._play(in_order(kept))
        expected = self._baselines[kept]
        if expected.error:  # these messages make no sense without one that was left out
            return False
        if (ending := self._play(history)) == expected:
            return False
        lines = ["The relay may deliver this history, and it ends differently:", *ending.story]
        lines += [f"It ends in:              {self._summary(ending)}"]
        lines += [f"Once each and in order:  {self._summary(expected)}"]
        self.findings.append((len(history), -len(together(history)), "\n".join(lines)))
        return True

    def _summary(self, ending: _Ending) -> str:
        dead = sorted(f"message {each.message + 1} on {each.route}" for each in ending.dead)
        return repr(ending.state) + (f", with dead letters: {', '.join(dead)}" if dead else "")

    def _play(self, history: Sequence[Arrival]) -> _Ending:
        async def play() -> _Ending:
            await _resolved(self._reset())
            # What repeats a message is a crash, so a repeat meets other singletons.
            async with new_caller(self.app) as first, new_caller(self.app) as successor:
                ending = await _Playing(self, first, successor).play(list(history))
            ending.state = deepcopy(await _resolved(self._state()))
            return ending

        return blocking(play, "Call check_replay from a plain `def` test.")


class _Playing:
    """One history. An attempt that fails is retried after the rest, and holds its key meanwhile."""

    def __init__(self, trial: _Trial, first: Caller, successor: Caller) -> None:
        self._trial = trial
        self._callers = {False: first, True: successor}
        self._ending = _Ending()
        self._failures: Counter[Delivery] = Counter()
        self._errors: dict[Delivery, BaseException] = {}

    async def play(self, waiting: list[Arrival]) -> _Ending:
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
        if self._trial.routes[delivery.route].options.on_dead == "hold":
            owed |= dead
        ahead = (each for each in owed if each.lane == delivery.lane)
        return delivery in dead or any(each.message <= delivery.message for each in ahead)

    async def _attempt(self, arrival: Arrival, overlaps: bool) -> bool:
        delivery = arrival.delivery
        message = deepcopy(self._trial.messages[delivery.message])
        message.attempt = 1 + self._failures[delivery]
        if getattr(self._trial.routes[delivery.route].target, "once", None):
            if arrival.is_repeat:  # it would find its receipt
                return True
            message.seq = 0  # it is not from the log, so it takes none
        story, line = self._ending.story, len(self._ending.story)
        notes = [", again" * arrival.is_repeat, ", while the one above is running" * overlaps]
        story.append(f"  {delivery.route} gets message {delivery.message + 1}{''.join(notes)}: ")
        story[line] += describe(deepcopy(message))
        results: Any = await self._callers[arrival.is_repeat].call(
            self._trial.routes[delivery.route], [message]
        )
        if (error := results[0]) is None:
            self._errors.pop(delivery, None)
            return True
        story[line] += f"\n    and raises {describe_error(error)}"
        self._failures[delivery] += 1
        self._errors[delivery] = error
        if isinstance(error, Reject):
            self._ending.dead.add(delivery)
        return isinstance(error, Reject)


async def _resolved(value: object) -> object:
    return await value if isawaitable(value) else value


def _as_message(given: Message | Item, nth: int) -> Message:
    if isinstance(given, Message):
        return given
    item = given if isinstance(given, Outgoing) else Outgoing(*given)
    row: Any = columns(item.topic, item.payload, item.key, item.headers, None, None, None)
    is_binary = "payload_bytes" in row
    body = row["payload_bytes"] if is_binary else row["payload"].encode()
    id = UUID(int=nth, version=4) if item.id is None else given_id(item.id)
    return Message(row["topic"], body, row.get("key"), row.get("headers"), is_binary, str(id), nth)
