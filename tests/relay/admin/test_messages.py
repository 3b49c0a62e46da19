import json
from datetime import UTC, datetime, timedelta

import pytest

from relay.admin import NotFound, Which


def stories(admin, id):
    return {each["route"]: each for each in admin.messages.show(id)["deliveries"]}


def test_show_tells_what_became_of_a_message_on_each_route(stage, admin, cli):
    for name in ("delivered", "dead", "dropped", "in_flight", "pending", "retrying"):
        stage.route(name)
    first, second = stage.send({"total": 10**30}, 2, key="k")
    stage.deliver("delivered")
    stage.bury("dead", "no such customer")
    admin.routes.purge("dropped")
    stage.claim("in_flight", 1)
    stage.settle(stage.claim("retrying")[0], 0, "timeout")

    told = stories(admin, first)
    assert [(route, each["state"]) for route, each in told.items()] == [(route, route) for route in told]
    assert len(told) == 6
    assert (told["retrying"]["attempts"], told["retrying"]["error"], told["in_flight"]["worker"]) == (
        1,
        "timeout",
        "w",
    )
    behind = stories(admin, second)
    assert [behind[route]["state"] for route in ("dead", "in_flight", "retrying")] == [
        "held",
        "pending",
        "pending",
    ]
    assert str(behind["dead"]["behind"]) == first
    assert cli("show", first.upper()).json()["payload"] == {"total": 10**30}
    assert "Error: no such customer" in cli("show", first, "--text").stdout


def test_show_finds_a_message_outside_the_log(stage, admin, cli):
    stage.route("mail", topics=["test"])
    [dead] = stage.send(1)
    stage.bury("mail")
    stage.db.execute("SELECT relay.prune(0, 0, 60, 1000)")
    [unrouted] = stage.send(2, topic="other")
    [waiting] = stage.send(3, intake=False)
    delayed = stage.one(
        r"INSERT INTO relay.outbox (topic, payload_bytes, deliver_at) VALUES ('t', '\x00ff', now() + '1h')"
        " RETURNING id::text"
    )

    found = [admin.messages.show(id)["deliveries"][0]["state"] for id in (dead, unrouted, waiting, delayed)]
    assert found == ["dead", "unrouted", "in_outbox", "delayed"]
    assert cli("show", delayed).json()["payload_base64"] == "AP8="
    admin.dead.discard(Which())
    with pytest.raises(NotFound, match="past retention"):
        admin.messages.show(dead)
    assert "not a message id" in cli("show", "7", exit_code=1).stderr


def test_a_retried_copy_joins_the_story(stage, admin):
    stage.route("mail")
    [id] = stage.send(1)
    stage.bury("mail")
    admin.dead.retry(Which())
    assert [each["state"] for each in admin.messages.show(id)["deliveries"]] == ["dropped", "in_outbox"]
    stage.deliver("mail")
    assert [each["state"] for each in admin.messages.show(id)["deliveries"]] == ["dropped", "delivered"]


def test_old_messages_are_found_through_the_summary_until_retention_takes_both(stage, admin):
    stage.route("mail")
    ids = []
    for block, topic in enumerate(["rare", "common", "common"]):
        stage.db.execute("SELECT setval('relay.last_seq', %s)", [8192 * (2 * block + 1) - 2])
        ids += stage.send(1, 2, topic=topic)  # one on each side of a block's edge
    stage.db.execute("SELECT setval('relay.last_seq', 1000000)")
    ids += stage.send(3, topic="rare")
    stage.deliver("mail")

    assert [str(admin.messages.show(id)["id"]) for id in ids] == ids
    assert stage.one("SELECT count(*) FROM relay.log_summary") == 6
    assert [str(m["id"]) for m in admin.messages.search(topic="r*")["messages"]] == [ids[6], ids[1], ids[0]]
    stage.db.execute("SELECT relay.prune(0, 0, 60, 1000), relay.summarise_log()")
    assert stage.one("SELECT count(*) FROM relay.log_summary") == 0


def test_summarising_rests_only_while_intake_is_busy(stage):
    stage.route("mail")
    for block in [*range(8), 100, 102]:
        stage.db.execute("SELECT setval('relay.last_seq', %s)", [8192 * block])
        stage.send(1)
    stage.db.execute("UPDATE relay.message SET taken_at = now() + interval '1h'")

    assert stage.one("SELECT relay.summarise_log()")
    stage.db.execute("UPDATE relay.log_summary SET rest_until = now() + interval '1h'")
    assert not stage.one("SELECT relay.summarise_log()")
    stage.db.execute("UPDATE relay.message SET taken_at = now() - interval '1h'")
    assert sum(stage.one("SELECT relay.summarise_log()") for _ in range(10)) == 7


def test_search_filters_by_key_topic_and_time_and_goes_back_page_by_page(stage, admin):
    stage.route("mail")
    for number in range(9):
        stage.send(number, topic=f"t.{number % 2}", key=f"k{number % 3}")
    stage.db.execute("UPDATE relay.message SET taken_at = '2020-01-01Z'::timestamptz + seq * interval '1h'")
    stage.db.execute("DELETE FROM relay.message WHERE seq = 5")

    def found(**filters):
        seqs, cursor = [], None
        while True:
            page = admin.messages.search(limit=2, cursor=cursor, **filters)
            seqs += [message["seq"] for message in page["messages"]]
            if (cursor := page["cursor"]) is None:
                return seqs

    assert found() == [9, 8, 7, 6, 4, 3, 2, 1]
    assert found(key="k0") == [7, 4, 1]
    assert found(key="k0", topic="*.0") == [7, 1]
    for hour in (0, 1, 4, 5, 6, 9, 10):
        moment = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=hour)
        assert found(since=moment) == [seq for seq in (9, 8, 7, 6, 4, 3, 2, 1) if seq >= hour]
    assert found(since="2020-01-01T02:00", until="2020-01-01T05:00+01:00") == [3, 2]


def test_tail_follows_what_matches(stage, admin, cli):
    stage.route("mail", topics=["order.*"])
    stage.send("before", topic="order.placed")
    following = admin.messages.tail(route="mail", since="1h")
    assert next(following)["payload"] == '"before"'
    stage.send("other", topic="other")
    stage.send("after", topic="order.paid", key="k")
    assert (lambda message: (message["payload"], message["routes"]))(next(following)) == ('"after"', ["mail"])
    following.close()

    lines = cli("tail", "--since", "1h", "--topic", "order.*", "--limit", "2").stdout.splitlines()
    assert [json.loads(line)["payload"] for line in lines] == ["before", "after"]
