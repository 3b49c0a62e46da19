"""Turns each occurrence of a schedule into a message, once across all hosts, by the database's clock."""

import logging
import math
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

import orjson

from relay.store.database import Database

if TYPE_CHECKING:
    from relay.schedules.definitions import Schedule

log = logging.getLogger("relay")

LOOK_EVERY = 2.0
LOOK_EVERY_WITH_NONE = 3600.0
"""A host with no schedules only forgets those that were removed."""
LOOK_AGAIN = 0.05
LAPSE = 10.0
"""How long a definition stays in force after the last host that had it was seen."""


class Stored(NamedTuple):
    timing: str
    fingerprint: str
    next_at: datetime
    seen_at: datetime
    last_at: datetime | None


def first_occurrence(schedule: "Schedule", replaced: Stored | None, now: datetime) -> datetime:
    """A new timing applies from when the old one was last in force, and what the old one owes stays owed."""
    if replaced is None:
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
        next_at = {
            name: row.next_at
            for name, row in stored.items()
            if row.fingerprint == self._schedules[name].fingerprint
        }
        self._never_in_force -= next_at.keys()
        read_at = time.monotonic()
        if due := {name: moment for name, moment in next_at.items() if moment <= now}:
            next_at |= await self._fire(due, now)

        waits = [(moment - now).total_seconds() for moment in next_at.values()]
        longest = LOOK_EVERY if self._schedules else LOOK_EVERY_WITH_NONE
        self.due = read_at + min([longest, *(wait if wait > 0 else LOOK_AGAIN for wait in waits)])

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
        rows = await self._database.all("read_schedules", self._fingerprints)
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

    async def _fire(self, due: dict[str, datetime], now: datetime) -> dict[str, datetime]:
        """However many occurrences were missed, one message stands for them. Returns the next of each."""
        following = {name: self._schedules[name].timing.after(now) for name in due}
        claims = [
            {
                "name": name,
                "fingerprint": self._schedules[name].fingerprint,
                "due_at": due_at,
                "next_at": following[name],
                **self._schedules[name].message(due_at),
            }
            for name, due_at in due.items()
        ]
        fired = await self._database.all("fire_schedules", orjson.dumps(claims))
        for (name,) in fired:
            log.debug("Schedule %s fired", name, extra={"event": "schedule.fired"})
        return {name: following[name] for (name,) in fired}
