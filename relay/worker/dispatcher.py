"""The service that runs in every worker: it starts the runners and the claim loop, and drains them."""

import asyncio
import contextlib
import logging

from pool import BackgroundService, HostOptions, Scopes, Stopping, Worker
from relay.destination import Destination
from relay.options import RelayOptions
from relay.routing.routes import Route, Routing, definitions
from relay.store.claims import Claims
from relay.store.database import Database
from relay.telemetry.meter import Sheet
from relay.worker.calls import call_for
from relay.worker.claim_loop import ClaimLoop
from relay.worker.context import WorkerContext
from relay.worker.early_reports import ReportingRunners
from relay.worker.pace import Window
from relay.worker.route_work import RouteWork
from relay.worker.runners import Runners
from relay.worker.settling import BeforeSettle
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
        before_settle: BeforeSettle | None = None,
    ) -> None:
        self._routing = routing
        self._scopes = scopes
        self._threads = ThreadPool(options.threads)
        self._context = WorkerContext(
            worker, stopping, lambda: self._claim_loop.nudge(), Sheet(worker.counters)
        )
        database = Database(options.url, options.schema, options.database_timeout)
        claims = Claims(database, worker.id, definitions(routing.routes), host.heartbeat_timeout)
        self._claim_loop = ClaimLoop(claims, self._context, options, host.heartbeat_timeout, before_settle)

    async def start(self) -> None:
        self._claim_loop.routes = [self._runners(route) for route in self._routing.served]
        self._context.worker.on_wake(self._claim_loop.wake)

    async def run(self, stopping: Stopping) -> None:
        self._claiming = asyncio.ensure_future(self._claim_loop.run())
        self._claiming.add_done_callback(lambda _: self._claim_loop.drained.set())
        self._context.worker.retiring.on_set(self._claim_loop.hand_back)
        stopping.on_set(self._claim_loop.begin_drain)
        await self._claim_loop.drained.wait()
        if self._claiming.done():
            self._claiming.result()

    async def stop(self) -> None:
        if not self._claim_loop.drained.is_set():
            self._context.out_of_time = True
            for runners in self._claim_loop.routes:
                for runner in runners.overdue(0):
                    runners.give_up(runner)
                for runner in runners.active:
                    runners.interrupt(runner)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._claim_loop.drained.wait(), LAST_WORDS)
        if claiming := getattr(self, "_claiming", None):
            claiming.cancel()
        for runners in self._claim_loop.routes:
            runners.write_counters()
        self._claim_loop.claims.database.close()
        targets = [route.target for route in self._routing.served]
        closing = [
            asyncio.ensure_future(target.close()) for target in targets if isinstance(target, Destination)
        ]
        if closing:
            await asyncio.wait(closing, timeout=LAST_WORDS)

    def _runners(self, route: Route) -> Runners:
        call, slots = call_for(route, self._scopes), route.options.concurrency
        if call.on_threads:
            slots = min(slots, self._threads.size * (call.batch or 1))
        window = Window(call.batch or 1, slots, THREAD_WIDENING if call.on_threads else 0.0)
        destination = route.target if isinstance(route.target, Destination) else None
        whole = destination is None or destination.fails_as_a_whole
        work = RouteWork(
            route.name, route.options, slots, window, self._context.stopping, fails_as_a_whole=whole
        )
        if call.on_threads:
            return ThreadRunners(work, call, self._context, self._threads)
        if destination and destination.reports_early and call.batch:
            runners = ReportingRunners(work, call, self._context)
            destination.report = runners.report
            return runners
        return TaskRunners(work, call, self._context)
