"""A worker's running totals and histograms, kept in the memory that it shares with its parent.

The parent can read them while the worker is blocked, or after it has died.
"""

import time
from bisect import bisect_left, bisect_right

BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 60, 300, 1800)
"""The histograms' upper bounds, in seconds."""

# The columns of a route's row. A histogram has a running count up to each bound, one of all, and a sum.
ROUTE, TIMEOUT, DELIVERED, FAILED, DEAD, HANDLING = range(6)
HISTOGRAM_WIDTH = len(BOUNDS) + 2
DELIVERY = HANDLING + HISTOGRAM_WIDTH
WIDTH = DELIVERY + HISTOGRAM_WIDTH


class Meter:
    """One route's row. A message costs two appends to a list, which any thread may make."""

    def __init__(self, row: "memoryview[float]", timeout: float) -> None:
        self.durations: list[float] = []
        """The seconds that each attempt took."""
        self.enqueued: list[float] = []
        """When each delivered message was enqueued, in seconds since the epoch."""
        self._row = row
        row[TIMEOUT] = timeout

    def write(self, route: int, delivered: int, failed: int, dead: int) -> None:
        """Takes running totals, and empties the two lists into the histograms."""
        row = self._row
        row[ROUTE], row[DELIVERED], row[FAILED], row[DEAD] = route, delivered, failed, dead
        if self.durations:
            seconds = _drain(self.durations)
            if max(seconds) > BOUNDS[0]:  # only quick handlers would feel the cost of sorting
                seconds.sort()
            self._add(
                HANDLING, [bisect_right(seconds, bound) for bound in BOUNDS], len(seconds), sum(seconds)
            )
        if self.enqueued:
            moments, now = _drain(self.enqueued), time.time()
            moments.sort()
            count = len(moments)
            within = [count - bisect_left(moments, now - bound) for bound in BOUNDS]
            # The database's clock may be ahead of ours.
            self._add(DELIVERY, within, count, max(count * now - sum(moments), 0))

    def _add(self, start: int, within: list[int], count: int, seconds: float) -> None:
        row = self._row
        for column, more in enumerate([*within, count, seconds], start):
            row[column] += more


class Sheet:
    """Hands out a worker's rows, from the top."""

    def __init__(self, counters: "memoryview[float]") -> None:
        self._unused = counters

    def meter(self, timeout: float) -> Meter:
        row, self._unused = self._unused[:WIDTH], self._unused[WIDTH:]
        return Meter(row, timeout)


def _drain(values: list[float]) -> list[float]:
    """Leaves what another thread appends meanwhile."""
    taken = values[:]
    del values[: len(taken)]
    return taken
