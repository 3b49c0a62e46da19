import json
import re

import pytest
from standardwebhooks import Webhook

import relay
from relay.errors import Interrupted
from relay.hooks.shaping import HeaderFilter, Shaped
from tests.support.receiver import Receiver


class Collects(relay.Destination):
    batch_size, keeps_order = 10, True

    def __init__(self):
        super().__init__("out", relay.RouteOptions(), None)
        self.sent = []

    async def send_batch(self, messages):
        self.sent += messages
        self.report(messages[0], None)
        return [None] * len(messages)


async def shape(transform, message, **options):
    await Shaped(inner := Collects(), [transform], HeaderFilter(), **options).send_batch([message])
    return inner.sent[0]


def in_place(message):
    message.payload["b"] = message.payload.pop("a")
    return message


async def replaced(message):
    return message.replace(payload={"b": message.payload["a"]})


@pytest.mark.parametrize("transform", [in_place, replaced, lambda m: relay.Message("t", b'{"b":1.5}')])
async def test_a_change_reaches_the_body_and_leaves_the_original_for_a_retry(transform):
    message = relay.Message("t", b'{"a": 1.5}', id_text="mine", seq=4)
    sent = await shape(transform, message)
    assert (sent.body, sent.payload, sent.id_text, sent.seq) == (b'{"b":1.5}', {"b": 1.5}, "mine", 4)
    assert message.payload == {"a": 1.5}


async def test_a_payload_that_was_only_read_keeps_its_bytes():
    body = b'{"a":  1.50}'
    assert (await shape(lambda m: m.payload and m, relay.Message("t", body))).body == body


async def test_a_transform_cannot_readdress_an_endpoints_copy():
    def meddle(message):
        assert (message.key, message.headers) == ("order-1", {})
        return message.replace(key="order-2", headers={"tenant": "another"})

    message = relay.Message("t", b"1", "lane", {"tenant": "endpoint-1", "relay-key": "order-1"})
    sent = await shape(meddle, message, is_addressed=True)
    assert (sent.key, sent.headers) == ("lane", {"tenant": "endpoint-1", "relay-key": "order-2"})


async def test_a_failure_stops_only_its_message_and_those_behind_it_on_its_key():
    def transform(message):
        return {1: {}, 2: message, 3: None, 4: message.replace(headers={"n": 4}), 5: message}[message.payload]

    messages = [relay.Message("t", b"%d" % n, key) for n, key in enumerate("aabcd", 1)]
    shaped, reported = Shaped(inner := Collects(), [transform], HeaderFilter()), []
    shaped.report = lambda message, result: reported.append(message)
    results = await shaped.send_batch(messages)
    assert [result and type(result) for result in results] == [TypeError, Interrupted, None, TypeError, None]
    assert [message.payload for message in inner.sent] == [5] and reported == messages[4:]


def test_a_webhook_still_batches_and_signs_what_was_shaped(project, db):
    secret = "whsec_" + "A" * 32
    project.app("""
    @app.transform("hooks")
    def rename(message):
        if message.payload != "pass":
            return message.replace(payload={"sum": message.payload["total"]})
    """)
    project.send({"total": 1}, "pass", {}, {"total": 2})
    with Receiver() as receiver:
        project.settings(f"""
        [routes.hooks]
        to = "{receiver.url}"
        secret = "{secret}"
        batch_size = 10
        max_attempts = 1
        """)
        project.drain(check=False)
    for request in receiver.requests:
        Webhook(secret).verify(request.body, dict(request.headers))
    bodies = b"".join(request.body for request in receiver.requests)
    assert sorted(re.findall(rb'"sum":(\d)', bodies)) == [b"1", b"2"]
    assert db.execute("SELECT error FROM relay.dead_letter").fetchall() == [("KeyError: 'total'",)]


def test_settings_filter_headers(project, db):
    headers = '{"X-Keep": "1", "x-secret": "2", "other": "3"}'
    db.execute("INSERT INTO relay.outbox (topic, payload, headers) VALUES ('t', '1', %s)", [headers])
    project.settings('routes.out = { to = "stdout:", keep_headers = ["x-*"], drop_headers = ["*SECRET"] }')
    assert json.loads(project.drain().stdout)["headers"] == {"X-Keep": "1"}
