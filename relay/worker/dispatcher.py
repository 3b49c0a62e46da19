"""The service that runs in every worker: it starts the runners and the pump, and drains them."""

import asyncio
import contextlib
import logging

from pool import BackgroundService, HostOptions, Scopes, Stopping, Worker
from relay.destination import Destination
from relay.options import RelayOptions
from relay.routing.routes import Route, Routing, definitions
from relay.store.claims import Claims
from relay.store.database import Database
from relay.worker.calls import call_for
from relay.worker.claim_loop import ClaimLoop
from relay.worker.pace import Window
from relay.worker.route_work import RouteWork
from relay.worker.runners import Runners, WorkerContext
from relay.worker.tasks import TaskRunners
from relay.worker.threads import ThreadPool, ThreadRunners

log = logging.getLogger("relay")

THREAD_WIDENING = 0.04
"""A thread that computes does not stop this worker claiming, so idle workers are given a head start."""
LAST_WORDS = 0.4
"""Seconds past the drain's deadline, for cancelled attempts to end and then for destinations to close."""


class Dispatcher(BackgroundService):
    def __init__(
        self,
        routing: Routing,
        options: RelayOptions,
        host: HostOptions,
        worker: Worker,
        scopes: Scopes,
        stopping: Stopping,
    ) -> None:
        self._routing = routing
        self._scopes = scopes
        self._threads = ThreadPool(options.threads)
        self._shift = WorkerContext(worker, stopping, lambda: self._pump.nudge())
        database = Database(options.url, options.schema, options.database_timeout)
        claims = Claims(database, worker.id, definitions(routing.routes), host.heartbeat_timeout)
        self._pump = ClaimLoop(claims, self._shift, options, host.heartbeat_timeout)

    async def start(self) -> None:
        self._pump.routes = [self._runners(route) for route in self._routing.routes]
        feeds = [runners.feed for runners in self._pump.routes]
        for feed in feeds:
            feed.neighbours = feeds
        self._shift.worker.on_wake(self._pump.wake)

    async def run(self, stopping: Stopping) -> None:
        self._pumping = asyncio.ensure_future(self._pump.run())
        self._pumping.add_done_callback(lambda _: self._pump.drained.set())
        stopping.on_set(self._pump.begin_drain)
        await self._pump.drained.wait()
        if self._pumping.done():
            self._pumping.result()

    async def stop(self) -> None:
        if not self._pump.drained.is_set():
            self._shift.out_of_time = True
            for runners in self._pump.routes:
                for runner in runners.active:
                    runners.interrupt(runner)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._pump.drained.wait(), LAST_WORDS)
        if pumping := getattr(self, "_pumping", None):
            pumping.cancel()
        self._pump.claims.database.close()
        targets = [route.target for route in self._routing.routes]
        closing = [
            asyncio.ensure_future(target.close()) for target in targets if isinstance(target, Destination)
        ]
        if closing:
            await asyncio.wait(closing, timeout=LAST_WORDS)

    def _runners(self, route: Route) -> Runners:
        call, slots = call_for(route, self._routing, self._scopes), route.options.concurrency
        if call.on_threads:
            slots = min(slots, self._threads.size * (call.batch or 1))
        window = Window(call.batch or 1, slots, THREAD_WIDENING if call.on_threads else 0.0)
        feed = RouteWork(route.name, route.options, slots, window, self._shift.stopping)
        if call.on_threads:
            return ThreadRunners(feed, call, self._shift, self._threads)
        return TaskRunners(feed, call, self._shift)
