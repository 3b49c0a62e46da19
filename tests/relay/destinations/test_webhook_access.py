"""What a webhook needs to get out and to be let in: a proxy, a token, and secrets that change."""

import asyncio
import json
import os
from base64 import b64encode
from contextlib import suppress
from urllib.parse import parse_qs

import pytest
import standardwebhooks

from relay.destinations.http import Origin, Proxy
from relay.destinations.webhook import Webhook, WebhookOptions, oauth
from relay.destinations.webhook.oauth import OAuthOptions
from relay.errors import Unreachable
from relay.options import RouteOptions
from relay.testing.conformance import attempt, message, using
from tests.support.brokers import HOST, Certificates
from tests.support.receiver import Receiver, reply

NAMES = "slow", "down"


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def proxy():
    with Receiver() as proxy:
        yield proxy


def webhook(url, **options):
    return Webhook("hooks", RouteOptions(to=url), WebhookOptions(**options))


def send(url, count=1, **options):
    async def one_by_one(destination):
        return [(await attempt(destination, [message()]))[0] for _ in range(count)]

    return using(webhook(url, **options), one_by_one)


def test_https_goes_through_a_tunnel_that_is_kept_and_verified(proxy, tmp_path, monkeypatch):
    certificates = Certificates(tmp_path)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{HOST}:{proxy.port}")
    with Receiver(certificates=certificates) as receiver:
        proxy.tunnel_to = receiver
        assert send(receiver.url, 3, ca_file=certificates.ca) == [None] * 3
        [tunnel] = proxy.requests
        assert (tunnel.method, tunnel.path) == ("CONNECT", f"{HOST}:{receiver.port}")
        assert tunnel.headers["proxy-authorization"] == "Basic " + b64encode(b"me:p@ss").decode()
        assert [request.headers["proxy-authorization"] for request in receiver.requests] == [None] * 3
        assert "not trusted" in str(send(receiver.url)[0])


def test_plain_http_is_handed_to_the_proxy_whole(proxy, receiver, monkeypatch):
    monkeypatch.setenv("http_proxy", f"{HOST}:{proxy.port}")
    assert send(f"{receiver.url}/in?a=1") == send(receiver.url, proxy="none") == [None]
    assert [request.path for request in proxy.requests] == [f"{receiver.url}/in?a=1"]
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_refuses_the_login_uses_no_attempt(proxy, receiver, scheme):
    proxy.answer = lambda request: reply(407)
    [result] = send(f"{scheme}://{HOST}:{receiver.port}", proxy=f"http://me:hush@{HOST}:{proxy.port}")
    assert isinstance(result, Unreachable) and "proxy answered 407" in str(result)
    assert "hush" not in str(result)


@pytest.mark.parametrize(
    ("host", "direct"),
    [("a.inner.test", True), ("inner.test", True), ("winner.test", False), ("10.2.3.4", True), ("::1", True)],
)
def test_no_proxy_takes_names_and_ranges(monkeypatch, host, direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", ".inner.test, 10.0.0.0/8,::1")
    assert (Proxy.chosen(None, Origin("https", host, 443)) is None) == direct


@pytest.fixture
def issuer():
    def issue(request):
        token = {"access_token": f"token-{len(issuer.requests)}", "token_type": "Bearer", "expires_in": 3600}
        return reply(200, body=json.dumps(token).encode())

    with Receiver(issue) as issuer:
        issuer.options = OAuthOptions(f"{issuer.url}/token", "shop", "hush hush", "orders:write")
        yield issuer


def tokens(receiver):
    return [request.headers["authorization"].removeprefix("Bearer token-") for request in receiver.requests]


def test_requests_share_one_token_which_is_renewed_before_it_expires(issuer, receiver, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(oauth, "monotonic", lambda: now[0])

    async def work(destination):
        await asyncio.gather(*[destination.send(message()) for _ in range(5)])
        now[0] += 3550
        await destination.send(message())
        await destination._tokens._fetching
        await destination.send(message())
        now[0] += 4000
        await destination.send(message())

    using(webhook(receiver.url, oauth2=issuer.options), work)
    assert tokens(receiver) == ["1"] * 6 + ["2", "3"]
    asked = issuer.requests[0]
    assert parse_qs(asked.body.decode()) == {"grant_type": ["client_credentials"], "scope": ["orders:write"]}
    assert asked.headers["authorization"] == "Basic " + b64encode(b"shop:hush+hush").decode()


@pytest.mark.parametrize("batch_size", [1, 5])
def test_a_revoked_token_is_replaced_within_the_attempt(issuer, receiver, batch_size):
    receiver.answer = lambda request: reply(401 if request.headers["authorization"].endswith("-1") else 200)
    assert send(receiver.url, 2, oauth2=issuer.options, batch_size=batch_size) == [None, None]
    assert tokens(receiver) == ["1", "2", "2"]


def test_credentials_and_parameters_may_go_in_the_body(issuer, receiver):
    options = OAuthOptions(issuer.url, "shop", "hush", parameters={"audience": "a b"}, credentials="body")
    assert send(receiver.url, oauth2=options) == [None]
    form = parse_qs(issuer.requests[0].body.decode())
    assert (form["client_secret"], form["audience"]) == (["hush"], ["a b"])


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (reply(401, body=b'{"error": "invalid_client", "error_description": "hush hush"}'), "invalid_client"),
        (reply(200, body=b'{"access_token": "a\\r\\nb: hush"}'), "answered 200"),
        (reply(200, body=b"[]"), "answered 200"),
        (None, "closed"),
    ],
)
def test_with_no_token_nothing_is_sent_and_no_attempt_is_used(issuer, receiver, answer, said):
    issuer.answer = lambda request: answer
    [result] = send(receiver.url, oauth2=issuer.options)
    assert isinstance(result, Unreachable) and said in str(result) and "hush" not in str(result)
    assert not receiver.requests


def test_a_running_host_follows_the_files_of_its_secret_and_headers(project, receiver):
    secrets = [f"whsec_{b64encode(letter * 32).decode()}" for letter in (b"a", b"b")]

    def verifies(secret):
        count = len(receiver.requests)
        project.send(1)
        project.wait_until(lambda: len(receiver.requests) > count)
        request = receiver.requests[-1]
        with suppress(standardwebhooks.WebhookVerificationError):
            standardwebhooks.Webhook(secret).verify(request.body, dict(request.headers))
            return request.headers["x-key"]
        return None

    def write(name, text):
        project.write("next", text)
        (project.folder / "next").replace(project.folder / name)

    project.settings(
        f'[routes.hook]\nto = "{receiver.url}"\nsecret_file = "secret"\nheaders.x-key = "${{KEY}}"'
    )
    write("secret", f"{secrets[0]}\r\n")
    write(".env", "KEY=first-key")
    host = project.start()
    assert verifies(secrets[0]) == "first-key"
    write("secret", secrets[1])
    write(".env", "KEY=second-key")
    project.wait_until(lambda: verifies(secrets[1]) == "second-key")
    write("secret", "not a secret!")
    project.wait_until(lambda: verifies(secrets[1]) and "must be whsec_" in host.log)
    assert verifies(secrets[1]) == "second-key" and not any(secret in host.log for secret in secrets)


def test_a_receiver_that_asks_for_a_rest_or_fails_every_key_is_left_alone(project, receiver):
    receiver.answer = lambda request: (
        reply(429, "retry-after: 600") if request.path == "/slow" else reply(503)
    )
    routes = [
        f'[routes.{name}]\nto = "{receiver.url}/{name}"\nconcurrency = 4\nbackoff = 600' for name in NAMES
    ]
    project.settings("\n".join(routes))
    project.db.execute(
        "INSERT INTO relay.outbox (topic, key, payload) SELECT 't', n, '1' FROM generate_series(1, 300) n"
    )
    host = project.start()
    project.wait_until(
        lambda: project.count("route WHERE slowed_until > now()") and host.events("route.failing")
    )
    assert host.stop() == 0
    assert all(0 < [each.path for each in receiver.requests].count(f"/{name}") < 100 for name in NAMES)
    assert project.count("run JOIN relay.route ON route = id WHERE name = 'slow' AND attempts > 0") == 0
