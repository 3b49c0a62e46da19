"""What a worker gets from its one round trip, through the real `Claims`."""

import json
import time
from contextlib import closing
from datetime import UTC, datetime

import psycopg
import pytest

from relay.store.claims import Ask, Claims
from relay.store.database import Database

BIG = {"text": "x" * 5000}


@pytest.fixture
async def exchange(desk, database_url):
    with closing(Database(database_url, "relay", 60)) as database:
        await database.connect()
        claims = Claims(database, "real", json.dumps(desk._routes).encode(), heartbeat_timeout=600)
        await claims.join([])

        async def exchange(lane=None):
            got = await claims.exchange([Ask(1, 100, 100, lane)], 100, 60)
            return got, [message for run in got.runs.get(1, []) for message in reversed(run.todo)]

        yield exchange


def share(desk, seq, copies):
    desk.db.execute(
        "INSERT INTO relay.outbox (id, topic, key, only_route, shared_payload)"
        " SELECT id, topic, 'copy' || n, 1, shared FROM relay.message, relay.share_payload(%s) shared,"
        " generate_series(1, %s) n WHERE seq = %s",
        [seq, copies, seq],
    )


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


@pytest.mark.parametrize("binary", [False, True])
async def test_copies_share_one_payload_in_the_database_and_in_the_worker(desk, exchange, binary):
    body = json.dumps(BIG)
    column, value = ("payload_bytes", body.encode()) if binary else ("payload", body)
    desk.db.execute(f"INSERT INTO relay.outbox (topic, {column}) VALUES ('t', %s)", [value])
    desk.deliver("jobs")
    share(desk, 1, 50)
    desk.put("own", intake=False)
    _, [*copies, own] = await exchange()
    assert len(copies) == 50 and own.payload == "own"
    assert (copies[0].body, copies[0].binary) == (body.encode(), binary)
    assert all(copy.body is copies[0].body for copy in copies)
    assert desk.one("SELECT pg_sequence_last_value('relay.log_bytes')") < 5 * len(body)


def test_a_shared_payload_lasts_while_any_copy_does_and_a_dead_letter_gets_its_own(desk):
    def prune():
        for _ in range(3):
            desk.one("SELECT relay.prune(0, 0, 0, 100), relay.prune_records(0, 100)")
        return desk.one("SELECT count(*) FROM relay.shared_payload")

    desk.put(BIG)
    desk.deliver("jobs")
    share(desk, 1, 2)
    assert prune() == 1
    desk.intake()
    assert desk.take(1) and prune() == 1
    desk.bury("jobs")
    assert desk.one("SELECT payload FROM relay.dead_letter") == BIG
    desk.one("SELECT relay.resolve_dead('{1}', '{3}', false)")
    assert prune() == 0


def test_a_key_in_two_scopes_is_two_lines_which_erasing_finds(desk):
    for scope, payload in [("order", "dies"), ("order", "waits"), ("customer", "goes")]:
        desk.put(payload, key="7", lane=desk.one("SELECT relay.scoped_lane('7', %s)", scope))
    desk.settle(desk.claim("jobs", 1)[0], 0, "boom", dead=True)
    assert desk.deliver("jobs") == ["goes"]
    desk.put("unscoped", key="7")
    assert desk.one("SELECT erased FROM relay.erase_step('7', 100, false, 0)") == 4
