"""Stops the host once nothing is due, in flight or waiting for a retry."""

import logging
import math
import time

from pool import Lifetime
from relay.parent.heartbeats import Heartbeats
from relay.routing.routes import Routing
from relay.store.database import Database

log = logging.getLogger("relay")

EVERY = 0.05
PATIENCE = 10.0
"""How long to wait for destinations that are unreachable, once nothing else is left."""


class UntilEmpty:
    def __init__(
        self, database: Database, heartbeats: Heartbeats, lifetime: Lifetime, routing: Routing
    ) -> None:
        self._inlets_empty = routing.inlets_empty
        self.due = 0.0
        self._database = database
        self._heartbeats = heartbeats
        self._lifetime = lifetime
        self._give_up_at = math.inf
        self._was_quiet = False

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        now = time.monotonic()
        self.due = now + EVERY
        was_quiet, self._was_quiet = self._was_quiet, False
        if not self._heartbeats.all_joined:
            return
        # A table's rows move to the outbox in one transaction, so looking at it first misses none.
        for is_empty in self._inlets_empty:
            if not await is_empty(self._database):
                return
        intake, reachable, unreachable = await self._database.one("unfinished", self._heartbeats.route_ids)
        self._give_up_at = min(self._give_up_at, now + PATIENCE) if unreachable else math.inf
        if intake or reachable or (unreachable and now < self._give_up_at):
            return
        if not was_quiet:  # what ended between the two looks may have given an inlet something to send
            self.due, self._was_quiet = 0.0, True
            return
        if unreachable:
            text = "Giving up on %s: the destination stays unreachable. Its messages are kept."
            log.error(text, ", ".join(unreachable), extra={"event": "relay.gave_up"})
        self.due = math.inf
        self._lifetime.stop(1 if unreachable else 0)
