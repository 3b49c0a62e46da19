"""Vouches for this host's workers, and watches for other hosts' that stop beating."""

import time
from datetime import datetime

from pool import WatchedTime, Workers
from relay.parent.evictions import Evictions
from relay.store.database import Database

WHILE_JOINING, JOINS_WITHIN = 0.05, 10.0
"""How often to look for a new worker's row, and for how long at that pace."""


class Watch:
    """Tells which workers have stopped beating, by this host's own clock and only while it was looking.

    So no clock change, database outage or suspension of this host makes another's worker look dead.
    """

    def __init__(self, interval: float) -> None:
        self._time = WatchedTime(1.5 * interval)
        self._silent: dict[str, tuple[datetime, float]] = {}

    def look(self, now: float, beats: dict[str, tuple[datetime, float]]) -> list[str]:
        """`beats` has each worker's last beat and its timeout."""
        watched = self._time.look(now)
        before, self._silent = self._silent, {}
        for worker, (beat, _) in beats.items():
            last_beat, silence = before.get(worker, (None, 0.0))
            self._silent[worker] = beat, silence + watched if beat == last_beat else 0.0
        return [worker for worker, (_, silence) in self._silent.items() if silence >= beats[worker][1]]


class Heartbeats:
    def __init__(self, database: Database, workers: Workers, timeout: float, evictions: Evictions) -> None:
        self.due = 0.0
        self.interval = min(0.6, timeout / 5)
        self.route_ids: list[int] = []
        """The routes that this host's workers serve."""
        self.joined: set[str] = set()
        """This host's workers that the database knows."""
        self._database = database
        self._workers = workers
        self._timeout = timeout
        self._evictions = evictions
        self._watch = Watch(self.interval)
        self._beaten_at = -timeout
        self._complete_at = time.monotonic()
        evictions.on_evicted.append(self._hurry)

    @property
    def all_joined(self) -> bool:
        live = self._workers.live()
        return bool(live) and all(worker.id in self.joined for worker in live)

    def is_fresh(self) -> bool:
        return time.monotonic() - self._beaten_at < min(self._timeout, 5 * self.interval)

    async def reconnected(self) -> None:
        self.due, self._watch = 0.0, Watch(self.interval)

    async def step(self) -> None:
        began, live = time.monotonic(), {worker.id: worker for worker in self._workers.live()}
        self.due = began + self.interval
        try:
            rows = await self._database.all(
                "beat", list(live), [w.state for w in live.values()], self._timeout
            )
        except Exception:
            self._watch = Watch(self.interval)  # what stopped this beat may have stopped the others' too
            raise
        self._beaten_at = began
        beats = {worker: (beat, timeout) for worker, beat, timeout, _ in rows}
        self.route_ids = sorted({route for *_, routes in rows for route in routes}) or self.route_ids
        self.joined = live.keys() & beats.keys()
        for name, worker in live.items():
            if name in beats:
                worker.lease = began + self._timeout
            elif worker.state == "running":
                worker.wake()  # if it was evicted, it finds out and joins again
        if self.all_joined:
            self._complete_at = began
        elif began - self._complete_at < JOINS_WITHIN:
            self.due = min(self.due, began + WHILE_JOINING)

        others = {name: beats[name] for name in beats if name not in live}
        silent = self._watch.look(time.monotonic(), others)
        self._evictions.note_silent({name: beats[name][0] for name in silent})

    def _hurry(self) -> None:
        self.due = 0.0
