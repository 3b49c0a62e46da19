import threading

import psycopg
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from relay.admin import Admin
from relay.endpoints import Endpoints
from tests.support.proxy import Proxy
from tests.support.receiver import Receiver, reply


def verify(secret, request):
    return Webhook(secret).verify(request.body, dict(request.headers))


def test_a_message_reaches_only_the_endpoints_of_its_tenant_and_topic(customers):
    customers.add("acme", "acme")
    customers.add("orders", "acme", topics=["order.*", "refund.[ab]"])
    customers.add("globex", "globex")
    customers.add("nobody's", topics="own")
    customers.send(1, topic="order.placed", key="order 7", tenant="acme", authorization="Bearer ours")
    customers.send(2, topic="refund.a", key="order 7", Tenant="acme")
    customers.send(3, topic="refund.c", key="order 7", tenant="acme")
    customers.send(4, tenant="globex")
    customers.send(5, topic="own")
    customers.send("forgotten", topic="order.lost")
    for headers in (
        {"tenant": ""},
        {"tenant": "ACME"},
        {"tenant": "%"},
        {"tenant": "acme", "TENANT": "globex"},
    ):
        customers.send("unclear", topic="own", **headers)
    log = customers.project.drain().stderr

    got = {name: customers.got(name) for name in ("acme", "orders", "globex", "nobody's")}
    assert got == {"acme": [1, 2, 3], "orders": [1, 2], "globex": [4], "nobody's": [5]}
    first, twin = customers.requests("acme")[0].headers, customers.requests("orders")[0].headers
    assert (first["relay-key"], first["relay-topic"]) == ("order%207", "order.placed")
    assert first["webhook-id"] == twin["webhook-id"]
    assert "authorization" not in first and "relay-key" not in customers.requests("globex")[0].headers
    assert "A message on order.lost reached no endpoint" in log
    assert "on 3 database connections" in log


def test_an_endpoint_that_hangs_refuses_redirects_or_is_gone_stops_no_other(customers):
    project, released = customers.project, threading.Event()
    with Receiver() as closed:
        pass
    refusing = customers.endpoints.add(closed.url)["id"]
    unparsed = project.db.execute(
        "INSERT INTO relay.endpoint (route, url) VALUES ('customers', 'http://127.0.0.1:port/') RETURNING id"
    ).fetchone()[0]
    ids = {name: customers.add(name) for name in ("hangs", "redirects", "gone", "well")}
    customers.answers["hangs"] = lambda _: released.wait() and reply(200)
    customers.answer("redirects", 307, f"location: {customers.receiver.url}/elsewhere")
    customers.answer("gone", 410)
    project.environment |= dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], closed.url)
    host = project.start()
    customers.send(*range(30), key="a")

    customers.wait_for("well", 30)
    for id in refusing, unparsed, ids["redirects"]:
        customers.wait_for_state(id, "failing")
    customers.wait_for_state(ids["gone"], "disabled")
    customers.send(30, key="a")
    customers.wait_for("well", 31)
    assert customers.got("well") == list(range(31))
    assert (customers.got("hangs"), customers.got("gone"), customers.got("elsewhere")) == ([0], [0], [])
    assert project.count("route WHERE paused OR unreachable_since IS NOT NULL") == 0
    assert not host.events("route.unreachable")

    released.set()
    customers.endpoints.update(refusing, url=f"{customers.receiver.url}/moved")
    for name in "hangs", "moved":
        customers.wait_for(name, 31)
        assert customers.got(name) == list(range(31))
    assert host.stop() == 0
    attempts = customers.endpoints.get(ids["well"])["attempts"]
    assert [attempt["status"] for attempt in attempts] == [200] * 20


@pytest.mark.parametrize("on_dead", ["hold", "skip"])
def test_a_disabled_endpoint_keeps_its_backlog_and_can_replay_what_it_missed(customers, on_dead):
    customers.configure(on_dead=on_dead)
    project, endpoints = customers.project, customers.endpoints
    id, _ = customers.add("gone", "acme"), customers.add("other", "globex")
    customers.answer("gone", 410)
    customers.send(1, 2, 3, key="a", tenant="acme")
    project.start()
    customers.wait_for_state(id, "disabled")
    customers.send("missed", key="a", tenant="acme")
    customers.send("not ours", tenant="globex")
    project.wait_until_settled()
    assert endpoints.get(id)["disabled_reason"] == "it answered 410 Gone"
    assert endpoints.count_replay(id, "1h") == 1

    customers.answer("gone", 200)
    project.db.execute("UPDATE relay.endpoint SET disabled_at = NULL")
    project.wait_until_settled()
    assert customers.got("gone") == [1, 1, 2, 3]
    assert (endpoints.get(id)["state"], project.count("dead_letter")) == ("active", 0)
    assert endpoints.replay(id, "1h") == 4
    project.wait_until_settled()
    assert (customers.got("gone")[4:], customers.got("other")) == ([1, 2, 3, "missed"], ["not ours"])


def test_an_endpoint_that_fails_for_long_is_disabled_whether_it_is_retried_or_held(customers):
    customers.configure(disable_after=1, backoff_max=0.05)
    failing, held = customers.add("failing"), customers.add("held")
    customers.answer("failing", 500)
    customers.answer("held", 413)
    customers.send(1)
    customers.project.start()
    customers.wait_for_state(failing, "disabled")
    customers.project.wait_until(lambda: customers.send(2) or customers.endpoints.get(held)["disabled_at"])
    assert customers.got("held") == [1]

    customers.project.wait_until_settled()
    customers.endpoints.remove(held)
    customers.project.db.execute("DELETE FROM relay.endpoint")
    customers.project.wait_until_settled()
    assert [customers.project.count(rows) for rows in ("run", "dead_letter", "endpoint_attempt")] == [0, 0, 0]
    assert set(customers.got("failing")) == {1}


def test_loopback_is_refused_by_default_however_it_is_written(customers):
    customers.configure(allow_networks=[], max_attempts=1)
    hosts = ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"]
    ids = [customers.endpoints.add(f"http://{host}:{customers.receiver.port}")["id"] for host in hosts]
    customers.send(1)
    customers.project.drain()
    assert customers.receiver.connections == []
    for id in ids:
        [attempt] = customers.endpoints.get(id)["attempts"]
        assert attempt["error"] == "the address is not public, and is not in allow_networks"


def test_secrets_are_made_rotated_and_reencrypted_without_being_stored_in_the_clear(customers):
    project, endpoints, newer = customers.project, customers.endpoints, "n" * 32
    [(id,)] = project.db.execute(
        "INSERT INTO relay.endpoint (route, url) VALUES ('customers', %s) RETURNING id",
        [f"{customers.receiver.url}/sql"],
    )
    customers.send(1)
    log = project.drain().stderr
    first = endpoints.secret(id)
    second = endpoints.rotate(id)
    customers.configure(encryption_key=[newer, customers.key])
    assert project.json("endpoints", "reencrypt") == {"reencrypted": 1}
    customers.configure(encryption_key=newer)
    host = project.start()
    customers.send(2)
    customers.wait_for("sql", 2)
    project.db.execute("UPDATE relay.endpoint SET previous_secret_until = now()")
    customers.send(3)
    customers.wait_for("sql", 3)

    one, two, three = customers.requests("sql")
    assert [verify(first, one), verify(first, two), verify(second, two), verify(second, three)] == [
        1,
        2,
        2,
        3,
    ]
    with pytest.raises(WebhookVerificationError):
        verify(first, three)
    [(stored,)] = project.db.execute("SELECT sealed_secret || sealed_previous_secret FROM relay.endpoint")
    for secret in first, second:
        assert secret[6:].encode() not in stored and secret[6:] not in log + host.log

    Endpoints(customers.url, encryption_key="w" * 32).rotate(id, overlap=0)
    customers.send(4)
    project.wait_until(lambda: "No encryption_key opens" in (endpoints.get(id)["last_error"] or ""))
    assert len(customers.requests("sql")) == 3


def test_a_lost_database_is_no_endpoint_s_failure(customers):
    customers.configure(max_attempts=1)
    project, id = customers.project, customers.add("well")
    with Proxy(customers.url) as proxy:
        project.start(database_url=proxy.url)
        for statement in b"sealed_previous_secret", b"fan_out", b"record_attempts":
            proxy.cut_after = statement
            customers.send(statement.decode(), key="a")
            project.wait_until(lambda: not proxy.cut_after)
            project.wait_until_settled()
    assert list(dict.fromkeys(customers.got("well"))) == [
        "sealed_previous_secret",
        "fan_out",
        "record_attempts",
    ]
    assert (customers.endpoints.get(id)["state"], project.count("dead_letter")) == ("active", 0)


def test_an_open_transaction_on_the_endpoints_delays_no_delivery(customers):
    id = customers.add("locked")
    with psycopg.connect(customers.url) as application:
        application.execute("UPDATE relay.endpoint SET url = url || '?moved'")
        customers.project.start()
        for count in 1, 2:
            customers.send(count)
            customers.wait_for("locked", count)
        application.rollback()
    customers.project.wait_until(lambda: len(customers.endpoints.get(id)["attempts"]) == 2)


def test_erasing_a_key_reaches_its_copies_wherever_they_are(customers):
    project = customers.project
    customers.configure(max_attempts=1)
    _, held, late = customers.add("well"), customers.add("held"), customers.add("late", topics="other")
    customers.answer("held", 500)
    customers.send("private", "private", key="person")
    project.drain()
    customers.send("kept", key="another")
    project.drain()
    customers.endpoints.update(late, topics="*")
    assert customers.endpoints.replay(late, "1h") == 3

    messages = Admin(customers.url).messages
    assert messages.count_key("person") == messages.erase("person") == 8
    for table in "outbox", "message", "dead_letter":
        assert project.count(f"{table} WHERE payload::text LIKE '%%private%%'") == 0
    customers.answer("held", 200)
    project.drain()
    assert (customers.got("held"), customers.got("late")) == (["private", "kept"], ["kept"])
    assert customers.endpoints.get(held)["pending"] == 0
