"""What a host's workers have done and are doing, passed to their parent in shared memory.

A worker copies its ledgers' running totals there, so nothing is added to a message's path, and the
parent can still read them while the worker is blocked or after it has died.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pool import WorkerExit, WorkerHandle, Workers

if TYPE_CHECKING:
    from relay.worker.route_work import RouteWork

_ROUTE, _TIMEOUT, _DELIVERED, _FAILED, _DEAD, _WIDTH = range(6)
OUTCOMES = {"delivered": _DELIVERED, "failed": _FAILED, "dead": _DEAD}


class Sheet:
    """The worker's side: a row for each route, filled from the top."""

    def __init__(self, counters: "memoryview[float]") -> None:
        self._counters = counters
        self._rows: dict[RouteWork, memoryview[float]] = {}

    def write(self, feed: "RouteWork") -> None:
        ledger = feed.ledger
        if (row := self._rows.get(feed)) is None:
            if not ledger.route:  # not joined yet
                return
            row = self._rows[feed] = self._counters[len(self._rows) * _WIDTH :][:_WIDTH]
            row[_TIMEOUT] = feed.options.timeout
        row[_ROUTE] = ledger.route
        row[_DELIVERED] = ledger.acknowledged
        row[_FAILED] = ledger.failed
        row[_DEAD] = ledger.dead


@dataclass(slots=True)
class Activity:
    in_flight: int = 0
    oldest_seconds: float = 0.0


class Counters:
    """The parent's side. Its totals only ever rise, whichever workers come and go."""

    def __init__(self, workers: Workers) -> None:
        self.exits = Counter({"stopped": 0, "crashed": 0, "stuck": 0})
        self._workers = workers
        self._totals: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._last_read: dict[str, Counter[tuple[int, str]]] = {}
        workers.on_exit(self._note_exit)

    def totals(self) -> dict[int, Counter[str]]:
        """Each of OUTCOMES, by route id."""
        for worker in self._workers.live():
            self._read(worker)
        return {route: counts.copy() for route, counts in self._totals.items()}

    def activity(self) -> dict[str, dict[int, Activity]]:
        """By worker and route id."""
        return {worker.id: _activity(worker) for worker in self._workers.live()}

    def _note_exit(self, ended: WorkerExit) -> None:
        self.exits[ended.cause] += 1
        self._read(ended)
        del self._last_read[ended.id]

    def _read(self, worker: WorkerHandle | WorkerExit) -> None:
        last = self._last_read.setdefault(worker.id, Counter())
        for nth, row in enumerate(_rows(worker.counters)):
            for outcome, column in OUTCOMES.items():
                count = int(row[column])
                self._totals[int(row[_ROUTE])][outcome] += count - last[nth, outcome]
                last[nth, outcome] = count


def _rows(counters: Sequence[float]) -> Iterator[Sequence[float]]:
    for start in range(0, len(counters), _WIDTH):
        if not counters[start + _ROUTE]:
            return
        yield counters[start : start + _WIDTH]


def _activity(worker: WorkerHandle) -> dict[int, Activity]:
    timeouts = {int(row[_ROUTE]): row[_TIMEOUT] for row in _rows(worker.counters)}
    found: defaultdict[int, Activity] = defaultdict(Activity)
    now = time.monotonic()
    for route, deadline in worker.in_hand():
        doing = found[route]
        doing.in_flight += 1
        doing.oldest_seconds = max(doing.oldest_seconds, round(now - deadline + timeouts.get(route, 0.0), 3))
    return dict(found)
