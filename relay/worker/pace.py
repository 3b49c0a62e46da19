"""How much to claim and to take in. Sizes follow what is measured, so nobody tunes them."""

import math

from relay.failures import backoff
from relay.store.claimed_runs import BYTES_A_READ as BYTES_A_READ

MOST_AHEAD = 8192
"""The most messages of a route that a worker holds beyond its free slots."""
MOST_BYTES_HELD = 18 << 20
"""By all of a worker's routes together. One message of the largest size does not use it up."""
OWN_BYTES = 1 << 20
"""A route that holds less may claim whatever the others hold, so that a slow one cannot stop it."""
MOST_AN_INTAKE = 16384
MOST_AN_INTAKE_BESIDE_WORK = 8192
"""A worker records nothing until its intake is over."""
SHORTEST_HORIZON = 0.08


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


def ahead(rate: float, horizon: float, message_bytes: int) -> int:
    """How many to hold beyond the free slots: what will start within `horizon` seconds."""
    return min(int(rate * horizon), MOST_AHEAD, 2 * BYTES_A_READ // max(message_bytes, 1))


def wanted(free_slots: int, startable: int, ahead: int, message_bytes: int, bytes_held: int) -> int:
    """The size of the next claim; 0 while at least half of what should be in hand still is."""
    if bytes_held >= MOST_BYTES_HELD or startable >= free_slots + (ahead + 1) // 2:
        return 0
    fits = max(BYTES_A_READ // max(message_bytes, 1), 1)
    return min(free_slots + ahead - startable, free_slots + MOST_AHEAD // 2, fits)


def next_intake_size(size: int, taken: int, more: bool, seconds: float, deadline: float) -> int:
    """Follows what fits in an intake while there is more, and shrinks long before one could be late."""
    if seconds > deadline / 8:
        return max(size // 2, 64)
    return min(max(2 * taken, 1024), MOST_AN_INTAKE) if more else size


def suspects_at_once(suspicion: int) -> int:
    """How many messages a spare worker has in hand. Each death narrows the company that a suspect keeps."""
    return {2: 64, 3: 8}.get(suspicion, 1)


class Window:
    """How many messages may be in flight. It widens only as those in flight prove to be waiting.

    So a worker whose handlers compute leaves the next message to a worker with a core to spare.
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
        return max(self.size - flying, 0)

    def claimed(self, now: float) -> None:
        self._claimed_at = now


class Breaker:
    """An unreachable destination's route backs off as a whole, and probes with one message at a time."""

    FIRST_DELAY, LONGEST_DELAY = 0.1, 5.0

    def __init__(self) -> None:
        self.probes = 0
        """Since the destination was last reached; 0 while all is well."""
        self.probe_at = 0.0

    def trip(self, now: float) -> None:
        if not self.probes:
            self.probe(now, 0.0)

    def probe(self, now: float, chance: float) -> None:
        self.probes += 1
        self.probe_at = now + backoff(self.probes, self.FIRST_DELAY, self.LONGEST_DELAY, chance)

    def reset(self) -> None:
        self.probes, self.probe_at = 0, 0.0
