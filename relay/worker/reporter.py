"""Tells the parent and the database how a worker's routes are doing."""

from collections.abc import Sequence
from time import monotonic

from relay.store.connection import Refused
from relay.store.database import Database
from relay.store.problems import Problems
from relay.worker.route_work import RouteWork
from relay.worker.runners import Runners

EVERY = 0.5


class Reporter:
    def __init__(self, database: Database, problems: Problems) -> None:
        self._database = database
        self._problems = problems
        self._next_at = 0.0
        self._was_refused = False

    def has_news(self, routes: Sequence[Runners]) -> bool:
        """While this holds, the claim loop keeps calling `report`, and a drain waits."""
        return any(runners.work.health.news for runners in routes)

    async def report(self, routes: Sequence[Runners], *, at_once: bool) -> None:
        """Called at each turn of the claim loop, so it must cost next to nothing until it is time."""
        is_time = monotonic() >= self._next_at
        for runners in routes:
            runners.write_counters()
            if runners.work.health.fault:
                with runners.work.lock:
                    runners.work.health.report_fault(self._problems, monotonic())
            news = runners.work.health.news
            if news and (is_time or ((at_once or news.stops_claims) and not self._was_refused)):
                self._next_at = monotonic() + EVERY
                try:
                    await tell_news(self._database, runners.work)
                except Refused:  # a locked route must not stop the others
                    self._was_refused, is_time = True, False
                else:
                    self._was_refused = False


async def tell_news(database: Database, work: RouteWork) -> None:
    if news := work.health.news:
        now = monotonic()
        rest = news.slow_until - now if news.slow_until > now else None
        arguments = (
            news.error,
            news.unreachable,
            news.pause,
            rest,
            news.silent_since and now - news.silent_since,
        )
        await database.briefly("route_news", work.claimed.route, *arguments)
        with work.lock:
            if work.health.news is news:
                work.health.news = None
