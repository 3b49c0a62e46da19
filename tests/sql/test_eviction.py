"""What becomes of the runs, and the reports, that a worker leaves behind."""

import json

import pytest

ROUTES = json.dumps([{"name": "all", "topics": ["*"], "ordered": True, "dead_holds_key": True}])


def claim(db, count, key):
    db.execute("SELECT relay.join_relay('w', 1, 'host', 1, 15, %s, '{}')", [ROUTES])
    db.execute(
        "INSERT INTO relay.outbox (topic, key, payload)"
        f" SELECT 't', {key}, '1' FROM generate_series(1, %s) n",
        [count],
    )
    db.execute("SELECT relay.intake(%s, 1)", [count])
    db.execute("SELECT FROM relay.claim('w', 1, 1, '{1}', %s::integer[], '{1}', NULL)", [[count]])


def evict(db, seqs):
    db.execute("SELECT relay.evict('w', NULL, %s::integer[], %s::bigint[], 'died')", [[1] * len(seqs), seqs])


@pytest.mark.parametrize(
    ("key", "marks", "runs"),
    [
        ("NULL", [], [(1, 9, 9, 0)]),
        ("NULL", [3, 4, 9], [(1, 2, 2, 0), (3, 3, 1, 1), (4, 4, 1, 1), (5, 8, 4, 0), (9, 9, 1, 1)]),
        ("NULL", [7, 1], [(1, 1, 1, 1), (2, 6, 5, 0), (7, 7, 1, 1), (8, 9, 2, 0)]),
        ("'k'", [1], [(1, 9, 9, 1)]),
        ("'k'", [5, 4], [(4, 9, 6, 1)]),
    ],
)
def test_only_the_started_messages_become_suspects(db, key, marks, runs):
    claim(db, 9, key)
    evict(db, marks)
    left = "SELECT first_seq, last_seq, size, suspicion FROM relay.run WHERE worker IS NULL ORDER BY due"
    assert db.execute(left).fetchall() == runs


@pytest.mark.parametrize("key", ["NULL", "n"])
def test_the_most_messages_that_a_route_can_have_in_flight_are_freed_within_the_calls_deadline(db, key):
    claim(db, 10_000, key)
    db.execute("SET statement_timeout = '10s'")
    evict(db, list(range(1, 10_001)))
    assert db.execute("SELECT count(*) FROM relay.run WHERE suspicion = 1").fetchall() == [(10_000,)]


def test_a_route_stops_counting_as_unreachable_once_nothing_waits_for_it(db):
    def is_down():
        db.execute("SELECT relay.tidy(4000)")
        return db.execute("SELECT unreachable_since IS NOT NULL FROM relay.route").fetchone()[0]

    claim(db, 1, "NULL")
    db.execute("UPDATE relay.route SET unreachable_since = now()")
    assert is_down()
    db.execute("SELECT relay.settle('w', 2, '{1}', '{1}', '{1}', '{1}', '{1}', '{0}', NULL)")
    assert not is_down()
