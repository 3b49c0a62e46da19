import asyncio
from types import SimpleNamespace

import psycopg
import pytest

from relay.store.database import Database
from tests.relay.model.machine import Relay


@pytest.fixture
def machine(database_url, db):
    with asyncio.Runner() as loop, psycopg.connect(database_url) as one, psycopg.connect(database_url) as two:
        database = Database(database_url, "relay", timeout=60)
        run = loop.get_loop().run_until_complete
        Relay.rig = SimpleNamespace(run=run, db=db, database=database, producers=[one, two])
        yield Relay
        database.close()
