"""A worker's conversation with the database: settle what has finished, claim what can start soon."""

import asyncio
import logging
import math
from time import monotonic

from relay.options import RelayOptions
from relay.store.claimed_runs import ClaimedRun
from relay.store.claims import Ask, Claims
from relay.store.connection import Unavailable
from relay.store.outage import Outage
from relay.worker import planning
from relay.worker.context import WorkerContext
from relay.worker.intake import Intake
from relay.worker.planning import Plan
from relay.worker.reporter import Reporter
from relay.worker.route_work import RouteWork
from relay.worker.runners import Runners
from relay.worker.settling import BeforeSettle

log = logging.getLogger("relay")

RECORD_EVERY = 0.04
"""Finished work may wait for two of these, and is to be recorded within 0.1 s."""
STALE_AFTER = 0.25
"""A message that has not started by then is handed back, for a worker that can start it."""
SPARE_IDLES_FOR = 2.0


class ClaimLoop:
    def __init__(
        self,
        claims: Claims,
        context: WorkerContext,
        options: RelayOptions,
        heartbeat_timeout: float,
        before_settle: BeforeSettle | None = None,
    ) -> None:
        self.claims = claims
        self.routes: list[Runners] = []
        self.drained = asyncio.Event()
        self._context = context
        self._retiring = context.worker.retiring
        self._options = options
        self._heartbeat_timeout = heartbeat_timeout
        self._before_settle = before_settle
        self._loop = asyncio.get_running_loop()
        self._nudged = asyncio.Event()
        self._intake = Intake(context.problems, options.database_timeout)
        self._horizon = planning.SHORTEST_HORIZON
        self._reporter = Reporter(claims.database, context.problems)
        self._by_id: dict[int, Runners] = {}
        self._recorded_at = self._settled_at = 0.0
        self._worked_at = monotonic()
        self._retry_at = math.inf

    def nudge(self) -> None:
        self._nudged.set()

    def wake(self) -> None:
        """The parent has seen something due."""
        self._intake.may_have_work = True
        self._expect_work()
        self._nudged.set()

    def hand_back(self) -> None:
        """The worker is retiring. What has started goes on, for as long as its timeout allows."""
        for runners in self.routes:
            with runners.work.lock:
                runners.work.claimed.hand_back()
        self._loop.call_soon_threadsafe(self.nudge)

    def begin_drain(self) -> None:
        self._settled_at = monotonic()
        self._loop.call_soon_threadsafe(self._watch_drain)

    def _watch_drain(self) -> None:
        """Runs beside the loop, which may be waiting for a database that holds nothing of ours."""
        self.nudge()
        if not any(runners.has_healthy_work() for runners in self.routes):
            for runners in self.routes:  # they end with the process, which has nothing else to wait for
                for runner in runners.overdue():
                    runners.give_up(runner)
        holding = any(runners.work.claimed.runs or runners.work.claimed.flying for runners in self.routes)
        # News is worth a short wait, but not a dead link's whole deadline.
        reporting = self._reporter.has_news(self.routes) and monotonic() < self._settled_at + 0.5
        if holding or reporting or self.claims.unsent:
            self._loop.call_later(0.01, self._watch_drain)
        else:
            self.drained.set()

    async def run(self) -> None:
        outage = Outage()
        while True:
            try:
                if not self.claims.database.connected:
                    self.claims.joined = False
                    await self.claims.database.connect()
                has_claimed = await self._step()
            except Unavailable as error:
                self._context.worker.trouble = str(error)
                await outage.wait(error)
                self.wake()  # what the failed call was to ask for is still wanted
                continue
            self._context.worker.trouble = None
            outage.end()
            # After a claim, the first of its messages starts before more are asked for.
            await (asyncio.sleep(0) if has_claimed else self._rest())

    async def _step(self) -> bool:
        self._nudged.clear()
        if monotonic() >= self._retry_at:
            self._retry_at = math.inf
            self._expect_work()
        # News first, so that a route is held on every host before its messages are handed back.
        await self._reporter.report(self.routes, at_once=self._retiring.is_set())
        await self._settle()
        await self._context.problems.write(self.claims.database)
        if self._context.stopping.is_set():
            return False
        # A retiring worker joins too, which frees the runs of a claim whose reply was lost.
        if not self.claims.joined or monotonic() >= self._context.lease():
            await self._join()
        if self._retiring.is_set():
            return False
        return await (self._claim_suspects() if self._context.worker.spare else self._claim())

    async def _join(self) -> None:
        began = monotonic()
        evicted = await self.claims.join([runners.work.claimed for runners in self.routes])
        self._context.own_lease = began + self._heartbeat_timeout
        self._by_id = {self.claims.route_ids[runners.work.name]: runners for runners in self.routes}
        for route_id, runners in self._by_id.items():
            runners.serve(route_id)
        if evicted:
            log.warning(
                "This worker was taken for dead, and has rejoined", extra={"event": "worker.rejoined"}
            )
        self.wake()

    async def _settle(self) -> None:
        now = monotonic()
        progress = now - self._recorded_at >= RECORD_EVERY
        busy = [r for r in self.routes if r.work.claimed.runs or r.work.claimed.closed]
        if self.claims.unsent is None and all(not progress and self._has_plenty(r, now) for r in busy):
            return
        for runners in busy:
            runners.measure()
            with runners.work.lock:
                runners.work.health.notice_successes()
                if progress:
                    self._recorded_at = now
                    runners.work.claimed.hand_back(now - max(STALE_AFTER, 3 * self._horizon))
        claimed = [runners.work.claimed for runners in busy]
        if delays := await self.claims.settle(claimed, progress=progress, before_send=self._before_settle):
            self._expect_work()
            self._retry_at = min(self._retry_at, monotonic() + min(filter(None, delays), default=math.inf))
        self._settled_at = monotonic()

    def _has_plenty(self, runners: Runners, now: float) -> bool:
        """Then what it has finished can wait, and share a settle with the rest."""
        return bool(runners.work.claimed.ready) and not planning.wanted(
            runners.work.state(now), self._horizon
        )

    async def _claim(self) -> bool:
        for work in [
            runners.work for runners in self.routes if runners.work.health.breaker.cause == "failing"
        ]:
            await self._probe(work)
        now, works = monotonic(), [runners.work for runners in self.routes]
        if sum([work.bytes_held for work in works]) >= planning.MOST_BYTES_HELD:
            for work in works:
                work.weigh()
        if not (self._intake.may_have_work or self._intake.was_busy):  # then idle routes do not matter
            works = [work for work in works if work.may_have_work or work.claimed.runs]
        plan = planning.next_claim(
            [work.state(now) for work in works], self._intake.state(now), self._horizon
        )
        if plan:
            await self._exchange(plan)
        return plan is not None

    async def _probe(self, work: RouteWork) -> None:
        """If the chosen run cannot be claimed, an ordinary claim makes the probe."""
        if work.may_have_work and planning.wanted(work.state(monotonic()), 0) and work.health.breaker.cause:
            route, wants_retry = work.claimed.route, work.health.breaker.probes % 2 == 1
            [lane] = await self.claims.database.one("probe_lane", route, wants_retry)
            if lane is not None:
                await self._exchange(Plan([Ask(route, 1, 1, lane)]))
                work.may_have_work = True

    async def _claim_suspects(self) -> bool:
        """Messages that were in flight when workers died, fewer at a time after each death."""
        began = monotonic()
        runs = [run for runners in self.routes for run in runners.work.claimed.runs]
        in_hand = sum(len(run.todo) + run.flying for run in runs)
        ready = [route for route, r in self._by_id.items() if planning.wanted(r.work.state(began), 0)]
        if found := await self.claims.next_suspects(ready):
            route, suspicion = found
            room = planning.suspects_at_once(max([suspicion, *(run.suspicion for run in runs)])) - in_hand
            if room > 0:
                wanted = min(room, self._by_id[route].work.slots)
                await self._exchange(Plan([Ask(route, wanted, wanted)]), suspicion)
                if self._worked_at >= began:  # else the route's limit allows none yet
                    return True
        if runs or found:
            self._worked_at = monotonic()
        elif monotonic() - self._worked_at > SPARE_IDLES_FOR:
            self._context.worker.retire("no suspects are left")
        return False

    async def _exchange(self, plan: Plan, suspicion: int | None = None) -> None:
        for ask in plan.asks:
            self._by_id[ask.route].work.may_have_work = False
        if plan.intake_size:
            self._intake.begin()
        began = monotonic()
        got = await self.claims.exchange(
            plan.asks, plan.intake_size, self._options.dedupe_window, suspicion, patient=plan.patient
        )
        now = monotonic()
        for ask in plan.asks:
            if runs := got.runs.get(ask.route):
                self._receive(ask, runs, now)
        if got.runs:
            # Batches grow as statements slow. Taking turns keeps one route from using up every read.
            self._horizon = min(max(planning.SHORTEST_HORIZON, now - began), 0.5)
            self.routes.append(self.routes.pop(0))
        if got.intake_error:
            self._intake.failed(got.intake_error)
        elif plan.intake_size:
            self._intake.succeeded(got.taken, got.more, patient=plan.patient)
            if got.taken:
                for route in self._by_id.keys() - {ask.route for ask in plan.asks}:
                    self._by_id[route].work.may_have_work = True

    def _receive(self, ask: Ask, runs: list[ClaimedRun], now: float) -> None:
        runners = self._by_id[ask.route]
        with runners.work.lock:
            count = runners.work.receive(runs, now)
            if self._retiring.is_set():
                runners.work.claimed.hand_back()
        runners.expect(runs)
        runners.staff()
        runners.work.may_have_work |= count * 2 >= ask.wanted
        self._worked_at = now

    def _expect_work(self) -> None:
        for runners in self.routes:
            runners.work.may_have_work = True

    async def _rest(self) -> None:
        due = min(self._retry_at, self._context.problems.due)
        if not self._retiring.is_set():
            due = min(due, self._intake.retry_at)
        seconds = due - monotonic()
        if self._reporter.has_news(self.routes):
            seconds = min(seconds, 0.25)
        for runners in self.routes:
            work = runners.work
            if work.claimed.ready and work.may_have_work:
                seconds = min(seconds, self._horizon / 4)
            elif work.claimed.runs:
                seconds = min(seconds, self._recorded_at + RECORD_EVERY - monotonic())
            elif self._context.worker.spare:
                seconds = min(seconds, RECORD_EVERY)
        timer = None if seconds == math.inf else self._loop.call_later(max(seconds, 0.001), self.nudge)
        await self._nudged.wait()
        if timer:
            timer.cancel()
