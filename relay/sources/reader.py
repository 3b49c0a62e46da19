"""Drives one source: fetch, commit, and only then acknowledge."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections import Counter, deque
from uuid import uuid4

import orjson

from pool import Stopping
from relay.destinations.batches import within
from relay.failures import backoff, describe
from relay.sources.reports import Reports
from relay.sources.rows import Incoming
from relay.sources.source import Source
from relay.store.connection import Unavailable
from relay.store.database import Database

BATCH = 1000
BATCH_BYTES = 8_000_000
LOOK_EVERY = 1.0
LOOK_EVERY_WHEN_WAITING = 0.25
BACKOFF_FIRST, BACKOFF_MOST = 0.1, 5.0
CLOSE_SECONDS = 2.0
HAND_BACK_AFTER = 10.0
"""A source that is held back for this long is closed, so that it keeps nothing from other consumers."""
REMEMBERED_TOPICS = 100


class Reader:
    def __init__(self, source: Source, database: Database, lease: float) -> None:
        self.source = source
        self.database = database
        self._lease = lease
        self._holder = uuid4()
        self._is_open = self._is_held_back = False
        self._topics = dict.fromkeys(filter(None, [source.rows.fixed_topic]))
        self._in_hand: list[Incoming] = []
        self._unstored: deque[list[Incoming]] = deque()
        self._keep_until = math.inf
        """What is in hand must be back with its sender well before a standby can take over."""
        self._room = 0
        self._look_at = self._fetched_at = 0.0
        self._reports = Reports(source, database, self._holder)

    async def run(self, stopping: Stopping) -> None:
        while not stopping.is_set():
            try:
                pause = await self._turn(stopping)
            except Exception as error:
                # What was fetched goes back to its sender, in its order, unless that counts against it.
                if not (self._in_hand and self.source.counts_returns and time.monotonic() < self._keep_until):
                    await self._let_go()
                pause = await self._back_off(error)
            if pause:
                await stopping.sleep(pause)

    async def close(self) -> None:
        await self._let_go()
        self.database.close()

    async def _let_go(self) -> None:
        """Another host may be able to read what this one cannot."""
        await self._close_source()
        if self.source.one_reader and self.database.connected:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self.database.all("release_source", self.source.name, self._holder)

    async def _turn(self, stopping: Stopping) -> float:
        """Returns how long to wait before the next."""
        is_pressed = self._in_hand and self.source.one_reader
        async with asyncio.timeout(self._keep_until - time.monotonic() if is_pressed else None):
            if not self.database.connected:
                await self.database.connect()
            if self._room <= 0 or time.monotonic() >= self._look_at:
                self._room = await self._look()
                self._look_at = time.monotonic() + min(LOOK_EVERY, self._lease / 4)
        if self._room <= 0 and not self._in_hand:
            if self._is_open and time.monotonic() - self._fetched_at > HAND_BACK_AFTER:
                await self._take(await self.source.fetch_last())
                await self._close_source()
            if self._is_held_back:
                await self._reports.held_back(is_open=self._is_open)
            return LOOK_EVERY_WHEN_WAITING
        if not self._is_open:
            await self._reports.opening()
            self._is_open = True
            async with stopping.interrupt():
                await self.source.open(self.database)
            return 0.0

        messages = self._in_hand or await self.source.fetch(min(self._room, BATCH))
        self._fetched_at = time.monotonic()
        await self._take(messages)
        await self._reports.read(messages)
        return 0.0

    async def _take(self, messages: list[Incoming]) -> None:
        if not messages:
            return
        if messages is not self._in_hand:
            self._in_hand = messages
            self._unstored = deque(within(BATCH_BYTES, messages, lambda message: len(message.body)))
        while self._unstored:
            await self._store(self._unstored[0])
            self._unstored.popleft()
        self._in_hand = []
        await self.source.acknowledge(messages)

    async def _look(self) -> int:
        """How many messages may be taken before looking again."""
        source = self.source
        if source.one_reader:
            asked_at = time.monotonic()
            if not (held := await self.database.all("hold_source", source.name, self._holder, self._lease)):
                await self._close_source()
                self._is_held_back = False
                return 0
            self._keep_until = asked_at + self._lease / 2
            if held[0][0]:
                source.usurped_at = asked_at
        topics, most = orjson.dumps(list(self._topics)), source.options.max_backlog
        [backlog] = await self.database.one("source_backlog", topics, most)
        if backlog >= most and not self._is_held_back:
            self._is_held_back = True
            text = f"waits, since {backlog:,} messages are still to be delivered (max_backlog)"
            self._reports.say(logging.WARNING, "source.held_back", text)
        elif backlog <= most // 2:
            self._is_held_back = False
        return int(most - backlog)

    async def _store(self, messages: list[Incoming]) -> None:
        rows = [self.source.rows.row(message) for message in messages]
        for n, row in enumerate(rows, 1):
            row["n"] = n
        reasons: list[str] = (await self.database.one("receive", self.source.name, orjson.dumps(rows)))[0]
        self._room -= len(messages)
        if not reasons:  # the topic of a refused message could count as unrouted
            latest = dict.fromkeys(row["topic"] for row in rows)
            topics = [*(topic for topic in self._topics if topic not in latest), *latest]
            self._topics = dict.fromkeys(topics[-REMEMBERED_TOPICS:])
        for reason, count in Counter(reasons).items():
            text = f"keeps {count} message(s) in the table {self.database.schema}.refused: {reason}"
            self._reports.say(logging.ERROR, "source.refused", text)

    async def _close_source(self) -> None:
        if self._is_open:
            self._is_open, self._in_hand, self._unstored = False, [], deque()
            try:
                await asyncio.wait_for(self.source.close(), CLOSE_SECONDS)
            except Exception as error:
                self._reports.say(
                    logging.DEBUG, "source.close_failed", f"did not close cleanly: {describe(error)}"
                )

    async def _back_off(self, error: Exception) -> float:
        self._room = 0
        in_database = isinstance(error, Unavailable)
        failures = await self._reports.failed(
            f"the database failed: {describe(error)}" if in_database else describe(error)
        )
        return backoff(failures, BACKOFF_FIRST, 1.0 if in_database else BACKOFF_MOST, random.random())
