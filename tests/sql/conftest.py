import json
from contextlib import closing

import pytest

from relay.store.claims import Ask, Claims
from relay.store.database import Database
from tests.sql.desk import Desk


@pytest.fixture
def topics():
    return ["*"]


@pytest.fixture
def desk(db, database_url, topics):
    """A `Desk` with the route `jobs`. Its runs are checked at the end."""
    desk = Desk(db, database_url)
    desk.route("jobs", topics)
    yield desk
    assert not desk.wrong_runs()


@pytest.fixture
async def claims(desk, database_url):
    with closing(Database(database_url, "relay", 60)) as database:
        await database.connect()
        claims = Claims(database, "real", json.dumps(desk._routes).encode(), heartbeat_timeout=600)
        await claims.join([])
        yield claims


@pytest.fixture
def exchange(claims):
    async def exchange(lane=None):
        got = await claims.exchange([Ask(1, 100, 100, lane)], 100, 60)
        return got, [message for run in got.runs.get(1, []) for message in reversed(run.todo)]

    return exchange
