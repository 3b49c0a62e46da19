"""A route that is given history or unrouted messages keeps its order, and holds up no other."""

import json

import pytest

from tests.support.stage import Stage


@pytest.fixture
def stage(db, database_url):
    stage = Stage(db, database_url)
    stage.route("live", ["live"])
    return stage


def register(db, *routes):
    definitions = [{"ordered": True, "dead_holds_key": True} | route for route in routes]
    db.execute("SELECT relay.register(%s)", [json.dumps(definitions)])


def step(stage):
    stage.one("SELECT more FROM relay.intake(10, 60)")
    return stage.one("SELECT count(*) FROM relay.route WHERE caught_up_to IS NOT NULL")


def test_a_message_that_was_unrouted_keeps_its_place_in_history(stage, db):
    stage.route("shipping", ["order.shipped"])
    stage.send(1, topic="order.placed", key="k")
    stage.send(2, topic="order.shipped", key="k")
    stage.route("billing", ["order.placed"])
    assert stage.deliver("billing") == [1]
    register(db, {"name": "search", "topics": ["order.*"], "ago": 3600})
    assert stage.deliver("search") == [1, 2]
    db.execute(
        "SELECT relay.replay_step(id, 0, 99, 0, NULL, NULL, NULL, 99) FROM relay.route WHERE name = 'search'"
    )
    assert stage.deliver("search") == [1, 2]


def test_other_routes_deliver_while_one_reads_history_and_its_own_new_messages_wait_their_turn(stage, db):
    stage.route("bulk", ["bulk"])
    stage.send(*range(200), topic="bulk", key="k")
    register(db, {"name": "search", "topics": ["bulk", "only-search"], "ago": 3600})
    stage.send("now", topic="live", intake=False)
    stage.send(200, topic="bulk", key="k", intake=False)
    stage.send(201, topic="only-search", key="k", intake=False)
    assert step(stage) == 1
    assert [stage.settle(claim) for claim in stage.claim("live")] == [["now"]]
    assert stage.one("SELECT relay.prune(0, 0, 0, 1000)") is False
    stage.intake()
    stage.send(202, topic="bulk", key="k")
    assert stage.deliver("search") == list(range(203))
    assert stage.deliver("bulk") == [*range(201), 202]
    assert stage.one("SELECT count(*) FROM relay.message WHERE routes = '{}'") == 0
    assert stage.wrong_runs() == []


def test_a_hundred_new_routes_read_the_unrouted_once_and_each_gets_its_own(stage, db):
    stage.fill(400, topic="nobody")
    stage.send("mine", topic="topic7.x")
    register(
        db, *({"name": f"r{n}", "topics": [f"topic{n}.*", "topic?.x"][: 1 + (n == 50)]} for n in range(100))
    )
    assert 0 in [step(stage) for _ in range(10)]
    assert (stage.deliver("r7"), stage.deliver("r50"), stage.deliver("r8")) == (["mine"], ["mine"], [])


def test_a_route_that_gains_a_topic_does_not_wait_for_anothers_history(stage, db):
    stage.send(*range(200), topic="live")
    stage.send("both", topic="refund")
    register(db, {"name": "search", "topics": ["*"], "ago": 3600}, {"name": "billing", "topics": ["refund"]})
    assert step(stage) == 1
    assert [stage.settle(claim) for claim in stage.claim("billing")] == [["both"]]
    assert sorted(stage.deliver("search"), key=str) == sorted([*range(200), "both"], key=str)


def test_a_route_that_gains_a_topic_while_it_is_behind_gets_nothing_twice(stage, db):
    stage.send("early", topic="refund", key="other")
    stage.send(*range(100), topic="live", key="k")
    register(db, {"name": "search", "topics": ["live"], "ago": 3600})
    assert [step(stage) for _ in range(3)] == [1, 1, 1]
    register(db, {"name": "search", "topics": ["live", "refund"], "ago": 3600})
    got = stage.deliver("search")
    assert ([n for n in got if n != "early"], got.count("early")) == (list(range(100)), 1)


def test_an_intake_that_also_catches_up_locks_runs_in_the_order_that_a_settle_does(stage, db):
    stage.send(*range(50), topic="live", key="k")
    register(db, {"name": "search", "topics": ["live"], "ago": 3600})
    step(stage)
    db.execute("""
        CREATE TABLE public.locked (n serial, route integer);
        CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO public.locked (route) VALUES (NEW.route); RETURN NEW; END';
        CREATE TRIGGER note BEFORE UPDATE ON relay.run FOR EACH ROW EXECUTE FUNCTION public.note()""")
    stage.send(50, topic="live", key="k", intake=False)
    step(stage)
    assert stage.one("SELECT array_agg(route ORDER BY n) FROM public.locked") == [1, 2]
    assert stage.deliver("search") == stage.deliver("live") == list(range(51))
