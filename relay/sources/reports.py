"""Tells the log and the table `source` how the reading of a broker goes."""

import contextlib
import logging
import time
from collections.abc import Sequence
from uuid import UUID

from pool import redact
from relay.sources.rows import Incoming, text
from relay.sources.source import Source
from relay.store.connection import Unavailable
from relay.store.database import Database

log = logging.getLogger("relay")

EVERY = 5.0
WELL_AFTER = 3.0
"""A source that has failed counts as well once it stores a message, or has stayed open for this long."""
LOSS_IS_SHOWN_FOR = 24 * 3600
MOST_CAUSES = 10


class Reports:
    def __init__(self, source: Source, database: Database, reader: UUID) -> None:
        self._source, self._database, self._reader = source, database, reader
        self._written: tuple[str, str | None] | None = None
        self._due = self._opened_at = 0.0
        self._last_sent_at: float | None = None
        self._cause: str | None = None
        self._logged: set[str] = set()
        self._failures = 0

    async def opening(self) -> None:
        """Raises Unavailable if the database takes no writes, so that nothing is fetched in vain."""
        await self._write("failing" if self._cause else "ok", None)
        self._opened_at = time.monotonic()

    async def read(self, stored: Sequence[Incoming]) -> None:
        if stored:
            self._last_sent_at = stored[-1].sent_at
        if trouble := self._source.trouble:
            self._note(trouble)
        elif self._cause and (stored or time.monotonic() > self._opened_at + WELL_AFTER):
            self.say(logging.INFO, "source.back", "is being read again")
            self._cause, self._failures = None, 0
            self._logged.clear()
        await self._report_losses()
        if self._is_due(state := "failing" if self._cause else "ok"):
            await self._write(state, await self._source.waiting())

    async def held_back(self, *, is_open: bool) -> None:
        if self._is_due("held_back"):
            await self._write("held_back", await self._source.waiting() if is_open else None)

    async def failed(self, cause: str) -> int:
        """Returns how many times in a row."""
        self._note(cause)
        self._failures += 1
        if self._database.connected and self._is_due("failing"):
            with contextlib.suppress(Unavailable):
                await self._write("failing", None)
        return self._failures

    def say(self, level: int, event: str, words: str) -> None:
        name = self._source.name
        log.log(level, "Source %s %s", name, words, extra={"event": event, "source": name})

    def _note(self, cause: str) -> None:
        self._cause = text(redact(cause)[:1000])
        if cause not in self._logged and len(self._logged) < MOST_CAUSES:
            self._logged.add(cause)
            self.say(logging.WARNING, "source.lost", f"will be tried again: {cause}")

    def _is_due(self, state: str) -> bool:
        return (state, self._cause) != self._written or time.monotonic() >= self._due

    async def _write(self, state: str, waiting: int | None) -> None:
        lag = None
        if waiting == 0:
            lag, self._last_sent_at = 0.0, None
        elif waiting and self._last_sent_at:
            lag = max(time.time() - self._last_sent_at, 0.0)
        source = self._source
        who = source.name, source.kind, self._reader
        await self._database.all("report_source", *who, state, self._cause, waiting, lag)
        self._written, self._due = (state, self._cause), time.monotonic() + EVERY

    async def _report_losses(self) -> None:
        name, losses = self._source.name, self._source.losses
        while losses:
            words = f"has missed messages: {text(losses[0])}"
            fix = "Have their sender send them again, and give the broker a longer retention."
            await self._database.all(
                "report_source_loss", f"source {name}", f"Source {name} {words}", fix, LOSS_IS_SHOWN_FOR
            )
            self.say(logging.ERROR, "source.overtaken", words)
            del losses[0]
