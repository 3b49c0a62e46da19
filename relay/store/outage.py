"""Waiting for the database to come back."""

import asyncio
import logging
import random

from relay.store.connection import Unavailable
from relay.worker.verdict import backoff

log = logging.getLogger("relay")


class Outage:
    """Backs off between tries, and logs each new cause once."""

    def __init__(self) -> None:
        self._failures = 0
        self._logged: set[str] = set()

    async def wait(self, error: Unavailable) -> None:
        self._failures += 1
        if str(error) not in self._logged and len(self._logged) < 10:
            self._logged.add(str(error))
            log.warning("Reconnecting to the database: %s", error, extra={"event": "database.lost"})
        await asyncio.sleep(backoff(self._failures, 0.02, 1.0, random.random()))

    def end(self) -> None:
        if self._failures:
            log.info("The database answers again", extra={"event": "database.back"})
            self._failures = 0
            self._logged.clear()
