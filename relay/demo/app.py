"""The shop's outbox app, as `relay run` serves it."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

import psycopg

import pool
import relay

app = relay.App()


async def connect() -> AsyncIterator[psycopg.AsyncConnection]:
    async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"], autocommit=True) as conn:
        yield conn


app.singleton(psycopg.AsyncConnection, connect)


@app.handler("order.*", name="ledger", timeout=2)
async def write_ledger(message: relay.Message, conn: psycopg.AsyncConnection) -> None:
    if _is_told_to_hang():
        Path("hung").write_text(str(os.getpid()))
        time.sleep(3600)  # blocks the whole worker, as a call with no timeout would
    await asyncio.sleep(0.03)
    entry = [message.payload["order"], message.payload["step"]]
    await conn.execute("INSERT INTO ledger (order_id, step) VALUES (%s, %s)", entry)


def _is_told_to_hang() -> bool:
    """True for only one worker, the one that removes the file."""
    try:
        Path("hang").unlink()
    except FileNotFoundError:
        return False
    return True


@app.service(per="supervisor")
class EndsWithTheDemo(pool.BackgroundService):
    """Stops the host if the demo is killed before it could do so."""

    def __init__(self, lifetime: pool.Lifetime) -> None:
        self._lifetime = lifetime

    async def run(self, stopping: pool.Stopping) -> None:
        while await stopping.sleep(0.2):
            if not Path(os.environ["RELAY_ROOT"]).exists():  # removed with the database, on its owner's death
                self._lifetime.stop(1)
