"""Deletes old history, and summarises the rest for searches, a step at a time."""

import time

from relay.options import RelayOptions
from relay.store.database import Database

STEP = 10_000
EVERY = 2.0


class Retention:
    def __init__(self, database: Database, options: RelayOptions) -> None:
        self.due = 0.0
        self._database = database
        self._limits = options.retention, options.retention_size, options.dedupe_window

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self.due = time.monotonic() + EVERY
        [more] = await self._database.one("prune", *self._limits, STEP)
        [more_to_summarise] = await self._database.one("summarise_log")
        if more or more_to_summarise:
            self.due = 0.0
