"""A worker's own connection for endpoints, which its tasks take turns on."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from pool import redact
from relay.errors import Unreachable
from relay.options import RelayOptions
from relay.store.connection import Refused, Unavailable
from relay.store.database import Database, Row

log = logging.getLogger("relay")

T = TypeVar("T")
COMPLAIN_EVERY = 10.0


class Link:
    def __init__(self, options: RelayOptions, route: str) -> None:
        self._options = options
        self._subject = f"endpoints {route}"
        self._complain_at = 0.0
        self._database: Database | None = None
        self._turn = asyncio.Lock()
        self._lost: tuple[float, str] = 0.0, ""

    async def run(self, statement: str, *arguments: object, briefly: bool = False) -> list[Row]:
        """The database's failure is no endpoint's, so it is `Unreachable`, which uses no attempt."""
        queued_at = time.monotonic()
        async with self._turn:
            if self._lost[0] < queued_at:  # else each in the queue would wait out a deadline of its own
                options = self._options
                self._database = database = self._database or Database(
                    options.url, options.schema, options.database_timeout
                )
                try:
                    if not database.connected:
                        await database.connect()
                    return await (database.briefly if briefly else database.all)(statement, *arguments)
                except Refused as error:
                    if not error.is_passing:
                        await self._complain(database, str(error), error.fix)
                    raise Unreachable(f"the database refused: {error}") from None
                except Unavailable as error:
                    self._lost = time.monotonic(), str(error)
            raise Unreachable(f"the database failed: {self._lost[1]}")

    async def complain(self, cause: str, fix: str) -> None:
        """Shows a trouble of the host's own, and no customer's, in `relay status` for a while."""
        if time.monotonic() >= self._complain_at:
            async with self._turn:
                if self._database:
                    await self._complain(self._database, cause, fix)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._turn = asyncio.Lock()  # an embedded host may start again, on another loop

    async def _complain(self, database: Database, cause: str, fix: str) -> None:
        if time.monotonic() >= self._complain_at:
            self._complain_at = time.monotonic() + COMPLAIN_EVERY
            log.error("%s: %s. %s", self._subject, cause, fix, extra={"event": "endpoints.problem"})
            with suppress(Unavailable):
                await database.briefly("endpoints_report_problem", self._subject, redact(cause), fix)


class Batcher(Generic[T]):
    """Calls `work` once for all that was added since its last call began, with the latest for each name."""

    def __init__(self, work: Callable[[dict[str, T]], Awaitable[None]]) -> None:
        self._work = work
        self._items: dict[str, T] = {}
        self._waiting: list[asyncio.Future[None]] = []
        self._under_way: tuple[dict[str, T], list[asyncio.Future[None]]] = {}, []
        self._task: asyncio.Task[None] | None = None

    def add(self, name: str, item: T) -> asyncio.Future[None]:
        """The result is ready once a call that has the item is over."""
        self.add_without_waiting(name, item)
        self._waiting.append(done := asyncio.get_running_loop().create_future())
        return done

    def add_without_waiting(self, name: str, item: T) -> None:
        self._items[name] = item
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def join(self, name: str) -> None:
        """Waits for the call that is under way, if that has the name."""
        items, waiting = self._under_way
        if name in items:
            waiting.append(done := asyncio.get_running_loop().create_future())
            await done

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._items, self._waiting, self._under_way, self._task = {}, [], ({}, []), None

    async def _run(self) -> None:
        while self._items:
            items, waiting = self._under_way = self._items, self._waiting
            self._items, self._waiting = {}, []
            try:
                await self._work(items)
            except Exception as error:
                for done in waiting:
                    if not done.done():
                        done.set_exception(error)
            self._under_way = {}, []
            for done in waiting:
                if not done.done():
                    done.set_result(None)
