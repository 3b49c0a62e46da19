"""The relay's service in the parent: its duties, heartbeats first, take turns on one connection."""

import asyncio
import contextlib
import logging
import time

from pool import BackgroundService, Health, HostOptions, Lifetime, StartError, Stopping, Workers
from relay.errors import RelayError
from relay.options import RelayOptions
from relay.parent.duties import GuardedDuty
from relay.parent.evictions import Evictions
from relay.parent.heartbeats import Heartbeats
from relay.parent.readiness import Readiness, SchemaCheck
from relay.parent.retention import retention_duties
from relay.parent.route_review import RouteReview
from relay.parent.tidying import FloorCheck, Tidying
from relay.parent.until_empty import UntilEmpty
from relay.parent.waker import Waker
from relay.routing.routes import Routing, register_host
from relay.store import schema
from relay.store.connection import Unavailable, connect
from relay.store.database import Database
from relay.store.duty import Duty
from relay.store.outage import Outage
from relay.store.problems import Problems
from relay.telemetry.backlog import BacklogCounter
from relay.telemetry.counters import Counters
from relay.telemetry.metrics import CONTENT_TYPE, Metrics
from relay.telemetry.recorder import Recorder
from relay.telemetry.troubles import Troubles

log = logging.getLogger("relay")

START_PATIENCE = 5.0
"""For a database that starts at the same time. After that, a wrong address is the likelier cause."""
STOP_PATIENCE = 2.0
"""For a locked table. After that, other hosts free what is left."""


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
        self._problems = Problems()
        self._duties = self._guarded_duties(workers, lifetime, health)

    def _guarded_duties(self, workers: Workers, lifetime: Lifetime, health: Health) -> list[GuardedDuty]:
        database, problems, options, nudge = self._database, self._problems, self._options, self._nudged.set
        evictions = self._evictions = Evictions(database, workers, nudge)
        heartbeats = Heartbeats(database, workers, self._host.heartbeat_timeout, evictions)
        database.usual_lock_wait = heartbeats.interval / 2
        waker = Waker(database, workers, heartbeats, evictions, options.notify, nudge)
        readiness = Readiness(database, workers, heartbeats, problems)
        counters, backlog = Counters(workers), BacklogCounter(database)
        health.add_check("ready", "database", readiness.is_connected)
        health.add_check("ready", "delivery", readiness.can_deliver)
        troubles = Troubles(database, problems)
        metrics = Metrics(workers, counters, backlog, readiness.is_connected, troubles)
        health.add_page("/metrics", metrics.render, CONTENT_TYPE)

        vital: list[Duty] = [evictions, heartbeats, waker]
        others: list[Duty] = [
            SchemaCheck(database, problems),
            readiness,
            RouteReview(database, workers, heartbeats, evictions, self._stopping),
            backlog,
            troubles,
            Recorder(database, workers, counters, backlog),
            *retention_duties(database, options),
            Tidying(database),
            FloorCheck(database),
            *(duty(database) for duty in self._routing.duties),
        ]
        if options.until_empty:
            others.append(UntilEmpty(database, heartbeats, lifetime, self._routing))
        return [
            *(
                GuardedDuty(d, database, problems, vital=True, lock_wait=database.usual_lock_wait)
                for d in vital
            ),
            *(GuardedDuty(duty, database, problems) for duty in others),
        ]

    def start(self) -> None:
        options = self._options
        try:
            with connect(options.url, patience=START_PATIENCE, stopping=self._stopping) as conn:
                schema.require_current(conn, options.schema)
                for check in self._routing.on_start:
                    check(conn)
                overruled = register_host(conn, options.schema, self._routing)
        except RelayError as error:
            if self._stopping.is_set():
                return
            raise StartError(str(error)) from None
        if overruled:
            log.warning(
                "A newer deploy has other settings for %s. If this host is a rollback, run: relay migrate",
                ", ".join(overruled),
                extra={"event": "relay.outdated"},
            )
        self._log_budget()

    def _log_budget(self) -> None:
        routing, workers = self._routing, self._host.workers
        own, each = 1 + routing.host_connections, routing.worker_connections
        budget = own + (self._host.most_workers + 1) * each  # with those that linger, and the spare
        log.info(
            "Relaying to %s with %d worker%s, on %d database connections at most, and %d as a rule",
            ", ".join(route.name for route in routing.served) or "no routes",
            workers,
            "s" * (workers != 1),
            budget,
            own + workers * each,
            extra={"event": "relay.started", "connections": budget},
        )

    async def run(self, stopping: Stopping) -> None:
        loop, outage = asyncio.get_running_loop(), Outage()
        stopping.on_set(lambda: loop.call_soon_threadsafe(self._nudged.set))
        while not stopping.is_set():
            try:
                await self._take_turns()
                outage.end()
                await self._rest()
            except Unavailable as error:
                if stopping.is_set():
                    return
                await outage.wait(error)
        await self._take_last_turns()

    async def stop(self) -> None:
        self._database.close()

    async def _take_turns(self) -> None:
        """The vital duties have a turn after each of the others."""
        if not self._database.connected:
            await self._database.connect()
            for duty in self._duties:
                duty.reconnected()
        self._nudged.clear()
        now, vital = time.monotonic(), [duty for duty in self._duties if duty.vital]
        for duty in vital:
            await duty.step_if_due()
        for other in self._duties:
            if not other.vital and other.due <= now:
                for duty in (other, *vital):
                    await duty.step_if_due()
        await self._problems.write(self._database)

    async def _rest(self) -> None:
        seconds = min(self._problems.due, *(duty.due for duty in self._duties)) - time.monotonic()
        if seconds > 0 and not self._stopping.is_set():
            timer = asyncio.get_running_loop().call_later(max(seconds, 0.001), self._nudged.set)
            await self._nudged.wait()
            timer.cancel()

    async def _take_last_turns(self) -> None:
        """The last workers to exit are still to be evicted, which frees their runs at once."""
        give_up_at = time.monotonic() + STOP_PATIENCE
        with contextlib.suppress(Unavailable):
            while self._evictions.exited and time.monotonic() < give_up_at:
                await self._take_turns()
                await asyncio.sleep(0.01)
            if self._database.connected:
                await self._take_turns()
                for subject in list(self._problems.current):
                    self._problems.clear(subject)
                await self._problems.write(self._database)
