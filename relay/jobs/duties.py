"""What the parent does for jobs and groups. Any number of hosts may do it at once."""

import time
from uuid import UUID

from relay.store.database import Database, Row

GROUPS_A_STEP = 500
LOOK_EVERY, LOOK_EVERY_WITH_NONE = 0.1, 1.0
PRUNE_STEP, PRUNE_EVERY = 2000, 5.0


class Groups:
    """Counts the parts that have ended, and enqueues the `then` of each group that has no more."""

    def __init__(self, database: Database) -> None:
        self.due = 0.0
        self._database = database
        self._position: UUID | None = None

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        began, resumed = time.monotonic(), self._position is not None
        self._position, any_open, _ = await self._database.one(
            "groups_advance", self._position, GROUPS_A_STEP
        )
        now = time.monotonic()
        if self._position is not None:
            self.due = now + 4 * (now - began)  # however many groups wait, a fifth of the time at most
        else:
            self.due = now + (LOOK_EVERY if any_open or resumed else LOOK_EVERY_WITH_NONE)


async def groups_at_rest(database: Database) -> bool:
    """For `until_empty`: whether a look at every group finds none that has ended."""
    position = None
    while True:
        position, _, ended = await database.one("groups_advance", position, GROUPS_A_STEP)
        if ended or position is None:
            return not ended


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
