"""Tells the database when this host takes up or gives up a route's definition.

`sql/functions/core/definitions.sql` decides whether that is a rollback.
"""

import time

from pool import Stopping, Workers
from relay.parent.evictions import Evictions
from relay.parent.heartbeats import Heartbeats
from relay.store.database import Database

EVERY = 5.0
WHILE_UNSETTLED = 0.1


class RouteReview:
    def __init__(
        self,
        database: Database,
        workers: Workers,
        heartbeats: Heartbeats,
        evictions: Evictions,
        stopping: Stopping,
    ) -> None:
        self.due = 0.0
        self._database = database
        self._workers = workers
        self._heartbeats = heartbeats
        self._stopping = stopping
        self._digests: list[str] = []
        evictions.on_evicted.append(self._hurry)
        stopping.on_set(self._hurry)

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self.due = time.monotonic() + WHILE_UNSETTLED
        # Between a worker and its successor, the host has given nothing up.
        serving = any(worker.state == "running" and not worker.spare for worker in self._workers.live())
        if (serving and self._heartbeats.all_joined) or self._stopping.is_set():
            self.due = time.monotonic() + EVERY
            names = [worker.id for worker in self._workers.live()]
            [self._digests] = await self._database.one("review_routes", names, self._digests)

    def _hurry(self) -> None:
        self.due = 0.0
