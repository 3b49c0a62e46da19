"""When a worker counts as stuck. Plain values in, so any history can be tested."""

OVERDUE = 2.0
"""How long after its last slot's deadline a worker with a blocked loop is given up."""

LONGEST_TURN = 1.0
"""A longer gap between two looks means that the watcher itself was suspended."""


class StuckWatch:
    def __init__(self, now: float) -> None:
        self._looked = now
        self._stamp = 0.0
        self._suspended = 0.0
        self.silent = 0.0
        """Seconds for which the stamp has been seen to stand still."""
        self._unexcused = 0.0

    def look(self, now: float, stamp: float) -> None:
        gap, self._looked = now - self._looked, now
        if stamp != self._stamp:
            self._stamp = stamp
            self.silent = self._unexcused = self._suspended = 0.0
            return
        watched = gap if gap <= LONGEST_TURN else min(gap, LONGEST_TURN / 4)
        self.silent += watched
        self._unexcused += watched
        self._suspended += gap - watched

    def verdict(self, last_deadline: float, patience: float) -> str | None:
        """Why the worker is stuck, if it is. `last_deadline` is 0.0 when no slot is in use."""
        if not last_deadline:
            if self._unexcused > patience:
                return f"its loop has been blocked for {self.silent:.0f} s (heartbeat_timeout)"
            return None
        # A long call that has just freed its slot gets the whole patience to stamp again.
        self._unexcused = 0.0
        if self.silent > OVERDUE and self._looked - self._suspended > last_deadline + OVERDUE:
            return f"its loop has been blocked for {self.silent:.0f} s, past the timeout of all its work"
        return None
