"""Vouches for this host's workers, and frees the runs of any worker that is gone."""

import logging
import time
from collections import deque
from collections.abc import Callable
from datetime import datetime

from pool import WorkerExit, Workers
from relay.store.database import Database

log = logging.getLogger("relay")


class Watch:
    """Tells which workers have stopped beating, by this host's own clock and only while it was looking.

    So no clock change, database outage or suspension of this host makes another's worker look dead.
    """

    def __init__(self, interval: float) -> None:
        self._longest_gap = 1.5 * interval
        self._looked_at = 0.0
        self._silent: dict[str, tuple[datetime, float]] = {}

    def look(self, now: float, beats: dict[str, tuple[datetime, float]]) -> list[str]:
        """`beats` has each worker's last beat and its timeout."""
        watched, self._looked_at = min(now - self._looked_at, self._longest_gap), now
        before, self._silent = self._silent, {}
        for worker, (beat, _) in beats.items():
            last_beat, silence = before.get(worker, (None, 0.0))
            self._silent[worker] = beat, silence + watched if beat == last_beat else 0.0
        return [worker for worker, (_, silence) in self._silent.items() if silence >= beats[worker][1]]


class Heartbeats:
    def __init__(
        self, database: Database, workers: Workers, timeout: float, nudge: Callable[[], object]
    ) -> None:
        self.due = 0.0
        self.route_ids: list[int] = []
        """The routes that this host's workers serve."""
        self.all_joined = False
        self.exited: deque[WorkerExit] = deque()
        self.on_evicted: Callable[[], object] = lambda: None
        self._database = database
        self._workers = workers
        self._timeout = timeout
        self._interval = min(0.6, timeout / 5)
        self._nudge = nudge
        self._watch = Watch(self._interval)
        self._beaten_at = -timeout
        workers.on_exit(self._note_exit)

    def is_fresh(self) -> bool:
        return time.monotonic() - self._beaten_at < min(self._timeout, 5 * self._interval)

    async def reconnected(self) -> None:
        self.due, self._watch = 0.0, Watch(self._interval)

    async def step(self) -> None:
        self.due = time.monotonic() + self._interval
        try:
            while self.exited:
                await self._evict_own(self.exited[0])
                self.exited.popleft()
            await self._beat()
        except BaseException:
            self.due = 0.0
            raise

    def _note_exit(self, ended: WorkerExit) -> None:
        self.exited.append(ended)
        self.due = 0.0
        self._nudge()

    async def _evict_own(self, ended: WorkerExit) -> None:
        marks = [] if ended.cause == "stopped" else ended.marks
        routes, seqs = [route for route, _ in marks], [seq for _, seq in marks]
        cause = "ran past its timeout, and its worker was killed" if ended.cause == "stuck" else None
        await self._evict(ended.id, None, routes, seqs, cause or f"killed its worker ({ended.detail})")

    async def _beat(self) -> None:
        began, live = time.monotonic(), {worker.id: worker for worker in self._workers.live()}
        rows = await self._database.all("beat", list(live), [w.state for w in live.values()], self._timeout)
        self._beaten_at = began
        beats = {worker: (beat, timeout) for worker, beat, timeout, _ in rows}
        self.route_ids = sorted({route for *_, routes in rows for route in routes}) or self.route_ids
        self.all_joined = bool(live) and all(name in beats for name in live)
        for name, worker in live.items():
            if name in beats:
                worker.lease = began + self._timeout
            elif worker.state == "running":
                worker.wake()  # if it was evicted, it finds out and joins again
        if not self.all_joined:
            self.due = min(self.due, began + 0.05)

        for name in self._watch.look(
            time.monotonic(), {name: beats[name] for name in beats if name not in live}
        ):
            if await self._evict(name, beats[name][0], None, None, "its host vanished while running it"):
                text = "Worker %s of another host has stopped beating, and its messages move on"
                log.warning(text, name, extra={"event": "worker.vanished"})

    async def _evict(
        self,
        worker: str,
        last_beat: datetime | None,
        routes: list[int] | None,
        seqs: list[int] | None,
        cause: str,
    ) -> bool:
        evicted, dead_letter = await self._database.one("evict", worker, last_beat, routes, seqs, cause)
        if dead_letter:
            extra = {"event": "message.dead", "message_id": str(dead_letter)}
            log.error("A message is now a dead letter: three times it %s", cause, extra=extra)
        for other in self._workers.live():
            other.wake()
        self.on_evicted()
        return bool(evicted)
