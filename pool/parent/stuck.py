"""When a worker counts as stuck. Plain values in, so any history can be tested."""

from pool.watching import WatchedTime

OVERDUE = 2.0
"""How long after its last slot's deadline a worker with a blocked loop is given up."""

LONGEST_GAP = 0.5
"""A longer gap between two looks means that the watcher itself was suspended."""


class StuckWatch:
    def __init__(self, now: float) -> None:
        self._watched = WatchedTime(LONGEST_GAP)
        self._watched.look(now)
        self._turned_at = 0.0
        self._clock = now
        """The time, less the suspensions since the worker's loop last turned."""
        self.silent = 0.0
        """Seconds for which the loop has been seen to stand still."""
        self._unexcused = 0.0

    def look(self, now: float, turned_at: float) -> None:
        watched = self._watched.look(now)
        if turned_at != self._turned_at:
            self._turned_at, self._clock = turned_at, now
            self.silent = self._unexcused = 0.0
            return
        self.silent += watched
        self._unexcused += watched
        self._clock += watched

    def is_blocked_past(self, deadline: float) -> bool:
        return self.silent > OVERDUE and self._clock > deadline + OVERDUE

    def verdict(self, last_deadline: float, patience: float) -> str | None:
        """Why the worker is stuck, if it is. `last_deadline` is 0.0 when no slot is in use."""
        if not last_deadline:
            if self._unexcused > patience:
                return f"its loop has been blocked for {self.silent:.0f} s (heartbeat_timeout)"
            return None
        # A long call that has just freed its slot gets the whole patience to turn again.
        self._unexcused = 0.0
        if self.is_blocked_past(last_deadline):
            return f"its loop has been blocked for {self.silent:.0f} s, past the timeout of all its work"
        return None
