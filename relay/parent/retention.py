"""Deletes old history and what is no longer wanted, a step at a time."""

import time

from relay.options import RelayOptions
from relay.store.database import Database

STEP = 10_000
EVERY = 2.0


class Stepping:
    """A duty of one statement, which returns whether another step is worth taking at once."""

    def __init__(self, database: Database, every: float, statement: str, *arguments: object) -> None:
        self.due = 0.0
        self.name = statement
        self._database = database
        self._every = every
        self._arguments = arguments

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        [more] = await self._database.one(self.name, *self._arguments)
        self.due = 0.0 if more else time.monotonic() + self._every


def retention_duties(database: Database, options: RelayOptions) -> list[Stepping]:
    limits = options.retention, options.retention_size, options.dedupe_window
    return [
        Stepping(database, EVERY, "prune", *limits, STEP),
        Stepping(database, EVERY, "prune_records", options.retention, STEP // 2),
        Stepping(database, EVERY, "summarise_log"),
        Stepping(database, 1.0, "sweep_unwanted", 1000),
    ]
