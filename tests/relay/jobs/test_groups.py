import asyncio
import json
from uuid import uuid4

import psycopg
import pytest

import relay
from relay.admin import Admin
from relay.jobs.duties import groups_at_rest
from relay.store.database import Database
from tests.support.stage import Stage

THEN = relay.Outgoing("then", {"scan": 3})


def counts(message):
    return int(message.headers["group-succeeded"]), int(message.headers["group-failed"])


def test_then_waits_for_every_route_and_counts_each_kind_of_ending(app, outbox, db):
    app.handler("part", name="quick")(lambda message: None)

    @app.handler("part")
    def slow(message: relay.Message):
        if message.payload == "dead":
            raise relay.Reject
        if message.payload == "late" and message.attempt == 1:
            raise relay.Retry(after="1h")

    box = outbox()
    parts = [
        *(("part", name) for name in ("good", "dead", "late")),
        *(relay.Outgoing("part", "twice", dedupe_key="d") for _ in "12"),
        relay.Outgoing("part", "expired", delay="1m", expires_in="2m"),
        *(relay.Outgoing("part", name, delay="1d") for name in ("cancelled", "deleted")),
    ]
    ids = relay.enqueue_many(db, parts, then=THEN)
    assert relay.cancel(db, id=ids[-2])
    db.execute("DELETE FROM relay.outbox WHERE id = %s", [ids[-1]])
    box.run_due()
    box.advance("5m")
    box.run_due()
    box.assert_not_enqueued("then")
    box.advance("1h")
    box.run_due()
    assert counts(box.assert_enqueued("then", {"scan": 3})) == (4, 4)
    assert db.execute("SELECT FROM relay.watched UNION ALL SELECT FROM relay.message_group").fetchall() == []


def test_parts_behind_a_dead_one_of_their_key_do_not_leave_the_group_hanging(app, outbox, db):
    @app.handler("part")
    def part(message: relay.Message):
        if message.payload == 1:
            raise relay.Reject
        if message.payload == "slow" and message.attempt == 1:
            raise relay.Retry(after="1h")

    box = outbox()
    keyed = [relay.Outgoing("part", number, key="scan") for number in range(1200)]
    relay.enqueue_many(db, [*keyed, ("part", "slow")], then=THEN)
    box.run_due()
    box.assert_not_enqueued("then")
    box.advance("2h")
    box.run_due()
    assert counts(box.assert_enqueued("then")) == (2, 1199)


def test_then_keeps_its_own_arguments_and_an_empty_group_ends_at_once(app, outbox, db):
    app.handler("then", name="last", track=True)(
        lambda message: [message.priority, message.tenant, message.key]
    )
    box, id = outbox(), uuid4()
    then = relay.Outgoing("then", b"\0", id=id, key=7, priority=5, tenant="acme", delay="1h", expires_in="2h")
    assert relay.enqueue_many(db, [], then=then) == []
    assert relay.result(db, id).state == "waiting"
    assert box.run_due() == []
    assert counts(box.assert_enqueued("then", b"\0")) == (0, 0)
    box.advance("61m")
    box.run_due()
    assert relay.result(db, id).value == [5, "acme", "7"]


def test_a_then_that_is_cancelled_or_erased_never_comes(app, outbox, db):
    app.handler("part", name="part")(lambda message: None)
    box, id = outbox(), uuid4()
    relay.enqueue_many(db, [("part", 1)], then=relay.Outgoing("then", 1, id=id))
    relay.enqueue_many(db, [("part", 2)], then=relay.Outgoing("then", 2, key="ada"))
    assert relay.cancel(db, id=id) and db.execute("SELECT relay.erase_jobs('ada')").fetchone() == (1,)
    assert len(box.run_due()) == 2
    box.assert_not_enqueued("then")
    assert relay.result(db, id).state == "cancelled"
    assert db.execute("SELECT FROM relay.watched").fetchall() == []


def test_a_then_that_waits_is_shown_and_is_counted_when_erased(db, database_url):
    messages, id = Admin(database_url).messages, uuid4()
    relay.enqueue_many(db, [("part", 1)], then=relay.Outgoing("then", 2, id=id, key="ada"))
    story = messages.show(id)
    assert (story["topic"], [each["state"] for each in story["deliveries"]]) == ("then", ["after_group"])
    assert [messages.count_key("ada"), messages.erase("ada"), messages.count_key("ada")] == [1, 1, 0]


def test_a_part_that_had_no_route_counts_once_a_route_has_delivered_it(app, outbox, db):
    app.handler("other", name="other")(lambda message: None)
    before = outbox()
    [id] = relay.enqueue_many(db, [("part", 1)], then=THEN)
    before.run_due()
    before.assert_not_enqueued("then")
    app.handler("part", name="part", track=True)(lambda message: "done")
    after = outbox()
    after.run_due()
    assert counts(after.assert_enqueued("then")) == (1, 0)
    assert relay.result(db, id).value == "done"


@pytest.mark.parametrize("first", ["live", "new", "none"])
def test_then_waits_for_a_route_that_is_catching_up_and_counts_each_part_once(db, database_url, first):
    def thens():
        db.execute("SELECT relay.advance_groups(NULL, 100)")
        return db.execute("SELECT headers FROM relay.outbox WHERE topic = 'then'").fetchall()

    def register(name, topics, **more):
        route = {"name": name, "topics": topics, "ordered": True, "dead_holds_key": True}
        db.execute("SELECT relay.register(%s)", [json.dumps([route | more])])

    def step():
        db.execute("SELECT relay.intake(10, 60)")

    stage = Stage(db, database_url)
    stage.route("live", ["old", "other", *["part"] * (first == "live")])
    stage.fill(200, topic="old")
    register("search", ["old", "part"], ago=3600)
    relay.enqueue_many(db, [("part", 1), ("part", 2)], then=THEN)
    relay.enqueue_many(db, [("other", 3)], then=relay.Outgoing("other.then", 4))
    step()
    if first == "new":
        register("new", ["part"])
        step()
    for route in {"live", first} - {"none"}:
        while claims := stage.claim(route):
            for claim in claims:
                stage.settle(claim)
    assert thens() == []
    assert stage.one("SELECT count(*) FROM relay.outbox WHERE topic = 'other.then'") == 1
    stage.intake()
    assert thens() == []
    assert len(stage.deliver("search")) == 202
    assert thens() == [({"group-succeeded": "2", "group-failed": "0"},)]
    assert stage.one("SELECT count(*) FROM relay.watched") == 0


def test_a_host_delivers_then_only_after_a_new_route_has_read_its_way_to_the_parts(project, db):
    project.app(
        'app.handler("old", "part", "then", name="live")(lambda message: note(message, route="live"))'
    )
    project.cli("migrate")
    project.send(*range(3000), topic="old")
    Stage(db, project.environment["DATABASE_URL"]).intake()
    project.app("""
        app.handler("old", "part", "then", name="live")(lambda message: note(message, route="live"))

        @app.handler("old", "part", start_from="1h")
        async def search(message):
            if message.topic == "part":
                raise relay.Reject
    """)
    project.cli("migrate")
    relay.enqueue_many(db, [("part", 1)], then=THEN)
    project.drain(check=False)
    assert len(project.notes(topic="then")) == 1
    assert project.count("message WHERE headers ->> 'group-failed' = '1'") == 1


async def test_hosts_that_race_over_100_000_parts_and_many_groups_enqueue_each_then_once(db, database_url):
    db.execute(
        "WITH whole AS (INSERT INTO relay.message_group (watch, size, topic, payload)"
        "  SELECT gen_random_uuid(), CASE n WHEN 1 THEN 100000 ELSE 2 END, 'then', to_json(n)"
        "  FROM generate_series(1, 700) n RETURNING watch, size)"
        " INSERT INTO relay.watched (watch, part, id, route, ending)"
        " SELECT watch, part, watch, 1, CASE WHEN part % 1000 = 0 THEN 'dead' ELSE 'delivered' END"
        " FROM whole, generate_series(1, size) part"
    )

    async def host():
        await (database := Database(database_url, "relay", 60)).connect()
        for _ in range(5):
            await groups_at_rest(database)
        database.close()

    await asyncio.gather(host(), host(), host())
    await host()
    query = "SELECT headers, count(*), count(DISTINCT payload::text) FROM relay.outbox GROUP BY 1 ORDER BY 2"
    assert db.execute(query).fetchall() == [
        ({"group-succeeded": "99900", "group-failed": "100"}, 1, 1),
        ({"group-succeeded": "2", "group-failed": "0"}, 699, 699),
    ]


def test_a_bad_group_is_refused_when_it_is_enqueued(db):
    for parts, then, why in [
        ([("part", 1)], ("", 1), "then: The topic is empty"),
        ([("part", 1)], "then", "then: Give a relay.Outgoing"),
        ([("part", 1)], relay.Outgoing("then", 1, headers={"a": "x" * 16350}), "then: The headers"),
        ([relay.Outgoing("part", 1, debounce="d")], THEN, "cannot have debounce"),
    ]:
        with pytest.raises(relay.InvalidMessage, match=why):
            relay.enqueue_many(db, parts, then=then)
    with pytest.raises(psycopg.errors.CheckViolation, match="payload"):
        db.execute(
            "INSERT INTO relay.message_group (watch, size, topic) VALUES (gen_random_uuid(), 0, 'then')"
        )
    assert db.execute("SELECT FROM relay.outbox").fetchall() == []
