"""One connection to a broker, and the broker's answers to what was published on it."""

import asyncio
from collections.abc import Callable, Sequence

from relay.errors import Snooze
from relay.message import Message

Result = BaseException | None
_UNANSWERED = Exception()


class BrokerError(Exception):
    """The broker did not take a message. It uses an attempt."""


class Lost(BrokerError):
    """The connection ended before the broker answered."""


class Postponed(Snooze):
    """A part of the broker, such as a partition, cannot take messages for now. It uses no attempt."""

    is_fault = True


class Suspect(BrokerError):
    """The broker refused several messages for the fault of one. `verdict` holds for a message sent alone."""

    def __init__(self, verdict: Exception) -> None:
        super().__init__(str(verdict))
        self.verdict = verdict


class Answers:
    """The results of one batch, which come in any order. The first for each message stands."""

    def __init__(self, count: int) -> None:
        self.results: list[Result] = [_UNANSWERED] * count
        self.complete: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._missing = count
        self._watcher: Callable[[int, Result], None] | None = None

    def give(self, index: int, result: Result) -> None:
        if self.results[index] is _UNANSWERED:
            self.results[index] = result
            self._missing -= 1
            if self._watcher:
                self._watcher(index, result)
            if not self._missing:
                self.complete.set_result(None)

    def watch(self, watcher: Callable[[int, Result], None]) -> None:
        """It is told of each result: those that are in, and the rest as they come."""
        self._watcher = watcher
        for index, result in enumerate(self.results):
            if result is not _UNANSWERED:
                watcher(index, result)

    def give_rest(self, error: BaseException) -> None:
        if self._missing:
            for index in range(len(self.results)):
                self.give(index, error)


class Link:
    """What each broker implements. A link never reconnects: it calls `lose`, and is replaced."""

    def __init__(self) -> None:
        self.open = True
        self.ended_by: Exception | None = None
        self.waiting: set[Answers] = set()

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        """Starts the messages on their way, and sees that each gets an answer, now or later."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    def lose(self, error: Exception) -> None:
        self.open, self.ended_by = False, self.ended_by or error
        self.fail_waiting(error)

    def fail_waiting(self, error: Exception) -> None:
        for answers in self.waiting:
            answers.give_rest(error)
