"""The relay's service in the parent: its duties, heartbeats first, take turns on one connection."""

import asyncio
import logging
import time

from pool import BackgroundService, Health, HostOptions, Lifetime, StartError, Stopping, Workers
from relay.errors import RelayError
from relay.options import RelayOptions
from relay.parent.heartbeats import Heartbeats
from relay.parent.retention import Retention
from relay.parent.tidying import Tidying
from relay.parent.until_empty import UntilEmpty
from relay.parent.waker import Waker
from relay.routing.routes import Routing, definitions
from relay.store import schema
from relay.store.connection import Unavailable, connect
from relay.store.database import Database
from relay.store.duty import Duty
from relay.store.outage import Outage
from relay.telemetry.backlog import BacklogCounter
from relay.telemetry.counters import Counters
from relay.telemetry.metrics import CONTENT_TYPE, Metrics
from relay.telemetry.recorder import Recorder

log = logging.getLogger("relay")

START_PATIENCE = 5.0
"""For a database that starts at the same time. After that, a wrong address is the likelier cause."""


class Maintenance(BackgroundService):
    def __init__(
        self,
        routing: Routing,
        options: RelayOptions,
        host: HostOptions,
        workers: Workers,
        lifetime: Lifetime,
        health: Health,
    ) -> None:
        self._routing = routing
        self._options = options
        self._host = host
        self._stopping = lifetime.stopping
        self._nudged = asyncio.Event()
        try:
            self._database = Database(options.url, options.schema, options.database_timeout)
        except RelayError as error:
            raise StartError(str(error)) from None
        self._heartbeats = Heartbeats(self._database, workers, host.heartbeat_timeout, self._nudged.set)
        waker = Waker(self._database, workers, self._heartbeats, options.notify, self._nudged.set)
        tally, census = Counters(workers), BacklogCounter(self._database)
        recorder = Recorder(self._database, workers, tally, census)
        self._duties: list[Duty] = [self._heartbeats, waker, census, recorder]
        self._duties += [Retention(self._database, options), Tidying(self._database)]
        self._duties += [duty(self._database) for duty in routing.duties]
        if options.until_empty:
            self._duties.append(UntilEmpty(self._database, self._heartbeats, lifetime, routing))
        health.add_check("ready", "database", self._is_connected)
        health.add_page("/metrics", Metrics(workers, tally, census, self._is_connected).render, CONTENT_TYPE)

    def start(self) -> None:
        options, routes = self._options, self._routing.routes
        try:
            with connect(options.url, patience=START_PATIENCE, stopping=self._stopping) as conn:
                schema.require_current(conn, options.schema)
                schema.register(conn, options.schema, definitions(routes))
        except RelayError as error:
            if self._stopping.is_set():
                return
            raise StartError(str(error)) from None
        log.info(
            "Relaying to %s with %d worker%s, on %d database connections and one more after a crash",
            ", ".join(route.name for route in routes) or "no routes",
            self._host.workers,
            "s" * (self._host.workers != 1),
            self._host.workers * self._routing.worker_connections + 1 + self._routing.host_connections,
            extra={"event": "relay.started"},
        )

    async def run(self, stopping: Stopping) -> None:
        loop, outage = asyncio.get_running_loop(), Outage()
        stopping.on_set(lambda: loop.call_soon_threadsafe(self._nudged.set))
        # The last workers to exit are still to be evicted, which frees their runs at once.
        while not stopping.is_set() or self._heartbeats.exited:
            try:
                await self._take_turns()
                outage.end()
            except Unavailable as error:
                if stopping.is_set():
                    return
                await outage.wait(error)

    async def stop(self) -> None:
        self._database.close()

    async def _take_turns(self) -> None:
        if not self._database.connected:
            await self._database.connect()
            for duty in self._duties:
                await duty.reconnected()
        self._nudged.clear()
        for duty in self._duties:
            if duty.due <= time.monotonic():
                await duty.step()
        seconds = min(duty.due for duty in self._duties) - time.monotonic()
        if seconds > 0 and not self._stopping.is_set():
            timer = asyncio.get_running_loop().call_later(max(seconds, 0.001), self._nudged.set)
            await self._nudged.wait()
            timer.cancel()

    async def _is_connected(self) -> bool:
        return self._database.connected and self._heartbeats.is_fresh()
