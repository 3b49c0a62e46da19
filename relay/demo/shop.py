"""The producer: each change to an order and its message are one transaction."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import psycopg

import relay

ORDERS = 300
STEPS = ("placed", "paid", "packed", "shipped")
_OPEN_AT_ONCE = 5
TABLES = """
    CREATE TABLE orders (id integer PRIMARY KEY, step text NOT NULL);
    CREATE TABLE ledger (entry serial PRIMARY KEY, order_id integer NOT NULL, step text NOT NULL)"""

Event = tuple[int, str]
"""An order's id and one of its steps."""


class Shop:
    def __init__(self, conn: psycopg.Connection) -> None:
        conn.execute(TABLES)
        self.committed: list[Event] = []
        self.rolled_back: list[Event] = []
        self._conn = conn
        self._plan = list(_plan())
        self.total = sum(not _is_declined(event) for event in self._plan)

    @property
    def done(self) -> bool:
        return len(self.committed) == self.total

    def trade(self, share: float) -> None:
        """Goes on towards this share of the day's business, but returns soon."""
        made = len(self.committed) + len(self.rolled_back)
        for event in self._plan[made : min(int(share * len(self._plan)), made + 40)]:
            self._advance(event)

    def ledger(self) -> list[Event]:
        """What the handler has written, oldest first."""
        return self._conn.execute("SELECT order_id, step FROM ledger ORDER BY entry").fetchall()

    def _advance(self, event: Event) -> None:
        order, step = event
        with self._conn.transaction(force_rollback=_is_declined(event)):
            self._conn.execute(
                "INSERT INTO orders VALUES (%s, %s) ON CONFLICT (id) DO UPDATE SET step = excluded.step",
                event,
            )
            relay.enqueue(self._conn, f"order.{step}", {"order": order, "step": step}, key=f"order-{order}")
        (self.rolled_back if _is_declined(event) else self.committed).append(event)


def _plan() -> Iterator[Event]:
    """An order's steps follow closely on each other, so they would overtake if the relay let them."""
    for first in range(1, ORDERS + 1, _OPEN_AT_ONCE):
        yield -first, STEPS[0]
        yield from ((order, step) for step in STEPS for order in range(first, first + _OPEN_AT_ONCE))


def _is_declined(event: Event) -> bool:
    return event[0] < 0


@dataclass(frozen=True)
class Audit:
    arrived: int
    missing: int
    out_of_order: int
    """How many orders."""
    never_committed: int
    repeats: int


def audit(committed: Iterable[Event], arrivals: list[Event]) -> Audit:
    """Order is judged by each message's first arrival, since a crash may repeat some."""
    firsts, expected = dict.fromkeys(arrivals), set(committed)
    steps: dict[int, list[int]] = {}
    for order, step in firsts:
        steps.setdefault(order, []).append(STEPS.index(step))
    return Audit(
        arrived=len(expected & firsts.keys()),
        missing=len(expected - firsts.keys()),
        out_of_order=sum(seen != sorted(seen) for seen in steps.values()),
        never_committed=len(firsts.keys() - expected),
        repeats=len(arrivals) - len(firsts),
    )
