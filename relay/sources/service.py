"""The background service that reads a host's brokers."""

import asyncio

from pool import BackgroundService, HostOptions, Stopping
from relay.options import RelayOptions
from relay.sources.reader import Reader
from relay.sources.settings import SourceList
from relay.store.database import Database

LAST_TURN = 5.0
"""How long a drain waits for what is being fetched. What is cut short goes back to its sender."""


class Sources(BackgroundService):
    """Each source has a connection of its own, so that none waits for another."""

    def __init__(self, sources: SourceList, options: RelayOptions, host: HostOptions) -> None:
        timeout = 3 * options.database_timeout  # one message may be far larger than the outbox allows
        self._readers = [
            Reader(source, Database(options.url, options.schema, timeout), host.heartbeat_timeout)
            for source in sources.brokers
        ]

    async def run(self, stopping: Stopping) -> None:
        async with asyncio.TaskGroup() as group:
            reading = [group.create_task(reader.run(stopping)) for reader in self._readers]
            await stopping.wait()
            await asyncio.wait(reading, timeout=min(LAST_TURN, stopping.remaining() / 2))
            for task in reading:
                task.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*(reader.close() for reader in self._readers))
