"""A worker's connection for endpoints: it looks them up and records their attempts, many at a time."""

import asyncio
import time
from collections import defaultdict, deque
from contextlib import suppress
from typing import NamedTuple

import orjson

from relay.errors import Unreachable
from relay.message import Message
from relay.options import RelayOptions
from relay.store.connection import Unavailable
from relay.store.database import Database, Row

KEPT_ATTEMPTS = 20
RECORD_EVERY = 0.1
RECORD_STEP = 100
"""Endpoints in one statement, which look-ups wait behind."""


class Endpoint(NamedTuple):
    id: str
    url: str
    disabled: bool
    failing_seconds: float
    sealed_secret: bytes | None
    sealed_previous_secret: bytes | None


class Attempt(NamedTuple):
    message_id: str
    topic: str
    attempt: int
    began: float
    seconds: float
    status: int | None
    error: str | None


class Directory:
    """Nothing is cached, so a change to an endpoint holds from its next attempt, on every host."""

    def __init__(self, options: RelayOptions) -> None:
        self._options = options
        self._database: Database | None = None
        self._turn = asyncio.Lock()
        self._lost: tuple[float, str] = 0.0, ""
        self._asked: list[tuple[str, asyncio.Future[Endpoint | None]]] = []
        self._unrecorded: dict[str, deque[Attempt]] = defaultdict(lambda: deque(maxlen=KEPT_ATTEMPTS))
        self._looking_up: asyncio.Task[None] | None = None
        self._recording: asyncio.Task[None] | None = None

    async def run(self, statement: str, *arguments: object) -> list[Row]:
        """The database's failure is no endpoint's, so it is `Unreachable`, which uses no attempt."""
        queued_at = time.monotonic()
        async with self._turn:
            if self._lost[0] < queued_at:  # else each in the queue would wait out a deadline of its own
                options = self._options
                self._database = self._database or Database(
                    options.url, options.schema, options.database_timeout
                )
                try:
                    if not self._database.connected:
                        await self._database.connect()
                    return await self._database.all(statement, *arguments)
                except Unavailable as error:
                    self._lost = time.monotonic(), str(error)
            raise Unreachable(f"the database failed: {self._lost[1]}")

    def look_up(self, id: str) -> asyncio.Future[Endpoint | None]:
        found: asyncio.Future[Endpoint | None] = asyncio.get_running_loop().create_future()
        self._asked.append((id, found))
        if self._looking_up is None or self._looking_up.done():
            self._looking_up = asyncio.create_task(self._look_up_all())
        return found

    def record(self, id: str, message: Message, began: float, status: int | None, error: str | None) -> None:
        seconds = time.monotonic() - began
        attempt = Attempt(message.id_text, message.topic, message.attempt, began, seconds, status, error)
        self._unrecorded[id].append(attempt)
        if self._recording is None or self._recording.done():
            self._recording = asyncio.create_task(self._keep_recording())

    async def close(self) -> None:
        try:
            await self._record_all()
        finally:
            for task in filter(None, (self._looking_up, self._recording)):
                task.cancel()
            if self._database:
                self._database.close()
            self._turn = asyncio.Lock()  # an embedded host may start again, on another loop

    async def _look_up_all(self) -> None:
        while self._asked:
            asked, self._asked = self._asked, []
            try:
                rows = await self.run("endpoints_look_up", [id for id, _ in asked])
            except Exception as error:
                for _, found in asked:
                    if not found.done():
                        found.set_exception(error)
                continue
            endpoints = {row[0]: Endpoint(*row) for row in rows}
            for id, found in asked:
                if not found.done():
                    found.set_result(endpoints.get(id))

    async def _keep_recording(self) -> None:
        while self._unrecorded:
            await asyncio.sleep(RECORD_EVERY)
            await self._record_all()

    async def _record_all(self) -> None:
        waiting = list(self._unrecorded)
        with suppress(Unreachable):
            for start in range(0, len(waiting), RECORD_STEP):
                await self._record(waiting[start : start + RECORD_STEP])

    async def _record(self, ids: list[str]) -> None:
        now = time.monotonic()
        taken = {id: self._unrecorded.pop(id) for id in ids if id in self._unrecorded}
        rows = [
            attempt._asdict() | {"endpoint": id, "ago": now - attempt.began}
            for id, attempts in taken.items()
            for attempt in attempts
        ]
        passed_over = list(taken)
        try:
            [(passed_over,)] = await self.run("endpoints_record", orjson.dumps(rows), KEPT_ATTEMPTS)
        finally:
            for id in passed_over:
                taken[id].extend(self._unrecorded.get(id, ()))
                self._unrecorded[id] = taken[id]
