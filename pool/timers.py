"""`host.every`: a service that calls a function on a fixed grid of times."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from pool.dependencies import Scopes
from pool.errors import describe
from pool.lifetime import Stopping
from pool.service import BackgroundService, call_off_loop

log = logging.getLogger("pool")

SHORTEST_INTERVAL = 0.001


def next_tick(last: float, interval: float, now: float) -> float:
    """The first point on the grid after both `last` and `now`: ticks that were missed are skipped."""
    return last + interval * max(1, math.floor((now - last) / interval) + 1)


def timer(
    name: str, function: Callable[..., Any], interval: float, at_start: bool, stuck_after: float | None
) -> type[BackgroundService]:
    longest_sleep = (stuck_after or math.inf) / 2

    class Timer(BackgroundService):
        def __init__(self, scopes: Scopes) -> None:
            self._tick = scopes.bind(function)

        async def run(self, stopping: Stopping) -> None:
            due = time.monotonic() + (0 if at_start else interval)
            # An event loop rounds to the millisecond, and would spin on a shorter sleep.
            while await stopping.sleep(min(max(due - time.monotonic(), SHORTEST_INTERVAL), longest_sleep)):
                self.beat()
                if time.monotonic() < due:
                    continue
                try:
                    await call_off_loop(self._tick)
                except (Exception, SystemExit) as error:
                    log.exception("%s failed: %s", name, describe(error), extra={"event": "timer.failed"})
                self.beat()
                due = next_tick(due, interval, time.monotonic())

    return Timer
