"""How one endpoint's messages share it, and how endpoints share the workers."""

import json
import threading
import time

import pytest
from standardwebhooks import Webhook

import relay
from tests.support.brokers import HOST, Certificates
from tests.support.receiver import Receiver, reply


def test_a_failing_message_holds_only_its_key_unless_the_endpoint_is_serial(customers):
    customers.configure(backoff=600)
    project, endpoints = customers.project, customers.endpoints
    usual, serial = customers.add("usual"), customers.add("serial", serial=True)
    for name in "usual", "serial":
        customers.answers[name] = lambda request: reply(422 if request.body == b'"bad"' else 200, body=b"why")
    project.start()
    customers.send("bad", "behind", key="a")
    project.wait_until(lambda: endpoints.get(usual)["stuck"] and endpoints.get(serial)["stuck"])
    customers.send_each(range(19))
    customers.wait_for("usual", 20)
    assert sorted(customers.got("usual")[1:]) == list(range(19)) and customers.got("serial") == ["bad"]
    assert [endpoints.get(id)["state"] for id in (usual, serial)] == ["active", "failing"]
    [stuck] = endpoints.get(usual)["stuck"]
    assert (stuck["key"], stuck["state"]) == ("a", "retrying")

    bad = stuck["message_id"]
    endpoints.resend(usual, bad)
    project.wait_until(lambda: endpoints.get(usual)["stuck"][0]["attempts"] == 2)
    for id in usual, serial:
        endpoints.skip(id, bad)
    project.wait_until_settled()
    assert customers.got("usual")[20:] == ["bad", "behind"]
    assert customers.got("serial")[:2] == ["bad", "behind"] and len(customers.got("serial")) == 21

    latest = customers.wait_for_attempts(usual, 22)[0]["message_id"]
    failures = endpoints.attempts(usual, failed=True)
    assert [(each["attempt"], each["status"], each["reply"]) for each in failures] == [
        (n, 422, "why") for n in (2, 1)
    ]
    with pytest.raises(relay.RelayError, match="nothing to skip"):
        endpoints.skip(usual, latest)
    endpoints.resend(usual, latest)
    project.wait_until_settled()
    assert customers.got("usual")[22:] == ["behind"] and len(customers.got("serial")) == 21


def test_each_endpoint_gets_as_many_at_once_and_as_many_a_second_as_it_allows(customers):
    released, most = threading.Event(), {"three": 3, "default": 8, "serial": 1}
    customers.configure(timeout=100)
    customers.add("three", max_in_flight=3), customers.add("default"), customers.add("serial", serial=True)
    customers.add("paced", rate_limit="20/s")
    for name in most:
        customers.answers[name] = lambda _: released.wait() and reply(200)
    customers.project.start(workers=2)
    began = time.monotonic()
    customers.send_each(range(15))
    customers.send(*range(15, 30))
    for name, count in (most | {"paced": 30}).items():
        customers.wait_for(name, count)
    assert time.monotonic() - began > 27 / 20
    assert {name: len(customers.requests(name)) for name in most} == most
    released.set()
    customers.project.wait_until_settled()
    assert all(sorted(customers.got(name)) == list(range(30)) for name in most)


def test_an_endpoint_that_says_to_slow_down_or_fails_as_a_whole_is_left_alone(customers):
    customers.configure(backoff=600)
    project, endpoints = customers.project, customers.endpoints
    slow, down, _ = (
        customers.add("slow", "acme"),
        customers.add("down", "acme"),
        customers.add("well", "acme"),
    )
    customers.answer("slow", 429, "retry-after: 600")
    customers.answer("down", 503)
    project.start(workers=2)
    customers.send_each(range(300), tenant="acme")
    customers.wait_for("well", 300)
    project.wait_until(lambda: project.count("endpoint WHERE held_until > now()") == 2)
    project.wait_until(lambda: not project.count("run WHERE worker IS NOT NULL"))
    customers.send_each(range(300, 320), tenant="acme")
    customers.wait_for("well", 320)
    assert len(customers.requests("slow")) < 50 and len(customers.requests("down")) < 100
    assert endpoints.get(slow)["stuck"] == []  # no attempt was used
    assert project.count("route WHERE slowed_until IS NOT NULL OR unreachable_since IS NOT NULL") == 0

    before = len(customers.requests("slow"))
    sent = endpoints.test(slow)
    project.wait_until(lambda: endpoints.attempts(slow, message=sent))
    assert customers.got("slow")[before:] == [{"test": True, "endpoint": str(slow)}]

    customers.answers.clear()
    for id in slow, down:
        endpoints.enable(id)
    project.wait_until_settled()
    assert set(customers.got("down")) == set(customers.got("slow")[before + 1 :]) == set(range(320))
    assert {each["state"] for each in endpoints.all()} == {"active"}


def test_an_endpoint_that_comes_back_is_found_by_a_probe_and_one_bad_message_dies_alone(customers):
    customers.configure(max_attempts=5, backoff_max=0.05)
    customers.add("flaky")

    def answer(request):
        return reply(500 if len(customers.receiver.requests) < 30 or request.body == b"7" else 200)

    customers.answers["flaky"] = answer
    customers.send_each(range(100))
    customers.project.drain()
    assert customers.project.db.execute("SELECT payload::text FROM relay.dead_letter").fetchall() == [("7",)]
    assert set(customers.got("flaky")) == set(range(100))


def test_a_small_tenant_does_not_wait_for_a_large_one_s_backlog(customers):
    customers.configure(concurrency=4)
    for tenant in "large", "small":
        customers.add(tenant, tenant)
    customers.send(*range(20_000), tenant="large")
    customers.send("small", tenant="small")
    host = customers.project.start()
    customers.wait_for("small", 1)
    host.kill()
    assert [request.path for request in customers.receiver.requests].index("/small") < 10_000


def test_hung_endpoints_with_large_payloads_leave_the_worker_free_to_claim(customers):
    released = threading.Event()
    customers.configure(timeout=100)
    customers.add("hung", "hung", max_in_flight=40), customers.add("well", "well")
    customers.answers["hung"] = lambda _: released.wait() and reply(200)
    customers.project.start()
    customers.send(*["x" * 1_000_000] * 40, tenant="hung")
    customers.wait_for("hung", 40)
    customers.send(1, tenant="well")
    customers.wait_for("well", 1)
    released.set()


def test_https_requests_verify_and_go_through_the_route_s_proxy(customers, tmp_path):
    certificates = Certificates(tmp_path)
    with Receiver(certificates=certificates) as secure, Receiver() as proxy:
        proxy.tunnel_to = secure
        secure.answer = lambda request: reply(
            200, body=f"{request.path} {request.headers['authorization']}".encode()
        )
        customers.configure(ca_file=str(certificates.ca), format="standard")
        added = customers.endpoints.add(f"{secure.url}/hush", headers={"Authorization": "Bearer hush-hush"})
        customers.send({"n": 1})
        customers.project.drain()
        assert not proxy.requests
        customers.configure(
            ca_file=str(certificates.ca), format="standard", proxy=proxy.url, allow_networks=[]
        )
        customers.send({"n": 2})
        customers.project.drain()
    assert [request.path for request in proxy.requests] == [f"{HOST}:{secure.port}"]
    events = [Webhook(added["secret"]).verify(each.body, dict(each.headers)) for each in secure.requests]
    assert [(event["type"], event["data"]) for event in events] == [("test", {"n": 1}), ("test", {"n": 2})]
    assert secure.requests[0].headers["authorization"] == "Bearer hush-hush"
    assert [each["reply"] for each in customers.endpoints.attempts(added["id"])] == ["*** ***"] * 2
    assert "hush" not in json.dumps(customers.endpoints.all(), default=str)
