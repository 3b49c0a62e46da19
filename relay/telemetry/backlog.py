"""Counts the backlog a few pages at a time, so that heartbeats and waking never wait long."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from relay.store.database import Database

PAGES_A_STEP = 256
MOST_COUNTED = 10_000
SHORTEST_REST, LONGEST_REST = 2.0, 30.0
REST_FOR_EACH_SECOND = 100
"""So counting takes about a hundredth of one connection's time."""
MOST_REST_FOR_EACH_STEP = 0.25
"""A count of few steps that took long was waiting for something else."""


@dataclass(slots=True)
class Owed:
    pending: int = 0
    due: int = 0
    retrying: int = 0
    held_keys: int = 0
    oldest_seconds: float = 0.0
    waiting_seconds: float = 0.0
    """As `oldest_seconds`, but a long job on its first attempt is not waiting."""


@dataclass(frozen=True, slots=True)
class RouteState:
    owed: Owed
    name: str
    paused: bool
    unreachable: bool
    failing: bool
    to_customers: bool
    dead_letters: int


@dataclass(slots=True)
class Count:
    began: float
    run_pages: int | None
    outbox: int
    outbox_oldest_seconds: float
    unrouted: int
    routes: dict[int, RouteState] = field(default_factory=dict)


class BacklogCounter:
    """A count of more than one step is no snapshot: a run that moves meanwhile is missed or seen twice."""

    def __init__(self, database: Database) -> None:
        self.due = 0.0
        self.latest: Count | None = None
        self._database = database
        self._count: Count | None = None
        self._owed: defaultdict[int, Owed] = defaultdict(Owed)
        self._page = 0

    async def reconnected(self) -> None:
        self._count = None

    async def step(self) -> None:
        began = time.monotonic()
        self.due = began + SHORTEST_REST  # should this step fail
        if self._count is None:
            self._count = Count(began, *await self._database.one("count_unowned", MOST_COUNTED))
            self._owed, self._page, self.due = defaultdict(Owed), 0, 0.0
        elif self._page < (self._count.run_pages or 1):
            await self._count_runs(self._page if self._count.run_pages else None)
            self.due = 0.0
        else:
            count, self._count = self._count, None
            rows = await self._database.all("describe_routes", MOST_COUNTED)
            for id, blocked, *state in rows:
                self._owed[id].due = max(self._owed[id].due - blocked, 0)
                count.routes[id] = RouteState(self._owed[id], *state)
            self.latest, now = count, time.monotonic()
            steps = self._page // PAGES_A_STEP
            rest = min(REST_FOR_EACH_SECOND * (now - count.began), MOST_REST_FOR_EACH_STEP * steps)
            self.due = now + min(max(rest, SHORTEST_REST), LONGEST_REST)

    async def _count_runs(self, first_page: int | None) -> None:
        rows = await self._database.all("count_runs", first_page, PAGES_A_STEP)
        self._page += PAGES_A_STEP
        for route, pending, due, retrying, held_keys, oldest_seconds, waiting_seconds in rows:
            owed = self._owed[route]
            owed.pending += pending
            owed.due += due
            owed.retrying += retrying
            owed.held_keys += held_keys
            owed.oldest_seconds = max(owed.oldest_seconds, oldest_seconds)
            owed.waiting_seconds = max(owed.waiting_seconds, waiting_seconds)
