"""Writes a host's share of the table `traffic`, its workers' `heartbeat.activity`, and their exits."""

import time
from collections import deque

import orjson

from pool import WorkerExit, Workers
from relay.store.database import Database
from relay.store.problems import host_name
from relay.telemetry.backlog import BacklogCounter
from relay.telemetry.counters import OUTCOMES, Activity, Counters, Rows

EVERY = 1.0
SAMPLE = 1000
"""The most new messages that one step reads to learn their routes."""
EXITS_KEPT = 100
"""Of each cause, so that routine recycling does not push the crashes out."""
MESSAGES_NAMED = 5


class Recorder:
    def __init__(
        self, database: Database, workers: Workers, counters: Counters, backlog: BacklogCounter
    ) -> None:
        self.due = 0.0
        self._database = database
        self._counters = counters
        self._backlog = backlog
        self._totals: Rows = {}
        self._activity: dict[str, dict[int, Activity]] = {}
        self._exits: deque[tuple[object, ...]] = deque(maxlen=EXITS_KEPT)
        self._host = host_name()
        workers.on_exit(self._note_exit)

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self.due = time.monotonic() + EVERY
        try:
            await self._record_traffic()
        finally:  # a lock on one table must not leave the others out of date
            await self._record_activity()
            await self._record_exits()

    async def _record_exits(self) -> None:
        while self._exits:
            await self._database.one("record_exit", self._host, EXITS_KEPT, *self._exits[0])
            self._exits.popleft()

    def _note_exit(self, ended: WorkerExit) -> None:
        named = orjson.dumps(ended.marks[:MESSAGES_NAMED])
        self._exits.append((ended.id, ended.pid, ended.cause, ended.detail, len(ended.marks), named))
        self.due = 0.0  # the host may be about to exit too

    async def _record_traffic(self) -> None:
        totals = self._counters.totals()
        states = self._backlog.latest.routes if self._backlog.latest else {}
        rows = []
        for route in totals.keys() | states.keys():
            now, before = totals.get(route), self._totals.get(route)
            row: dict[str, float] = {
                outcome: int((now[column] if now else 0) - (before[column] if before else 0))
                for outcome, column in OUTCOMES.items()
            }
            row["lag_seconds"] = states[route].owed.oldest_seconds if route in states else 0.0
            if any(row.values()):
                rows.append(row | {"route": route, "attempt_seconds": self._longest_attempt(route)})
        await self._database.one("record_traffic", orjson.dumps(rows), SAMPLE)
        self._totals = totals

    def _longest_attempt(self, route: int) -> float:
        """As of the last step, so it covers an attempt that has just timed out."""
        return max(
            (doing[route].oldest_seconds for doing in self._activity.values() if route in doing), default=0
        )

    async def _record_activity(self) -> None:
        activity = self._counters.activity()
        if changed := {id: doing for id, doing in activity.items() if doing != self._activity.get(id, {})}:
            await self._database.all("record_activity", orjson.dumps(changed, option=orjson.OPT_NON_STR_KEYS))
        self._activity = activity
