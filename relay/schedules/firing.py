"""Turns each occurrence of a schedule into a message, once across all hosts, by the database's clock."""

import logging
import math
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from pool import printable
from relay.store.database import Database

if TYPE_CHECKING:
    from relay.schedules.definitions import Schedule

log = logging.getLogger("relay")

LOOK_EVERY = 1.0
LOOK_AGAIN = 0.05
MOST_READ = 500
"""Of those that were added and are due soon."""
LAPSE = 10.0
"""How long a definition stays in force after the last host that had it was seen."""


class Stored(NamedTuple):
    timing: str
    fingerprint: str
    next_at: datetime | None
    seen_at: datetime
    last_at: datetime | None
    asked_at: datetime | None
    definition: dict[str, Any] | None
    """Of one that was added at run time."""


def first_occurrence(schedule: "Schedule", replaced: Stored | None, now: datetime) -> datetime:
    """A new timing applies from when the old one was last in force, and what the old one owes stays owed."""
    if replaced is None or replaced.next_at is None:
        return schedule.timing.after(now)
    if replaced.timing == schedule.timing.text or replaced.next_at <= now:
        return replaced.next_at
    return schedule.timing.after(max(replaced.seen_at, replaced.last_at or replaced.seen_at))


class Schedules:
    """Where hosts disagree about a schedule, the one that started last decides, for as long as it runs."""

    def __init__(self, database: Database, schedules: Sequence["Schedule"]) -> None:
        self.due = 0.0
        self._database = database
        self._schedules = {schedule.name: schedule for schedule in schedules}
        self._fingerprints = orjson.dumps({s.name: s.fingerprint for s in schedules})
        self._never_in_force = set(self._schedules)
        self._connected_at = math.inf

    async def reconnected(self) -> None:
        self.due, self._connected_at = 0.0, time.monotonic()

    async def step(self) -> None:
        now, stored = await self._read()
        if outdated := [s for s in self._schedules.values() if self._replaces(s, stored.get(s.name), now)]:
            await self._define(outdated, stored, now)
            now, stored = await self._read()
        read_at = time.monotonic()
        mine = {
            name: schedule
            for name, schedule in self._schedules.items()
            if name in stored and stored[name].fingerprint == schedule.fingerprint
        }
        self._never_in_force -= mine.keys()
        mine |= await self._added(stored)
        next_at = {name: moment for name in mine if (moment := stored[name].next_at)}
        due = [name for name, moment in next_at.items() if moment <= now or stored[name].asked_at]
        if due:
            next_at |= await self._fire([mine[name] for name in due], stored, now)

        waits = [(moment - now).total_seconds() for moment in next_at.values()]
        longest = LOOK_AGAIN if len(stored) - len(self._schedules) >= MOST_READ else LOOK_EVERY
        self.due = read_at + min([longest, *(wait if wait > 0 else LOOK_AGAIN for wait in waits)])

    async def _added(self, stored: dict[str, Stored]) -> dict[str, "Schedule"]:
        """Reads the definitions that were added at run time, and gives each new one its first time."""
        usable, planned = {}, []
        for name, row in stored.items():
            if row.definition is None:
                continue
            from relay.schedules.definitions import stored_schedule  # cron's parser is slow to import

            which = {"name": name, "fingerprint": row.fingerprint}
            try:
                usable[name] = schedule = stored_schedule(name, row.definition)
            except ValueError as error:
                planned.append(which | {"fault": printable(str(error))[:500]})
                continue
            if row.next_at is None:
                stored[name] = row._replace(next_at=(first := schedule.timing.after(row.seen_at)))
                planned.append(which | {"timing": schedule.timing.text, "next_at": first.isoformat()})
        if planned:
            await self._database.all("plan_schedules", orjson.dumps(planned))
        return usable

    def _replaces(self, schedule: "Schedule", stored: Stored | None, now: datetime) -> bool:
        if stored is None:
            return True
        if stored.fingerprint == schedule.fingerprint:
            return False
        # After an outage every definition looks lapsed, so its hosts get time to come back.
        watched = time.monotonic() - self._connected_at >= LAPSE
        lapsed = watched and now - stored.seen_at >= timedelta(seconds=LAPSE)
        return lapsed or schedule.name in self._never_in_force

    async def _read(self) -> tuple[datetime, dict[str, Stored]]:
        rows = await self._database.all("read_schedules", self._fingerprints, MOST_READ)
        return rows[0][0], {name: Stored(*rest) for _, name, *rest in rows if name is not None}

    async def _define(self, schedules: list["Schedule"], stored: dict[str, Stored], now: datetime) -> None:
        definitions = []
        for schedule in schedules:
            old = stored.get(schedule.name)
            definitions.append(
                {
                    "name": schedule.name,
                    "timing": schedule.timing.text,
                    "topic": schedule.topic,
                    "fingerprint": schedule.fingerprint,
                    "next_at": first_occurrence(schedule, old, now),
                    "old_fingerprint": old and old.fingerprint,
                    "old_next_at": old and old.next_at,
                }
            )
        for (name,) in await self._database.all("define_schedules", orjson.dumps(definitions)):
            self._never_in_force.discard(name)
            timing = self._schedules[name].timing.text
            log.info("Schedule %s is now %s", name, timing, extra={"event": "schedule.defined"})

    async def _fire(
        self, due: list["Schedule"], stored: dict[str, Stored], now: datetime
    ) -> dict[str, datetime]:
        """However many occurrences were missed, one message stands for them. Returns the next of each."""
        claims = []
        for schedule in due:
            row = stored[schedule.name]
            due_at = row.next_at if row.next_at and row.next_at <= now else None
            claim = {
                "name": schedule.name,
                "fingerprint": row.fingerprint,
                "due_at": due_at,
                "asked_at": row.asked_at,
                "next_at": schedule.timing.after(now),
                "overlap": schedule.overlap,
            }
            claims.append(claim | schedule.message(due_at or now).columns())
        claimed = await self._database.all("fire_schedules", orjson.dumps(claims))
        for name, _, fired, skipped in claimed:
            if fired:
                log.debug("Schedule %s fired", name, extra={"event": "schedule.fired"})
            elif skipped:
                text = "Schedule %s skipped a time, since its last message is unfinished"
                log.info(text, name, extra={"event": "schedule.skipped"})
        return {name: next_at for name, next_at, *_ in claimed}
