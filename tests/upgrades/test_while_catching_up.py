"""Version 1 is upgraded at each step of giving a new route its history and the unrouted messages."""

import json

import psycopg
import pytest

from relay.store import schema
from tests.support.stage import Stage


def register(db, name, topics, **more):
    route = {"name": name, "topics": topics, "ordered": True, "dead_holds_key": True} | more
    db.execute("SELECT relay.register(%s::jsonb)", [json.dumps([route])])


@pytest.mark.parametrize("history", [True, False])
@pytest.mark.parametrize("steps", range(9))
def test_a_route_that_was_catching_up_gets_each_message_once_and_in_order(empty_url, history, steps):
    with psycopg.connect(empty_url, autocommit=True) as db:
        stage = Stage(db, empty_url)
        db.execute(schema.script(end=1))
        register(db, "shipping", ["order.shipped"])
        for n in range(8):
            stage.send(n, topic="order.shipped" if n % 2 else "order.placed", key="k")
        register(db, "search", ["order.*"], ago=3600 if history else None)
        stage.send(8, topic="order.placed", key="k", intake=False)
        for _ in range(steps):
            db.execute("SELECT relay.intake(3, 60)")

        schema.migrate_sync(empty_url)
        stage.route("search", ["order.*"])
        assert stage.deliver("search") == list(range(0, 9, 1 if history else 2))
        assert stage.deliver("shipping") == [1, 3, 5, 7]
        assert stage.wrong_runs() == []
