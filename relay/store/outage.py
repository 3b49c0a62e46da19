"""Waiting for the database to come back, or to stop refusing a statement."""

import asyncio
import logging
import random

from relay.store.connection import Refused, Unavailable

log = logging.getLogger("relay")


class Outage:
    """Backs off between tries, and logs each new cause once."""

    def __init__(self) -> None:
        self._failures = 0
        self._logged: set[str] = set()

    async def wait(self, error: Unavailable) -> None:
        self._failures += 1
        is_brief = isinstance(error, Refused) and error.is_passing and self._failures < 5
        if not is_brief and str(error) not in self._logged and len(self._logged) < 10:
            self._logged.add(str(error))
            if isinstance(error, Refused):
                text = "The database refused a statement: %s. %s"
                log.error(text, error, error.fix, extra={"event": "database.refused"})
            else:
                log.warning("Reconnecting to the database: %s", error, extra={"event": "database.lost"})
        await asyncio.sleep(pause_after(self._failures, 0.02, 1.0))

    def end(self) -> None:
        self._failures = 0
        if self._logged:
            log.info("The database answers again", extra={"event": "database.back"})
            self._logged.clear()


def pause_after(failures: int, first: float, longest: float) -> float:
    """Doubles with each failure. The jitter keeps processes from all trying again at once."""
    return min(first * 2.0 ** min(failures - 1, 20), longest) * random.uniform(0.5, 1.0)
