"""Priority, tenant, expiry, debounce and carried context, as a producer gives them."""

import json
import secrets
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from click.testing import CliRunner

import relay
from relay.cli import main
from relay.testing import Outbox

LATER = datetime(2100, 1, 1, tzinfo=UTC)


def one_by_one(db, messages):
    for each in messages:
        relay.enqueue(db, **{name: getattr(each, name) for name in each.__slots__})


WAYS = pytest.mark.parametrize("send", [one_by_one, relay.enqueue_many])


def stored(db, columns):
    return db.execute(f"SELECT {columns} FROM relay.outbox ORDER BY position").fetchall()


@pytest.fixture
def outbox(tmp_path, database_url):
    app = relay.App(root=tmp_path)
    app.handler("*", name="all")(lambda message: None)
    with Outbox(app, database_url) as outbox:
        yield outbox


def ran(outbox, after="1m"):
    outbox.advance(after)
    return sorted(attempt.message.payload for attempt in outbox.run_due())


@WAYS
def test_each_argument_reaches_its_column(send, db):
    send(
        db,
        [
            relay.Outgoing("t", 1, priority=-100, tenant=7, expires_at=LATER, headers={"a": "b"}),
            relay.Outgoing("t", b"\0", expires_in="1h", delay=5, debounce="%s"),
            relay.Outgoing("t", 3),
        ],
    )
    life = "date_trunc('minute', expires_at - created_at + '30 s')"
    assert stored(db, f"priority, headers, debounce, expires_at = '2100-01-01Z' OR {life} = '1 h'") == [
        (-100, {"a": "b", "tenant": "7"}, None, True),
        (0, None, "%s", True),
        (0, None, None, None),
    ]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"priority": 101}, "-100 to 100"),
        ({"priority": "high"}, "whole number"),
        ({"tenant": ""}, "tenant is empty"),
        ({"tenant": "a", "headers": {"tenant": "b"}}, "differ"),
        ({"expires_in": 1, "expires_at": LATER}, "not both"),
        ({"expires_in": "soon"}, "expires_in 'soon' is not a duration"),
        ({"expires_at": datetime(2100, 1, 1)}, "expires_at must be a datetime with a time zone"),
        ({"debounce": ""}, "debounce is empty"),
        ({"debounce": "a", "dedupe_key": "a"}, "not both"),
    ],
)
def test_a_bad_argument_is_refused_before_any_sql(arguments, why):
    with pytest.raises(relay.InvalidMessage, match=why):
        relay.enqueue(None, "t", 1, **arguments)


@WAYS
def test_each_burst_runs_once_with_its_newest_payload_for_each_topic_and_tenant(send, outbox, db):
    for burst in "ab":
        scopes = [("t", None), ("u", None), ("t", "acme")]
        send(
            db,
            [
                relay.Outgoing(topic, f"{burst}{nth}{number}", tenant=tenant, debounce="product-7", delay=30)
                for number in range(3)
                for nth, (topic, tenant) in enumerate(scopes)
            ],
        )
        assert len(stored(db, "1")) == 3
        assert ran(outbox) == [f"{burst}02", f"{burst}12", f"{burst}22"]


def test_debouncers_never_wait_for_each_other_and_only_the_newest_runs(outbox, db, database_url):
    with psycopg.connect(database_url) as first, psycopg.connect(database_url) as second:
        for name in "ab":
            relay.enqueue(db, "t", 0, debounce=name, delay=30)
        for conn in first, second:
            conn.execute("SET lock_timeout = '5s'")
        for number, (conn, name) in enumerate([(first, "a"), (second, "b"), (first, "b"), (second, "a")], 1):
            relay.enqueue(conn, "t", number, debounce=name, delay="1h" if number == 2 else 30)
    assert ran(outbox) == [3, 4]
    assert ran(outbox, "2h") == []


def test_a_rollback_keeps_the_waiting_message_and_sql_needs_only_insert(outbox, db):
    relay.enqueue(db, "t", "kept", debounce="a", delay=30)
    with db.transaction(force_rollback=True):
        relay.enqueue(db, "t", "undone", debounce="a", delay=30)
    role = f"producer_{secrets.token_hex(4)}"
    with db.transaction():
        db.execute(f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA relay TO {role}")
        db.execute(f"GRANT INSERT ON relay.outbox TO {role}; SET LOCAL ROLE {role}")
        for payload in "old", "new":
            db.execute("SELECT relay.debounce('b', 't', %s, delay => '30 s')", [json.dumps(payload)])
        db.execute(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")
    assert ran(outbox) == ["kept", "new"]


def test_a_dedupe_key_never_changes_another_tenants_or_topics_message(db):
    for topic, tenant in ("t", "a"), ("t", "b"), ("u", "b"):
        relay.enqueue(db, topic, "old", dedupe_key="invoice-1", tenant=tenant, delay=60)
    with pytest.raises(psycopg.errors.CardinalityViolation, match="topic and tenant"):
        relay.replace(db, "t", "new", dedupe_key="invoice-1")
    with pytest.raises(psycopg.errors.CardinalityViolation):
        relay.cancel(db, dedupe_key="invoice-1", tenant="b")
    assert relay.replace(db, "t", "new", dedupe_key="invoice-1", tenant="b", priority=3)
    assert relay.cancel(db, dedupe_key="invoice-1", topic="u")
    assert stored(db, "headers ->> 'tenant', payload, priority") == [("a", "old", 0), ("b", "new", 3)]


@WAYS
def test_a_hook_adds_headers_that_give_way_to_the_messages_own(send, db, monkeypatch):
    monkeypatch.setattr("relay.producer.context.hooks", [])
    relay.on_enqueue(lambda: {"tenant": "ambient", "request": "r1", "absent": None})
    send(db, [relay.Outgoing("t", 1), relay.Outgoing("t", 2, tenant="own", headers={"request": "r2"})])
    assert stored(db, "headers") == [
        ({"tenant": "ambient", "request": "r1"},),
        ({"tenant": "own", "request": "r2"},),
    ]
    relay.on_enqueue(lambda: {"number": 1})
    with pytest.raises(relay.InvalidMessage, match="'number' must be a string"):
        send(db, [relay.Outgoing("t", 1)])


def test_send_has_a_flag_for_each(db, database_url):
    def send(*arguments):
        return CliRunner().invoke(main, ["send", "t", *arguments], env={"RELAY_DATABASE_URL": database_url})

    assert send("1", "--debounce", "d", "--expires-in", "1h").exit_code == 0
    flags = "--debounce", "d", "--priority", "-5", "--expires-at", "2100-01-01T01:00+01:00"
    assert send("2", *flags).exit_code == send("3", "--tenant", "acme", "--expires-in", "1h").exit_code == 0
    assert stored(db, "payload, priority, headers, expires_at > now() + '1 day'") == [
        (2, -5, None, True),
        (3, 0, {"tenant": "acme"}, False),
    ]
    assert stored(db, "expires_at")[0][0] - LATER == timedelta()
    for bad in ("--priority", "101"), ("--expires-at", "soon"), ("--debounce", "d", "--file", "-"):
        assert send(*bad).exit_code == 2
