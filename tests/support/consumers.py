"""For each broker, an empty queue and a consumer that reads it as the docs tell users to."""

import asyncio
import json
import time
import warnings
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from urllib.parse import unquote
from uuid import uuid4

from relay.destinations import find
from relay.testing.conformance import Arrival, Harness
from tests.support.brokers import HOST, PASSWORD, SIZE_LIMIT, need_module


class BrokerHarness(Harness):
    """`settings` are the route's, as they would stand in relay.toml."""

    too_large = SIZE_LIMIT

    def __init__(self, server, **settings):
        self.server, self.to, self.settings = server, server.url, settings
        self.name = f"test-{uuid4().hex[:12]}"
        self.seen = []
        self.prepare()

    @property
    def options(self):
        return find(self.to).Options(**self.settings)

    def route(self, **more):
        """The table for relay.toml."""
        settings = {"to": self.to, **self.settings, **more}
        return "[routes.broker]\n" + "".join(
            f"{name} = {json.dumps(value)}\n" for name, value in settings.items()
        )

    def stop(self):
        self.server.stop()

    def start(self):
        self.server.start()

    def freeze(self):
        self.server.freeze()

    def thaw(self):
        self.server.thaw()


def unquoted(headers):
    return {name: unquote(value) for name, value in headers.items()}


def opened(envelope):
    start, marker, payload = envelope.partition(b',"payload":')
    fields = json.loads(start + b"}" if marker else envelope)
    body = payload[:-1] if marker else b64decode(fields["payload_base64"])
    return Arrival(fields["id"], fields["topic"], fields["key"], body, fields["headers"])


@contextmanager
def between(begin, end):
    begin()
    try:
        yield
    finally:
        end()


class RabbitMQHarness(BrokerHarness):
    def prepare(self):
        self.settings.setdefault("exchange", self.name)
        with self.channel() as channel:
            channel.exchange_declare(self.name, "topic", durable=True)
            channel.queue_declare(self.name, durable=True)
            channel.queue_bind(self.name, self.name, "conformance.#")

    @contextmanager
    def channel(self):
        pika = need_module("pika")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(pika.URLParameters(self.server.url))
        with connection:
            yield connection.channel()

    def faults(self):
        def allow_writing(pattern):
            return lambda: self.server.control("set_permissions", "relay", ".*", pattern, ".*")

        return [self._full_queue(), between(allow_writing("^$"), allow_writing(".*"))]

    @contextmanager
    def _full_queue(self):
        full = f"{self.name}-full"
        with self.channel() as channel:
            channel.queue_declare(full, arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
            channel.queue_bind(full, self.name, "#")
        yield
        with self.channel() as channel:
            channel.queue_delete(full)

    def records(self):
        with self.channel() as channel:
            while (record := channel.basic_get(self.name, auto_ack=True))[0]:
                self.seen.append(record[1:])
        return self.seen

    def arrivals(self):
        return [
            Arrival(p.message_id, p.headers["relay-topic"], p.headers.get("relay-key"), body, p.headers)
            for p, body in self.records()
        ]


class RedisHarness(BrokerHarness):
    def prepare(self):
        self.settings.setdefault("stream", self.name)

    def client(self):
        return need_module("redis").Redis(HOST, self.server.port, password=PASSWORD)

    def faults(self):
        def command(text):
            return lambda: self.client().execute_command(*text.split())

        return [
            between(command("CONFIG SET maxmemory 1"), command("CONFIG SET maxmemory 0")),
            between(
                command("CONFIG SET min-replicas-to-write 1"), command("CONFIG SET min-replicas-to-write 0")
            ),
            between(command("ACL SETUSER default -xadd"), command("ACL SETUSER default +xadd")),
        ]

    def arrivals(self):
        with self.client() as client:
            entries = [fields for _, fields in client.xrange(self.name)]
        return [
            Arrival(
                *(entry[b"id"].decode(), entry[b"topic"].decode(), entry[b"key"].decode() or None),
                *(entry[b"payload"], json.loads(entry.get(b"headers", "{}"))),
            )
            for entry in entries
        ]


class NatsHarness(BrokerHarness):
    def prepare(self):
        self.settings.setdefault("subject", f"{self.name}.{{topic}}")
        self.jetstream(lambda js: js.add_stream(name=self.name, subjects=[f"{self.name}.conformance.>"]))

    def faults(self):
        return [
            between(lambda: self.limit(max_bytes=1, discard="new"), lambda: self.limit(max_bytes=-1)),
            between(lambda: self.server.configure(no_subscribing_to="_INBOX.>"), self.server.configure),
        ]

    def limit(self, **limits):
        async def update(js):
            await js.update_stream(replace((await js.stream_info(self.name)).config, **limits))

        self.jetstream(update)

    def jetstream(self, work):
        async def run():
            tls = self.options.tls_context() if self.server.url.startswith("natss") else None
            address = f"nats://{HOST}:{self.server.port}"
            async with await need_module("nats").connect(
                address, user="relay", password=PASSWORD, tls=tls, connect_timeout=30
            ) as client:
                return await work(client.jetstream(timeout=30))

        return asyncio.run(run())

    def arrivals(self):
        async def read(js):
            last = (await js.stream_info(self.name)).state.last_seq
            return [await js.get_msg(self.name, seq) for seq in range(len(self.seen) + 1, last + 1)]

        for record in self.jetstream(read):
            headers = unquoted(record.headers)
            fields = headers["relay-id"], headers["relay-topic"], headers.get("relay-key")
            self.seen.append(Arrival(*fields, record.data or b"", headers))
        return self.seen


class KafkaHarness(BrokerHarness):
    partitions = 4

    def prepare(self):
        self.settings.setdefault("kafka_topic", self.name)
        self.server.control("create", self.name, self.partitions)

    def faults(self):
        errors = need_module("confluent_kafka").KafkaError
        self.settings["client"] = {"message.timeout.ms": 1000}

        def refusing(code):
            return between(
                lambda: self.server.control("produce-errors", *[code] * 1000),
                lambda: self.server.control("no-produce-errors"),
            )

        return [refusing(errors.NOT_ENOUGH_REPLICAS), refusing(errors.TOPIC_AUTHORIZATION_FAILED)]

    def records(self):
        kafka = need_module("confluent_kafka")
        settings = {"group.id": self.name, "enable.partition.eof": True, "fetch.wait.max.ms": 5}
        consumer = kafka.Consumer(
            {"bootstrap.servers": self.server.address, "enable.auto.commit": False, **settings}
        )
        consumer.assign([kafka.TopicPartition(self.name, number, 0) for number in range(self.partitions)])
        records, ended = [], set()
        while len(ended) < self.partitions:
            record = consumer.poll(30)
            assert record is not None, "the mock cluster does not answer"
            if error := record.error():
                ended |= {record.partition()} if error.code() == kafka.KafkaError._PARTITION_EOF else set()
            else:
                records.append(record)
        consumer.close()
        return records

    def arrivals(self):
        arrivals = []
        for record in self.records():
            headers = {name: value.decode() for name, value in record.headers()}
            key = None if record.key() is None else record.key().decode()
            arrivals.append(Arrival(headers["id"], headers["relay-topic"], key, record.value(), headers))
        return arrivals


class MqttHarness(BrokerHarness):
    def prepare(self):
        self.settings.setdefault("mqtt_topic", f"{self.name}/events")
        self.records()

    def start(self):
        super().start()
        self.prepare()

    def faults(self):
        forbid = self.server.forbid
        return [between(lambda: forbid(f"{self.name}/#"), lambda: forbid("forbidden/#"))]

    def records(self):
        """The broker keeps its session. All is read once a marker, sent last, has come back."""
        mqtt, marker, came_back = need_module("paho.mqtt.client"), f"{self.name}/{uuid4()}", []
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, self.name, protocol=mqtt.MQTTv5)
        client.username_pw_set("reader", PASSWORD)
        client.on_connect = lambda *_: client.subscribe(f"{self.name}/#", qos=1)
        client.on_subscribe = lambda *_: client.publish(marker, qos=1)
        client.on_message = lambda _, __, got: (came_back if got.topic == marker else self.seen).append(got)
        lasting = mqtt.Properties(mqtt.PacketTypes.CONNECT)
        lasting.SessionExpiryInterval = 600
        client.connect(HOST, self.server.port, clean_start=False, properties=lasting)
        deadline = time.monotonic() + 30
        while not came_back:
            assert client.loop(0.1) == 0 and time.monotonic() < deadline
        client.on_unsubscribe = lambda *_: came_back.clear()
        client.unsubscribe(marker)  # its answer shows that the broker has read every acknowledgement
        while came_back:
            assert client.loop(0.1) == 0 and time.monotonic() < deadline
        client.disconnect()
        return [record for record in self.seen if hasattr(record.properties, "UserProperty")]

    def arrivals(self):
        arrivals = []
        for record in self.records():
            headers = unquoted(dict(record.properties.UserProperty))
            fields = headers["relay-id"], headers["relay-topic"], headers.get("relay-key")
            arrivals.append(Arrival(*fields, record.payload, headers))
        return arrivals


class AwsHarness(BrokerHarness):
    def start(self):
        super().start()
        self.prepare()

    def faults(self):
        front = self.server.front
        self.settings["endpoint_url"] = front.url
        return [
            between(partial(setattr, front, "error", code), partial(setattr, front, "error", None))
            for code in ("ThrottlingException", "AccessDeniedException", "KMSDisabledException")
        ]


class KinesisHarness(AwsHarness):
    def prepare(self):
        self.settings |= self.server.settings
        self.kinesis, self.to = self.server.client("kinesis"), f"kinesis://{self.name}"
        self.kinesis.create_stream(StreamName=self.name, ShardCount=2)

    def records(self):
        records = []
        for shard in self.kinesis.list_shards(StreamName=self.name)["Shards"]:
            start = self.kinesis.get_shard_iterator(
                StreamName=self.name, ShardId=shard["ShardId"], ShardIteratorType="TRIM_HORIZON"
            )
            records += self.kinesis.get_records(ShardIterator=start["ShardIterator"])["Records"]
        return records

    def arrivals(self):
        return [opened(record["Data"]) for record in self.records()]


class SqsHarness(AwsHarness):
    def prepare(self, suffix=".fifo"):
        self.settings |= self.server.settings
        self.sqs = self.server.client("sqs")
        attributes = {"FifoQueue": "true"} if suffix else {}
        self.queue = self.sqs.create_queue(QueueName=self.name + suffix, Attributes=attributes)["QueueUrl"]
        self.to = f"sqs://{self.name}{suffix}"

    def records(self):
        wanted = {"MaxNumberOfMessages": 10, "MessageAttributeNames": ["All"], "AttributeNames": ["All"]}
        while records := self.sqs.receive_message(QueueUrl=self.queue, **wanted).get("Messages"):
            self.seen += records
            handles = [{"Id": str(n), "ReceiptHandle": r["ReceiptHandle"]} for n, r in enumerate(records)]
            self.sqs.delete_message_batch(QueueUrl=self.queue, Entries=handles)
        return self.seen

    def arrivals(self):
        arrivals = []
        for record in self.records():
            fields = {name: value["StringValue"] for name, value in record["MessageAttributes"].items()}
            decode = {None: str.encode, "base64": b64decode, "empty": lambda _: b""}[
                fields.get("relay-encoding")
            ]
            key = unquote(fields["relay-key"]) if "relay-key" in fields else None
            headers = json.loads(fields["relay-headers"]) if "relay-headers" in fields else fields
            topic = unquote(fields["relay-topic"])
            arrivals.append(Arrival(fields["relay-id"], topic, key, decode(record["Body"]), headers))
        return arrivals


class StandardSqsHarness(SqsHarness):
    def prepare(self):
        super().prepare(suffix="")


class SnsHarness(SqsHarness):
    too_large = 256 * 1024

    def prepare(self):
        super().prepare()
        sns = self.server.client("sns")
        topic = sns.create_topic(Name=f"{self.name}.fifo", Attributes={"FifoTopic": "true"})["TopicArn"]
        queue = self.sqs.get_queue_attributes(QueueUrl=self.queue, AttributeNames=["QueueArn"])["Attributes"]
        raw = {"RawMessageDelivery": "true"}
        sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=queue["QueueArn"], Attributes=raw)
        self.to = f"sns://{topic}"


class EventBridgeHarness(StandardSqsHarness):
    """A rule passes the bus's events to a queue. moto writes each one's JSON afresh."""

    def prepare(self):
        super().prepare()
        self.events, self.to = self.server.client("events"), f"eventbridge://{self.name}"
        self.events.create_event_bus(Name=self.name)
        queue = self.sqs.get_queue_attributes(QueueUrl=self.queue, AttributeNames=["QueueArn"])["Attributes"]
        self.events.put_rule(Name="all", EventBusName=self.name, EventPattern='{"source": ["outbox-relay"]}')
        self.events.put_targets(
            Rule="all", EventBusName=self.name, Targets=[{"Id": "1", "Arn": queue["QueueArn"]}]
        )

    def arrivals(self):
        details = (json.loads(record["Body"])["detail"] for record in self.records())
        return [opened(json.dumps(detail, separators=(",", ":")).encode()) for detail in details]
