"""What a worker gets from its one round trip, through the real `Claims`."""

import time
from datetime import UTC, datetime

import psycopg
import pytest


async def test_a_message_knows_its_priority_tenant_and_expiry(desk, exchange):
    far = datetime(2999, 1, 1, tzinfo=UTC)
    desk.put("plain")
    desk.put("soon", priority=-3, expires_in=1000)
    desk.put("urgent", priority=9, tenant="acme", expires_at=far)
    before = time.monotonic()
    _, [urgent, plain, soon] = await exchange()
    assert (urgent.priority, urgent.tenant, urgent.expires_at) == (9, "acme", far)
    assert (plain.priority, plain.tenant, plain.expires_at, plain.expires) == (0, None, None, float("inf"))
    assert soon.priority == -3 and before + 900 < soon.expires < time.monotonic() + 1000


@pytest.mark.parametrize(
    ("trouble", "sqlstate"),
    [
        ("LOCK relay.outbox", "55P03"),
        (
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;"
            " CREATE TRIGGER fail BEFORE INSERT ON relay.message EXECUTE FUNCTION fail(); COMMIT",
            "53100",
        ),
    ],
)
async def test_what_is_owed_is_claimed_though_intake_fails(desk, exchange, database_url, trouble, sqlstate):
    desk.put("owed")
    desk.put("stuck", intake=False)
    with psycopg.connect(database_url) as other:
        other.execute(trouble)
        got, messages = await exchange()
    assert got.intake_error.sqlstate == sqlstate
    assert [message.payload for message in messages] == ["owed"]
    desk.db.execute("DROP FUNCTION IF EXISTS fail CASCADE")
    got, messages = await exchange()
    assert (got.intake_error, [message.payload for message in messages]) == (None, ["stuck"])


async def test_a_probe_gets_only_the_run_that_it_names(desk, exchange):
    desk.put(1, key="a")
    desk.put(2, key="b", tenant="t")
    _, messages = await exchange(desk.one("SELECT relay.lane_of('b')"))
    assert [message.payload for message in messages] == [2]


def test_a_key_in_two_scopes_is_two_lines_which_erasing_finds(desk):
    for scope, payload in [("order", "dies"), ("order", "waits"), ("customer", "goes")]:
        desk.put(payload, key="7", lane=desk.one("SELECT relay.scoped_lane('7', %s)", scope))
    desk.settle(desk.claim("jobs", 1)[0], 0, "boom", dead=True)
    assert desk.deliver("jobs") == ["goes"]
    desk.put("unscoped", key="7")
    assert desk.one("SELECT erased FROM relay.erase_step('7', 100, false, 0)") == 4
