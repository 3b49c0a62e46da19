"""Measuring how long something else has been silent, without blaming it for our own pauses."""


class WatchedTime:
    """Counts only the time for which the watcher was looking.

    A long gap between two looks means that this process was suspended or cut off, and whatever it
    watches probably was too. So such a gap counts as `longest_gap` seconds and no more.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._looked_at: float | None = None

    def look(self, now: float) -> float:
        """The seconds that count since the last look. The first look gives 0."""
        before, self._looked_at = self._looked_at, now
        return 0.0 if before is None else min(now - before, self._longest_gap)
