"""A worker's side of the database: joining, claiming and settling."""

import os
import socket
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import orjson

from relay.message import Message
from relay.store.database import Database
from relay.worker.claimed_runs import ClaimedRun, ClaimedRuns, Settlement
from relay.worker.pace import BYTES_A_READ


class Ask(NamedTuple):
    route: int
    wanted: int
    slots: int


@dataclass(slots=True)
class Exchanged:
    taken: int | None
    """None if no intake was asked for, or another was under way."""
    more: bool
    """Whether the outbox probably has more."""
    holds: dict[int, list[ClaimedRun]] = field(default_factory=dict)


class Claims:
    def __init__(self, database: Database, worker: str, definitions: bytes, heartbeat_timeout: float) -> None:
        self.database = database
        self.worker = worker
        self.joined = False
        self.route_ids: dict[str, int] = {}
        self.unsent: Settlement | None = None
        self._next_token = count(1).__next__
        self._definitions = definitions
        self._heartbeat_timeout = heartbeat_timeout
        self._session = 0
        self._joined_since: object = None

    async def join(self, ledgers: Sequence[ClaimedRuns]) -> bool:
        """Registers, and frees the runs of claims whose reply was lost. True if it had been evicted."""
        assert self.unsent is None, "its runs' tokens are in doubt until it has been answered"
        self._session += 1
        ids, since = await self.database.one(
            "join",
            self.worker,
            self._session,
            os.environ.get("DYNO") or socket.gethostname(),
            os.getpid(),
            self._heartbeat_timeout,
            self._definitions,
            self._joined_since is not None,
            list({hold.token for ledger in ledgers for hold in ledger.holds}),
        )
        evicted = self._joined_since not in (None, since)
        self.joined, self.route_ids, self._joined_since = True, ids, since
        for ledger in ledgers if evicted else ():
            with ledger.lock:
                ledger.forget()
        return evicted

    async def exchange(
        self,
        asks: Sequence[Ask],
        intake_size: int,
        dedupe_window: float,
        suspicion: int | None = None,
        *,
        patient: bool = False,
    ) -> Exchanged:
        """Takes in outbox rows, if `patient` after another's intake, then claims and reads what was asked."""
        token = self._next_token()
        columns = [list(column) for column in zip(*asks, strict=True)] or [[], [], []]
        self.joined = False  # until the reply shows which runs carry this token
        self.joined, taken, more, batch = await self.database.one(
            "exchange",
            self.worker,
            self._session,
            token,
            intake_size,
            dedupe_window,
            patient,
            *columns,
            suspicion,
            BYTES_A_READ,
        )
        return Exchanged(taken, bool(more), _holds(token, *batch) if batch else {})

    async def settle(self, ledgers: Sequence[ClaimedRuns], *, progress: bool) -> list[float]:
        """Records what has finished. Returns the seconds until what it handed back comes due."""
        if self.unsent is None:  # else the very same one goes again, its reply having been lost
            fresh = Settlement(self._next_token())
            for ledger in ledgers:
                with ledger.lock:
                    ledger.report(fresh, progress=progress)
            if not fresh.runs:
                return []
            self.unsent = fresh
        settlement = self.unsent
        columns = [list(column) for column in zip(*settlement.runs, strict=True)]
        outcomes = orjson.dumps(settlement.outcomes) if settlement.outcomes else None
        [unfinished] = await self.database.one("settle", self.worker, settlement.token, *columns, outcomes)
        self.unsent = None
        return [0.0, *(outcome.delay for outcome in settlement.outcomes)] if unfinished else []

    async def next_suspects(self, routes: list[int]) -> tuple[int, int] | None:
        """A route with runs for the spare worker, and their suspicion."""
        route, suspicion = await self.database.one("next_suspects", routes)
        return None if route is None else (route, suspicion)


def _holds(token: int, *columns: Any) -> dict[int, list[ClaimedRun]]:
    routes, lanes, attempts, crashes, suspicions = columns[:5]
    nths, seqs, topics, keys, headers, payloads, binaries, ids, enqueued = (c or [] for c in columns[5:])
    is_binary = [payload is None for payload in payloads]
    if True in is_binary:
        payloads = [payload or binary for payload, binary in zip(payloads, binaries, strict=True)]
    messages = list(map(Message, topics, payloads, keys, headers, is_binary, ids, seqs, enqueued))
    weight = 200 + (sum(map(len, payloads)) + sum(map(len, filter(None, headers)))) // max(len(payloads), 1)
    now = time.monotonic()

    found: dict[int, list[ClaimedRun]] = {route: [] for route in set(routes)}
    start = 0
    for nth, lane in enumerate(lanes):
        end = bisect_right(nths, nth + 1, start)
        todo = messages[start:end]
        if attempts[nth] and todo:
            todo[0].attempt += attempts[nth]
        todo.reverse()
        found[routes[nth]].append(ClaimedRun(lane, token, todo, crashes[nth], suspicions[nth], now, weight))
        start = end
    return found
