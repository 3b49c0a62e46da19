"""Priorities, tenants' turns and their limits, on the SQL alone."""

from collections import Counter

import pytest

from tests.sql.desk import payloads

CLAIM = "SELECT relay.claim('w', 1, 1, '{1}', '{1}', '{1}', NULL)"
KEYS = {"keyless": "NULL", "one key": "'k'", "few keys": "'k' || n % 20", "all different": "'k' || n"}


def backlog(desk, count, key="NULL", tenant="'large'", intake_size=10_000):
    desk.db.execute(
        f"INSERT INTO relay.outbox (topic, key, headers, payload) SELECT 'test', {key},"
        f" jsonb_strip_nulls(jsonb_build_object('tenant', {tenant}::text)),"
        f" to_json(coalesce({tenant}, 'none'::text))"
        f" FROM generate_series(1, {count}) n"
    )
    for _ in range(0, count, intake_size):
        desk.one("SELECT relay.intake(%s, 60)", intake_size)


def limit(desk, tenant, **limits):
    desk.db.execute(
        f"INSERT INTO relay.tenant_limit (route, tenant, {', '.join(limits)})"
        f" VALUES (1, %s{', %s' * len(limits)})",
        [tenant, *limits.values()],
    )


def is_due(desk):
    return desk.one(
        "SELECT coalesce((SELECT * FROM relay.next_due(id, epoch)) <= now(), false) FROM relay.route"
    )


@pytest.mark.parametrize("together", [True, False])
def test_a_higher_priority_starts_first(desk, together):
    for priority in 0, -100, 7, 100, None, -1, 7:
        desk.put(priority, priority=priority, intake=not together)
    desk.intake()
    assert desk.take(9) == [100, 7, 7, 0, None, -1, -100]


@pytest.mark.parametrize("together", [True, False])
def test_neither_priority_nor_tenant_reorders_a_key(desk, together):
    for n, (priority, tenant) in enumerate(
        [(-5, "b"), (50, "a"), (0, None), (100, "c"), (50, "a"), (-5, "b")]
    ):
        desk.put(n, key="k", priority=priority, tenant=tenant, intake=not together)
        desk.put(f"other {n}", key=f"other {n}", priority=10, intake=False)
    desk.intake()
    taken = desk.take(20)
    assert taken == [f"other {n}" for n in range(6)] + list(range(6))


def test_a_key_waits_at_the_priority_of_its_oldest_message(desk):
    desk.put("urgent", key="k", priority=9)
    desk.put("idle", key="k", priority=-9)
    desk.put("usual")
    assert desk.take(3) == ["urgent", "usual", "idle"]


@pytest.mark.parametrize("intake_size", [7, 10_000])
@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize(("large", "small"), [("'large'", "small"), ("NULL", "small"), ("'large'", None)])
def test_a_small_tenant_waits_one_turn_behind_any_backlog(desk, keys, intake_size, large, small):
    backlog(desk, 300, KEYS[keys], large, intake_size)
    assert len(desk.take(3)) == 3
    desk.put("small", tenant=small)
    assert "small" in desk.take(2)
    assert len(payloads(desk.claim("jobs", 200, 200))) >= 200 or keys in ("one key", "few keys")


def test_tenants_share_evenly_however_much_each_has(desk):
    for tenant, count in {"'a'": 1000, "'b'": 100, "NULL": 400}.items():
        backlog(desk, count, tenant=tenant, intake_size=50)
    assert Counter(desk.take(60)) == {"a": 20, "b": 20, "none": 20}
    assert Counter(payloads(desk.claim("jobs", 90, 90))) == {"a": 30, "b": 30, "none": 30}
    assert len(desk.deliver("jobs")) == 1500 - 150


def test_turns_keep_their_order_when_the_runs_move_to_a_new_epoch(desk):
    for tenant in "abc":
        desk.put(*[tenant] * 4, tenant=tenant)
    taken = []
    for _ in range(6):
        taken += desk.take(1)
        desk.put("more", priority=-1)
        desk.db.execute("SELECT relay.tidy(0)")
    assert desk.one("SELECT epoch FROM relay.route") > 1
    assert taken == list("abcabc")


def test_a_low_priority_that_has_waited_gets_a_share(desk):
    desk.put(*["low"] * 50, priority=-100)
    desk.put(*["high"] * 300, priority=100)
    desk.db.execute("UPDATE relay.run SET due = now() + '1 s' WHERE priority < 0")
    desk.db.execute("UPDATE relay.run SET due = now() WHERE priority < 0")
    assert desk.take(20) == ["high"] * 20
    desk.db.execute("UPDATE relay.run SET due = due - interval '11 s'")
    assert 3 <= desk.take(150).count("low") <= 30


@pytest.mark.parametrize("keys", ["keyless", "few keys"])
@pytest.mark.parametrize("tenant", ["'large'", "NULL"])
def test_each_tenant_has_its_own_max_in_flight(desk, keys, tenant):
    desk.define(tenant_max_in_flight=3)
    backlog(desk, 100, KEYS[keys], tenant)
    first = desk.claim("jobs", 50, 50)
    assert len(payloads(first)) == 3
    assert desk.claim("jobs", 50, 50) == []
    desk.put("small", tenant="small")
    assert payloads(desk.claim("jobs", 50, 50)) == ["small"]
    freed = len(desk.settle(first[0]))
    assert len(payloads(desk.claim("jobs", 50, 50))) == freed


def test_a_tenants_own_limits_override_the_routes(desk):
    desk.define(tenant_max_in_flight=2)
    limit(desk, "wide", max_in_flight=5)
    limit(desk, "slow", rate_limit=0.001)
    limit(desk, "held", held_until="infinity")
    for tenant in "wide", "slow", "held", "usual":
        desk.put(*[tenant] * 10, tenant=tenant)
    claims = desk.claim("jobs", 50, 50)
    assert Counter(payloads(claims)) == {"wide": 5, "slow": 1, "usual": 2}
    for claim in claims:
        desk.settle(claim)
    assert Counter(desk.deliver("jobs")) == {"wide": 5, "usual": 8}
    assert not is_due(desk)

    desk.db.execute("DELETE FROM relay.tenant_limit WHERE tenant = 'held'")
    assert is_due(desk)
    assert desk.deliver("jobs") == ["held"] * 10


def test_held_tenants_and_long_lines_cost_a_claim_nothing(desk):
    limit(desk, "other", held_until="infinity")
    backlog(desk, 10, "'k' || n / 2")
    few = desk.buffers(CLAIM)
    desk.db.execute(
        "INSERT INTO relay.tenant_limit (route, tenant, held_until)"
        " SELECT 1, n::text, 'infinity' FROM generate_series(0, 499) n"
    )
    backlog(desk, 10_000, "'held' || n / 2", "(n / 20 % 500)::text")
    backlog(desk, 10_000, "'k' || n / 2")
    assert desk.take(2) == ["large"] * 2
    desk.db.execute("UPDATE relay.ticket SET due = 'infinity' WHERE due > now()")
    desk.db.execute("VACUUM relay.ticket")
    assert desk.buffers(CLAIM) < 3 * few


def test_a_failed_or_abandoned_message_gets_its_turn_again(desk):
    desk.put("fails", "abandoned", tenant="a")
    desk.put("keyed", tenant="b", key="k", priority=3)
    for claim in desk.claim("jobs", 1) + desk.claim("jobs", 1):
        desk.settle(claim, 0, "boom")
    [claim] = desk.claim("jobs")
    assert desk.claim("jobs") == []
    desk.db.execute("SELECT relay.evict('w', NULL, '{1}', %s::int8[], 'died')", [[claim.messages[0][0]]])
    desk.route("other", topics=["none"])
    assert desk.deliver("jobs") == ["abandoned"]
    desk.db.execute("UPDATE relay.run SET due = now()")
    assert desk.take(3) == ["keyed", "fails"]


def test_claims_lock_routes_in_one_order_and_answer_in_the_order_asked(desk):
    """Workers ask in different orders, and would otherwise wait for each other until they gave up."""
    desk.route("audit")
    desk.put(1, tenant="a")
    desk.db.execute("""
        CREATE TABLE awaited (n serial, route integer);
        CREATE OR REPLACE FUNCTION relay.await_claims(route_id integer) RETURNS boolean LANGUAGE sql
        AS 'INSERT INTO public.awaited (route) VALUES (route_id) RETURNING true'
    """)
    claim = "SELECT route FROM unnest(relay.claim('w', 2, 1, '{2,1}', '{1,1}', '{1,1}', NULL))"
    assert desk.db.execute(claim).fetchall() == [(2,), (1,)]
    assert desk.db.execute("SELECT route FROM awaited ORDER BY n").fetchall() == [(1,), (2,)]


def test_keys_that_wait_at_every_higher_priority_do_not_hide_the_lone_messages_that_they_wait_for(desk):
    for n in range(200):
        desk.put("first", key=str(n), priority=-100, intake=False)
    desk.intake()
    for n in range(200):
        desk.put("second", key=str(n), priority=n - 99, intake=False)
    desk.intake()
    assert desk.take(2) == ["first", "second"]
