"""The record of how messages ended, on the SQL alone."""

import json
from uuid import uuid4

import psycopg
import pytest

WATCH = uuid4()


def delivered_at(desk, payload):
    return desk.one("SELECT relay.delivered_at(1, %s)", desk.seq(payload))


def retry_now(desk):
    desk.db.execute("UPDATE relay.run SET due = now() WHERE due < relay.held()")


def watched(desk):
    return desk.db.execute("SELECT route, ending FROM relay.watched ORDER BY part, route").fetchall()


def prune(desk, keep_seconds=0):
    for _ in range(3):
        desk.one("SELECT relay.prune(%s, 1e12::int8, 0, 1000)", keep_seconds)
        desk.one("SELECT relay.prune_records(%s, 1000)", keep_seconds)


@pytest.mark.parametrize("key", [None, "k"])
def test_a_settle_keeps_one_row_that_says_when_each_of_its_messages_was_delivered(desk, key):
    desk.put(1, 2, 3, 4, key=key)
    desk.put("other", key="other")
    desk.settle(desk.claim("jobs")[0], 2, "boom")
    assert desk.one("SELECT count(*) FROM relay.delivery") == 1
    assert [delivered_at(desk, n) is not None for n in (1, 2, 3, 4, "other")] == [
        True,
        True,
        False,
        False,
        False,
    ]
    retry_now(desk)
    desk.deliver("jobs")
    assert delivered_at(desk, 1) == delivered_at(desk, 2) < delivered_at(desk, 3)
    prune(desk)
    assert desk.one("SELECT count(*) FROM relay.delivery") == 0


def test_a_locked_record_holds_up_no_delivery(desk, database_url):
    desk.put(1, 2)
    with psycopg.connect(database_url) as vacuum:
        vacuum.execute("LOCK relay.delivery, relay.attempt")
        desk.settle(desk.claim("jobs")[0], 1, "boom")
    assert (desk.fate(1), delivered_at(desk, 1), desk.fate(2)) == ("delivered", None, "waiting")


def test_the_last_ten_attempts_are_kept_and_a_dead_letter_takes_them_along(desk):
    desk.put(1, key="k")
    for attempt in range(1, 13):
        retry_now(desk)
        [claim] = desk.claim("jobs")
        outcome = {
            "nth": 1,
            "seq": 1,
            "running": False,
            "dead": attempt == 12,
            "delay": 60,
            "attempts": attempt,
        }
        outcome |= {"crashes": 0, "suspicion": 0, "error": f"boom {attempt}", "seconds": 0.5}
        outcome |= {"traceback": "x" * 10_000 + "end", "fingerprint": "KeyError at shop:4"}
        desk.db.execute(
            "SELECT relay.settle('w', 0, '{1}', %s::int8[], %s::int8[], '{0}', '{0}', '{0}', %s)",
            [[claim.lane], [claim.token], json.dumps([outcome])],
        )
    prune(desk)
    assert desk.one("SELECT count(*) FROM relay.attempt") == 0
    fingerprint, failures = desk.db.execute("SELECT fingerprint, failures FROM relay.dead_letter").fetchone()
    assert fingerprint == "KeyError at shop:4"
    assert [failure["error"] for failure in failures] == [f"boom {n}" for n in range(3, 13)]
    assert (failures[-1]["host"], failures[-1]["seconds"], failures[-1]["number"]) == ("box", 0.5, 12)
    assert len(failures[-1]["traceback"]) == 8192 and failures[-1]["traceback"].endswith("end")


@pytest.mark.parametrize(("most", "fate"), [(None, "waiting"), (2, "waiting"), (1, "dead")])
def test_a_death_is_an_attempt_and_what_came_before_it_was_delivered(desk, most, fate):
    desk.put(1, 2, key="k", watch=WATCH)
    desk.claim("jobs")
    desk.db.execute("SELECT relay.evict('w', NULL, '{1}', '{2}', 'it hung', %s)", [most])
    assert desk.db.execute("SELECT seq, host, error FROM relay.attempt").fetchall() == [(2, "box", "it hung")]
    assert delivered_at(desk, 1) and desk.fate(2) == fate
    assert watched(desk)[0] == (1, "delivered")


def test_each_way_of_being_dropped_is_named_and_counted(desk):
    desk.put("discarded", "retried")
    desk.bury("jobs")
    desk.one("SELECT relay.resolve_dead('{1}', '{1}', false)")
    desk.put("purged", "purged too")
    desk.one("SELECT relay.purge_step(1, 100, 100, 0, 0)")
    desk.one("SELECT relay.resolve_dead('{1}', '{2}', true)")
    assert [desk.fate(how) for how in ("discarded", "retried", "purged")] == [
        "discarded",
        "retried",
        "purged",
    ]
    desk.put("purged later")
    desk.one("SELECT relay.purge_step(1, 100, 100, 0, 0)")

    desk.db.execute("UPDATE relay.dropped SET at = at - interval '2 hours'")
    prune(desk)
    assert desk.one("SELECT count(*) FROM relay.dropped") == 0
    assert desk.counts() == {"discarded": 1, "retried": 1, "purged": 4}
    assert desk.one("SELECT count(*) FROM relay.drop_count") == 3


def test_erasing_reaches_the_records(desk):
    desk.put("dropped", key="k", expires_in=-1)
    desk.put("failed", key="k", watch=WATCH)
    desk.settle(desk.claim("jobs")[0], 0, "no such customer: Ada")
    desk.one("SELECT relay.erase_step('k', 100, false, 0)")
    assert desk.one("SELECT (SELECT count(*) FROM relay.attempt) + (SELECT count(*) FROM relay.dropped)") == 0
    assert watched(desk) == [(1, "erased")]


def test_a_watch_learns_of_the_first_ending_on_each_route(desk):
    desk.route("audit")
    desk.put("dies", key="k", watch=WATCH, dedupe_key="d")
    desk.put("repeat", watch=WATCH, dedupe_key="d")
    desk.put("expires", watch=WATCH, expires_in=-1)
    desk.put("unwatched")
    assert watched(desk) == [(1, None), (2, None), (0, "duplicate"), (1, None), (2, None)]
    desk.bury("jobs")
    desk.one("SELECT relay.resolve_dead('{1}', '{1}', true)")
    assert desk.deliver("jobs") == ["dies"]
    desk.leave()
    for _ in range(3):
        desk.one("SELECT relay.remove_step(2, 100)")
    assert watched(desk) == [(1, "dead"), (2, "removed"), (0, "duplicate"), (1, "expired"), (2, "removed")]


@pytest.mark.parametrize("topics", [["other"]])
def test_a_watch_waits_for_a_message_that_has_no_route_yet(desk):
    desk.put(1, watch=WATCH)
    assert watched(desk) == [(0, None)]
    desk.route("later")
    desk.intake()
    assert watched(desk) == [(0, "delivered"), (2, None)]
    desk.deliver("later")
    assert watched(desk) == [(0, "delivered"), (2, "delivered")]


def test_a_dedupe_key_holds_within_one_topic_and_tenant(desk):
    long = "t" * 300
    scopes = [
        ("a", None),
        ("b", None),
        ("a", "x"),
        ("a", "y"),
        ("ax", None),
        ("a", long + "1"),
        ("a", long + "2"),
    ]
    firsts, repeats = (
        [
            desk.put(n, topic=topic, tenant=tenant, dedupe_key="7")[0]
            for n, (topic, tenant) in enumerate(scopes)
        ]
        for _ in range(2)
    )
    assert sorted(desk.deliver("jobs")) == list(range(len(scopes)))
    assert dict(desk.db.execute("SELECT id, repeats FROM relay.dropped")) == dict(
        zip(repeats, firsts, strict=True)
    )
    assert desk.counts() == {"duplicate": len(scopes)}


def test_a_dedupe_key_from_before_scopes_holds_everywhere_until_its_window_ends(desk):
    desk.db.execute("INSERT INTO relay.dedupe VALUES ('recent', now()), ('old', now() - interval '1 hour')")
    desk.put("dropped", topic="a", tenant="x", dedupe_key="recent")
    desk.put("kept", dedupe_key="old")
    desk.db.execute("UPDATE relay.dedupe SET taken_at = taken_at - interval '1 hour' WHERE id IS NULL")
    desk.put("kept too", topic="a", tenant="x", dedupe_key="recent")
    assert sorted(desk.deliver("jobs")) == ["kept", "kept too"]
