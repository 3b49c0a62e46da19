"""Records what tracked handlers return, and stops those that were cancelled."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from inspect import isawaitable
from itertools import groupby
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple

from pool import Scopes, is_async
from relay.errors import Cancelled, InvalidMessage, Unreachable
from relay.jobs.job import as_record
from relay.jobs.link import Link
from relay.message import Message
from relay.routing.handlers import Deliver
from relay.store.database import Database
from relay.worker.settling import BeforeSettle

log = logging.getLogger("relay")

WATCH_EVERY = 0.25
GRACE = 2.0
"""How long a cancelled job has to reach `save` and end by itself."""
BYTES_A_WRITE = 4_000_000


class Result(NamedTuple):
    route: str
    seq: int
    text: bytes
    """JSON, or after a ! the reason why the value was not kept, or empty for None."""


class Tracker:
    """One for each worker. Results are written just before the settle that acknowledges their messages."""

    def __init__(self, link: Link) -> None:
        self.running: dict[Message, tuple[asyncio.Task[Any] | None, float]] = {}
        """The attempts that can be stopped, each with its task and its grace."""
        self.stopped: set[Message] = set()
        self._link = link
        self._results: deque[Result] = deque()

    def succeeded(self, route: str, message: Message, value: object) -> None:
        """From any thread."""
        try:
            text = b"" if value is None else as_record(value)
        except InvalidMessage as error:  # the work is done, so this must not repeat it
            reason = f"The result was not kept. {error}"
            log.warning(reason, extra={"event": "job.result_dropped"})
            text = b"!" + ascii(reason)[1:-1][:2000].encode()
        self._results.append(Result(route, message.seq, text))

    async def write(self, database: Database) -> None:
        left = len(self._results)
        while left:
            some: list[Result] = []
            size = 0
            while len(some) < left and size < BYTES_A_WRITE:
                some.append(result := self._results.popleft())
                size += len(result.text)
            try:
                for route, group in groupby(sorted(some, key=itemgetter(0)), itemgetter(0)):
                    texts = {seq: text for _, seq, text in group}
                    await database.all("jobs_succeed", route, list(texts), b"\x01".join(texts.values()))
            except BaseException:
                self._results.extendleft(reversed(some))
                raise
            left -= len(some)

    async def watch(self) -> None:
        earlier: set[Message] = set()
        noticed: dict[Message, float] = {}
        while True:
            await asyncio.sleep(WATCH_EVERY)
            slow, earlier = earlier & self.running.keys(), set(self.running)
            if not slow:
                noticed = {}
                continue
            with suppress(Unreachable):  # the claim loop reports an outage
                asked = self._link.submit("jobs_cancelled", [message.seq for message in slow])
                cancelled = {seq for (seq,) in await asyncio.wrap_future(asked)}
                now = monotonic()
                noticed = {m: noticed.get(m, now) for m in slow & self.running.keys() if m.seq in cancelled}
                for message, since in noticed.items():
                    task, grace = self.running[message]
                    if task and now - since >= grace and message not in self.stopped:
                        self.stopped.add(message)
                        task.cancel()


async def open_tracker(link: Link, before_settle: BeforeSettle) -> AsyncIterator[Tracker]:
    tracker = Tracker(link)
    before_settle.add(tracker.write)
    watching = asyncio.create_task(tracker.watch())
    yield tracker
    watching.cancel()


def tracked(route: str, has_job: bool, call: Deliver, scopes: Scopes) -> Deliver:
    grace = GRACE if has_job else 0.0

    def call_it(message: Message, tracker: Tracker) -> object:
        value = call(message)
        if isawaitable(value):  # an async function behind a plain decorator has not run yet
            return finish(message, tracker, value)
        tracker.succeeded(route, message, value)
        return value

    async def finish(message: Message, tracker: Tracker, work: Awaitable[object]) -> object:
        tracker.succeeded(route, message, value := await work)
        return value

    async def await_it(message: Message, tracker: Tracker) -> object:
        task = asyncio.current_task()
        tracker.running[message] = task, grace
        try:
            value = await call(message)
        except asyncio.CancelledError:
            if message in tracker.stopped:
                raise Cancelled("The job was cancelled.") from None
            raise
        finally:
            del tracker.running[message]
            if task and message in tracker.stopped:
                tracker.stopped.remove(message)
                task.uncancel()
        tracker.succeeded(route, message, value)
        return value

    return scopes.bind(await_it if is_async(call) else call_it, Message)
