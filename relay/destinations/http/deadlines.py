"""One timer for every request's timeout. A timer for each would cost a third as much as the request."""

import asyncio
from time import monotonic

from relay.destinations.http.connection import Connection, HttpError
from relay.destinations.http.url import Origin


class Deadlines:
    def __init__(self, seconds: float) -> None:
        self.watched: dict[Connection, tuple[float, Origin]] = {}
        """Soonest first, since all have the same time."""
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, connection: Connection, origin: Origin) -> None:
        self.watched[connection] = monotonic() + self._seconds, origin
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        now, self._timer = monotonic(), None
        for connection, (deadline, origin) in list(self.watched.items()):
            if deadline > now:
                self._timer = asyncio.get_running_loop().call_later(max(deadline - now, 0.02), self._expire)
                return
            connection.cut_short(HttpError(f"{origin} did not answer within {self._seconds:g} s"))
