"""Frees the runs of workers that are gone: this host's at once, and others' once they stop beating."""

import logging
import math
from collections import deque
from collections.abc import Callable
from datetime import datetime

from pool import WorkerExit, Workers
from relay.store.database import Database

log = logging.getLogger("relay")


class Evictions:
    def __init__(self, database: Database, workers: Workers, nudge: Callable[[], object]) -> None:
        self.exited: deque[WorkerExit] = deque()
        self.silent: dict[str, datetime] = {}
        """Other hosts' workers that have stopped beating, and their last beats."""
        self.on_evicted: list[Callable[[], object]] = []
        self.due = math.inf
        self._database = database
        self._workers = workers
        self._nudge = nudge
        workers.on_exit(self._note_exit)

    def note_silent(self, last_beats: dict[str, datetime]) -> None:
        self.silent = last_beats
        if last_beats:
            self.due = 0.0

    async def reconnected(self) -> None:
        self.silent = {}  # their hosts may have lost the database too

    async def step(self) -> None:
        self.due = math.inf
        while self.exited:
            await self._evict_own(self.exited[0])
            self.exited.popleft()
        for worker, last_beat in list(self.silent.items()):
            if await self._evict(worker, last_beat, None, None, "its host vanished while running it"):
                text = "Worker %s of another host has stopped beating, and its messages move on"
                log.warning(text, worker, extra={"event": "worker.vanished"})
            del self.silent[worker]

    def _note_exit(self, ended: WorkerExit) -> None:
        self.exited.append(ended)
        self.due = 0.0
        self._nudge()

    async def _evict_own(self, ended: WorkerExit) -> None:
        marks = [] if ended.cause == "stopped" else ended.marks
        routes, seqs = [route for route, _ in marks], [seq for _, seq in marks]
        cause = "ran past its timeout, and its worker was killed" if ended.cause == "stuck" else None
        timed_out_on = routes[0] if cause and len(marks) == 1 and ended.overdue else None
        cause = cause or f"killed its worker ({ended.detail})"
        await self._evict(ended.id, None, routes, seqs, cause, timed_out_on)

    async def _evict(
        self,
        worker: str,
        last_beat: datetime | None,
        routes: list[int] | None,
        seqs: list[int] | None,
        cause: str,
        timed_out_on: int | None = None,
    ) -> bool:
        """`timed_out_on` is the route of a lone message that overran, whose `max_attempts` then counts."""
        arguments = worker, last_beat, routes, seqs, cause, timed_out_on
        evicted, dead_letter = await self._database.one("evict", *arguments)
        if dead_letter:
            extra = {"event": "message.dead", "message_id": str(dead_letter)}
            log.error("A message is now a dead letter, since it %s", cause, extra=extra)
        for other in self._workers.live():
            other.wake()
        for callback in self.on_evicted:
            callback()
        return bool(evicted)
