"""What a host's workers have done and are doing, as their parent reads it from their meters."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

from pool import WorkerExit, WorkerHandle, Workers
from relay.telemetry.meter import DEAD, DELIVERED, FAILED, ROUTE, TIMEOUT, WIDTH

OUTCOMES = {"delivered": DELIVERED, "failed": FAILED, "dead": DEAD}

Rows = dict[int, list[float]]
"""A meter's columns, by route id."""


@dataclass(slots=True)
class Activity:
    in_flight: int = 0
    oldest_seconds: float = 0.0
    oldest_seq: int | None = None
    overdue: bool = False
    """Whether the oldest attempt is past its timeout."""
    blocked_seconds: int = 0
    """How long the worker's event loop has stood still."""


class Counters:
    """Its totals only ever rise, whichever workers come and go."""

    def __init__(self, workers: Workers) -> None:
        self.exits = Counter({"stopped": 0, "crashed": 0, "stuck": 0})
        self._workers = workers
        self._of_ended: Rows = {}
        self._last_read: dict[str, Rows] = {}
        workers.on_exit(self._note_exit)

    def totals(self) -> Rows:
        for worker in self._workers.live():
            self._last_read[worker.id] = _rows(worker.counters)
        return _sum(self._of_ended, *self._last_read.values())

    def activity(self) -> dict[str, dict[int, Activity]]:
        """By worker and route id."""
        return {worker.id: _activity(worker) for worker in self._workers.live()}

    def _note_exit(self, ended: WorkerExit) -> None:
        self.exits[ended.cause] += 1
        self._of_ended = _sum(self._of_ended, _rows(ended.counters))
        self._last_read.pop(ended.id, None)


def _rows(counters: Sequence[float]) -> Rows:
    rows: Rows = {}
    for start in range(0, len(counters) - WIDTH + 1, WIDTH):
        if not counters[start + TIMEOUT]:  # no meter has this row
            break
        if route := int(counters[start + ROUTE]):  # else the worker has yet to join
            rows[route] = list(counters[start : start + WIDTH])
    return rows


def _sum(*parts: Rows) -> Rows:
    total: Rows = {}
    for rows in parts:
        for route, row in rows.items():
            total[route] = list(map(add, total[route], row)) if route in total else row
    return total


def _activity(worker: WorkerHandle) -> dict[int, Activity]:
    rows, now = _rows(worker.counters), time.monotonic()
    found: dict[int, Activity] = {}
    blocked = int(worker.blocked_seconds)
    for route, seq, deadline in sorted(worker.in_hand(), key=lambda mark: mark[2]):
        if route not in found:
            began = deadline - rows[route][TIMEOUT] if route in rows else now
            found[route] = Activity(0, round(max(now - began, 0), 3), seq, now > deadline, blocked)
        found[route].in_flight += 1
    return found
