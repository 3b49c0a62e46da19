from urllib.parse import unquote

import pytest

from relay.destinations.webhook import WebhookOptions
from relay.testing.conformance import Arrival, Conformance, FaultConformance, Harness, OutageConformance
from tests.support import consumers
from tests.support.consumers import opened
from tests.support.receiver import Receiver, reply


class WebhookHarness(Harness):
    too_large = 1024 * 1024
    notices_hang = False

    def __init__(self, receiver):
        receiver.answer = lambda request: reply(413 if len(request.body) > self.too_large else 200)
        self.receiver, self.to = receiver, receiver.url
        self.start, self.stop = receiver.start, receiver.stop
        self.freeze, self.thaw = receiver.awake.clear, receiver.awake.set

    def arrivals(self):
        accepted = [request for request in self.receiver.requests if len(request.body) <= self.too_large]
        return [arrival for request in accepted for arrival in self.read(request)]

    def read(self, request):
        headers = {name: unquote(value) for name, value in request.headers.items()}
        fields = headers["webhook-id"], headers["relay-topic"], headers.get("relay-key")
        return [Arrival(*fields, request.body, headers)]


class BatchHarness(WebhookHarness):
    options = WebhookOptions(batch_size=10)

    def read(self, request):
        return map(opened, request.body[1:-1].replace(b'},{"id":', b'}\n{"id":').split(b"\n"))


class StdoutHarness(Harness):
    to = "stdout:"

    def __init__(self, capture):
        self.capture, self.lines = capture, []

    def arrivals(self):
        self.lines += self.capture.readouterr().out.splitlines()
        return list(map(opened, self.lines))


def on(server, kind):
    @pytest.fixture
    def harness(self, request):
        return kind(request.getfixturevalue(server))

    return harness


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


class TestStdout(Conformance):
    harness = on("capfdbinary", StdoutHarness)


class TestWebhook(OutageConformance):
    harness = on("receiver", WebhookHarness)


class TestWebhookBatches(Conformance):
    harness = on("receiver", BatchHarness)


class TestRabbitMQ(OutageConformance, FaultConformance):
    harness = on("rabbitmq", consumers.RabbitMQHarness)


class TestRedis(OutageConformance, FaultConformance):
    harness = on("redis_server", consumers.RedisHarness)


class TestJetStream(OutageConformance, FaultConformance):
    harness = on("nats_server", consumers.NatsHarness)


class TestKafka(OutageConformance, FaultConformance):
    harness = on("kafka", consumers.KafkaHarness)


class TestSqsFifo(OutageConformance, FaultConformance):
    harness = on("moto", consumers.SqsHarness)


class TestSqsStandard(Conformance):
    harness = on("moto", consumers.StandardSqsHarness)


class TestSns(OutageConformance, FaultConformance):
    harness = on("moto", consumers.SnsHarness)


class TestKinesis(FaultConformance):
    harness = on("moto", consumers.KinesisHarness)


class TestEventBridge(FaultConformance):
    harness = on("moto", consumers.EventBridgeHarness)
    test_json_arrives_byte_for_byte = None  # moto rewrites it, so test_aws.py checks what is sent


class TestMqtt(OutageConformance, FaultConformance):
    harness = on("mosquitto", consumers.MqttHarness)
