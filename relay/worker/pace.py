"""How fast a route goes, and how many of its messages may be in flight. Both follow what is measured."""

import math


class Pace:
    """Messages finished for each second that the route was busy, with a short memory."""

    MEMORY = 0.1

    def __init__(self) -> None:
        self._messages = self._seconds = 0.0
        self._total_messages, self._total_seconds = 0, 0.0

    def observe(self, total_messages: int, total_seconds: float) -> None:
        seconds = total_seconds - self._total_seconds
        fade = math.exp(-seconds / self.MEMORY)
        self._messages = self._messages * fade + total_messages - self._total_messages
        self._seconds = self._seconds * fade + seconds
        self._total_messages, self._total_seconds = total_messages, total_seconds

    @property
    def rate(self) -> float:
        return self._messages / (self._seconds + 0.0005)  # a few quick messages prove little


class Window:
    """How many messages may be in flight. It widens while handlers wait on I/O.

    CPU-bound handlers get one at a time, so they spread over the workers.
    """

    def __init__(self, narrowest: int, widest: int, delay: float) -> None:
        self.size = self._narrowest = min(narrowest, widest)
        self._claimed_at = 0.0
        self._widest = widest
        self._delay = delay

    def free(self, now: float, flying: int, *, holding: bool) -> int:
        if not holding and now > self._claimed_at + 0.1:
            self.size = self._narrowest
        elif flying >= self.size and now >= self._claimed_at + self._delay:
            self.size = min(self.size * (2 if self._delay else 4), self._widest)
        # A wide window fills step by step, or one claim would take more than can start before it goes stale.
        return max(min(self.size - flying, max(flying, self._narrowest, 256)), 0)

    def claimed(self, now: float) -> None:
        self._claimed_at = now
