"""A worker's conversation with the database: settle what has finished, claim what can start soon."""

import asyncio
import logging
import math
from time import monotonic

from relay.options import RelayOptions
from relay.store.claims import Ask, Claims
from relay.store.connection import Unavailable
from relay.store.outage import Outage
from relay.worker import pace
from relay.worker.reporter import Reporter
from relay.worker.runners import Runners, WorkerContext

log = logging.getLogger("relay")

RECORD_EVERY = 0.05
STALE_AFTER = 0.25
"""A message that has not started by then is handed back, for a worker that can start it."""
INTAKE_EVERY_WHEN_FULL = 0.1
"""How often a worker that could start nothing new looks at an outbox that was empty."""
SPARE_LINGERS = 2.0


class ClaimLoop:
    def __init__(
        self, claims: Claims, shift: WorkerContext, options: RelayOptions, heartbeat_timeout: float
    ) -> None:
        self.claims = claims
        self.routes: list[Runners] = []
        self.drained = asyncio.Event()
        self._shift = shift
        self._options = options
        self._heartbeat_timeout = heartbeat_timeout
        self._loop = asyncio.get_running_loop()
        self._nudged = asyncio.Event()
        self._outbox_may_have_work = True
        self._intake_size = pace.MOST_AN_INTAKE_BESIDE_WORK
        self._intake_was_busy = False
        self._horizon = pace.SHORTEST_HORIZON
        self._reporter = Reporter(claims, shift.worker)
        self._recorded_at = self._settled_at = self._outbox_can_wait_until = 0.0
        self._worked_at = monotonic()
        self._retry_at = math.inf

    def nudge(self) -> None:
        self._nudged.set()

    def wake(self) -> None:
        """The parent has seen something due."""
        self._outbox_may_have_work = True
        self._expect_work()
        self._nudged.set()

    def begin_drain(self) -> None:
        for runners in self.routes:
            with runners.feed.lock:
                runners.feed.ledger.hand_back()
        self._settled_at = monotonic()
        self._loop.call_soon_threadsafe(self._watch_drain)

    def _watch_drain(self) -> None:
        """Runs beside the pump, which may be waiting for a database that holds nothing of ours."""
        self.nudge()
        # News is worth a short wait, but not a dead link's whole deadline.
        reporting = self._reporter.has_news(self.routes) and monotonic() < self._settled_at + 0.5
        if self.claims.unsent is None and not reporting and all(map(_is_drained, self.routes)):
            self.drained.set()
        else:
            self._loop.call_later(0.01, self._watch_drain)

    async def run(self) -> None:
        outage = Outage()
        while True:
            try:
                if not self.claims.database.connected:
                    self.claims.joined = False
                    await self.claims.database.connect()
                await self._step()
                outage.end()
            except Unavailable as error:
                await outage.wait(error)

    async def _step(self) -> None:
        self._nudged.clear()
        if monotonic() >= self._retry_at:
            self._retry_at = math.inf
            self._expect_work()
        await self._settle()
        await self._reporter.report(self.routes, at_once=self._shift.stopping.is_set())
        if not self._shift.stopping.is_set():
            if not self.claims.joined or monotonic() >= self._shift.lease():
                await self._join()
            if await (self._claim_suspects() if self._shift.worker.spare else self._claim()):
                await asyncio.sleep(0)  # the first of them starts before more are asked for
                return
        await self._rest()

    async def _join(self) -> None:
        began = monotonic()
        evicted = await self.claims.join([runners.feed.ledger for runners in self.routes])
        self._shift.own_lease = began + self._heartbeat_timeout
        for runners in self.routes:
            runners.serve(self.claims.route_ids[runners.feed.name])
        if evicted:
            log.warning(
                "This worker was taken for dead, and has rejoined", extra={"event": "worker.rejoined"}
            )
        self.wake()

    async def _settle(self) -> None:
        now = monotonic()
        progress = now - self._recorded_at >= RECORD_EVERY
        busy = [runners for runners in self.routes if runners.feed.ledger.holds or runners.feed.ledger.closed]
        if self.claims.unsent is None and all(not progress and self._has_plenty(r, now) for r in busy):
            return
        for runners in busy:
            runners.measure()
            if progress:
                self._recorded_at = now
                with runners.feed.lock:
                    runners.feed.ledger.hand_back(now - max(STALE_AFTER, 3 * self._horizon))
        if delays := await self.claims.settle([runners.feed.ledger for runners in busy], progress=progress):
            self._expect_work()
            self._retry_at = min(self._retry_at, monotonic() + min(filter(None, delays), default=math.inf))
        self._settled_at = monotonic()

    def _has_plenty(self, runners: Runners, now: float) -> bool:
        """Then what it has finished can wait, and share a settle with the rest."""
        feed = runners.feed
        return bool(feed.ledger.ready) and not feed.wanted(now, self._horizon, regardless=True)

    async def _claim(self) -> bool:
        now = monotonic()
        holding = any(runners.feed.ledger.holds for runners in self.routes)
        # With nothing else to do, a worker lines up behind the intake that is under way.
        patient = self._intake_was_busy and not holding and not any(r.feed.may_have_work for r in self.routes)
        intake = self._outbox_may_have_work or patient
        can_wait = holding and now < self._outbox_can_wait_until
        if intake and not can_wait:
            self._expect_work()
        asks = {}
        for runners in self.routes:
            if wanted := runners.feed.wanted(now, self._horizon):
                asks[runners] = Ask(runners.feed.ledger.route, wanted, runners.feed.spread())
        if can_wait and all(runners.feed.ledger.ready for runners in asks):
            intake = False
        if not asks and not intake:
            return False
        self._outbox_may_have_work &= not intake
        most = pace.MOST_AN_INTAKE_BESIDE_WORK if holding else pace.MOST_AN_INTAKE
        await self._exchange(asks, min(self._intake_size, most) if intake else 0, patient=patient)
        return True

    async def _claim_suspects(self) -> bool:
        """Messages that were in flight when workers died, in ever smaller company."""
        began = monotonic()
        holds = [hold for runners in self.routes for hold in runners.feed.ledger.holds]
        in_hand = sum(len(hold.todo) + hold.flying for hold in holds)
        ready = {r.feed.ledger.route: r for r in self.routes if r.feed.wanted(began, 0, regardless=True)}
        if found := await self.claims.next_suspects(list(ready)):
            route, suspicion = found
            room = pace.suspects_at_once(max([suspicion, *(hold.suspicion for hold in holds)])) - in_hand
            if room > 0:
                wanted = min(room, ready[route].feed.slots)
                await self._exchange({ready[route]: Ask(route, wanted, wanted)}, 0, suspicion)
                if self._worked_at >= began:  # else the route's limit allows none yet
                    return True
        if holds or found:
            self._worked_at = monotonic()
        elif monotonic() - self._worked_at > SPARE_LINGERS:
            self._shift.worker.retire("no suspects are left")
        return False

    async def _exchange(
        self,
        asks: dict[Runners, Ask],
        intake_size: int,
        suspicion: int | None = None,
        *,
        patient: bool = False,
    ) -> None:
        for runners in asks:
            runners.feed.may_have_work = False
        began, size, timeout = monotonic(), self._intake_size, self._options.database_timeout
        if intake_size:  # in case there is no reply
            self._intake_size = pace.next_intake_size(size, 0, False, timeout, timeout)
        got = await self.claims.exchange(
            list(asks.values()), intake_size, self._options.dedupe_window, suspicion, patient=patient
        )
        now = monotonic()
        for runners, ask in asks.items():
            if holds := got.holds.get(ask.route):
                runners.feed.receive(holds, now)
                runners.staff()
                runners.feed.may_have_work |= sum([len(hold.todo) for hold in holds]) * 2 >= ask.wanted
                self._worked_at = now
        if got.holds:
            # Batches grow as statements slow. Taking turns keeps one route from using up every read.
            self._horizon = min(max(pace.SHORTEST_HORIZON, now - began), 0.5)
            self.routes.append(self.routes.pop(0))
        if intake_size:
            self._intake_size = pace.next_intake_size(size, got.taken or 0, got.more, now - began, timeout)
            self._intake_was_busy = got.taken is None and not patient
            self._outbox_may_have_work |= got.more
            self._outbox_can_wait_until = 0.0 if got.more else now + INTAKE_EVERY_WHEN_FULL
            if got.taken:
                for runners in self.routes:
                    runners.feed.may_have_work |= runners not in asks

    def _expect_work(self) -> None:
        for runners in self.routes:
            runners.feed.may_have_work = True

    async def _rest(self) -> None:
        seconds = self._retry_at - monotonic()
        if self._reporter.has_news(self.routes):
            seconds = min(seconds, 0.25)
        for runners in self.routes:
            feed = runners.feed
            if feed.ledger.ready and feed.may_have_work:
                seconds = min(seconds, self._horizon / 4)
            elif feed.ledger.holds or self._shift.worker.spare:
                seconds = min(seconds, RECORD_EVERY)
        timer = None if seconds == math.inf else self._loop.call_later(max(seconds, 0.001), self.nudge)
        await self._nudged.wait()
        if timer:
            timer.cancel()


def _is_drained(runners: Runners) -> bool:
    """A stuck attempt keeps its run, and its mark, until the process has ended."""
    ledger = runners.feed.ledger
    if not ledger.holds or not (stuck := runners.stuck()):
        return not ledger.holds and not ledger.flying
    with runners.feed.lock:
        return len(stuck) == len(runners.active) and not ledger.closed and ledger.all_recorded()
