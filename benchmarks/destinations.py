"""Times each broker's destination against a bare loop on the same client, and against a no-op drain.

    python -m benchmarks.destinations [redis nats kafka rabbitmq sqs sns] [--rounds 3] [--scale 1]

The relay runs two workers with default settings, timed from the commit of a backlog until the
database has recorded all of it. A bare loop keeps the same messages in memory, and publishes them
with the same acknowledgements, 1,000 at a time. The goal is 70% of the lower of the two yardsticks.
The brokers are the tests' own, so Kafka and AWS are mocks.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import orjson
import psycopg
import uvloop

from relay.destinations import find
from relay.embedded import EmbeddedPostgres
from relay.store.schema import migrate_sync
from tests.support import brokers, consumers
from tests.support.hosts import Project

TOPIC = "conformance.event"
BODY = orjson.dumps({"order": 12345, "note": "x" * 225})
KEYS = 1000
WINDOW = 1000


def metadata(message_id, key):
    return {"relay-id": message_id, "relay-topic": TOPIC} | ({"relay-key": key} if key else {})


async def bare_redis(to, options):
    import redis.asyncio

    client = redis.asyncio.from_url(to)

    async def publish(window):
        pipeline = client.pipeline(transaction=False)
        for message_id, key in window:
            pipeline.xadd(
                options.stream, {"id": message_id, "topic": TOPIC, "key": key or "", "payload": BODY}
            )
        await pipeline.execute()

    return publish


async def bare_nats(to, options):
    import nats

    from relay.destinations.nats import client_settings

    stream = (await nats.connect(**client_settings(to, options))).jetstream()
    subject = options.subject.format(topic=TOPIC)

    async def publish(window):
        acks = [
            await stream.publish_async(subject, BODY, headers={"Nats-Msg-Id": id, **metadata(id, key)})
            for id, key in window
        ]
        await asyncio.gather(*acks)

    return publish


async def bare_kafka(to, options):
    from confluent_kafka import Producer

    producer = Producer({"bootstrap.servers": to.partition("://")[2], "enable.idempotence": True})

    def reported(error, record):
        assert error is None

    async def publish(window):
        for message_id, key in window:
            headers = [("id", message_id), ("relay-topic", TOPIC)]
            producer.produce(options.kafka_topic, BODY, key, headers=headers, callback=reported)
        producer.flush()

    return publish


async def bare_rabbitmq(to, options):
    import pika

    from relay.destinations.rabbitmq import Session, parameters

    session, unconfirmed, all_confirmed, sent = Session(print), set(), asyncio.Event(), 0

    def confirmed(frame):
        assert isinstance(frame.method, pika.spec.Basic.Ack)
        tag = frame.method.delivery_tag
        unconfirmed.difference_update(
            [t for t in unconfirmed if t <= tag] if frame.method.multiple else [tag]
        )
        if not unconfirmed:
            all_confirmed.set()

    def prepare():
        return session.call(lambda done: session.channel.confirm_delivery(confirmed, done))

    async def publish(window):
        nonlocal sent
        all_confirmed.clear()
        for message_id, key in window:
            properties = pika.BasicProperties("application/json", None, metadata(message_id, key), 2)
            session.channel.basic_publish(options.exchange, TOPIC, BODY, properties, mandatory=True)
            unconfirmed.add(sent := sent + 1)
        await all_confirmed.wait()

    await session.open(parameters(to, options), 10, prepare)
    return publish


async def bare_aws(to, options):
    from relay.destinations.aws import make_client
    from relay.options import RouteOptions

    target = find(to)("bare", RouteOptions(to=to), options)
    call = target.find_target(make_client(target.service, None, options, connect=10, read=60))
    threads = ThreadPoolExecutor(8)

    def entry(message_id, key):
        attributes = {
            n: {"DataType": "String", "StringValue": v} for n, v in metadata(message_id, key).items()
        }
        fifo = {"MessageGroupId": key or message_id, "MessageDeduplicationId": message_id}
        fields = {"Id": message_id, target.body_field: BODY.decode(), "MessageAttributes": attributes}
        return fields | fifo if to.endswith(".fifo") else fields

    async def publish(window):
        batches = [
            [entry(*item) for item in window[start : start + 10]] for start in range(0, len(window), 10)
        ]
        assert not any(reply.get("Failed") for reply in threads.map(call, batches))

    return publish


# A server, an empty queue on it, the bare loop, and how many messages take a few seconds.
CASES = {
    "redis": (brokers.RedisServer, consumers.RedisHarness, bare_redis, 100_000),
    "nats": (brokers.NatsServer, consumers.NatsHarness, bare_nats, 60_000),
    "kafka": (brokers.KafkaMock, consumers.KafkaHarness, bare_kafka, 200_000),
    "rabbitmq": (brokers.RabbitMQServer, consumers.RabbitMQHarness, bare_rabbitmq, 30_000),
    "sqs": (brokers.Moto, consumers.StandardSqsHarness, bare_aws, 600),
    "sns": (brokers.Moto, consumers.SnsHarness, bare_aws, 300),
}


def bare_loop(connect, to, options, count, keyed):
    """When it began and ended."""
    messages = [(str(uuid4()), f"key-{n % KEYS}" if keyed else None) for n in range(count)]

    async def run():
        publish = await connect(to, options)
        await publish([(str(uuid4()), None)])
        began = time.monotonic()
        for start in range(0, count, WINDOW):
            await publish(messages[start : start + WINDOW])
        return began, time.monotonic()

    return uvloop.run(run())


def bare_rate(connect, harness, count, keyed, loops):
    with ProcessPoolExecutor(loops, multiprocessing.get_context("spawn")) as processes:
        work = (bare_loop, connect, harness.to, harness.options, count // loops, keyed)
        spans = [job.result() for job in [processes.submit(*work) for _ in range(loops)]]
    return count / (max(end for _, end in spans) - min(start for start, _ in spans))


def relay_rate(url, harness, count, keyed):
    """With no harness, the route is a handler that does nothing."""
    with psycopg.connect(url, autocommit=True) as db, tempfile.TemporaryDirectory() as folder:
        db.execute("DROP SCHEMA IF EXISTS relay CASCADE")
        migrate_sync(url)
        project = Project(Path(folder), url, db)
        if harness:
            project.settings(harness.route())
        else:
            project.app('@app.handler("*")\nasync def nothing(message: relay.Message): pass')
        try:
            host = project.start(workers=2)
            for size in (count // 20, count):  # the first round makes the connections
                db.execute(
                    "INSERT INTO relay.outbox (topic, key, payload)"
                    " SELECT %s, CASE WHEN %s THEN 'key-' || n %% %s END, %s::json"
                    " FROM generate_series(1, %s) n",
                    [TOPIC, keyed, KEYS, BODY.decode(), size],
                )
                began = time.monotonic()
                project.wait_until_settled()
            seconds = time.monotonic() - began
            assert host.stop() == 0 and not project.count("dead_letter"), host.log
        finally:
            project.close()
    return count / seconds


def compare(url, name, scale, loops, rounds):
    server_kind, harness_kind, connect, count = CASES[name]
    count = int(count * scale)
    with tempfile.TemporaryDirectory() as folder, server_kind(Path(folder)) as server:
        for keyed in (False, True):
            turns = []
            for _ in range(rounds):
                ours = relay_rate(url, harness_kind(server), count, keyed)
                bare = bare_rate(connect, harness_kind(server), count, keyed, loops)
                drain = relay_rate(url, None, max(count, 20_000), keyed)
                turns.append((ours, bare, drain, ours / min(bare, drain)))
            ours, bare, drain, ratio = map(statistics.median, zip(*turns, strict=True))
            label = f"{name} {'keyed' if keyed else 'keyless'}"
            print(f"{label:18}{ours:9,.0f}{bare:9,.0f}{drain:9,.0f}{ratio:7.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="BROKER")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    parser.add_argument("--loops", type=int, default=1, help="how many bare loops run side by side")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns; figures are medians")
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    print(f"{'messages/s':18}{'relay':>9}{'bare':>9}{'no-op':>9}{'ratio':>7}")
    with EmbeddedPostgres(tcp=True, settings={"shared_buffers": "512MB"}) as postgres:
        for name in arguments.names:
            compare(postgres.url, name, arguments.scale, arguments.loops, arguments.rounds)


if __name__ == "__main__":
    main()
