import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from relay import RelayError
from relay.admin import NotFound, Which
from tests.relay.admin.scenes import fail_with, to_customers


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
    with pytest.raises(NotFound, match="past retention"):
        admin.messages.show(uuid4())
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


def test_show_says_when_a_message_was_delivered_and_how_each_other_ended(stage, admin, cli):
    for name in ("delivered", "purged", "discarded", "cancelled"):
        stage.route(name)
    [id] = stage.send(1)
    before = stage.one("SELECT clock_timestamp()")
    stage.deliver("delivered")
    admin.routes.purge("purged")
    stage.bury("discarded")
    admin.dead.discard(Which())
    assert admin.messages.cancel(id)
    assert stage.deliver("cancelled") == []

    told = stories(admin, id)
    assert [each["how"] or each["state"] for each in told.values()] == list(told)
    assert all((each["delivered_at"] or each["ended_at"]) >= before for each in told.values())
    assert "purged: purged" in cli("show", id, "--text").stdout
    counts = {(each["route"], each["how"]): each["count"] for each in admin.status()["dropped"]}
    assert counts == {(name, name): 1 for name in ("cancelled", "discarded", "purged")}


def test_show_names_the_message_that_a_duplicate_repeated(stage, cli):
    stage.route("mail")
    enqueue = (
        "INSERT INTO relay.outbox (topic, dedupe_key, payload) VALUES ('t', 'd', '1') RETURNING id::text"
    )
    first, second = stage.one(enqueue), stage.one(enqueue)
    stage.intake()
    [told] = cli("show", second).json()["deliveries"]
    assert (told["state"], told["how"], told["repeated"]) == ("dropped", "duplicate", first)
    assert f"It repeated message {first}." in cli("show", second, "--text").stdout


def test_failed_attempts_are_shown_with_their_tracebacks_even_after_retention(stage, admin, cli):
    stage.route("mail")
    [id] = stage.send(1)
    fail_with(stage, "mail", "KeyError: 'vat'", traceback='File "billing.py", line 41\n\x1b[2J')
    for pruned in (False, True):
        if pruned:
            stage.db.execute("DELETE FROM relay.message; DELETE FROM relay.attempt")
        for command in (["show", id], ["dead", "show", id]):
            text = cli(*command, "--text").stdout
            assert (
                text.count(" on box, after 0.25 s: KeyError: 'vat'\n    File \"billing.py\", line 41\n") == 1
            )
            assert "\x1b" not in text


def test_a_short_id_is_found_in_a_summarised_log_or_refused_as_ambiguous(stage, admin):
    stage.route("mail")
    ids = [f"0b9c1f6e-0000-4000-8000-00000000{tail}" for tail in ("aaaa", "bbbb")]
    stage.db.execute(
        "INSERT INTO relay.outbox (id, topic, payload) SELECT unnest(%s::uuid[]), 't', '1'", [ids]
    )
    stage.intake()
    stage.db.execute("SELECT setval('relay.last_seq', 1000000)")
    stage.send(2)
    assert [str(admin.messages.show(short)["id"]) for short in ("0b9c1f6e…aaaa", " 0B9C1F6E...bbbb ")] == ids
    assert stage.one("SELECT count(*) FROM relay.log_summary") == 1
    with pytest.raises(RelayError, match=", ".join(ids)):
        admin.messages.show("0b9c1f6e")
    with pytest.raises(NotFound):
        admin.messages.show("0b9c1f6e…cccc")


def test_search_goes_through_the_outbox_page_by_page(stage, admin):
    ids = stage.send(1, 2, 3, key="k", intake=False)
    stage.send(4, key="other", intake=False)
    first = admin.messages.search(key="k", limit=2)
    second = admin.messages.search(key="k", limit=2, outbox_cursor=first["outbox_cursor"])
    assert [str(each["id"]) for each in first["messages"] + second["messages"]] == ids[::-1]
    assert second["outbox_cursor"] is None


def test_a_route_to_endpoints_never_says_delivered(stage, admin):
    endpoint = to_customers(stage, "acme")
    stage.bury("hooks-delivery")
    ids = dict(stage.db.execute("SELECT key, id FROM relay.message WHERE NOT is_copy"))
    told = stories(admin, ids["order-1"])
    assert [each["state"] for each in told.values()] == ["fanned_out", "dead"]
    assert str(told["hooks-delivery"]["endpoint"]) == endpoint
    assert stories(admin, ids["order-2"])["hooks"]["state"] == "sent_to_nobody"
    assert admin.dead.count(Which(key="order-1")) == 1


def test_a_tenant_that_is_a_uuid_is_not_taken_for_an_endpoint(stage, admin):
    stage.route("mail")
    stage.route("mail-delivery")
    id = stage.one(
        "INSERT INTO relay.outbox (topic, headers, payload)"
        " VALUES ('t', jsonb_build_object('tenant', gen_random_uuid()), '1') RETURNING id"
    )
    stage.deliver("mail")
    assert [(each["state"], each["endpoint"]) for each in stories(admin, id).values()] == [
        ("delivered", None),
        ("pending", None),
    ]
