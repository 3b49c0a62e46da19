"""Tells the parent and the database how a worker's routes are doing."""

from collections.abc import Sequence
from time import monotonic

from pool import Worker
from relay.store.claims import Claims
from relay.telemetry.counters import Sheet
from relay.worker.runners import Runners

EVERY = 0.5


class Reporter:
    def __init__(self, claims: Claims, worker: Worker) -> None:
        self._claims = claims
        self._sheet = Sheet(worker.counters)
        self._reported_at = 0.0

    def has_news(self, routes: Sequence[Runners]) -> bool:
        """While this holds, the pump keeps calling `report`, and a drain waits."""
        return any(runners.feed.trouble for runners in routes)

    async def report(self, routes: Sequence[Runners], *, at_once: bool) -> None:
        """Called at each turn of the pump, so it must cost next to nothing until it is time."""
        for runners in routes:
            self._sheet.write(runners.feed)
        is_time = at_once or monotonic() - self._reported_at >= EVERY
        for runners in routes:
            feed = runners.feed
            if (trouble := feed.trouble) and (is_time or trouble.pause):
                self._reported_at = monotonic()
                await self._claims.database.all(
                    "report_route", feed.ledger.route, trouble.error, trouble.unreachable, trouble.pause
                )
                if feed.trouble is trouble:
                    feed.trouble = None
