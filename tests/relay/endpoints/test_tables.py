"""The SQL behind endpoints, with no host."""

import psycopg
import pytest

from relay.endpoints.upkeep import FIRST_ID

MANY = """INSERT INTO relay.endpoint (route, url)
    SELECT 'customers', 'https://example.com' FROM generate_series(1, %s)"""


def copies(db, column="key"):
    return [each for (each,) in db.execute(f"SELECT {column} FROM relay.message WHERE is_copy ORDER BY seq")]


@pytest.mark.parametrize("was_delayed", [False, True])
def test_a_payload_is_stored_once_for_all_endpoints_and_goes_with_the_last_copy(customers, was_delayed):
    db = customers.project.db
    if was_delayed:  # so that the log has the payload itself
        db.execute("ALTER TABLE relay.outbox ALTER deliver_at SET DEFAULT clock_timestamp() + '1 ms'")
    db.execute(MANY, [500])
    [(payload,)] = db.execute("SELECT string_agg(md5(n::text), '') FROM generate_series(1, 3200) n")
    customers.send(payload, key="k" * 1024)
    db.execute("ALTER TABLE relay.outbox ALTER deliver_at DROP DEFAULT")
    customers.project.wait_until(lambda: not customers.project.count("outbox WHERE deliver_at > now()"))
    [(before,)] = db.execute("SELECT pg_database_size(current_database())")
    customers.fan_out(step=100)
    [(after,)] = db.execute("SELECT pg_database_size(current_database())")
    assert after - before < 500 * len(payload) / 10
    assert copies(db, "relay.payload_of(payload, payload_id)") == [payload] * 500
    assert customers.project.count("large_payload") == 1
    db.execute("DELETE FROM relay.run WHERE last_seq < (SELECT max(seq) FROM relay.message)")
    for left in 1, 0:
        for _ in range(3):
            db.execute("SELECT relay.prune(0, 0, 0, 1000)")
        assert set(map(customers.project.count, ["message", "large_payload", "payload_share"])) == {left}
        db.execute("DELETE FROM relay.run")


def test_an_application_s_changes_wait_for_nothing_that_the_relay_holds(customers):
    """No deadlock can form without such a wait."""
    db = customers.project.db
    db.execute(MANY, [20])
    customers.send_each(range(3))
    customers.fan_out()
    with psycopg.connect(customers.url) as relay:
        for purpose in "intake", "routes", "prune":
            relay.execute("SELECT pg_advisory_xact_lock(relay.lock_key(%s))", [purpose])
        for table in "run", "message", "ticket", "dead_letter", "endpoint_attempt":
            relay.execute(f"SELECT FROM relay.{table} FOR UPDATE")
        db.execute("SET lock_timeout = '1ms'")
        for change in "url = url || '/2'", "disabled_at = now()", "disabled_at = NULL, max_in_flight = 2":
            db.execute(f"UPDATE relay.endpoint SET {change}")
        db.execute("DELETE FROM relay.endpoint")


def test_the_relay_waits_for_nothing_that_an_application_s_transaction_holds(customers):
    db, id = customers.project.db, customers.add("a")
    customers.endpoints.disable(id)
    customers.send(1)
    customers.fan_out()
    db.execute("UPDATE relay.endpoint SET disabled_at = NULL, serial = true, failing_since = '2000-01-01'")
    news = f'[{{"id": "{id}", "url": "{customers.receiver.url}/a", "backoffs": 1, "gone": true}}]'
    with psycopg.connect(customers.url) as application:
        application.execute("DELETE FROM relay.endpoint")
        db.execute("SET lock_timeout = '1ms'")
        customers.send(2)
        customers.fan_out()
        assert db.execute("SELECT * FROM relay.report_endpoints(%s)", [news]).fetchall() == [([str(id)], [])]
        db.execute("SELECT relay.tend_endpoint(%s, 10) FROM generate_series(1, 3)", [id])
        db.execute("SELECT relay.review_endpoints('customers', 0, 0, '')")
        db.execute("SELECT relay.prune_endpoints('customers', 0, 5000, %s)", [FIRST_ID])
        application.rollback()
    assert customers.endpoints.get(id)["missed"] == 2


@pytest.mark.parametrize("serial", [False, True])
def test_an_endpoint_changes_its_order_only_once_it_is_owed_nothing(customers, serial):
    db, id = customers.project.db, customers.add("a", serial=serial)
    for step in "before", "while owed", "after":
        if step == "after":
            db.execute("DELETE FROM relay.run")
        customers.send(step, key="k")
        customers.fan_out()
        customers.endpoints.update(id, serial=not serial)
    assert [key == f"endpoint:{id}" for key in copies(db)] == [serial, serial, not serial]


def test_recovery_goes_in_steps_and_new_messages_line_up_behind_it(customers):
    db, endpoints = customers.project.db, customers.endpoints
    id, forgone = customers.add("a"), customers.add("b")
    db.execute("UPDATE relay.endpoint SET disabled_at = now()")
    customers.send(*range(10), key="k")
    customers.fan_out()
    endpoints.enable(forgone, recover=False)
    endpoints.disable(forgone)
    db.execute("DELETE FROM relay.message WHERE payload::text = '1'")
    db.execute("UPDATE relay.endpoint SET disabled_at = NULL WHERE id = %s", [id])
    for new in range(10, 18):
        db.execute("SELECT relay.tend_endpoint(%s, 4)", [id])
        customers.send(new, key="k")
        customers.fan_out()
    assert copies(db, "payload") == [0, *range(2, 18)]
    assert [endpoints.get(id)[name] for name in ("missed", "unrecoverable", "pending")] == [0, 1, 17]


def test_retention_takes_old_attempts_and_those_of_removed_endpoints(customers):
    db, id = customers.project.db, customers.add("a")
    db.execute(
        "INSERT INTO relay.endpoint_attempt (endpoint, at, message_id, topic, attempt, seconds)"
        " SELECT whose, now() - n * interval '1 h', whose, 't', 1, 0"
        " FROM generate_series(0, 99) n, unnest(ARRAY[%s, gen_random_uuid()]) whose",
        [id],
    )
    customers.endpoints.disable(id)
    customers.send(1, 2)
    customers.fan_out()
    db.execute("DELETE FROM relay.message WHERE payload::text = '1'")
    at = FIRST_ID
    for _ in range(20):
        [(at,)] = db.execute("SELECT relay.prune_endpoints('customers', 30.5 * 3600, 40, %s)", [at])
        if at is None:
            break
    assert customers.project.count("endpoint_attempt") == 31
    assert [customers.endpoints.get(id)[name] for name in ("missed", "unrecoverable")] == [1, 1]
    first = customers.endpoints.attempts(id, limit=30)
    assert len(customers.endpoints.attempts(id, before=first[-1]["at"])) == 1


def test_removing_an_endpoint_takes_its_backlog_and_no_other(customers):
    removed, kept = customers.add("a"), customers.add("b")
    customers.send_each(range(300))
    customers.send(*range(1200), key="k")
    customers.send(1, 2, 3)
    customers.fan_out()
    customers.endpoints.remove(removed)
    project = customers.project
    project.wait_until(
        lambda: not project.db.execute("SELECT relay.tend_endpoint(%s, 1000)", [removed]).fetchone()[0]
    )
    [(owed,)] = project.db.execute("SELECT sum(size) FROM relay.run")
    assert owed == customers.endpoints.get(kept)["pending"] == 1503
    assert (project.count("endpoint_chore"), project.count("tenant_limit")) == (0, 1)
