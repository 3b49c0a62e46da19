"""Writes a host's share of the table `traffic`, and its workers' `heartbeat.activity`."""

import time
from collections import Counter

import orjson

from pool import Workers
from relay.store.database import Database
from relay.telemetry.backlog import BacklogCounter
from relay.telemetry.counters import OUTCOMES, Activity, Counters

EVERY = 1.0
SAMPLE = 1000
"""The most new messages that one step reads to learn their routes."""


class Recorder:
    def __init__(self, database: Database, workers: Workers, tally: Counters, census: BacklogCounter) -> None:
        self.due = 0.0
        self._database = database
        self._tally = tally
        self._census = census
        self._totals: dict[int, Counter[str]] = {}
        self._activity: dict[str, dict[int, Activity]] = {}
        workers.on_exit(self._hurry)

    async def reconnected(self) -> None:
        pass

    async def step(self) -> None:
        self.due = time.monotonic() + EVERY
        await self._record_traffic()
        await self._record_activity()

    def _hurry(self, _: object) -> None:
        """The host may be about to exit too."""
        self.due = 0.0

    async def _record_traffic(self) -> None:
        totals = self._tally.totals()
        news = {route: counts - self._totals.get(route, Counter()) for route, counts in totals.items()}
        states = self._census.latest.routes if self._census.latest else {}
        lags = {route: state.owed.oldest_seconds for route, state in states.items()}
        rows = [
            {"route": route, "lag_seconds": lags.get(route, 0.0)}
            | {outcome: news[route][outcome] if route in news else 0 for outcome in OUTCOMES}
            for route in news.keys() | lags.keys()
            if news.get(route) or lags.get(route)
        ]
        await self._database.one("record_traffic", orjson.dumps(rows), SAMPLE)
        self._totals = totals

    async def _record_activity(self) -> None:
        activity = self._tally.activity()
        if changed := {id: doing for id, doing in activity.items() if doing != self._activity.get(id, {})}:
            await self._database.all("record_activity", orjson.dumps(changed, option=orjson.OPT_NON_STR_KEYS))
        self._activity = activity
