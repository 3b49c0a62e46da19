"""A worker's side of the database: joining, claiming and settling."""

import os
import socket
import time
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import orjson
from psycopg import errors

from relay.message import Message
from relay.store.claimed_runs import BYTES_A_READ, ClaimedRun, ClaimedRuns, Settlement
from relay.store.connection import Refused
from relay.store.database import Database, Row


class Ask(NamedTuple):
    route: int
    wanted: int
    slots: int
    lane: int | None = None
    """For a probe: claim only this run."""


@dataclass(slots=True)
class Exchanged:
    taken: int | None
    """None if no intake was asked for, another was under way, or it failed."""
    more: bool
    """Whether the outbox probably has more."""
    runs: dict[int, list[ClaimedRun]] = field(default_factory=dict)
    intake_error: Refused | None = None
    """Why the intake failed. The claim went ahead."""


class Claims:
    def __init__(self, database: Database, worker: str, definitions: bytes, heartbeat_timeout: float) -> None:
        self.database = database
        self.worker = worker
        self.joined = False
        self.route_ids: dict[str, int] = {}
        self.unsent: Settlement | None = None
        self.commits = True
        """False only for a test that runs messages inside its own transaction."""
        self._next_token = count(1).__next__
        self._definitions = definitions
        self._heartbeat_timeout = heartbeat_timeout
        self._session = 0
        self._joined_since: object = None

    async def join(self, in_hand: Sequence[ClaimedRuns]) -> bool:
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
            list({run.token for claimed in in_hand for run in claimed.runs}),
        )
        evicted = self._joined_since not in (None, since)
        self.joined, self.route_ids, self._joined_since = True, ids, since
        for claimed in in_hand if evicted else ():
            with claimed.lock:
                claimed.forget()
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
        columns = [list(column) for column in zip(*asks, strict=True)] or [[], [], [], []]
        self.joined = False  # until the runs that carry this token are in hand
        joined, taken, more, refusal, batch = await self.database.one(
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
            self.commits,
        )
        runs = _runs(token, batch, await self._large_payloads(batch[-2])) if batch else {}
        self.joined = joined
        return Exchanged(taken, bool(more), runs, _refused(*refusal or ()))

    async def _large_payloads(self, ids: list[str] | None) -> list[Row]:
        """The JSON and the bytes of each. Copies of a message share one object."""
        if not ids:
            return []
        distinct = list(dict.fromkeys(ids))
        found = dict(zip(distinct, await self.database.briefly("large_payloads", distinct), strict=True))
        return [found[id] for id in ids]

    async def settle(
        self,
        in_hand: Sequence[ClaimedRuns],
        *,
        progress: bool,
        before_send: Callable[[Database], Awaitable[None]] | None = None,
    ) -> list[float]:
        """Records what has finished. Returns the seconds until what it handed back comes due."""
        if self.unsent is None:  # else the very same one goes again, its reply having been lost
            fresh = Settlement(self._next_token())
            for claimed in in_hand:
                with claimed.lock:
                    claimed.report(fresh, progress=progress)
            if not fresh.runs:
                return []
            self.unsent = fresh
        settlement = self.unsent
        if before_send:
            await before_send(self.database)
        columns = [list(column) for column in zip(*settlement.runs, strict=True)]
        outcomes = orjson.dumps(settlement.outcomes) if settlement.outcomes else None
        [unfinished] = await self.database.one("settle", self.worker, settlement.token, *columns, outcomes)
        self.unsent = None
        return [0.0, *(outcome.delay for outcome in settlement.outcomes)] if unfinished else []

    async def next_suspects(self, routes: list[int]) -> tuple[int, int] | None:
        """A route with runs for the spare worker, and their suspicion."""
        route, suspicion = await self.database.one("next_suspects", routes)
        return None if route is None else (route, suspicion)


def _refused(sqlstate: str = "", text: str = "") -> Refused | None:
    if not sqlstate:
        return None
    refused = Refused(errors.DatabaseError(text))
    refused.sqlstate = sqlstate
    return refused


def _runs(token: int, batch: Sequence[Any], large: list[Row]) -> dict[int, list[ClaimedRun]]:
    """The columns are those of `read`, in sql/functions/core/exchange.sql."""
    routes, lanes, attempts, crashes, suspicions, widths, nths, *columns = batch
    now = time.monotonic()
    messages, weight = _messages(now, columns, large) if nths else ([], 200)
    any_missing = (None, None) in large

    found: dict[int, list[ClaimedRun]] = {route: [] for route in set(routes)}
    start = 0
    for nth, lane in enumerate(lanes):
        end = bisect_right(nths or (), nth + 1, start)
        todo = messages[start:end]
        if attempts[nth] and todo:
            todo[0].attempt += attempts[nth]
        todo.reverse()
        run = ClaimedRun(lane, token, todo, crashes[nth], suspicions[nth], now, weight, widths[nth] or 0)
        if any_missing:
            run.stop_at_missing_payload()
        found[routes[nth]].append(run)
        start = end
    return found


def _messages(now: float, columns: Sequence[Any], large: list[Row]) -> tuple[list[Message], int]:
    """With their mean size."""
    seqs, topics, keys, headers, payloads, binaries, ids, enqueued = columns[:8]
    rare_seqs, priorities, expiries, _, database_now = columns[8:]
    if large:
        next_large = iter(large).__next__
        for nth, payload in enumerate(payloads):
            if payload is None and binaries[nth] is None:
                payloads[nth], binaries[nth] = next_large()
    is_binary = [payload is None for payload in payloads]
    if True in is_binary:
        payloads = [payload or binary for payload, binary in zip(payloads, binaries, strict=True)]
    messages = list(map(Message, topics, payloads, keys, headers, is_binary, ids, seqs, enqueued))
    if rare_seqs:
        among = set(rare_seqs)
        rare = [message for message in messages if message.seq in among]
        for message, priority, expiry in zip(rare, priorities, expiries, strict=True):
            message.priority = priority or 0
            if expiry is not None:
                message._expiry, message.expires = expiry, now + expiry - database_now
    return messages, 200 + sum(map(len, filter(None, payloads + headers))) // len(payloads)
