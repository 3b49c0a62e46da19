"""Keys that come once share a range, and still keep their order."""

import json

import psycopg
import pytest

from relay.admin import Which, routes
from tests.support.stage import Stage
from tests.support.waiting import wait_until


@pytest.fixture
def stage(db, database_url):
    stage = Stage(db, database_url)
    stage.route("all")
    yield stage
    assert stage.wrong_runs() == []


def send(stage, names, topic="test"):
    """One intake. A name such as a1 is a payload, and its letter is the key."""
    ids = [stage.send(name, topic=topic, key=name[0], intake=False)[0] for name in names.split()]
    stage.intake()
    return ids


def payloads(claims):
    return sorted([payload for _, payload in claim.messages] for claim in claims)


def fail_first(stage, *, dead=False):
    """a1 fails, and the rest of its range is delivered."""
    [claim] = stage.claim("all", wanted=1)
    stage.settle(claim, 0, "refused", dead=dead)
    assert stage.deliver("all") == ["b1", "c1", "d1"]


def test_only_a_key_that_comes_again_gets_a_run(stage):
    send(stage, "a1 b1 c1 b2 d1")
    assert payloads(stage.claim("all")) == [["a1", "c1", "d1"], ["b1", "b2"]]


def test_a_key_is_lone_again_once_it_is_owed_nothing(stage):
    send(stage, "a1 b1 c1 d1")
    send(stage, "a2 a3")
    stage.deliver("all")
    send(stage, "a4 b2 c2 d2")
    assert payloads(stage.claim("all")) == [["a4", "b2", "c2", "d2"]]


@pytest.mark.parametrize("earlier", ["a1", "a1 x1 y1 z1"], ids=["in a run", "in a range"])
def test_a_key_waits_for_its_message_in_flight_and_no_other_does(stage, earlier):
    send(stage, earlier)
    [flying] = stage.claim("all")
    send(stage, "a2 b1 c1 d1")
    stage.db.execute("SELECT relay.tidy(0)")
    assert stage.deliver("all") == ["b1", "c1", "d1"]
    stage.settle(flying)
    assert stage.deliver("all") == ["a2"]


def test_each_route_waits_for_its_own_lone_message(stage):
    stage.route("other", topics=["x"])
    send(stage, "a1 b1 c1 d1", topic="x")
    [flying] = stage.claim("other")
    assert stage.deliver("all") == ["a1", "b1", "c1", "d1"]
    send(stage, "a2 b2 c2 d2")  # not for the other route
    send(stage, "a3 e1 f1 g1", topic="x")
    assert sorted(stage.deliver("all")) == ["a2", "a3", "b2", "c2", "d2", "e1", "f1", "g1"]
    assert stage.deliver("other") == ["e1", "f1", "g1"]
    stage.settle(flying)
    assert stage.deliver("other") == ["a3"]


def test_a_purged_message_does_not_hide_the_lone_one_before_it(stage):
    send(stage, "a1 b1 c1 d1")
    [flying] = stage.claim("all")
    send(stage, "a2")
    assert stage.admin.routes.purge("all") == 1
    send(stage, "a3 e1 f1 g1")
    assert stage.deliver("all") == ["e1", "f1", "g1"]
    stage.settle(flying)
    assert stage.deliver("all") == ["a3"]


@pytest.mark.parametrize("looked_meanwhile", [True, False])
def test_a_failed_lone_message_goes_first_and_keeps_its_attempts(stage, looked_meanwhile):
    send(stage, "a1 b1 c1 d1")
    fail_first(stage)
    send(stage, "a2")
    if looked_meanwhile:
        assert stage.claim("all") == []
        assert stage.one("SELECT due_in FROM relay.poll('{1}')") > 3000  # so no worker is woken for a2
    stage.db.execute("UPDATE relay.run SET due = now() WHERE attempts > 0")
    assert payloads(stage.claim("all")) == [["a1", "a2"]]
    assert stage.db.execute("SELECT attempts, error FROM relay.run").fetchall() == [(1, "refused")]


@pytest.mark.parametrize("looked_meanwhile", [True, False])
@pytest.mark.parametrize(("verb", "expected"), [("retry", ["a1", "a2"]), ("discard", ["a2"])])
def test_a_dead_lone_message_holds_its_key(stage, looked_meanwhile, verb, expected):
    dead, *_ = send(stage, "a1 b1 c1 d1")
    fail_first(stage, dead=True)
    [held] = send(stage, "a2")
    if looked_meanwhile:
        assert stage.claim("all") == []
        assert stage.one("SELECT reachable FROM relay.unfinished('{1}')") == []
    stage.db.execute("SELECT relay.prune(0, 0, 0, 100)")
    [delivery] = stage.admin.messages.show(held)["deliveries"]
    assert (delivery["state"], str(delivery["behind"])) == ("held", dead)
    assert getattr(stage.admin.dead, verb)(Which(route="all")) == 1
    assert stage.deliver("all") == expected


@pytest.mark.parametrize("route", [{"holds": False}, {"ordered": False}])
def test_a_dead_letter_holds_no_key_where_the_route_says_so(db, database_url, route):
    stage = Stage(db, database_url)
    stage.route("all", **route)
    send(stage, "a1 b1 c1 d1")
    fail_first(stage, dead=True)
    send(stage, "a2")
    assert stage.deliver("all") == ["a2"]


@pytest.mark.parametrize(
    "lock",
    [
        "SELECT relay.lock_for_operator()",
        "SELECT FROM relay.message WHERE seq = 1 FOR UPDATE",
        "SELECT FROM relay.run WHERE lane = 1 FOR UPDATE",
    ],
)
def test_a_claim_neither_waits_for_nor_overtakes_a_lone_message_that_is_locked(stage, database_url, lock):
    send(stage, "a1 b1 c1 d1")
    fail_first(stage)
    send(stage, "a2 e1")
    stage.db.execute("SET lock_timeout = '5s'")
    with psycopg.connect(database_url) as other:
        other.execute(lock)
        assert stage.deliver("all") == ["e1"]


def test_no_worker_is_woken_for_a_key_that_waits_for_a_long_job(stage):
    send(stage, "a1 b1 c1 d1")
    [job] = stage.claim("all", wanted=1)
    stage.db.execute("UPDATE relay.run SET due = due - interval '1 hour' WHERE worker IS NOT NULL")
    send(stage, "a2")
    began = stage.one("SELECT clock_timestamp()")
    assert stage.deliver("all") == ["b1", "c1", "d1"]
    put_off = "SELECT due - interval '1 s' BETWEEN %s AND clock_timestamp() FROM relay.run WHERE lane < 0"
    assert stage.one(put_off, began)
    stage.settle(job)
    assert wait_until(lambda: stage.deliver("all")) == ["a2"]


def test_a_range_stays_ahead_of_its_keys_when_its_first_message_is_erased(stage):
    send(stage, "a1 b1 c1 d1")
    send(stage, "b2")
    stage.admin.messages.erase("a")
    assert stage.one("SELECT lane FROM relay.run ORDER BY due LIMIT 1") > 0


def test_a_purge_finds_a_lone_message_that_a_claim_moves_meanwhile(stage, monkeypatch):
    monkeypatch.setattr(routes, "STEP", 3)
    stage.send(*range(20))
    stage.db.execute("UPDATE relay.run SET due = now() + interval '1 hour'")  # many steps, on the first range
    send(stage, "a1 b1 c1 d1")
    [flying] = stage.claim("all", wanted=1)  # so the quick pass leaves it
    counts = []

    def meanwhile(purged):
        counts.append(purged)
        if sum(counts) == 6 and purged:
            stage.settle(flying, 0, "refused")
            send(stage, "a2")
            [rest] = stage.claim("all")
            stage.settle(rest, 0)

    assert stage.admin.routes.purge("all", meanwhile) == 24
    stage.db.execute("UPDATE relay.run SET due = now()")
    assert stage.deliver("all") == ["a2"]


def wave(stage, first, last):
    """One message on each of these keys."""
    stage.db.execute(
        "INSERT INTO relay.outbox (topic, key, payload)"
        " SELECT 't', n, '0' FROM generate_series(%s::int, %s) n",
        [first, last],
    )


def fail_all(stage):
    stage.intake()
    [claim] = stage.claim("all", wanted=10_000)
    failure = {"nth": 1, "delay": 3600, "attempts": 1, "crashes": 0, "suspicion": 0, "running": False}
    outcomes = json.dumps([failure | {"seq": seq} for seq, _ in claim.messages])
    stage.db.execute(
        "SELECT relay.settle('w', 0, '{1}', %s::int8[], %s::int8[], %s::int8[], %s::int[], '{0}', %s)",
        [[claim.lane], [claim.token], [claim.lane], [len(claim.messages)], outcomes],
    )


def test_one_claim_moves_a_bounded_number_of_failed_messages_and_later_ones_go_on(stage):
    wave(stage, 1, 2500)
    fail_all(stage)
    wave(stage, 1, 2500)
    stage.intake()
    for left in 500, 0:
        assert stage.claim("all") == []
        assert stage.one("SELECT count(*) FROM relay.run WHERE lane > 0") == left


def test_under_an_old_snapshot_each_returning_key_does_not_walk_over_the_ranges_that_ended(stage):
    entries_read = "SELECT pg_stat_get_xact_tuples_returned('relay.run_range'::regclass)"
    wave(stage, -9, -1)
    fail_all(stage)
    with psycopg.connect(stage.url) as old:
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM relay.route")
        wave(stage, 1, 500)
        fail_all(stage)
        stage.db.execute("DELETE FROM relay.run WHERE first_seq > 9")
        wave(stage, 1, 500)
        with stage.db.transaction():
            before = stage.one(entries_read)
            stage.intake()
            assert 500 <= stage.one(entries_read) - before < 2000
    assert stage.one("SELECT max(size) FROM relay.run") == 500
