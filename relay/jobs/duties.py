"""What the parent does for jobs and groups. Any number of hosts may do it at once."""

import time

from relay.store.database import Database, Row

PARTS_A_STEP = 1000
LOOK_EVERY, LOOK_EVERY_WITH_NONE = 0.1, 1.0
PRUNE_STEP, PRUNE_EVERY = 2000, 5.0


class Groups:
    """Counts the parts that have ended, and enqueues the `then` of each group that has no more."""

    def __init__(self, database: Database) -> None:
        self.due = 0.0
        self._database = database

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        began = time.monotonic()
        any_open, more, _ = await self._database.one("groups_advance", PARTS_A_STEP, False)
        now = time.monotonic()
        self.due = now + (now - began if more else LOOK_EVERY if any_open else LOOK_EVERY_WITH_NONE)


async def groups_at_rest(database: Database) -> bool:
    """For `until_empty`: whether a look at every group found nothing to do."""
    _, more, fired = await database.one("groups_advance", PARTS_A_STEP, True)
    return not (more or fired)


class PruneJobs:
    def __init__(self, database: Database, retention: float) -> None:
        self.due = 0.0
        self._database = database
        self._retention = retention
        self._position: Row = (None, None)

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self._position = await self._database.one("jobs_prune", self._retention, PRUNE_STEP, *self._position)
        self.due = time.monotonic() + (PRUNE_EVERY if self._position[0] is None else 0.01)
