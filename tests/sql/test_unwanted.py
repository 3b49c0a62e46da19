"""Expiry and cancelling, on the SQL alone."""

import psycopg
import pytest

from tests.sql.desk import payloads


def cancel(desk, payload, conn=None):
    return (conn or desk.db).execute("SELECT relay.cancel_message(%s)", [desk.seq(payload)]).fetchone()[0]


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("tenant", [None, "a"])
def test_an_expired_message_is_never_claimed_and_frees_its_key(desk, key, tenant):
    for n, seconds in enumerate([-1, 3600, -1, -1, 3600, -1]):
        desk.put(n, key=key, tenant=tenant, expires_in=seconds, intake=False)
    desk.put("lasting", key=key, tenant=tenant)
    assert desk.deliver("jobs") == [1, 4, "lasting"]
    assert [desk.fate(n) for n in range(3)] == ["expired", "delivered", "expired"]
    assert desk.counts() == {"expired": 4}


def test_expired_messages_use_none_of_a_rate_limit(desk):
    desk.define(rate_limit=0.001)
    desk.db.execute(
        "INSERT INTO relay.outbox (topic, payload, expires_at)"
        " SELECT 't', '0', now() FROM generate_series(1, 5000)"
    )
    desk.put("wanted")
    assert desk.take(3) == ["wanted"]
    assert desk.counts() == {"expired": 5000}


def test_the_sweep_frees_a_key_whose_first_message_expires_while_it_backs_off(desk):
    desk.put("first", key="k", expires_in=3600)
    desk.put("second", key="k")
    desk.settle(desk.claim("jobs")[0], 0, "boom")
    desk.sweep()
    assert desk.deliver("jobs") == []
    desk.db.execute("UPDATE relay.message SET expires_at = now() WHERE expires_at IS NOT NULL")
    desk.db.execute("UPDATE relay.run SET expires_at = now()")
    desk.sweep()
    assert desk.deliver("jobs") == ["second"]


def test_the_sweep_reaches_all_of_a_paused_routes_long_key(desk):
    desk.db.execute("UPDATE relay.route SET paused = true")
    desk.db.execute(
        "INSERT INTO relay.outbox (topic, key, payload, expires_at)"
        " SELECT 't', 'k', '0', now() FROM generate_series(1, 2500)"
    )
    desk.put("wanted", key="k")
    desk.sweep()
    assert desk.one("SELECT size FROM relay.run") == 1


def test_a_dead_letter_does_not_expire_but_what_waits_behind_it_does(desk):
    desk.put("dead", "behind", key="k", expires_in=3600)
    desk.bury("jobs")
    for table in "message", "run", "dead_letter":
        desk.db.execute(f"UPDATE relay.{table} SET expires_at = now()")
    assert not cancel(desk, "dead")
    desk.sweep()
    assert (desk.fate("dead"), desk.fate("behind")) == ("dead", "expired")
    desk.one("SELECT relay.resolve_dead('{1}', '{1}', true)")
    assert desk.deliver("jobs") == []
    assert desk.fate("dead") == "expired"


@pytest.mark.parametrize("key", [None, "k"])
def test_a_cancelled_message_starts_on_none_of_its_routes(desk, key):
    desk.route("audit")
    desk.put(1, 2, 3, key=key)
    assert cancel(desk, 2)
    assert desk.deliver("jobs") == desk.deliver("audit") == [1, 3]
    assert desk.one("SELECT relay.is_cancelled(2) AND NOT relay.is_cancelled(3)")
    assert not cancel(desk, 3)
    assert desk.counts() == {"cancelled": 2}


def test_an_open_transaction_that_cancels_holds_up_nothing(desk, database_url):
    desk.put(1, 2, key="k")
    desk.db.execute("SET lock_timeout = '10s'")
    with psycopg.connect(database_url) as application:
        assert cancel(desk, 2, application)
        desk.put(3, key="k")
        assert desk.deliver("jobs") == [1, 2, 3]
    desk.sweep()
    assert (desk.fate(2), desk.one("SELECT count(*) FROM relay.cancellation")) == ("delivered", 0)


def test_a_message_that_is_cancelled_while_it_runs_is_not_tried_again(desk):
    desk.put(1, 2, key="k")
    [claim] = desk.claim("jobs", 1)
    assert cancel(desk, 1)
    desk.sweep()
    assert desk.fate(1) == "running"
    desk.settle(claim, 0, "boom")
    desk.sweep()
    assert payloads(desk.claim("jobs")) == [2]
    assert desk.fate(1) == "cancelled"


@pytest.mark.parametrize("topics", [["other"]])
@pytest.mark.parametrize("swept", [True, False])
def test_a_later_route_is_not_given_a_message_that_was_cancelled_while_it_had_none(desk, swept):
    desk.put(1, 2)
    assert cancel(desk, 1)
    if swept:
        desk.sweep()
    desk.route("later")
    assert desk.deliver("later") == [2]
    desk.sweep()
    assert desk.counts() == {"cancelled": 1}
