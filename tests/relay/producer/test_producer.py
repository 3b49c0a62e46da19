import secrets
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from psycopg.rows import dict_row

import relay
from relay import InvalidMessage, Outgoing
from relay.payloads import MAX_BYTES
from relay.producer import batch
from relay.store.schema import migrate_sync

LATER = datetime(2100, 1, 1, tzinfo=UTC)
COLUMNS = "id, topic, key, dedupe_key, headers, deliver_at, payload::text, payload_bytes"


def stored(db, columns=COLUMNS):
    return db.execute(f"SELECT {columns} FROM relay.outbox ORDER BY position").fetchall()


def one_by_one(db, topic, payload, **options):
    return relay.enqueue(db, topic, payload, **options)


def in_a_batch(db, topic, payload, **options):
    return relay.enqueue_many(db, [Outgoing(topic, payload, **options)])[0]


both_ways = pytest.mark.parametrize("send", [one_by_one, in_a_batch])


@both_ways
def test_every_option_reaches_its_column(db, send):
    given_id = uuid.uuid4()
    options = {"key": 7, "dedupe_key": "d", "headers": {"a": "é"}, "deliver_at": LATER}
    assert send(db, "t", b"\0\xff", id=str(given_id), **options) == given_id
    made_id = send(db, "t", relay.RawJSON(' {"b": 1.50, "a": 1e400}\n'), key="")
    send(db, "t", None, delay="90s")
    assert made_id.version == 4
    assert stored(db)[:2] == [
        (given_id, "t", "7", "d", {"a": "é"}, LATER, None, b"\0\xff"),
        (made_id, "t", "", None, None, None, ' {"b": 1.50, "a": 1e400}\n', None),
    ]
    payload, delay = stored(db, "payload::text, deliver_at - created_at")[2]
    assert payload == "null"
    assert timedelta(seconds=89) < delay < timedelta(seconds=91)


texts = st.text("a\x01\x02,\"'\\%{}$é\n", max_size=4)
messages = st.builds(
    Outgoing,
    texts.filter(bool),
    texts | st.binary(max_size=3),
    key=st.none() | texts,
    headers=st.none() | st.dictionaries(texts, texts, max_size=2),
    deliver_at=st.none() | st.just(LATER),
    dedupe_key=st.none() | texts.filter(bool),
)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(items=st.lists(messages, max_size=5))
def test_a_batch_stores_what_single_calls_store(db, items):
    with db.transaction(force_rollback=True):
        ids = relay.enqueue_many(db, iter(items))
        for id, item in zip(ids, items, strict=True):
            options = {name: getattr(item, name) for name in ("key", "headers", "deliver_at", "dedupe_key")}
            relay.enqueue(db, item.topic, item.payload, id=id, **options)
        rows = stored(db)
    assert ids == [row[0] for row in rows[: len(items)]]
    assert rows[: len(items)] == rows[len(items) :]
    assert [row[:3] for row in rows[: len(items)]] == [
        (id, item.topic, item.key) for id, item in zip(ids, items, strict=True)
    ]


def test_a_batch_mixes_pairs_delays_and_times(db):
    relay.enqueue_many(
        db, [("a", 1), Outgoing("b", 2, delay=60), ("c", b""), Outgoing("d", 4, deliver_at=LATER)]
    )
    assert stored(db, "topic, deliver_at > now(), payload_bytes") == [
        ("a", None, None),
        ("b", True, None),
        ("c", None, b""),
        ("d", True, None),
    ]


def headers_of(size):
    return {"a": "\n", "b": "x" * (size - len('{"a": "\\n", "b": ""}'))}


@both_ways
def test_a_message_at_every_limit_is_stored(db, send):
    options = {"key": "é" * 512, "dedupe_key": "d" * 1024, "headers": headers_of(16384)}
    send(db, "t" * 255, "x" * (MAX_BYTES - 2), deliver_at=datetime(1900, 1, 1, tzinfo=UTC), **options)
    lengths = "octet_length(relay.payload_of(payload, payload_id)::text), octet_length(headers::text)"
    assert stored(db, lengths) == [(MAX_BYTES, 16384)]


@both_ways
def test_bad_messages_are_refused_and_the_transaction_survives(db, send):
    refusals = [
        ({"topic": ""}, "topic is empty"),
        ({"topic": None}, "topic must be a string"),
        ({"topic": "é" * 128}, "256 bytes"),
        ({"topic": "a\0"}, "NUL"),
        ({"payload": float("nan")}, "is nan"),
        ({"payload": "x" * (MAX_BYTES - 1)}, "16 MB"),
        ({"payload": bytes(MAX_BYTES + 1)}, "16 MB"),
        ({"key": "k" * 1025}, "key is 1,025 bytes"),
        ({"key": "\ud800"}, "surrogate"),
        ({"key": 1.5}, "key must be a string"),
        ({"dedupe_key": "k" * 1025}, "dedupe_key is 1,025 bytes"),
        ({"dedupe_key": ""}, "dedupe_key is empty"),
        ({"id": "order-7"}, "not a UUID"),
        ({"headers": {"n": 1}}, "Header 'n' must be a string"),
        ({"headers": {1: "n"}}, "name must be a string"),
        ({"headers": {"n": "\0"}}, "NUL"),
        ({"headers": ["n"]}, "dict of strings"),
        ({"headers": headers_of(16385)}, "16,385 bytes"),
        ({"deliver_at": datetime(2100, 1, 1)}, "time zone"),
        ({"deliver_at": datetime(9000, 1, 1, tzinfo=UTC)}, "year 9000"),
        ({"deliver_at": datetime(1, 1, 1, tzinfo=UTC)}, "year 1"),
        ({"deliver_at": LATER, "delay": 1}, "not both"),
        ({"delay": "soon"}, "not a duration"),
        ({"delay": float("nan")}, "not a duration"),
        ({"delay": 1e15}, "after the year"),
    ]
    with db.transaction():
        for change, complaint in refusals:
            with pytest.raises(InvalidMessage, match=complaint):
                send(db, **{"topic": "t", "payload": 1} | change)
        send(db, "good", 1)
    assert stored(db, "topic") == [("good",)]


def test_one_bad_item_refuses_the_whole_batch_by_its_index(db, monkeypatch):
    with pytest.raises(InvalidMessage, match=r"messages\[1\]: Give a relay.Outgoing"):
        relay.enqueue_many(db, [("t", 1), {"topic": "t", "payload": 1}])
    monkeypatch.setattr(batch, "MAX_BYTES", 1000)
    with pytest.raises(InvalidMessage, match="several calls"):
        relay.enqueue_many(db, iter(lambda: ("t", "endless"), None))
    assert stored(db) == []


def test_insert_is_the_only_privilege_needed(db):
    role = f"producer_{secrets.token_hex(4)}"
    with db.transaction(force_rollback=True):
        db.execute(f"CREATE ROLE {role}")
        db.execute(f"GRANT USAGE ON SCHEMA relay TO {role}; GRANT INSERT ON relay.outbox TO {role}")
        db.execute(f"SET LOCAL ROLE {role}")
        relay.enqueue(db, "t", 1, delay=1, dedupe_key="d")
        relay.enqueue_many(db, [("t", 2)])
        db.execute("RESET ROLE")
        assert stored(db, "payload") == [(1,), (2,)]


def test_any_schema_name_works_by_argument_or_variable(empty_url, monkeypatch):
    name = 'My "%s" $1 {} Relay'.ljust(63, "x")
    migrate_sync(empty_url, schema=name)
    with psycopg.connect(empty_url, autocommit=True) as db:
        with pytest.raises(psycopg.errors.UndefinedTable, match="relay migrate"):
            relay.enqueue(db, "t", 1)
        with pytest.raises(relay.RelayError, match="1 to 63 bytes"):
            relay.enqueue(db, "t", 1, schema=name + "x")
        id = relay.enqueue(db, "t", 1, delay=60, schema=name)
        monkeypatch.setenv("RELAY_SCHEMA", name)
        assert relay.cancel(db, id=id)


def test_a_connections_factories_and_pipeline_change_nothing(db, database_url):
    options = {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor}
    with psycopg.connect(database_url, **options) as connection, connection.pipeline():
        id = relay.enqueue(connection, "t", 1, delay=60)
        relay.enqueue_many(connection, [("t", 2)])
        assert relay.cancel(connection, id=id)
    assert stored(db, "payload") == [(2,)]


def test_a_dedupe_key_finds_only_a_delayed_message(db):
    relay.enqueue(db, "ready", 1, dedupe_key="r")
    waiting = relay.enqueue(db, "by id", 1, delay=60)
    relay.enqueue(db, "by key", 1, delay=60, dedupe_key="d")
    relay.enqueue(db, "other", 1, delay=60, dedupe_key="e")
    assert relay.cancel(db, id=waiting)
    assert relay.cancel(db, dedupe_key="d")
    assert not relay.cancel(db, id=waiting)
    assert not relay.cancel(db, dedupe_key="r")
    assert not relay.replace(db, "t", 2, dedupe_key="r")
    with pytest.raises(InvalidMessage, match="one of the two"):
        relay.cancel(db, id=None)
    assert stored(db, "topic") == [("ready",), ("other",)]


def test_replace_keeps_what_is_not_given(db):
    id = relay.enqueue(db, "t", 1, key="k", dedupe_key="d", headers={"a": "b"}, deliver_at=LATER)
    assert relay.replace(db, "u", b"2", dedupe_key="d")
    assert stored(db) == [(id, "u", "k", "d", {"a": "b"}, LATER, None, b"2")]
    assert relay.replace(db, "v", 3, id=id, key="l", deliver_at=datetime(2000, 1, 1, tzinfo=UTC))
    assert stored(db, "key, payload, payload_bytes, deliver_at > created_at AND deliver_at <= now()") == [
        ("l", 3, None, True)
    ]


def test_two_replacements_at_once_leave_the_later_one(db, database_url):
    relay.enqueue(db, "t", "original", dedupe_key="d", delay=60)
    with (
        psycopg.connect(database_url) as first,
        psycopg.connect(database_url) as second,
        ThreadPoolExecutor() as pool,
    ):
        assert relay.replace(first, "t", "first", dedupe_key="d")
        pid = second.info.backend_pid
        later = pool.submit(relay.replace, second, "t", "second", dedupe_key="d")
        while not later.done() and not db.execute("SELECT pg_blocking_pids(%s)", [pid]).fetchone()[0]:
            pass
        first.commit()
        assert later.result()
    assert stored(db, "payload") == [("second",)]


def test_a_producer_loads_no_worker_or_driver_code():
    script = "import relay, sys; relay.enqueue, relay.RawJSON; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pool", "psycopg", "pycurl", "multiprocess", "click", "asyncio", "relay.store"} & set(loaded)
