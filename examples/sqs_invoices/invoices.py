"""Orders from an SQS queue become invoices.

With DATABASE_URL and AWS's usual variables set, run in this folder:

    psql "$DATABASE_URL" -f invoice.sql && relay migrate && relay run
"""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

import psycopg

import relay
from relay.options import RelayOptions

app = relay.App()


@dataclass(frozen=True)
class Line:
    quantity: int
    price: Decimal


@dataclass(frozen=True)
class Order:
    number: int
    customer: str
    lines: list[Line]


def connect(options: RelayOptions) -> Iterator[psycopg.Connection]:
    """Commits when the handler returns, and rolls back when it raises."""
    with psycopg.connect(options.url) as conn:
        yield conn


app.scoped(psycopg.Connection, connect)


@app.handler("order.placed")
def write_invoice(order: Order, conn: psycopg.Connection) -> None:
    """A message that is no Order becomes a dead letter, and one that comes twice changes nothing."""
    total = sum(line.quantity * line.price for line in order.lines)
    conn.execute(
        "INSERT INTO invoice VALUES (%s, %s, %s) ON CONFLICT DO NOTHING",
        [order.number, order.customer, total],
    )
