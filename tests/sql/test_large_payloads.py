"""A large payload is stored once, for exactly as long as some row points at it."""

import json
import random

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.store.claimed_runs import MISSING_PAYLOAD, ClaimedRuns
from relay.store.sql_files import statement

BIG = {"text": "x" * 5000}
MISCOUNTED = """
    SELECT * FROM (
        SELECT payload_id AS id, count(*) AS pointers FROM (
            SELECT payload_id FROM relay.outbox UNION ALL SELECT payload_id FROM relay.message
            UNION ALL SELECT id FROM relay.dropped_payload) anywhere
        WHERE payload_id IS NOT NULL GROUP BY 1
    ) used FULL JOIN (SELECT id, true AS stored FROM relay.large_payload) payloads USING (id)
        FULL JOIN relay.payload_share USING (id)
    WHERE stored IS NULL OR pointers IS DISTINCT FROM 1 + coalesce(others, 0)"""


def replay(desk, seq, copies=1, conn=None):
    statement = "SELECT relay.copy_messages(%s::bigint[], %s::integer[], false)"
    (conn or desk.db).execute(statement, [[seq] * copies, [1] * copies])


def prune(desk):
    """Returns how many payloads are left."""
    for _ in range(3):
        desk.one("SELECT relay.prune(0, 0, 0, 100), relay.prune_records(0, 100)")
    return desk.one("SELECT count(*) FROM relay.large_payload")


@pytest.mark.parametrize("binary", [False, True])
async def test_copies_share_one_payload_in_the_database_and_in_the_worker(desk, exchange, binary):
    body = json.dumps(BIG).encode()
    column, value = ("payload_bytes", body) if binary else ("payload", body.decode())
    desk.db.execute(f"INSERT INTO relay.outbox (topic, {column}) VALUES ('t', %s)", [value])
    desk.deliver("jobs")
    replay(desk, 1, 50)
    desk.put("own", intake=False)
    _, [*copies, own] = await exchange()
    assert len(copies) == 50 and own.payload == "own"
    assert (copies[0].body, copies[0].binary) == (body, binary)
    assert all(copy.body is copies[0].body for copy in copies)
    assert len(body) < desk.one("SELECT pg_sequence_last_value('relay.log_bytes')") < 4 * len(body)


async def test_payloads_of_every_size_and_kind_keep_their_places(desk, exchange):
    sent = []
    for size in 0, 1019, 1020, 1021, 3, 2500, 9000, 100_000, 7:
        noise = random.Random(size).randbytes(size)
        text = json.dumps(noise.hex()[: max(size - 2, 0)])
        desk.db.execute("INSERT INTO relay.outbox (topic, payload_bytes) VALUES ('t', %s)", [noise])
        desk.db.execute("INSERT INTO relay.outbox (topic, payload) VALUES ('t', %s)", [text])
        sent += [(True, noise), (False, text.encode())]
    _, messages = await exchange()
    assert [(message.binary, message.body) for message in messages] == sent
    assert desk.one("SELECT count(*) FROM relay.large_payload") == 8


def test_an_intake_that_is_cut_short_by_its_bytes_passes_over_no_large_payload(desk):
    desk.put(BIG, BIG, "small", key="k", intake=False)
    desk.db.execute(
        "INSERT INTO relay.outbox (topic, payload_bytes)"
        " SELECT 't', repeat('x', 900)::bytea FROM generate_series(1, 9900)"
    )
    desk.intake()
    logged = "SELECT array_agg(relay.payload_of(payload, payload_id) ORDER BY seq) FROM relay.message"
    assert desk.one(f"{logged} WHERE key = 'k'") == [BIG, BIG, "small"]


def test_a_payload_lasts_while_any_copy_does_and_a_dead_letter_gets_its_own(desk):
    desk.put(BIG)
    desk.deliver("jobs")
    replay(desk, 1, 2)
    assert prune(desk) == 1
    desk.intake()
    assert desk.take(1) and prune(desk) == 1
    desk.bury("jobs")
    assert prune(desk) == 0
    desk.one("SELECT relay.resolve_dead('{1}', '{3}', true)")
    assert desk.one("SELECT relay.payload_of(payload, payload_id) FROM relay.outbox") == BIG


@pytest.mark.parametrize("copies", [1, 2])
def test_erase_reaches_the_payloads_of_copies_of_a_message_that_was_delayed(desk, copies):
    incompressible = random.Random(0).randbytes(2500).hex()
    desk.put(incompressible, key="ann", created_at="2020-01-01", deliver_at="2020-01-02")
    desk.deliver("jobs")
    replay(desk, 1, copies)
    desk.admin.messages.erase("ann")
    assert desk.one("SELECT count(*) FROM relay.large_payload") == 0


def test_retention_cannot_delete_a_payload_while_it_is_being_copied(desk, database_url):
    desk.put(BIG)
    desk.deliver("jobs")
    with psycopg.connect(database_url) as copier:
        copier.execute("SELECT relay.hold_payloads('{1}')")
        with pytest.raises(psycopg.errors.LockNotAvailable), desk.db.transaction():
            desk.db.execute("SET LOCAL lock_timeout = '10ms'")
            prune(desk)
        replay(desk, 1, conn=copier)
    assert prune(desk) == 1
    assert desk.one("SELECT count(*) FROM relay.message") == 0


def test_an_open_transaction_that_cancels_a_copy_holds_up_neither_retention_nor_copying(desk, database_url):
    [id] = desk.put(BIG)
    desk.deliver("jobs")
    replay(desk, 1)
    with psycopg.connect(database_url) as application:
        assert application.execute("SELECT relay.cancel(%s)", [id]).fetchone() == (True,)
        desk.db.execute("SET lock_timeout = '10ms'")
        replay(desk, 1)
        assert desk.deliver("jobs") and prune(desk) == 1
    assert prune(desk) == 0


@pytest.mark.parametrize("key", [None, "k"])
async def test_a_message_whose_payload_is_gone_dies_alone(desk, claims, exchange, key):
    [_, id, _] = desk.put("before", BIG, "after", key=key)
    desk.db.execute("DELETE FROM relay.large_payload")
    delivered = []
    for _ in range(3):
        got, _ = await exchange()
        claimed = ClaimedRuns(1)
        claimed.add(got.runs.get(1, []))
        while claimed.ready:
            claimed.acknowledge(message := claimed.take())
            delivered.append(message.payload)
        await claims.settle([claimed], progress=True)
    assert delivered == (["before"] if key else ["before", "after"])  # a dead letter holds its key
    assert desk.db.execute("SELECT seq, error FROM relay.dead_letter").fetchall() == [(2, MISSING_PAYLOAD)]
    assert desk.admin.messages.show(id)["topic"] == "test"


def test_a_message_with_two_payloads_is_refused_however_large(desk):
    with pytest.raises(psycopg.errors.CheckViolation, match="one_of_payload_and_payload_bytes"):
        desk.put(BIG, payload_bytes=b"x")


def test_emptying_the_tables_after_a_django_test_leaves_no_payload(desk):
    desk.put(BIG)
    replay(desk, 1)
    desk.db.execute(statement("testing_empty", "relay"))
    assert desk.db.execute(MISCOUNTED).fetchall() == []


STEPS = {
    "send": lambda desk, key: desk.put(BIG, key=key, intake=False),
    "repeat": lambda desk, key: desk.put(BIG, dedupe_key=key, intake=False),
    "debounce": lambda desk, key: desk.put(BIG, debounce=key, intake=False),
    "intake": lambda desk, _: desk.intake(),
    "deliver": lambda desk, _: desk.take(2),
    "replay": lambda desk, _: replay(desk, desk.one("SELECT coalesce(min(seq), 0) FROM relay.message"), 2),
    "cancel": lambda desk, _: desk.one("SELECT relay.cancel((SELECT id FROM relay.outbox LIMIT 1))"),
    "erase": lambda desk, key: desk.one(
        "SELECT relay.erase_outbox(%s), relay.erase_step(%s, 100, false, 0)", key, key
    ),
    "drop copies": lambda desk, _: desk.one("SELECT relay.drop_copies(1)"),
    "prune": lambda desk, _: prune(desk),
}


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.sampled_from("ab")), min_size=15, max_size=30))
def test_no_history_loses_a_payload_or_leaves_one_behind(desk, steps):
    with desk.db.transaction(force_rollback=True):
        for name, key in steps:
            STEPS[name](desk, key)
            assert desk.db.execute(MISCOUNTED).fetchall() == []
