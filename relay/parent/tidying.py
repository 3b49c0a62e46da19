"""Keeps the hot scans clear of dead rows. `sql/functions/maintenance/tidy.sql` says how."""

import time

from relay.store.database import Database

EVERY = 1.0
AFTER_MESSAGES = 4000
REST_FOR_EACH_SECOND = 200


class Tidying:
    def __init__(self, database: Database) -> None:
        self.due = 0.0
        self._database = database

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self.due = time.monotonic() + EVERY
        await self._database.one("tidy", AFTER_MESSAGES)


class FloorCheck:
    """Looks for outbox rows that were put where intake no longer reads."""

    def __init__(self, database: Database) -> None:
        self.due = 0.0
        self._database = database

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        began = time.monotonic()
        await self._database.one("look_below_floors")
        self.due = began + min(max(2 * EVERY, REST_FOR_EACH_SECOND * (time.monotonic() - began)), 25.0)
