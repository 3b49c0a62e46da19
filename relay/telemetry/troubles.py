"""What is stopped or dropped anywhere in the relay, for the metrics."""

import time
from collections import Counter
from typing import NamedTuple

from relay.store.database import Database
from relay.store.problems import Problems

EVERY = 3.0


class SourceState(NamedTuple):
    failing: bool
    waiting: int | None
    lag_seconds: float | None
    refused: int


class Troubles:
    def __init__(self, database: Database, own: Problems) -> None:
        self.due = 0.0
        self.sources: dict[str, SourceState] = {}
        self.dropped: dict[tuple[str, str], int] = {}
        """By route and by how they ended."""
        self._database = database
        self._own = own
        self._recorded: Counter[str] = Counter()

    def problems(self) -> Counter[str]:
        """By kind. The parent's own count too, since it may be unable to write them down."""
        return self._recorded | Counter(subject.partition(" ")[0] for subject in list(self._own.current))

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self.due = time.monotonic() + EVERY
        self._recorded = Counter(kind for (kind,) in await self._database.all("list_problems"))
        self.sources = {name: SourceState(*rest) for name, *rest in await self._database.all("count_sources")}
        drops = await self._database.all("count_dropped")
        self.dropped = {(route, how): count for route, how, count in drops}
