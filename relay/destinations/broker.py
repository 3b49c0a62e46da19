"""What every broker's destination does about connections that are lost, silent or refused."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from functools import cache, partial
from hashlib import sha256
from typing import Any

from pool import current
from relay.destination import Destination
from relay.destinations.addresses import canonical
from relay.destinations.link import Answers, BrokerError, Link, Lost, Result, Suspect
from relay.destinations.network import connect_timeout
from relay.errors import Unreachable
from relay.message import Message
from relay.options import RouteOptions

log = logging.getLogger(__name__)

CLOSE_SECONDS = 0.5
# Ending a little before the route's timeout saves the acknowledgements that a cancelled call would lose.
SHARE_OF_TIMEOUT = 0.9
SLOW_BATCH_SECONDS = 0.05
"""From then on, each message of a batch is settled as its answer arrives."""


class Broker(Destination):
    """A subclass implements `configure` and `connect`. All batches share the link that the latter returns."""

    concurrency = 1000
    batch_size = 125
    reports_early = True

    def __init__(self, name: str, route: RouteOptions, options: Any) -> None:
        super().__init__(name, route, options)
        # Connecting, waiting in vain and connecting again all fit in one attempt.
        self.patience = connect_timeout(route.timeout / 2)
        self._shared, self._alone, self._probe = (_Line(self.connect) for _ in range(3))
        self._one_at_a_time = asyncio.Lock()
        self._culprits: deque[str] = deque(maxlen=100)
        self._as_given = self._in_use = route.to, options
        self.configure(canonical(route.to), options)

    def configure(self, address: str, options: Any) -> None:
        """Checks the settings, raising ValueError. Called again when a secret's file has changed."""
        raise NotImplementedError

    async def connect(self) -> Link:
        """Returns once the broker has answered, or raises `Unreachable` within `patience` seconds."""
        raise NotImplementedError

    async def send_batch(self, messages: Sequence[Message]) -> Sequence[Result]:
        self._follow_settings()
        deadline = asyncio.get_running_loop().time() + self.route.timeout * SHARE_OF_TIMEOUT
        together = [m for m in messages if m.attempt == 1 or m.id_text not in self._culprits]
        first = await self._publish(self._shared, together, deadline)
        if len(together) == len(messages) and not any(first):
            return first
        results = dict(zip(together, first, strict=True))
        # Connecting again tells a broker that is down, which costs no attempt, from a stale connection.
        lost = [message for message, result in results.items() if isinstance(result, Lost)]
        results.update(zip(lost, await self._publish(self._shared, lost, deadline), strict=True))
        down: Result = None
        # Two connections lost in a row may be one message's doing.
        for message in messages:
            if message not in results or isinstance(results[message], Suspect | Lost):
                result = results[message] = down or await self._publish_alone(message, deadline)
                down = result if isinstance(result, Unreachable) else None
        return [results[message] for message in messages]

    async def close(self) -> None:
        await asyncio.gather(self._shared.close(), self._alone.close(), self._probe.close())

    def _follow_settings(self) -> None:
        address, options = self._as_given
        if (now := (current(address), current(options))) == self._in_use:
            return
        try:
            self.configure(canonical(now[0]), now[1])
        except ValueError as error:
            raise Unreachable(f"its settings have changed, and {error}") from None
        self._in_use, self.options = now, now[1]
        for line in self._shared, self._alone, self._probe:
            line.renew()

    def _report_if_final(self, messages: Sequence[Message], index: int, result: Result) -> None:
        if not isinstance(result, Lost | Suspect):
            self.report(messages[index], result)

    async def _publish_alone(self, message: Message, deadline: float) -> Result:
        async with self._one_at_a_time:
            [result] = await self._publish(self._alone, [message], deadline)
        if isinstance(result, Suspect | Lost):
            self._culprits.append(message.id_text)  # so that its retries disturb no others
        return result.verdict if isinstance(result, Suspect) else result

    async def _publish(self, line: "_Line", messages: Sequence[Message], deadline: float) -> list[Result]:
        if not messages or asyncio.get_running_loop().time() >= deadline:
            return [self._too_late() for _ in messages]
        try:
            async with asyncio.timeout_at(deadline):
                link = await line.link()
        except Unreachable as error:
            return [error] * len(messages)
        except TimeoutError:
            return [Unreachable("cannot connect to the broker again in time")] * len(messages)

        answers = Answers(len(messages))
        link.waiting.add(answers)
        publishing = asyncio.create_task(_start(link, messages, answers))
        watcher = partial(self._report_if_final, messages)
        slow = asyncio.get_running_loop().call_later(SLOW_BATCH_SECONDS, answers.watch, watcher)
        try:
            async with asyncio.timeout_at(deadline):
                while not (await asyncio.wait([answers.complete], timeout=self.patience))[0]:
                    # Only a new connection can tell a slow broker from one that is hung or gone.
                    self._probe.drop(await self._probe.link())
        except (Unreachable, TimeoutError) as error:
            answers.give_rest(error if isinstance(error, Unreachable) else self._too_late())
            line.drop(link)
        except asyncio.CancelledError:
            line.drop(link)
            raise
        finally:
            slow.cancel()
            link.waiting.discard(answers)
            if not link.open:
                publishing.cancel()
        return answers.results

    def _too_late(self) -> BrokerError:
        return BrokerError(f"the broker did not acknowledge within the timeout of {self.route.timeout:g} s")


def dedupe_id(route_name: str, message: Message) -> str:
    """One that a repeat keeps, and that a replay, another route and another outbox do not share."""
    return f"{message.id_text}.{message.seq}.{_short_hash(route_name)}"


@cache
def _short_hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]


async def _start(link: Link, messages: Sequence[Message], answers: Answers) -> None:
    try:
        if not link.open:
            raise link.ended_by or Lost("the connection to the broker was lost")
        await link.publish(messages, answers)
    except Exception as error:
        answers.give_rest(error)


class _Line:
    """Holds at most one link. Callers that need one at the same time share the attempt to connect."""

    def __init__(self, connect: Callable[[], Coroutine[Any, Any, Link]]) -> None:
        self._connect = connect
        self._link: Link | None = None
        self._connecting: asyncio.Task[Link] | None = None
        self._closing: set[asyncio.Task[None]] = set()

    async def link(self) -> Link:
        if self._link:
            if self._link.open:
                return self._link
            self.drop(self._link)
        if self._connecting is None:
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(self._connected)
        return await asyncio.shield(self._connecting)

    def drop(self, link: Link) -> None:
        if link is self._link:
            self._link = None
            link.lose(Lost("the connection was closed, since the broker had stopped answering"))
            closing = asyncio.create_task(self._close(link))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    def renew(self) -> None:
        """What was unanswered is sent again on the next link."""
        if self._link:
            self.drop(self._link)

    async def close(self) -> None:
        if connecting := self._connecting:
            connecting.cancel()
            await asyncio.wait([connecting], timeout=CLOSE_SECONDS)
        self.renew()
        await asyncio.gather(*self._closing)

    def _connected(self, task: asyncio.Task[Link]) -> None:
        self._connecting = None
        if not task.cancelled() and not task.exception():
            self._link = task.result()

    async def _close(self, link: Link) -> None:
        try:
            await asyncio.wait_for(link.close(), CLOSE_SECONDS)
        except Exception as error:
            log.debug("A connection did not close cleanly: %r", error, extra={"event": "broker.close_failed"})
