"""How a message stands, asked on the caller's own connection."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from relay.errors import RelayError, seconds
from relay.payloads import decode
from relay.producer import statements
from relay.producer.columns import Delay, given_id
from relay.producer.drivers import Parameters, arun, run
from relay.producer.statements import Statement, default_schema

State = Literal["waiting", "running", "succeeded", "dead", "cancelled", "expired"]

_OUTCOMES = "(SELECT json_agg(o)::text FROM {schema}.job_outcomes({}::text::uuid, {}::text::bigint) o)"


class UnknownMessage(RelayError, LookupError):
    """No message has that id: it was never committed, it was erased, or its retention is over."""


@dataclass(frozen=True)
class Outcome:
    state: State
    value: Any = None
    """What a tracked handler returned."""
    progress: float | None = None
    error: str | None = None
    """That of the last failed attempt, or why there is no value."""
    route: str | None = None
    """None until a route has the message."""

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")


def result(
    connection: object,
    id: UUID | str,
    *,
    wait: Delay = 0,
    route: str | None = None,
    schema: str | None = None,
) -> Outcome:
    """The message's outcome as soon as it has ended, or else as it stands after `wait`."""
    question = _Question(id, route, schema)
    for pause in _pauses(wait):
        time.sleep(pause)
        if (outcome := question.read(run(connection, *question.statement()))).ended:
            break
    return outcome


async def aresult(
    connection: object,
    id: UUID | str,
    *,
    wait: Delay = 0,
    route: str | None = None,
    schema: str | None = None,
) -> Outcome:
    """`result` on an async connection."""
    import asyncio

    question = _Question(id, route, schema)
    for pause in _pauses(wait):
        await asyncio.sleep(pause)
        if (outcome := question.read(await arun(connection, *question.statement()))).ended:
            break
    return outcome


def outcomes(connection: object, id: UUID | str, *, schema: str | None = None) -> list[Outcome]:
    """One for each route that has the message."""
    question = _Question(id, None, schema)
    return question.read_all(run(connection, *question.statement()))


def _pauses(wait: Delay) -> Iterator[float]:
    """Before each look. They grow with the time waited, so a quick job's answer is quick too."""
    began, length = time.monotonic(), seconds(wait)
    yield 0.0
    while (waited := time.monotonic() - began) < length:
        yield min(max(waited / 5, 0.005), 0.25, length - waited)


class _Question:
    def __init__(self, id: UUID | str, route: str | None, schema: str | None) -> None:
        self._id = given_id(id)
        self._route = route
        self._statement = statements.select(schema or default_schema(), _OUTCOMES)
        self._seq: str | None = None  # spares later looks the search of the log
        self._tracked: set[str] = set()

    def statement(self) -> tuple[Statement, Parameters]:
        return self._statement, (self._id.hex, self._seq)

    def read_all(self, answer: str | None) -> list[Outcome]:
        if answer is None:
            raise UnknownMessage(
                f"No message {self._id} is known. It is not committed, was erased, or is past its retention."
            )
        rows = decode(answer.encode())
        self._seq = rows[0]["seq"] and str(rows[0]["seq"])
        self._tracked = {row["route"] for row in rows if row["tracked"]}
        return [
            Outcome(
                r["state"],
                r["value"],
                None if r["progress"] is None else float(r["progress"]),
                r["error"],
                r["route"],
            )
            for r in rows
        ]

    def read(self, answer: str | None) -> Outcome:
        everywhere = self.read_all(answer)
        if self._route is None:
            fitting = [outcome for outcome in everywhere if outcome.route in self._tracked] or everywhere
        else:
            fitting = [outcome for outcome in everywhere if outcome.route in (self._route, None)]
        if len(fitting) == 1:
            return fitting[0]
        names = ", ".join(sorted(str(outcome.route) for outcome in fitting or everywhere))
        raise RelayError(f"Message {self._id} went to {names}. Name one of those routes with route=.")
