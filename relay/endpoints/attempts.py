"""Records a worker's attempts, many in one statement."""

import asyncio
from time import monotonic
from typing import Any

import orjson

from relay.endpoints.link import Link
from relay.errors import Unreachable

RECORD_EVERY = 0.1
STEP = 2000
MOST_UNRECORDED = 20_000
"""While the table is locked or out of reach, delivery goes on, and older attempts are forgotten."""

Details = tuple[str | None, str | None, str | None]
"""The error, the message's key, and the start of the reply."""
Attempt = tuple[str, str, str, int, float, float, int | None, Details | None]
"""The endpoint, the message's id and topic, the attempt's number, its start and end, and the status."""
FIELDS = 8


class Attempts:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._unrecorded: list[Any] = []
        """Attempts' fields end to end. A tuple for each would keep the garbage collector busy."""
        self._recording: asyncio.Task[None] | None = None
        self._closing = False

    def add(self, attempt: Attempt) -> None:
        self._unrecorded += attempt
        if self._recording is None:
            self._recording = asyncio.create_task(self._keep_recording())

    async def close(self) -> None:
        self._closing = True
        try:
            if self._recording:
                await self._recording
        finally:
            self._closing = False

    async def _keep_recording(self) -> None:
        try:
            while self._unrecorded:
                await asyncio.sleep(RECORD_EVERY if len(self._unrecorded) < STEP * FIELDS else 0)
                try:
                    await self._record(self._unrecorded[: STEP * FIELDS])
                except Unreachable as error:
                    if self._closing:
                        return
                    if len(self._unrecorded) > MOST_UNRECORDED * FIELDS:
                        del self._unrecorded[: -MOST_UNRECORDED * FIELDS]
                        cause = f"Attempts are going unrecorded: {error}"
                        await self._link.complain(cause, "End whatever locks the table endpoint_attempt.")
                    await asyncio.sleep(RECORD_EVERY)
        finally:
            self._recording = None

    async def _record(self, fields: list[Any]) -> None:
        endpoints, ids, topics, numbers, starts, ends, statuses, details = (
            fields[nth::FIELDS] for nth in range(FIELDS)
        )
        now = monotonic()
        agos = [int((now - start) * 1e6) for start in starts]
        lengths = [int((end - start) * 1e6) for start, end in zip(starts, ends, strict=True)]
        columns = (
            endpoints,
            ids,
            orjson.dumps(topics),
            numbers,
            agos,
            lengths,
            statuses,
            orjson.dumps(details),
        )
        await self._link.run("endpoints_record", *columns, briefly=True)
        del self._unrecorded[: len(fields)]
