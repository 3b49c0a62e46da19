"""The background services of a host that has sources."""

import asyncio
import contextlib
import logging
import time

from pool import BackgroundService, HostOptions, StartError, Stopping
from relay.errors import RelayError
from relay.options import RelayOptions
from relay.routes import Routing
from relay.sources.reader import Reader
from relay.sources.table import Table
from relay.store.connection import Unavailable
from relay.store.database import Database
from relay.supervision.keeper import Duty, Keeper
from relay.supervision.until_empty import EVERY, UntilEmpty

log = logging.getLogger("relay")

LAST_TURN = 5.0
"""How long a drain waits for what is being fetched. What is cut short goes back to its sender."""


class Sources(BackgroundService):
    """Each source has a connection of its own, so that none waits for another."""

    def __init__(self, routing: Routing, options: RelayOptions, host: HostOptions) -> None:
        timeout = 3 * options.database_timeout  # one message may be far larger than the outbox allows
        self._readers = [
            Reader(source, Database(options.url, options.schema, timeout), host.heartbeat_timeout)
            for source in routing.sources
        ]

    async def start(self) -> None:
        try:
            for reader in self._readers:
                with contextlib.suppress(Unavailable):  # the reader tries again, and says so
                    await reader.database.connect()
                    await reader.source.check(reader.database)
        except RelayError as error:
            await self.stop()
            raise StartError(str(error)) from None

    async def run(self, stopping: Stopping) -> None:
        async with asyncio.TaskGroup() as group:
            reading = [group.create_task(reader.run(stopping)) for reader in self._readers]
            await stopping.wait()
            await asyncio.wait(reading, timeout=min(LAST_TURN, stopping.remaining() / 2))
            for task in reading:
                task.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*(reader.close() for reader in self._readers))


class KeeperWithSources(Keeper):
    def start(self) -> None:
        super().start()
        sources = self._routing.sources
        log.info(
            "Reading from %s, which brings the database connections to %d",
            ", ".join(source.name for source in sources),
            self._host.workers * self._routing.worker_connections + 1 + len(sources),
            extra={"event": "sources.started"},
        )
        tables = [source for source in sources if isinstance(source, Table)]
        self._duties = [
            _AfterTables(duty, self._database, tables) if isinstance(duty, UntilEmpty) else duty
            for duty in self._duties
        ]


class _AfterTables:
    """Rows move to the outbox in one transaction, so looking at the tables first misses none."""

    def __init__(self, until_empty: Duty, database: Database, tables: list[Table]) -> None:
        self.due = 0.0
        self._until_empty = until_empty
        self._database = database
        self._tables = tables

    async def reconnected(self) -> None:
        await self._until_empty.reconnected()

    async def step(self) -> None:
        self.due = time.monotonic() + EVERY
        for table in self._tables:
            if not await table.is_empty(self._database):
                return
        await self._until_empty.step()
        self.due = self._until_empty.due
