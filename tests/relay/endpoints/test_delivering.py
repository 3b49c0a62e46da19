import threading

import psycopg
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

import relay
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
    assert "and 4 as a rule" in log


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


@pytest.mark.parametrize("serial", [False, True])
def test_enabling_sends_the_backlog_and_then_what_passed_it_by_before_anything_new(customers, serial):
    project, endpoints = customers.project, customers.endpoints
    id, _ = customers.add("gone", "acme", serial=serial), customers.add("other", "globex")
    customers.answer("gone", 410)
    customers.send(1, 2, 3, key="a", tenant="acme")
    host = project.start()
    customers.wait_for_state(id, "disabled")
    missed = list(range(4, 40))
    customers.send(*missed, key="a", tenant="acme")
    customers.send("not ours", tenant="globex")
    project.wait_until(lambda: (now := endpoints.get(id))["missed"] + now["pending"] == 39)
    assert endpoints.get(id)["missed"] >= len(missed)
    assert host.stop() == 0
    project.drain()  # a disabled endpoint's backlog is not waited for
    assert endpoints.get(id)["disabled_reason"] == "it answered 410 Gone"
    assert (endpoints.count_replay(id, "1h"), project.count("dead_letter")) == (0, 0)

    customers.answer("gone", 200)
    project.start()
    project.db.execute("UPDATE relay.endpoint SET disabled_at = NULL")
    customers.send(40, key="a", tenant="acme")
    customers.wait_for("gone", 41)
    project.wait_until_settled()
    assert customers.got("gone") == [1, *range(1, 41)]
    assert endpoints.replay(id, "1h") == 40
    project.wait_until_settled()
    assert (customers.got("gone")[41:], customers.got("other")) == (list(range(1, 41)), ["not ours"])


def test_the_application_hears_of_an_endpoint_that_fails_recovers_or_is_given_up_on(customers):
    project = customers.project
    customers.configure(disable_after=1.5, notify_after=0, backoff_max=0.05, max_attempts=100_000)
    project.app("""
        @app.handler("relay.endpoint.*")
        def mail(message: relay.Message): note(message, by="mail")
        @app.handler("*")
        def everything(message: relay.Message): note(message, by="everything")
    """)
    failing, held = customers.add("failing", "acme"), customers.add("held", "acme", serial=True)
    customers.answer("failing", 500)
    customers.answer("held", 413)
    customers.send(1, tenant="acme")
    host = project.start()
    notes = project.wait_for_notes(4, by="mail")
    for id in failing, held:
        told = [note for note in notes if note["payload"]["endpoint"] == str(id)]
        assert [note["topic"] for note in told] == ["relay.endpoint.failing", "relay.endpoint.disabled"]
        assert (told[0]["payload"]["tenant"], told[0]["payload"]["origin"]) == (
            "acme",
            customers.receiver.url,
        )
    assert customers.got("held") == [1] and project.payloads(by="everything") == [1]
    project.cli("status", "--check")

    assert host.stop() == 0
    customers.configure(notify_after=0, backoff_max=0.05, max_attempts=100_000)
    customers.endpoints.enable(failing)
    project.start()
    project.wait_for_notes(5, by="mail")
    customers.answer("failing", 200)
    assert project.wait_for_notes(6, by="mail")[-1]["topic"] == "relay.endpoint.recovered"

    project.db.execute("DELETE FROM relay.endpoint")
    left = "run", "dead_letter", "endpoint_chore", "tenant_limit"
    project.wait_until(lambda: not any(map(project.count, left)))


def test_loopback_is_refused_by_default_however_it_is_written(customers):
    customers.configure(allow_networks=[], max_attempts=1)
    hosts = ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"]
    urls = [f"http://{host}:{customers.receiver.port}" for host in hosts]
    for url in urls:
        with pytest.raises(relay.RelayError, match="not public"):
            customers.endpoints.add(url)
    adding = "INSERT INTO relay.endpoint (route, url) SELECT 'customers', unnest(%s::text[]) RETURNING id"
    ids = [id for (id,) in customers.project.db.execute(adding, [urls])]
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
    endpoints.update(id, headers={"X-Token": "a header's secret"})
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
    assert three.headers["x-token"] == "a header's secret"
    with pytest.raises(WebhookVerificationError):
        verify(first, three)
    [(stored,)] = project.db.execute(
        "SELECT sealed_secret || sealed_previous_secret || sealed_headers FROM relay.endpoint"
    )
    for secret in first, second, "a header's secret":
        assert secret[6:].encode() not in stored and secret[6:] not in log + host.log

    Endpoints(customers.url, encryption_key="w" * 32).rotate(id, overlap=0)
    customers.send(4)
    project.wait_until(lambda: project.count("current_problem WHERE cause ^@ 'No encryption_key opens'"))
    assert len(customers.requests("sql")) == 3 and project.count("run WHERE attempts > 0") == 0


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
        project.wait_until(lambda: not project.count("receipt"))
    assert customers.got("well") == ["sealed_previous_secret", "fan_out", "record_attempts"]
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
    _, held, late = (
        customers.add("well"),
        customers.add("held", serial=True),
        customers.add("late", topics="other"),
    )
    customers.answers["held"] = lambda request: reply(422, body=request.body)
    private = "private" * 200
    customers.send(private, private, key="person")
    project.drain()
    customers.send("kept", key="another")
    project.drain()
    customers.endpoints.update(late, topics="*")
    assert customers.endpoints.replay(late, "1h") == 3

    messages = Admin(customers.url).messages
    assert messages.count_key("person") == messages.erase("person") == 8
    for table in "outbox", "message", "dead_letter", "large_payload", "endpoint_attempt":
        assert project.count(f"{table} r WHERE r::text LIKE '%%private%%'") == 0
    customers.answer("held", 200)
    project.drain()
    assert (customers.got("held"), customers.got("late")) == ([private, "kept"], ["kept"])
    assert customers.endpoints.get(held)["pending"] == 0
