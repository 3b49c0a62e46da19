"""Wakes the workers when something is due.

NOTIFY is faster than polling, but it makes producers' commits wait for each other. So a host asks
for it, by holding a lock that the outbox's trigger tests, only while there is little traffic.
"""

import time
from collections.abc import Callable

from pool import Workers
from relay.parent.evictions import Evictions
from relay.parent.heartbeats import Heartbeats
from relay.store.connection import Refused
from relay.store.database import Database

POLL_EVERY = 0.02
POLL_EVERY_WHEN_NOTIFIED = 0.25
QUIET_FOR = 0.25
MOST_NOTIFIED = 25
"""Messages within QUIET_FOR. Above that, producers are spared the NOTIFY."""
TRUST_FOR_EACH_SECOND, LONGEST_TRUST = 30, 0.2
"""A poll of a backlog walks past all that is claimed. For a while after one, work is taken to be due."""


class Waker:
    def __init__(
        self,
        database: Database,
        workers: Workers,
        heartbeats: Heartbeats,
        evictions: Evictions,
        notify: bool,
        nudge: Callable[[], object],
    ) -> None:
        self.due = 0.0
        self._database = database
        self._workers = workers
        self._heartbeats = heartbeats
        self._notify = notify
        self._nudge = nudge
        self._asking = False
        self._first_ready: int | None = None
        self._counting_since = self._backlog_until = 0.0
        self._logged_before = self._notifications = 0
        database.on_notify = self._notified
        evictions.on_evicted.append(self._evicted)

    async def reconnected(self) -> None:
        self.due, self._asking = 0.0, False
        if self._may_ask:
            [oid] = await self._database.one("outbox_oid")
            await self._database.execute(f"LISTEN relay_{oid:d}")

    async def step(self) -> None:
        began = time.monotonic()
        if began < self._backlog_until and self._notifications <= MOST_NOTIFIED:
            self.due = began + POLL_EVERY
            self._wake_all()
            return
        self.due = began + POLL_EVERY_WHEN_NOTIFIED
        try:
            seen = await self._database.one("poll", self._heartbeats.route_ids)
        except Refused:
            self._wake_all()  # what stops a poll may leave them able to claim
            raise
        first_ready, due_in, suspects, logged, took = seen
        if suspects:
            self._workers.start_spare()
        if due_in == 0 or (first_ready is not None and first_ready == self._first_ready):
            self._wake_all()
        elif first_ready is not None:
            self._wake_one()
        self._first_ready = first_ready

        now = time.monotonic()
        if due_in == 0 or first_ready is not None:
            self._backlog_until = now + min(TRUST_FOR_EACH_SECOND * took, LONGEST_TRUST)
        seconds = (
            POLL_EVERY_WHEN_NOTIFIED if self._asking and due_in != 0 and first_ready is None else POLL_EVERY
        )
        self.due = min(self.due, now + min(seconds, due_in or seconds))
        if self._asking and self._notifications > MOST_NOTIFIED:
            await self._database.one("stop_asking_for_notify")
            self._asking, self.due = False, 0.0
        elif now - self._counting_since >= QUIET_FOR:
            if self._may_ask and not self._asking and logged - self._logged_before <= MOST_NOTIFIED // 2:
                # The next poll sees whatever was committed before the lock was ours.
                [self._asking] = await self._database.one("ask_for_notify")
            self._counting_since, self._logged_before, self._notifications = now, logged, 0

    @property
    def _may_ask(self) -> bool:
        return self._notify and self._database.may_ask_for_notify

    def _wake_all(self) -> None:
        for worker in self._workers.live():
            worker.wake()

    def _wake_one(self) -> None:
        """One worker is enough for new messages. The next poll wakes the rest for what it has left."""
        for worker in self._workers.live():
            if worker.state == "running" and not worker.spare:
                worker.wake()
                break

    def _evicted(self) -> None:
        """Its messages may need a spare worker, which takes long enough to start without a wait here."""
        self.due = self._backlog_until = 0.0

    def _notified(self) -> None:
        self._wake_one()
        self._notifications += 1
        soon = time.monotonic() + (POLL_EVERY if self._notifications <= MOST_NOTIFIED else 0.0)
        if soon < self.due:
            self.due = soon
            self._nudge()
