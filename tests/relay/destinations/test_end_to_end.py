"""From a row in the outbox to each destination, through a real host."""

import json

import pytest

from relay.testing.conformance import TOPIC
from tests.support import consumers
from tests.support.receiver import Receiver, reply

BROKERS = {
    "rabbitmq": consumers.RabbitMQHarness,
    "redis_server": consumers.RedisHarness,
    "nats_server": consumers.NatsHarness,
    "kafka": consumers.KafkaHarness,
    "moto": consumers.SqsHarness,
    "mosquitto": consumers.MqttHarness,
}


@pytest.fixture(params=BROKERS)
def harness(request):
    return BROKERS[request.param](request.getfixturevalue(request.param))


def dead_letters(project):
    return project.db.execute("SELECT error FROM relay.dead_letter").fetchall()


def test_keys_arrive_in_order_and_an_oversized_message_holds_only_its_own(project, harness):
    project.settings(harness.route())
    project.send(0, "x" * harness.too_large, 2, topic=TOPIC, key="held")
    for key in "abc":
        project.send(*range(10), topic=TOPIC, key=key)
    project.drain(workers=2, check=False)
    first_arrivals = {arrival.id: arrival for arrival in harness.arrivals()}.values()
    by_key = {key: [int(a.body) for a in first_arrivals if a.key == key] for key in ("held", *"abc")}
    assert by_key == {"held": [0], **{key: list(range(10)) for key in "abc"}}
    [(error,)] = dead_letters(project)
    assert "large" in error or "over" in error


def test_a_hung_broker_uses_no_attempt_and_holds_up_no_drain(project, harness):
    project.settings(harness.route(timeout=8, max_attempts=1))
    host = project.start(shutdown_timeout=1)
    ids = project.send(0, topic=TOPIC, key="k")
    project.wait_until_settled()
    harness.freeze()
    try:
        ids += project.send(1, 2, topic=TOPIC, key="k")
        project.wait_until(lambda: "cannot connect" in host.log)
        assert host.stop() == 0
    finally:
        harness.thaw()
    assert "Traceback" not in host.log and not dead_letters(project)
    project.drain(routes__broker__timeout=30)
    assert list(dict.fromkeys(arrival.id for arrival in harness.arrivals())) == ids


def test_a_webhook_is_retried_and_then_paused_by_410(project):
    statuses = iter([reply(503, "retry-after: 0.1"), reply(204), reply(410)])
    with Receiver(lambda request: next(statuses)) as receiver:
        project.settings(
            f'[routes.hooks]\nto = "{receiver.url}/hush"\nsecret = "whsec_c2VjcmV0"\nbackoff = "1h"'
        )
        ids = project.send(1, 2, key="k")
        host = project.start()
        project.wait_until(lambda: project.count("route WHERE paused"))
        assert host.stop() == 0
    assert [request.headers["webhook-id"] for request in receiver.requests] == [ids[0], *ids]
    assert all(request.headers["webhook-signature"].startswith("v1,") for request in receiver.requests)
    assert "hush" not in host.log and not dead_letters(project)


def test_standard_output_holds_the_messages_and_nothing_else(project):
    project.settings('[routes.out]\nto = "stdout:"')
    project.send(*range(500), key="k")
    lines = project.drain(workers=2).stdout.splitlines()
    assert [json.loads(line)["payload"] for line in lines] == list(range(500))
