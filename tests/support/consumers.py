"""For each broker, an empty queue and a consumer that reads it as the docs tell users to."""

import asyncio
import json
import warnings
from base64 import b64decode
from contextlib import contextmanager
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

    def jetstream(self, work):
        async def run():
            tls = self.options.tls_context() if self.server.url.startswith("natss") else None
            address = f"nats://{HOST}:{self.server.port}"
            async with await need_module("nats").connect(
                address, user="relay", password=PASSWORD, tls=tls
            ) as client:
                return await work(client.jetstream())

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
            if record.error():
                ended.add(record.partition())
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


class SqsHarness(BrokerHarness):
    def prepare(self, suffix=".fifo"):
        self.settings |= self.server.settings
        self.sqs = self.server.client("sqs")
        attributes = {"FifoQueue": "true"} if suffix else {}
        self.queue = self.sqs.create_queue(QueueName=self.name + suffix, Attributes=attributes)["QueueUrl"]
        self.to = f"sqs://{self.name}{suffix}"

    def start(self):
        super().start()
        self.prepare()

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
