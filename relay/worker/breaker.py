"""When a route backs off as a whole, and when it next probes. It does no I/O and reads no clock."""

import math
from collections.abc import Hashable
from typing import Literal

from relay.failures import backoff

KEYS_IN_A_ROW = 32
"""Once so many have failed with no success between them, the fault is taken to be the destination's."""
LONGEST_DELAY = 5.0
REMEMBERS_FOR = 300.0


class Breaker:
    def __init__(self, route_backoff: float) -> None:
        self.cause: Literal["unreachable", "failing"] | None = None
        """None while all is well."""
        self.probes = 0
        self.probe_at = 0.0
        self._scale = min(route_backoff, 1.0)
        self._failed: set[Hashable] = set()
        self._tolerated = KEYS_IN_A_ROW
        self._recovered_at = -math.inf

    def unreachable(self, now: float) -> None:
        self._trip("unreachable", now)

    def failed(self, key: Hashable, now: float) -> None:
        if self.cause is None:
            if not self._failed and now > self._recovered_at + REMEMBERS_FOR:
                self._tolerated = KEYS_IN_A_ROW
            self._failed.add(key)
            if len(self._failed) >= self._tolerated:
                self._trip("failing", now)

    def answered(self, now: float) -> None:
        """The destination took a message, or judged it on its merits."""
        if self.cause == "failing":
            # If it fails as many again soon, it fails some and takes others, as when first attempts fail.
            self._tolerated, self._recovered_at = min(self._tolerated * 8, 1 << 17), now
        self.cause, self.probes, self.probe_at = None, 0, 0.0
        self._failed.clear()

    def probed(self, now: float, chance: float) -> None:
        self.probes += 1
        scale = self._scale if self.cause == "failing" else 1.0
        self.probe_at = now + scale * backoff(self.probes, 0.1, LONGEST_DELAY, chance)

    def _trip(self, cause: Literal["unreachable", "failing"], now: float) -> None:
        self.cause = cause
        if not self.probes:
            self.probed(now, 0.0)
