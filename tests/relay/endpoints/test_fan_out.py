"""Fanning out, a step at a time and with no host."""

import json
from collections import defaultdict

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from relay.endpoints.fan_out import FanOut
from relay.endpoints.link import Link
from relay.endpoints.options import EndpointOptions
from relay.endpoints.upkeep import FIRST_ID
from relay.errors import Interrupted
from relay.message import Message
from relay.options import RelayOptions, RouteOptions
from tests.relay.model.machine import ANY_FAULT
from tests.support.customers import fan_out, fan_out_step

MANY = """INSERT INTO relay.endpoint (route, url, tenant, topics)
    SELECT 'customers', 'https://example.com', %s, %s FROM generate_series(1, %s) RETURNING id::text"""
COPIES = """SELECT headers ->> 'tenant', headers ->> 'relay-key', payload, routes[1] > 0 AND key IS NOT NULL
    FROM relay.message WHERE is_copy ORDER BY seq"""


def add(db, count, tenant="acme", topics=("*",)):
    return [id for (id,) in db.execute(MANY, [tenant, list(topics), count])]


def log(db, messages, start=0):
    """Takes tenant, key, topic and priority for each. The payloads count up. Returns the seqs."""
    for payload, (tenant, key, topic, priority) in enumerate(messages, start):
        db.execute(
            "INSERT INTO relay.outbox (topic, key, priority, headers, payload) VALUES (%s, %s, %s, %s, %s)",
            [topic, key, priority, json.dumps({"tenant": tenant}), str(payload)],
        )
    db.execute("SELECT relay.intake(10000, 60)")
    new = "SELECT seq FROM relay.message WHERE NOT is_copy AND payload::text::int >= %s ORDER BY 1"
    return [seq for (seq,) in db.execute(new, [start])]


def plain(count):
    return [("acme", f"key-{n}", "test", 0) for n in range(count)]


messages = st.tuples(
    st.sampled_from(["large", "large", "small", "nobody"]),
    st.sampled_from([None, *"abcdefgh"]),
    st.sampled_from(["test", "own"]),
    st.sampled_from([0, 0, 5]),
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(messages, min_size=1, max_size=12), min_size=1, max_size=3), st.data())
def test_each_endpoint_gets_one_copy_in_order_however_the_steps_are_cut_or_repeated(customers, batches, data):
    db, sent = customers.project.db, []
    with db.transaction(force_rollback=True):
        takes = dict.fromkeys(add(db, 6, "large"), ("large", ["test", "own"]))
        takes |= dict.fromkeys(add(db, 3, "large", ["own"]), ("large", ["own"]))
        takes |= dict.fromkeys(add(db, 1, "small"), ("small", ["test", "own"]))
        db.execute("UPDATE relay.endpoint SET serial = true WHERE id = %s", [next(iter(takes))])
        for batch in batches:
            seqs = log(db, batch, len(sent))
            sent += batch
            # After a crash the messages come again from the first, in a batch of any size.
            for size, step, steps in data.draw(st.lists(st.tuples(*[st.integers(1, 12)] * 3), max_size=3)):
                left = seqs[:size]
                for _ in range(steps):
                    left = left and left[fan_out_step(db, "customers", left, step) :]
            fan_out(db, "customers", seqs, data.draw(st.sampled_from([1, 7, 100])))
        db.execute("SELECT relay.intake(10000, 60)")

        got, expected = defaultdict(list), defaultdict(list)
        for endpoint, key, payload, is_lone in db.execute(COPIES):
            assert not (is_lone and got[endpoint, key]), "it could overtake one that is still owed"
            got[endpoint, key or payload].append(payload)
        for payload, (tenant, key, topic, _) in enumerate(sent):
            for endpoint in [id for id, its in takes.items() if tenant == its[0] and topic in its[1]]:
                expected[endpoint, key or payload].append(payload)
        assert got == expected
        assert db.execute(ANY_FAULT).fetchall() == []
        [(owed,)] = db.execute(
            "SELECT coalesce(sum(size), 0) FROM relay.run WHERE route = relay.delivery_route('customers')"
        )
        assert owed == sum(map(len, expected.values()))
        assert customers.project.count("fan_out_progress") == 0


@pytest.mark.parametrize("step", [1, 7, 15, 100])
def test_a_step_is_bounded_however_many_endpoints_a_message_has(customers, step):
    db = customers.project.db
    add(db, 150)
    [seq], counts = log(db, plain(1)), [0]
    while counts[-1] < 150:
        done = fan_out_step(db, "customers", [seq], step)
        counts.append(customers.project.count("message WHERE is_copy"))
        assert (counts[-1], done) == (min(counts[-2] + step, 150), counts[-1] == 150)


def test_an_endpoint_s_copies_of_a_block_share_one_run(customers):
    db = customers.project.db
    add(db, 20)
    fan_out(db, "customers", log(db, plain(40)), step=100)
    sizes = db.execute("SELECT size FROM relay.run WHERE route = relay.delivery_route('customers')")
    assert sizes.fetchall() == [(40,)] * 20


def test_a_message_that_has_taken_another_s_place_in_the_log_is_not_copied(customers):
    db = customers.project.db
    add(db, 2)
    seqs = log(db, plain(1))
    db.execute("SELECT relay.fan_out('customers', %s, ARRAY[gen_random_uuid()], 100)", [seqs])
    assert customers.project.count("message WHERE is_copy") == 0
    fan_out(db, "customers", seqs)
    assert customers.project.count("message WHERE is_copy") == 2


def test_a_worker_that_wakes_after_the_receipts_are_pruned_copies_nothing(customers):
    db = customers.project.db
    add(db, 2)
    fan_out(db, "customers", seqs := log(db, plain(1)))
    db.execute("DELETE FROM relay.run")
    db.execute("SELECT relay.prune_receipts(0, 0, 100)")
    fan_out(db, "customers", seqs)
    assert list(map(customers.project.count, ["message WHERE is_copy", "receipt"])) == [2, 0]


def test_a_route_that_has_gone_acknowledges_nothing(customers):
    db = customers.project.db
    with pytest.raises(psycopg.Error, match="route renamed is not registered"):
        fan_out(db, "renamed", log(db, plain(1)))


async def test_a_turn_that_is_out_of_time_still_finishes_one_block(customers, monkeypatch):
    """After an outage the route is probed with one message, and stays held back until one is done."""
    monkeypatch.setattr("relay.endpoints.fan_out.TURN", 0)
    monkeypatch.setattr("relay.endpoints.fan_out.STEP", 1)
    db, link = customers.project.db, Link(RelayOptions(database_url=customers.url), "customers")
    add(db, 10)
    log(db, plain(2))
    logged = db.execute("SELECT id::text, seq FROM relay.message ORDER BY seq")
    batch = [Message("test", b"", id_text=id, seq=seq) for id, seq in logged]
    first, second = await FanOut("customers", RouteOptions(), EndpointOptions(), link).send_batch(batch)
    link.close()
    assert first is None and isinstance(second, Interrupted)


def test_progress_is_kept_while_its_message_is_owed_and_no_longer(customers):
    db = customers.project.db
    add(db, 3)
    assert fan_out_step(db, "customers", log(db, plain(1)), 1) == 0
    for left in 1, 0:
        db.execute("SELECT relay.prune_endpoints('customers', 0, 5000, %s)", [FIRST_ID])
        assert customers.project.count("fan_out_progress") == left
        db.execute("DELETE FROM relay.run")


def test_copies_wake_an_idle_host(customers):
    db = customers.project.db
    add(db, 1)
    seqs = log(db, plain(1))
    with psycopg.connect(customers.url, autocommit=True) as host:
        [(oid,)] = host.execute("SELECT 'relay.outbox'::regclass::oid::integer")
        host.execute(f"LISTEN relay_{oid}; SELECT pg_advisory_lock({oid}, 0)")
        fan_out(db, "customers", seqs)
        assert len(list(host.notifies(timeout=30, stop_after=1))) == 1
