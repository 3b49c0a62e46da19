"""Finds the smallest history of deliveries that the relay may produce and that handlers get wrong."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from fnmatch import fnmatchcase
from inspect import isawaitable
from typing import Any
from uuid import UUID

from pool.extras import how_to_install
from relay.app import App
from relay.errors import RelayError
from relay.jobs.job import Job
from relay.jobs.link import Link
from relay.message import Message
from relay.producer.batch import Item, as_outgoing
from relay.producer.columns import given_id
from relay.routing.handlers import Handler
from relay.testing.calling import blocking, has_transaction, new_caller

try:
    import hypothesis
except ImportError:
    raise RelayError(f"check_replay needs Hypothesis. {how_to_install('testing')}") from None

from relay.testing.histories import Arrival, Delivery, histories, in_order, together
from relay.testing.playing import Ending, JobRecords, Playing

MOST_DELIVERIES = 100


def check_replay(
    app: App,
    messages: Iterable[Message | Item],
    *,
    reset: Callable[[], object],
    state: Callable[[], object],
    then: Message | Item | None = None,
    may_cancel: Iterable[str] = (),
    max_examples: int = 200,
) -> None:
    """Fails unless the app's handlers end in the same `state()`, however the messages are delivered.

    `reset()` runs before each history. Either function may be async. With `then` the messages are a
    group. Those whose topic matches a pattern in `may_cancel`, or that have an expiry, may never start.
    """
    __tracebackhide__ = True
    app.check()
    items = [*messages, *([] if then is None else [then])]
    patterns = [may_cancel] if isinstance(may_cancel, str) else list(may_cancel)
    trial = _Trial(app, items, then is not None, patterns, reset, state)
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


class _Trial:
    def __init__(
        self,
        app: App,
        items: list[Message | Item],
        has_then: bool,
        may_cancel: list[str],
        reset: Callable[[], object],
        state: Callable[[], object],
    ) -> None:
        self.app, self._reset, self._state = app, reset, state
        self.messages = [_as_message(given, nth) for nth, given in enumerate(items, 1)]
        self.routes = {route.name: route for route in app.routes}
        self.deliveries = [
            Delivery(
                nth,
                name,
                lane=(name, message.key if route.options.ordered and message.key is not None else nth),
                may_overlap=route.target.is_async,
                may_be_lost=_expires(items[nth]) or _matches(message, may_cancel),
                may_hand_over=Job in app.setup.asked_by(route) and not has_transaction(route),
                is_then=has_then and nth == len(items) - 1,
            )
            for nth, message in enumerate(self.messages)
            for name, route in self.routes.items()
            if isinstance(route.target, Handler) and _matches(message, route.options.topics)
        ]
        self.findings: list[tuple[int, int, str]] = []
        self._baselines: dict[tuple[Arrival, ...], Ending] = {}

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
        kept = [delivery for delivery in self.deliveries if delivery in arriving]
        if self._baseline(in_order(kept)).error:  # these messages make no sense without one that was left out
            return False
        expected = self._baseline(
            in_order(kept, {arrival.delivery for arrival in history if arrival.is_lost})
        )
        if expected.error:
            lines = ["The relay may deliver this history, and a handler cannot go on:", *expected.story]
        elif (ending := self._play(history)) != expected:
            lines = ["The relay may deliver this history, and it ends differently:", *ending.story]
            lines += [f"It ends in:              {self._summary(ending)}"]
            lines += [f"Once each and in order:  {self._summary(expected)}"]
        else:
            return False
        self.findings.append((len(history), -len(together(history)), "\n".join(lines)))
        return True

    def _baseline(self, history: list[Arrival]) -> Ending:
        if (key := tuple(history)) not in self._baselines:
            self._baselines[key] = self._play(history)
        return self._baselines[key]

    def _summary(self, ending: Ending) -> str:
        dead = sorted(f"message {each.message + 1} on {each.route}" for each in ending.dead)
        return repr(ending.state) + (f", with dead letters: {', '.join(dead)}" if dead else "")

    def _play(self, history: Sequence[Arrival]) -> Ending:
        async def play() -> Ending:
            await _resolved(self._reset())
            with self.app.override(Link, records := JobRecords()):
                # What repeats a message is a crash, so a repeat meets other singletons.
                async with new_caller(self.app) as first, new_caller(self.app) as successor:
                    playing = Playing(self.messages, self.routes, first, successor, records)
                    ending = await playing.play(list(history))
            ending.state = deepcopy(await _resolved(self._state()))
            return ending

        return blocking(play, "Call check_replay from a plain `def` test.")


async def _resolved(value: object) -> object:
    return await value if isawaitable(value) else value


def _matches(message: Message, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(message.topic, pattern) for pattern in patterns)


def _expires(given: Message | Item) -> bool:
    return any(getattr(given, name, None) is not None for name in ("expires_in", "expires_at"))


def _as_message(given: Message | Item, nth: int) -> Message:
    if isinstance(given, Message):
        return given
    item = as_outgoing(given)
    row: Any = item.columns()
    is_binary = "payload_bytes" in row
    body = row["payload_bytes"] if is_binary else row["payload"].encode()
    id = UUID(int=nth, version=4) if item.id is None else given_id(item.id)
    fields = row["topic"], body, row.get("key"), row.get("headers"), is_binary, str(id), nth
    return Message(*fields, priority=item.priority or 0)
