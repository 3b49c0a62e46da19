"""Intake's rules, on the SQL alone."""

import json
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.waiting import wait_until


@pytest.fixture
def db(db):
    route = {"name": "all", "topics": ["*"], "ordered": True, "dead_holds_key": True}
    db.execute("SELECT relay.register(%s)", [json.dumps([route])])
    return db


@pytest.fixture
def other(database_url):
    with psycopg.connect(database_url) as connection:
        yield connection


def put(conn, *rows, **columns):
    for key, payload in rows:
        names, values = "".join(f", {name}" for name in columns), "".join(f", {v}" for v in columns.values())
        conn.execute(
            f"INSERT INTO relay.outbox (topic, key, payload{names}) VALUES ('t', %s, %s{values})",
            [key, json.dumps(payload)],
        )


def take_in(db, size=100):
    """The whole log, once intake finds no more."""
    while db.execute("SELECT taken > 0 OR more FROM relay.intake(%s, 3600)", [size]).fetchone()[0]:
        pass
    return [payload for (payload,) in db.execute("SELECT payload FROM relay.message ORDER BY seq")]


def tidy(db):
    for _ in range(3):
        db.execute("SELECT relay.tidy(0)")
    return db.execute("SELECT floor FROM relay.outbox_floor").fetchone()[0]


@pytest.mark.parametrize("size", [2, 100])
def test_a_skipped_row_holds_back_the_later_rows_of_its_key_and_no_others(db, other, size):
    put(db, ("k", "k1"), ("k", "k2"), (None, "locked"), *[("k", "k3")] * 5, ("j", "j1"), (None, "keyless"))
    other.execute("""SELECT FROM relay.outbox WHERE payload::text IN ('"k2"', '"locked"') FOR UPDATE""")
    assert take_in(db, size) == ["k1", "j1", "keyless"]
    other.rollback()
    assert take_in(db, size)[3:] == ["k2", "locked", *["k3"] * 5]


@pytest.mark.parametrize("size", [1, 100])
def test_a_delayed_message_takes_its_place_at_the_moment_it_came_due(db, size):
    def ago(minutes):
        return f"now() - interval '{minutes} minutes'"

    put(db, ("k", "due second"), created_at=ago(10), deliver_at=ago(4))
    put(db, ("k", "due first"), created_at=ago(10), deliver_at=ago(5))
    put(db, ("k", "before both"), created_at=ago(9))
    put(db, ("k", "after both"), created_at=ago(3))
    put(db, ("k", "never delayed"), deliver_at=ago(60))
    assert take_in(db, size) == ["before both", "due first", "due second", "after both", "never delayed"]


def test_a_dedupe_key_drops_repeats_within_its_window(db):
    put(db, (None, 1), (None, 2), dedupe_key="'a'")
    put(db, (None, 3), dedupe_key="'b'")
    assert take_in(db) == [1, 3]
    db.execute("UPDATE relay.dedupe SET taken_at = now() - interval '2 hours' WHERE key LIKE '%b'")
    put(db, (None, 4), dedupe_key="'a'")
    put(db, (None, 5), dedupe_key="'b'")
    assert take_in(db) == [1, 3, 5]


def test_rows_with_the_same_id_cannot_fail_an_intake(db):
    put(db, (None, 1), (None, 2), id="'00000000-0000-0000-0000-000000000001'")
    assert take_in(db) == [1, 2]


def test_one_intake_moves_a_bounded_number_of_bytes(db):
    db.execute("ALTER TABLE relay.outbox ALTER payload SET STORAGE EXTERNAL")
    # Delayed messages, since no others have large payloads in their own rows.
    put(db, *[("k", "x" * 3_000_000)] * 4, created_at="now() - interval '1 s'", deliver_at="now()")
    take_in_once = "SELECT taken, more FROM relay.intake(100, 0)"
    assert [db.execute(take_in_once).fetchone() for _ in range(2)] == [(2, True), (2, False)]


def test_the_floor_passes_an_open_transaction_and_falls_back_when_it_ends(db, other):
    put(db, ("k", "first"))
    put(other, ("k", "late"))
    put(db, *[("j", "others")] * 5)
    take_in(db)
    assert tidy(db) == 8
    other.commit()
    assert tidy(db) == 2
    put(db, ("k", "last"))
    assert take_in(db)[-2:] == ["late", "last"]
    assert tidy(db) == 9


def test_a_delayed_message_below_the_floor_can_be_sent_at_once(db):
    put(db, ("k", "delayed"), deliver_at="now() + interval '1 day'")
    put(db, ("k", "prompt"))
    take_in(db)
    assert tidy(db) == 3
    db.execute("UPDATE relay.outbox SET deliver_at = NULL")
    assert take_in(db) == ["prompt", "delayed"]


def test_the_floor_drops_when_the_outbox_is_numbered_afresh(db):
    put(db, *[(None, 0)] * 5)
    take_in(db)
    tidy(db)
    db.execute("TRUNCATE relay.outbox RESTART IDENTITY")
    put(db, (None, "again"))
    tidy(db)
    assert take_in(db)[-1] == "again"


@pytest.mark.parametrize(
    ("columns", "constraint"),
    [
        ("(topic, payload) VALUES ('', '1')", "topic_is_1_to_255_bytes"),
        ("(topic, payload) VALUES (repeat('é', 128), '1')", "topic_is_1_to_255_bytes"),
        ("(topic, key, payload) VALUES ('t', repeat('k', 1025), '1')", "keys_are_at_most_1024_bytes"),
        ("(topic) VALUES ('t')", "one_of_payload_and_payload_bytes"),
        ("(topic, payload, payload_bytes) VALUES ('t', '1', 'x')", "one_of_payload_and_payload_bytes"),
        ("(topic, payload) VALUES ('t', to_json(repeat('x', 16777215)))", "payload_is_at_most_16_mb"),
        ("(topic, payload, headers) VALUES ('t', '1', '[]')", "headers_are_an_object_of_strings"),
        ("(topic, payload, headers) VALUES ('t', '1', '{\"a\": 1}')", "headers_are_an_object_of_strings"),
        (
            "(topic, payload, headers) VALUES ('t', '1', '{\"a\": [\"b\"]}')",
            "headers_are_an_object_of_strings",
        ),
        ("(topic, payload, deliver_at) VALUES ('t', '1', 'infinity')", "times_are_in_the_years_1900_to_9000"),
    ],
)
def test_a_row_that_could_never_be_relayed_is_refused_by_name(db, columns, constraint):
    with pytest.raises(psycopg.errors.CheckViolation, match=constraint):
        db.execute(f"INSERT INTO relay.outbox {columns}")


@settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    pattern=st.lists(
        st.sampled_from([*"ab.*?%_\\^$(+{|é\n", "[ab]", "[!a]", "[a-c]", "[]a]", "[^\\]", "[.*]"]), max_size=5
    ).map("".join),
    topic=st.text("ab.%_\\^]é\n", max_size=4),
)
def test_topics_match_as_the_shell_matches(db, pattern, topic):
    matches = "SELECT relay.matches(%s, relay.as_likes(ARRAY[%s]), relay.as_regexes(ARRAY[%s]))"
    assert db.execute(matches, [topic, pattern, pattern]).fetchone()[0] == fnmatchcase(topic, pattern)


def test_many_routes_get_ranges_of_their_own_messages_and_keys_keep_their_order(db):
    routes = [
        {"name": f"r{n}", "topics": [f"t{n}"], "ordered": n > 0, "dead_holds_key": True} for n in range(4)
    ]
    db.execute("SELECT relay.register(%s)", [json.dumps(routes)])
    db.execute(
        "INSERT INTO relay.outbox (topic, key, payload)"
        " SELECT 't' || n % 4, CASE WHEN n % 5 = 0 THEN 'k' END, to_json(n) FROM generate_series(1, 400) n"
    )
    assert [n for n in take_in(db, 400) if n % 5 == 0] == list(range(5, 401, 5))
    owed = db.execute(
        "SELECT name, array_agg(payload::text::int ORDER BY payload::text::int) FROM relay.run"
        " JOIN relay.route r ON r.id = route, relay.messages_of(route, lane, first_seq, last_seq) GROUP BY 1"
    ).fetchall()
    assert dict(owed) == {"all": list(range(1, 401))} | {
        f"r{n}": list(range(n or 4, 401, 4)) for n in range(4)
    }
    sparse = "SELECT count(*) FROM relay.run WHERE lane > 0 AND size < last_seq - first_seq + 1"
    assert db.execute(sparse).fetchone() == (1,)  # the unordered route's share of the key


def test_topics_with_the_same_routes_share_them_with_no_topic_that_has_none(db):
    route = {"name": "all", "topics": ["a", "b"], "ordered": True, "dead_holds_key": True}
    db.execute("SELECT relay.register(%s)", [json.dumps([route])])
    for topics in ["a", "b"], ["a", "unwanted"]:
        db.execute("INSERT INTO relay.outbox (topic, payload) SELECT unnest(%s::text[]), '0'", [topics])
        take_in(db)
    routes = db.execute("SELECT routes FROM relay.message ORDER BY seq").fetchall()
    assert routes == [([1],), ([1],), ([1],), ([],)]


def test_a_patient_intake_follows_the_one_under_way_unless_that_takes_long(db, other, database_url):
    def intake(conn, patient):
        return conn.execute("SELECT taken FROM relay.intake(1, 0, %s)", [patient]).fetchone()[0]

    put(db, ("k", 1), ("k", 2))
    assert intake(other, False) == 1
    assert (intake(db, False), intake(db, True)) == (None, None)

    db.execute("ALTER FUNCTION relay.await_intake SET lock_timeout = '60s'")
    with psycopg.connect(database_url, autocommit=True) as waiter, ThreadPoolExecutor() as threads:
        next_in_line = threads.submit(intake, waiter, True)
        blockers = "SELECT pg_blocking_pids(%s)"
        wait_until(lambda: db.execute(blockers, [waiter.info.backend_pid]).fetchone()[0])
        other.commit()
        assert next_in_line.result() == 1
    assert take_in(db) == [1, 2]


@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("followers", [False, True])
def test_one_intake_gets_past_any_number_of_locked_rows(db, other, delayed, followers):
    due = "clock_timestamp() + interval '1 microsecond'" if delayed else "NULL::timestamptz"
    fill = (
        "INSERT INTO relay.outbox (topic, key, payload, created_at, deliver_at)"
        f" SELECT %s, n, '0', now(), {due} FROM generate_series(1, 10000) n"
    )
    db.execute(fill, ["locked"])
    other.execute("DELETE FROM relay.outbox")
    if followers:
        db.execute(fill, ["behind a locked one"])
    put(db, ("unrelated", "arrives"))
    assert db.execute("SELECT taken FROM relay.intake(100, 60)").fetchone() == (1,)
    assert take_in(db) == ["arrives"]


@given(
    rows=st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.booleans(), st.booleans()), max_size=12),
    size=st.integers(1, 4),
)
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
def test_locked_rows_of_both_kinds_hold_back_exactly_the_later_rows_of_their_keys(db, other, rows, size):
    other.rollback()
    db.execute("DELETE FROM relay.outbox; DELETE FROM relay.message; DELETE FROM relay.run")
    blocked, free = set(), []
    for n, (key, is_delayed, is_locked) in enumerate(rows):
        at = f"timestamptz '2020-01-01Z' + interval '{n} s'"
        put(
            db,
            (key, n),
            **{"created_at": "'2019-01-01Z'", "deliver_at": at} if is_delayed else {"created_at": at},
        )
        if is_locked:
            other.execute("SELECT FROM relay.outbox WHERE payload::text = %s FOR UPDATE", [str(n)])
            blocked |= {key} - {None}
        elif key not in blocked:
            free.append(n)
    assert take_in(db, size) == free


def test_a_subscriber_can_find_the_rows_of_every_table(db):
    """`REPLICA IDENTITY FULL` would compare json columns, which cannot be compared."""
    keyless = db.execute(
        "SELECT relname FROM pg_class c WHERE relnamespace = 'relay'::regnamespace AND relkind = 'r'"
        " AND NOT (relreplident = 'd'"
        " AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary))"
    )
    assert keyless.fetchall() == []


@pytest.mark.parametrize("table", ["run", "ticket", "cancellation"])
def test_a_claim_that_waits_for_a_reindex_holds_none_of_its_indexes(db, database_url, table):
    with psycopg.connect(database_url) as reindexing:
        reindexing.execute(f"LOCK relay.{table} IN SHARE MODE")
        # Even one that would find nothing stops at the table's lock, before it has read anything.
        with pytest.raises(psycopg.errors.LockNotAvailable) as refusal:
            db.execute("SELECT relay.claim('w', 1, 1, '{1, 2}', '{1, 1}', '{1, 1}', NULL)")
    assert "LOCK run" in refusal.value.diag.context
