"""Gives a host its sources, and the background service that reads them."""

import asyncio
import contextlib
from dataclasses import dataclass, replace

from pool import BackgroundService, HostOptions, StartError, Stopping
from relay.errors import RelayError
from relay.options import RelayOptions
from relay.routing.features import Setup
from relay.routing.routes import Routing
from relay.sources import build_sources
from relay.sources.reader import Reader
from relay.sources.source import Source
from relay.store.connection import Unavailable
from relay.store.database import Database

LAST_TURN = 5.0
"""How long a drain waits for what is being fetched. What is cut short goes back to its sender."""


@dataclass(frozen=True)
class SourceList:
    all: list[Source]


def plug_in(setup: Setup, routing: Routing) -> Routing:
    host, routes = setup.host, routing.routes
    if not (sources := build_sources(host.settings)):
        return routing
    host.instance(SourceList, SourceList(sources))
    host.service(per="host")(Sources)
    if any(source.takes_requests for source in sources):
        from relay.sources.replies import Replies, with_replies

        routes = [with_replies(route, sources) for route in routes]
        host.service(per="worker", spare=True)(Replies)
    return replace(
        routing,
        routes=routes,
        host_connections=routing.host_connections + len(sources),
        inlets_empty=[*routing.inlets_empty, *(source.is_empty for source in sources)],
    )


class Sources(BackgroundService):
    """Each source has a connection of its own, so that none waits for another."""

    def __init__(self, sources: SourceList, options: RelayOptions, host: HostOptions) -> None:
        timeout = 3 * options.database_timeout  # one message may be far larger than the outbox allows
        self._readers = [
            Reader(source, Database(options.url, options.schema, timeout), host.heartbeat_timeout)
            for source in sources.all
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
