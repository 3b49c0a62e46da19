import asyncio
import json
import time
from base64 import b64encode
from datetime import datetime
from email.utils import formatdate
from urllib.parse import unquote

import pytest
import standardwebhooks
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.destinations.http import HttpError, Url
from relay.destinations.webhook import Requests, Webhook, WebhookOptions
from relay.destinations.webhook.replies import MAX_RETRY_AFTER, retry_after
from relay.errors import Pause, Reject, Retry, SlowDown, Unreachable
from relay.options import RouteOptions
from relay.testing.conformance import attempt, message, using
from tests.support.brokers import HOST, Certificates, free_port
from tests.support.receiver import Receiver, reply

SECRET = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
OTHER_SECRET = "whsec_" + b64encode(b"another secret of 24 byte").decode()


def webhook(url, **options):
    return Webhook("hooks", RouteOptions(to=url), WebhookOptions(**options))


def send(url, *messages, **options):
    return using(webhook(url, **options), lambda destination: attempt(destination, messages or [message()]))


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"))


def test_the_signature_matches_a_known_vector(receiver, monkeypatch):
    monkeypatch.setattr("relay.destinations.webhook.requests.time", lambda: 1700000000.5)
    send(receiver.url, message(b'{"a":1}', id_text="msg_1"), secret=(SECRET,))
    signature = receiver.requests[0].headers["webhook-signature"]
    assert signature == "v1,AMaOha7DUT/0J0JMycRuYOBSvbx3WtwLd2khXXbaVj4="


@pytest.mark.parametrize("batch_size", [1, 10])
def test_each_secret_of_a_rotation_verifies_with_the_reference_library(receiver, batch_size):
    send(receiver.url, secret=(SECRET, OTHER_SECRET.rstrip("=")), batch_size=batch_size)
    [request] = receiver.requests
    for secret in SECRET, OTHER_SECRET:
        assert standardwebhooks.Webhook(secret).verify(request.body, dict(request.headers)) is not None
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook("whsec_d3Jvbmc=").verify(request.body, dict(request.headers))


def test_the_url_gives_the_path_query_and_basic_credentials(receiver):
    send(f"HTTP://us%40er:p%2Fw@{HOST}:{receiver.port}/a b/é%20?x=1&y=2#fragment")
    [request] = receiver.requests
    assert request.path == "/a%20b/%C3%A9%20?x=1&y=2"
    assert request.headers["authorization"] == "Basic " + b64encode(b"us@er:p/w").decode()
    assert request.headers["host"] == f"{HOST}:{receiver.port}"


def test_a_message_cannot_override_the_signature_the_framing_or_the_routes_headers(receiver):
    names = ["Webhook-Signature", "webhook_id", "Content-Length", "Transfer-Encoding", "Host", "X-Api-Key"]
    hostile = message(b"[1]", headers=dict.fromkeys(names, "forged"))
    assert send(receiver.url, hostile, secret=(SECRET,), headers={"x-api-key": "ours"}) == [None]
    [request] = receiver.requests
    forged = [name for name, value in request.headers.items() if value == "forged"]
    assert forged == [f"relay-header-{name}" for name in names]
    assert (request.headers["x-api-key"], request.body) == ("ours", b"[1]")


@pytest.mark.parametrize(
    ("sent", "route_headers", "expected"),
    [
        ({}, {}, "application/json"),
        ({"binary": True}, {}, "application/octet-stream"),
        ({"headers": {"Content-Type": "a/b", "content-type": "c/d"}}, {}, "a/b"),
        ({"headers": {"content-type": "a/b"}}, {"Content-Type": "c/d"}, "c/d"),
    ],
)
def test_a_request_has_one_content_type(receiver, sent, route_headers, expected):
    send(receiver.url, message(**sent), headers=route_headers)
    assert receiver.requests[0].headers.get_all("content-type") == [expected]


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1), st.text(), st.dictionaries(st.text(), st.text(), max_size=3))
def test_any_topic_key_and_headers_make_well_formed_lines(topic, key, headers):
    request = Requests(Url.parse(f"http://{HOST}/"), ("POST ", " HTTP/1.1\r\nhost: a\r\n")).single(
        message(b"{}", key, topic, headers=headers)
    )
    head, body = request.split(b"\r\n\r\n")
    lines = head.decode("ascii").split("\r\n")[1:]
    fields = dict(line.split(": ", 1) for line in lines)
    assert all(line.isprintable() for line in lines)
    assert (unquote(fields["relay-topic"].strip()), unquote(fields["relay-key"].strip())) == (topic, key)
    assert (len(lines), body) == (8 + len(headers), b"{}")


def test_cloudevents_binary_mode(receiver):
    sent = message(b"[1]", "é 1", headers={"ce-id": "forged", "ce-subject": "50% off"}, enqueued=1700000000)
    send(receiver.url, sent, format="cloudevents", source="/shop")
    [request] = receiver.requests
    attributes = {name[3:]: value for name, value in request.headers.items() if name.startswith("ce-")}
    assert datetime.fromisoformat(attributes.pop("time")).timestamp() == 1700000000
    assert attributes == {
        "specversion": "1.0",
        "source": "/shop",
        "id": sent.id_text,
        "type": sent.topic,
        "partitionkey": "%C3%A9%201",
        "subject": "50%25%20off",
    }
    assert request.body == b"[1]"


def test_the_standard_format_signs_the_topic_and_time_with_the_payload(receiver):
    sent = message(b'{"total": 12}', enqueued=1700000000, headers={"content-type": "a/b"})
    send(receiver.url, sent, format="standard", secret=(SECRET,))
    send(receiver.url, message(b"\xff", binary=True), format="standard")
    first, binary = receiver.requests
    verified = standardwebhooks.Webhook(SECRET).verify(first.body, dict(first.headers))
    assert verified == {"type": sent.topic, "timestamp": "2023-11-14T22:13:20Z", "data": {"total": 12}}
    assert first.headers.get_all("content-type") == ["application/json"]
    assert json.loads(binary.body)["data_base64"] == "/w=="


def test_the_method_and_the_fields_of_the_address_are_filled_in_and_escaped(receiver):
    url = receiver.url + "/t/{topic}/{key}?shop={headers.shop}&a=%7B"
    sent = message(b"{}", "../é?#", "a b", headers={"shop": "x&y=\r\n"})
    assert send(url, sent, method="PUT") == [None]
    [request] = receiver.requests
    assert (request.method, request.path) == ("PUT", "/t/a%20b/..%2F%C3%A9%3F%23?shop=x%26y%3D%0D%0A&a=%7B")


@pytest.mark.parametrize("key", [None, "", ".", ".."])
def test_a_field_that_would_name_another_resource_is_a_dead_letter(receiver, key):
    [result] = send(receiver.url + "/orders/{key}", message(b"{}", key), method="DELETE")
    assert isinstance(result, Reject) and not receiver.requests


def test_a_batch_is_one_request_and_a_retry_travels_alone(receiver):
    receiver.answer = lambda request: reply(500 if b"poison" in request.body else 200)
    results = send(receiver.url, message(b"1"), message(b'"poison"', attempt=2), message(b"3"), batch_size=10)
    assert [result is None for result in results] == [True, False, True]
    batches = [[entry["payload"] for entry in json.loads(request.body)] for request in receiver.requests]
    assert sorted(batches, key=len) == [["poison"], [1, 3]]


def test_a_batch_that_is_too_large_rejects_none_of_its_messages(receiver):
    receiver.answer = lambda request: reply(413)
    assert [type(result) for result in send(receiver.url, message(), message(), batch_size=2)] == [
        HttpError
    ] * 2


@pytest.mark.parametrize(
    ("status", "kind"),
    [(200, None), (202, None), (299, None), (410, Pause), (413, Reject), (422, Retry), (429, SlowDown)]
    + [(status, HttpError) for status in (304, 400, 401, 404, 500, 503, 599)],
)
def test_what_each_status_means(receiver, status, kind):
    receiver.answer = lambda request: reply(status)
    [result] = send(receiver.url)
    assert result is None if kind is None else type(result) is kind and str(status) in str(result)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_named_and_not_followed(receiver, status):
    moved = reply(status, f"Location: {receiver.url}/new?token=hush")
    receiver.answer = lambda request: moved if request.path == "/" else reply(200)
    [result] = send(receiver.url)
    assert f"redirect to {receiver.url}." in str(result) and "hush" not in str(result)
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_slows_the_route_down(receiver, status):
    receiver.answer = lambda request: reply(status, "RETRY-AFTER: 120")
    [result] = send(receiver.url)
    assert isinstance(result, SlowDown) and result.after == 120


def test_retry_after_takes_a_date_and_ignores_nonsense():
    assert retry_after(formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=30)
    assert retry_after("9" * 400) == MAX_RETRY_AFTER
    for value in "", "0", "-5", "nan", "soon", "Thu, 01 Jan 1970 00:00:00 GMT", "1 Jan 99999999999 0:0 GMT":
        assert retry_after(value) is None


def test_no_error_shows_the_path_query_or_password(receiver):
    answers = iter([reply(404, body=b"Cannot POST /hush?hush"), b"/hush?hush\r\n\r\n", None])
    receiver.answer = lambda request: next(answers)
    ports = [receiver.port] * 3 + [free_port()]
    errors = [send(f"http://user:hush@{HOST}:{port}/hush?hush")[0] for port in ports]
    assert all(map(isinstance, errors, [HttpError, HttpError, HttpError, Unreachable]))
    assert not [error for error in errors if "hush" in f"{error!r} {error.__cause__!r}"]


def test_tls_is_verified_unless_told_otherwise(certificates):
    with Receiver(certificates=certificates) as receiver:
        [refused] = send(receiver.url)
        assert isinstance(refused, Unreachable) and "ca_file" in str(refused)
        assert not receiver.requests
        assert send(receiver.url, ca_file=certificates.ca) == send(receiver.url, tls_verify=False) == [None]


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_server_may_ask_for_a_client_certificate(certificates, loop):
    async def post(url, **files):
        destination = webhook(url, ca_file=certificates.ca, **files)
        [result] = await attempt(destination, [message()])
        await destination.close()
        return result

    run = asyncio.run if loop == "asyncio" else pytest.importorskip("uvloop").run
    with Receiver(certificates=certificates, ask_for_certificate=True) as receiver:
        assert isinstance(run(post(receiver.url)), Unreachable)
        assert run(post(receiver.url, cert_file=certificates.cert, key_file=certificates.key)) is None


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("http:///hush", {}, "must look like"),
        ("http://localhost:99999/hush", {}, "must look like"),
        ("http://local host/hush", {}, "must look like"),
        ("http://user:hush/x@localhost", {}, "percent-encoded"),
        ("http://localhost", {"secret": ("hush hush!",)}, "whsec_"),
        ("http://localhost", {"secret": ("whsec_",)}, "whsec_"),
        ("http://localhost", {"headers": {"Content-Length": "1"}}, "cannot set Content-Length"),
        ("http://localhost", {"headers": {"a b": "1"}}, "not a valid name"),
        ("http://localhost", {"headers": {"x": "hush\r\ny: 1"}}, "one line"),
        ("http://localhost", {"format": "cloudevents", "batch_size": 2}, "batch_size must be 1"),
        ("http://localhost/hush/{topc}", {}, "may use only"),
        ("http://{key}.localhost/hush", {}, "must look like"),
        ("http://localhost/{key}", {"batch_size": 2}, "batch_size must be 1"),
        ("http://localhost", {"proxy": "socks5://a:hush@localhost"}, "proxy must look like"),
        ("http://localhost", {"ca_file": __file__}, "uses TLS"),
        ("https://localhost", {"ca_file": __file__}, "PEM"),
        ("https://localhost", {"cert_file": "absent.pem"}, "No such file"),
    ],
)
def test_a_bad_setting_is_refused_without_quoting_a_secret(url, options, complaint):
    with pytest.raises(ValueError, match=complaint) as refusal:
        webhook(url, **options)
    assert "hush" not in str(refusal.value)
