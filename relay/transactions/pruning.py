"""Deletes the receipts of messages that cannot come again."""

import time
from collections.abc import Callable, Sequence

from relay.store.database import Database
from relay.store.duty import Duty

PRUNE_STEP = 2000
PRUNE_EVERY = 2.0


def with_pruning(duties: Sequence[Callable[[Database], Duty]]) -> list[Callable[[Database], Duty]]:
    """For a feature that writes receipts. One duty serves them all."""
    return list(dict.fromkeys([*duties, PruneReceipts]))


class PruneReceipts:
    """A duty of the parent."""

    def __init__(self, database: Database) -> None:
        self.due = 0.0
        self._database = database
        self._position = 0, 0

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self.due = time.monotonic() + PRUNE_EVERY
        route, seq = await self._database.one("receipts_prune", *self._position, PRUNE_STEP)
        self._position = (0, 0) if route is None else (route, seq)
        if route is not None:
            self.due = 0.0
