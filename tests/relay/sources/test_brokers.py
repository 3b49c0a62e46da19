"""What holds for every broker, and then what is each one's own."""

import json
from datetime import UTC, datetime
from hashlib import sha256
from uuid import uuid4

import pytest

from relay.sources import reader, reports
from relay.sources.rows import Incoming, RowMaker
from relay.testing.conformance import TOPIC
from tests.support import consumers
from tests.support.brokers import PASSWORD, URL_PASSWORD, need_module


class Sender:
    def source(self, name="in", **more):
        settings = {"from": self.to, **self.source_settings(), **more}
        return f"[sources.{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())


class RabbitMQ(Sender, consumers.RabbitMQHarness):
    def source_settings(self):
        return {"queue": self.name}

    def send(self, *bodies, **properties):
        with self.channel() as channel:
            channel.confirm_delivery()
            for body in bodies:
                given = {"message_id": str(uuid4()), **properties}
                channel.basic_publish("", self.name, body, need_module("pika").BasicProperties(**given))

    def is_empty(self):
        return not self.records()


class Sqs(Sender, consumers.SqsHarness):
    def prepare(self):
        super().prepare()
        self.sqs.set_queue_attributes(QueueUrl=self.queue, Attributes={"VisibilityTimeout": "3600"})

    def source_settings(self):
        return self.settings

    def send(self, *bodies, **attributes):
        typed = {name: {"DataType": "String", "StringValue": text} for name, text in attributes.items()}
        for body in bodies:
            self.sqs.send_message(
                QueueUrl=self.queue, MessageBody=body.decode(), MessageAttributes=typed,
                MessageGroupId="group", MessageDeduplicationId=str(uuid4()),
            )  # fmt: skip

    def is_empty(self):
        counts = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        found = self.sqs.get_queue_attributes(QueueUrl=self.queue, AttributeNames=counts)["Attributes"]
        return set(found.values()) == {"0"}


class Kafka(Sender, consumers.KafkaHarness):
    partitions = 1
    protocol = "consumer"  # the classic one takes seconds over each rebalance

    def source_settings(self):
        return {"group": self.name, "kafka_topics": [self.name], "client.group_protocol": self.protocol}

    def send(self, *bodies, **record):
        producer = need_module("confluent_kafka").Producer({"bootstrap.servers": self.server.address})
        for body in bodies:
            producer.produce(self.name, body, **record)
        assert producer.flush(30) == 0

    def is_empty(self):
        kafka = need_module("confluent_kafka")
        consumer = kafka.Consumer({"bootstrap.servers": self.server.address, "group.id": self.name})
        [committed] = consumer.committed([kafka.TopicPartition(self.name, 0)], 30)
        consumer.close()
        return committed.offset == len(self.records())


SENDERS = {"rabbitmq": RabbitMQ, "moto": Sqs, "kafka": Kafka}


@pytest.fixture(params=SENDERS)
def sender(request, monkeypatch):
    if request.param == "moto":
        monkeypatch.setattr("relay.sources.sqs.WAIT_SECONDS", 0)
    return SENDERS[request.param](request.getfixturevalue(request.param))


@pytest.fixture
def queue(rabbitmq):
    return RabbitMQ(rabbitmq)


def numbers(count):
    return [b"%d" % n for n in range(count)]


def take_in(db):
    """Returns all that intake has let through so far."""
    db.execute("SELECT relay.intake(10000, 86400)")
    return [payload for (payload,) in db.execute("SELECT payload FROM relay.message ORDER BY seq")]


def test_nothing_is_acknowledged_before_its_commit_and_a_repeat_is_dropped(sources, sender, db):
    def fail_to_acknowledge_once(source):
        async def fail(messages):
            del source.acknowledge
            raise ConnectionError("as if the host had crashed here")

        source.acknowledge = fail

    sender.send(*numbers(15))
    db.execute("ALTER FUNCTION relay.receive RENAME TO broken")
    sources.start(sender.source(), fail_to_acknowledge_once)
    sources.wait_until(lambda: "the database failed" in sources.caplog.text)
    db.execute("ALTER FUNCTION relay.broken RENAME TO receive")
    sources.wait_until(lambda: len(set(sources.stored())) == 15)
    sources.stored(16)
    if not isinstance(sender, RabbitMQ):
        sources.wait_until(sender.is_empty)
    sources.stop()
    assert len(set(sources.stored(columns="id"))) == 15
    assert take_in(db) == list(range(15))
    assert sender.is_empty()


def test_what_one_relay_publishes_another_takes_in_unchanged(project, sender):
    project.app("""
        @app.handler("back.*")
        def back(message):
            note(message, headers=message.headers)
    """)
    project.settings(sender.route(topics=[TOPIC]) + sender.source(topic="back.{topic}"))
    [(first,), _] = project.db.execute(
        "INSERT INTO relay.outbox (topic, key, headers, payload, payload_bytes)"
        " VALUES (%(t)s, 'é k', '{\"a b\": \"ü\"}', '[1e400]', NULL), (%(t)s, 'é k', NULL, NULL, '\\x00ff')"
        " RETURNING id::text",
        {"t": TOPIC},
    )
    host = project.start()
    one, two = project.wait_for_notes(2)
    assert host.stop() == 0
    assert (one["topic"], one["key"], two["payload"]) == (f"back.{TOPIC}", "é k", "00ff")
    assert {"a b": "ü", "source-id": first}.items() <= one["headers"].items()
    assert project.count("message WHERE payload::text = '[1e400]'") == 2
    assert "Traceback" not in host.log and sender.is_empty()


def test_a_different_message_that_reuses_a_senders_id_is_no_repeat(sources, sender, db):
    id = {
        RabbitMQ: {"message_id": "same"},
        Sqs: {"relay-id": "same"},
        Kafka: {"headers": {"id": "same", "relay-topic": "t"}},
    }
    sender.send(b"1", b"2", b"1", **id[type(sender)])
    sources.start(sender.source())
    assert len(set(sources.stored(3, "id"))) == 2
    assert take_in(db) == [1, 2]


def test_headers_are_content_unless_a_broker_or_a_tracer_wrote_them():
    maker = RowMaker("in", "in", "", dedupe=True)
    variants = [{"to": "a"}, {"x-delivery-count": 2, "traceparent": "1", "to": "a"}, {"to": "b"}]
    first, repeat, other = (maker.row(Incoming("t", b"1", None, h, "same"))["id"] for h in variants)
    assert first == repeat != other


def test_a_missing_queue_is_a_problem_until_it_exists(sources, sender, monkeypatch):
    monkeypatch.setattr(reports, "EVERY", 0.1)
    sender.name += "-later"
    sender.to = sender.to.replace(".fifo", "-later.fifo")
    if isinstance(sender, Kafka):
        sender.prepare()
        sender.server.control("topic-error", sender.name, 3)
    sources.migrate(sender.source())
    assert (sources.state()["state"], sources.state()["cause"]) == ("no_host", None)
    sources.start(sender.source())
    sources.wait_until(lambda: sender.name in (sources.state()["cause"] or ""))
    if isinstance(sender, Kafka):
        sender.server.control("topic-error", sender.name, 0)
    else:
        sender.prepare()
    monkeypatch.setattr(reports, "WELL_AFTER", 0)
    sources.wait_until(lambda: sources.state()["state"] == "ok")
    sources.stop()
    sources.db.execute("UPDATE relay.source SET seen_at = seen_at - interval '1 min'")
    assert sources.state()["cause"] == "No host reads source in."
    sources.migrate("")
    assert not sources.state()


def test_a_source_that_is_held_back_says_how_many_wait(sources, sender, monkeypatch):
    monkeypatch.setattr(reports, "EVERY", 0.1)
    monkeypatch.setattr(reader, "HAND_BACK_AFTER", 600)
    sender.send(*numbers(12), **({"timestamp": 1} if isinstance(sender, RabbitMQ) else {}))
    sources.start(sender.source(max_backlog=2, **({"prefetch": 1} if isinstance(sender, RabbitMQ) else {})))
    sources.wait_until(
        lambda: sources.state().get("state") == "held_back" and sources.state()["waiting"] in (9, 10)
    )
    assert sources.state()["lag_seconds"] >= 0 and sources.state()["cause"] is None


def test_nothing_is_fetched_while_the_database_is_read_only(sources, sender, db):
    opened = []
    db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_read_only = on")
    sources.start(sender.source(), lambda source: setattr(source, "open", opened.append))
    sources.wait_until(lambda: "read-only" in sources.caplog.text)
    assert not opened


def test_one_fetch_is_bounded_in_bytes(sources, sender, monkeypatch):
    def note_sizes(source):
        acknowledge = source.acknowledge
        source.acknowledge = lambda messages: fetched.append(len(messages)) or acknowledge(messages)

    for module in "kafka", "sqs", "rabbitmq_consumer":
        if module.startswith(type(sender).__name__.lower()):
            monkeypatch.setattr(f"relay.sources.{module}.BYTES_IN_HAND", 300_000)
    fetched = []
    sender.send(*(b"%d" % n + b" " * 60_000 for n in range(35)))
    settings = sender.source(**({"client.message_max_bytes": 100_000} if isinstance(sender, Kafka) else {}))
    sources.start(settings, note_sizes)
    assert sources.stored(35) == list(range(35))
    assert max(fetched) <= 10  # what one call to SQS gives


def test_a_rabbitmq_source_reads_only_so_far_ahead_while_it_cannot_store(sources, queue, db, monkeypatch):
    monkeypatch.setattr("relay.sources.rabbitmq_consumer.BYTES_IN_HAND", 300_000)
    queue.send(*(b"%d" % n + b" " * 100_000 for n in range(40)))
    queue.to, read = queue.server.tls_url, []
    db.execute("ALTER FUNCTION relay.receive RENAME TO broken")
    sources.start(queue.source(tls_verify=False), read.append)
    sources.wait_until(lambda: "the database failed" in sources.caplog.text)
    sources.wait_until(lambda: read[0]._consumer._gate._is_paused)
    assert len(read[0]._consumer._arrived) < 10
    db.execute("ALTER FUNCTION relay.broken RENAME TO receive")
    assert sources.stored(40) == list(range(40))


def test_sqs_messages_that_cannot_be_stored_stay_hidden_and_are_received_once(sources, moto, db, monkeypatch):
    def note_calls(source):
        def connect():
            client, url = original()
            client.meta.events.register("provide-client-params.sqs", lambda params, **_: calls.append(params))
            return client, url

        original, source._connect = source._connect, connect

    def extensions():
        return [call["Entries"] for call in calls if "Entries" in call]

    monkeypatch.setattr("relay.sources.sqs.LEAST_VISIBILITY", 1)
    sender, calls = Sqs(moto), []
    sender.sqs.set_queue_attributes(QueueUrl=sender.queue, Attributes={"VisibilityTimeout": "0"})
    sender.send(*numbers(5))
    db.execute("ALTER FUNCTION relay.receive RENAME TO broken")
    sources.start(sender.source(), note_calls)
    sources.wait_until(lambda: len(extensions()) >= 4)
    assert sum("MaxNumberOfMessages" in call for call in calls) == 1
    assert {entry["VisibilityTimeout"] for entries in extensions() for entry in entries} == {1}
    db.execute("ALTER FUNCTION relay.broken RENAME TO receive")
    assert sources.stored(5)[:5] == list(range(5))


def test_a_standard_queues_message_group_is_a_tenant_and_no_key(sources, moto, monkeypatch):
    class Standard(Sender, consumers.StandardSqsHarness):
        source_settings = Sqs.source_settings

    monkeypatch.setattr("relay.sources.sqs.WAIT_SECONDS", 0)
    sender = Standard(moto)
    sender.sqs.send_message(QueueUrl=sender.queue, MessageBody="1", MessageGroupId="acme")
    sources.start(sender.source())
    assert sources.stored(1, "key, headers ->> 'tenant'") == [(None, "acme")]


def problems(db):
    return " ".join(cause for (cause,) in db.execute("SELECT cause FROM relay.current_problem"))


def test_a_stream_is_read_on_from_where_it_was_left_and_says_what_retention_took(sources, queue, db):
    def oldest():
        with queue.channel() as channel:
            channel.basic_qos(prefetch_count=1)
            start = {"x-stream-offset": "first"}
            return int(next(channel.consume(queue.name, arguments=start, inactivity_timeout=30))[2])

    queue.name += "-stream"
    with queue.channel() as channel:
        small = {"x-max-length-bytes": 50_000, "x-stream-max-segment-size-bytes": 10_000}
        channel.queue_declare(queue.name, durable=True, arguments={"x-queue-type": "stream", **small})
    for n in (0, 2):
        queue.send(b"%d" % n, b"%d" % (n + 1), message_id=None)
        sources.start(queue.source())
        assert sources.stored(n + 2) == list(range(n + 2))
        sources.stop()
    assert not problems(db)
    queue.send(*(b"%d" % n + b" " * 10_000 for n in range(4, 30)))
    sources.wait_until(lambda: oldest() > 4)
    sources.start(queue.source())
    sources.wait_until(lambda: f"of the stream {queue.name} unread" in problems(db))
    sources.wait_until(lambda: 29 in sources.stored())


@pytest.mark.parametrize("running", [True, False])
def test_a_stream_that_is_made_anew_is_read_from_its_start(sources, queue, running):
    def make():
        with queue.channel() as channel:
            channel.queue_delete(queue.name)
            channel.queue_declare(queue.name, durable=True, arguments={"x-queue-type": "stream"})

    queue.name += "-stream"
    make()
    sources.start(queue.source())
    queue.send(b"0", b"1", b"2", message_id=None)
    saved = "SELECT FROM relay.source WHERE stream_offset >= 2"
    sources.wait_until(lambda: sources.db.execute(saved).fetchall())
    if not running:
        sources.stop()
    make()
    queue.send(b"3", b"4", message_id=None)
    if not running:
        sources.start(queue.source())
    assert sources.stored(5) == [0, 1, 2, 3, 4]


def test_a_kafka_source_says_when_retention_has_overtaken_it(sources, kafka, db):
    topic = Kafka(kafka)
    topic.send(b"0")
    sources.start(topic.source())
    sources.wait_until(topic.is_empty)
    sources.stop()
    assert not problems(db)
    topic.send(*(b"%d" % n + b" " * 900_000 for n in range(1, 10)))  # the mock keeps 5 MB
    sources.start(topic.source())
    sources.wait_until(lambda: f"no longer has offset 1 of {topic.name}" in problems(db))
    sources.wait_until(lambda: 9 in sources.stored())


def test_a_sources_address_is_read_again_when_its_file_changes(sources, queue, tmp_path):
    (secret := tmp_path / "address").write_text(queue.to.replace(URL_PASSWORD, "expired"))
    sources.start(f'[sources.in]\nfrom_file = "{secret}"\nqueue = "{queue.name}"')
    sources.wait_until(lambda: "ACCESS_REFUSED" in (sources.state().get("cause") or ""))
    secret.write_text(queue.to)
    queue.send(b"1")
    assert sources.stored(1) == [1]


def test_a_missing_queue_is_waited_for_and_no_secret_is_logged(sources, queue):
    queue.name += "-later"
    sources.start(queue.source())
    sources.wait_until(lambda: "NOT_FOUND" in sources.caplog.text)
    for expected in (1, 2):
        queue.prepare()
        queue.send(b"1")
        sources.stored(expected)
        with queue.channel() as channel:
            channel.queue_delete(queue.name)
    sources.wait_until(lambda: "is gone" in sources.caplog.text)
    assert PASSWORD not in sources.caplog.text and URL_PASSWORD not in sources.caplog.text


@pytest.mark.parametrize("sender", ["moto", "kafka"], indirect=True)
def test_a_source_carries_on_after_its_broker_was_down(sources, sender):
    sender.stop()
    try:
        sources.start(sender.source())
        sources.wait_for_event("source.lost")
    finally:
        sender.start()
    sender.send(b"1", b"plain text")
    assert sources.stored(2, "topic, payload, payload_bytes") == [
        ("in", 1, None),
        ("in", None, b"plain text"),
    ]


def test_a_standby_takes_over_in_order(sources, queue):
    [first] = sources.built(queue.source(prefetch=3)).brokers
    with sources.reading(first):
        queue.send(b"-1")
        sources.stored(1)
        sources.start(queue.source(prefetch=3))
        queue.send(*numbers(200))
        with queue.channel() as channel:
            assert channel.queue_declare(queue.name, passive=True).method.consumer_count == 1
    queue.send(b"200")
    assert sources.stored(202) == list(range(-1, 201))


def test_a_standby_does_not_overtake_what_a_frozen_reader_holds(sources, queue, db):
    queue.send(*numbers(5))
    db.execute("INSERT INTO relay.source_lease VALUES ('in', gen_random_uuid(), now())")
    with queue.channel() as frozen:
        frozen.basic_qos(prefetch_count=2)
        frozen.basic_consume(queue.name, lambda *_: None)
        fetches = []

        def count_fetches(source):
            fetch = source.fetch
            source.fetch = lambda most: fetches.append(most) or fetch(most)

        sources.start(queue.source(), count_fetches)
        sources.wait_until(lambda: len(fetches) > 1)
    assert sources.stored(5) == list(range(5))


def test_fetching_stops_at_max_backlog_and_only_its_own_routes_count(sources, queue, db, monkeypatch):
    monkeypatch.setattr(reader, "HAND_BACK_AFTER", 0)
    routes = [{"name": n, "topics": [n], "ordered": True, "dead_holds_key": True} for n in ("in", "other")]
    db.execute("SELECT relay.register(%s::jsonb)", [json.dumps(routes)])
    db.execute("INSERT INTO relay.outbox (topic, payload) SELECT 'other', '-1' FROM generate_series(1, 50)")
    while len(take_in(db)) < 50:
        pass
    queue.send(*numbers(15))
    sources.start(queue.source(max_backlog=10, prefetch=2))
    sources.wait_for_event("source.held_back")
    with queue.channel() as channel:  # it stores what it had prefetched, and leaves the rest to others
        sources.wait_until(lambda: not channel.queue_declare(queue.name, passive=True).method.consumer_count)
        taken = 15 - channel.queue_declare(queue.name, passive=True).method.message_count
    assert 10 <= taken <= 12 and sources.stored(taken) == take_in(db)[50:] == list(range(taken))
    assert db.execute("SELECT relay.backlog('{in}', 100)").fetchone() == (taken,)
    db.execute("DELETE FROM relay.run")
    assert sources.stored(15 - taken) == list(range(taken, 15))


@pytest.fixture
def quorum(queue):
    """A queue that drops a message the first time that it is handed back."""
    queue.name += "-quorum"
    with queue.channel() as channel:
        limited = {"x-queue-type": "quorum", "x-delivery-limit": 0}
        channel.queue_declare(queue.name, durable=True, arguments=limited)
    return queue


def test_a_database_that_refuses_to_store_uses_up_no_delivery_limit(sources, quorum, db):
    quorum.send(*numbers(5))
    db.execute("ALTER FUNCTION relay.receive RENAME TO broken")
    sources.start(quorum.source())
    sources.wait_until(lambda: "the database failed" in sources.caplog.text)
    db.execute("ALTER FUNCTION relay.broken RENAME TO receive")
    assert sources.stored(5) == list(range(5))


def test_resting_at_max_backlog_uses_up_no_delivery_limit(sources, quorum, monkeypatch):
    monkeypatch.setattr(reader, "HAND_BACK_AFTER", 0)
    quorum.send(*numbers(5))
    sources.start(quorum.source(max_backlog=1))
    assert sources.stored(5) == list(range(5))


def test_amqp_headers_that_are_nested_too_deeply_to_read_lose_no_body(sources, queue, monkeypatch):
    def nested(depth):
        return {"a": nested(depth - 1)} if depth else {}

    with monkeypatch.context() as patch:  # a sender with another client
        patch.setattr("pika.data._MAX_FIELD_NESTING_DEPTH", 100)
        queue.send(b"33", headers=nested(33))
    queue.send(b"32", headers=nested(32))
    sources.start(queue.source())
    assert sources.stored(1) == [32]
    [(reason, body)] = sources.refused("reason, body")
    assert "more than 32 deep" in reason and body == b"33"


def test_the_same_id_is_a_duplicate_only_within_one_source(sources, rabbitmq, db):
    for name, options in {"a": {}, "b": {}, "c": {"dedupe": False}}.items():
        queue = RabbitMQ(rabbitmq)
        queue.send(*[json.dumps(name).encode()] * 2, message_id="same")
        queue.send(b'"no id"', b'"no id"', message_id=None)
        sources.start(queue.source(name, **options))
    assert len(set(sources.stored(12, "id"))) == 10
    assert sorted(take_in(db)) == ["a", "b", "c", "c", *["no id"] * 6]


def test_odd_amqp_messages_are_mended_or_kept_aside(sources, queue):
    kind, long = {"kind": "x"}, "k" * 2000
    odd = {"nul\0": b"\xff", "n": 5, "t": True, "none": None, "deep": {"a": [b"b"]}, "relay-reply-via": "x"}
    queue.send(b"\xff\0", headers=kind | odd, message_id=b"\xfe")
    queue.send(b"", headers=kind | {"k": long}, message_id=None)
    queue.send(b"3", headers=kind | {"big": "x" * 20_000})
    queue.send(b"4")
    queue.send(b"[" * 5000 + b"]" * 5000, b'"\\u0000"', headers=kind)
    sources.start(queue.source(topic="in.{headers.kind}", key="{headers.k}"))
    rows = sources.stored(4, "key, headers, payload_bytes, payload::text")
    mended = {"nul%00": "%FF", "n": "5", "t": "true", "none": "", "deep": '{"a":["b"]}', "source-id": "%FE"}
    assert rows[0] == (None, kind | mended, b"\xff\0", None)
    assert rows[1] == (sha256(long.encode()).hexdigest(), kind | {"k": long, "source-key": long}, b"", None)
    assert (len(rows[2][2]), rows[3][3]) == (10_000, '"\\u0000"')
    [(large, first), (no_topic, second)] = sources.refused("reason, body")
    assert (first, second) == (b"3", b"4") and "16_kb" in large and "{headers.kind}" in no_topic
    sources.stop()
    assert queue.is_empty()
    assert "refused again" in sources.command("refused", "retry", "--all", "--yes", code=1)
    sources.command("refused", "retry", "--all", "--yes", "--topic", "mended", "--drop-headers")
    assert sources.stored(6, "topic, payload::text")[4:] == [("mended", "3"), ("mended", "4")]


def test_an_amqp_header_that_python_cannot_hold_does_not_block_the_queue(sources, queue, monkeypatch):
    with monkeypatch.context() as patch:  # a sender that writes milliseconds where AMQP has seconds
        patch.setattr("calendar.timegm", lambda _: 1_800_000_000_000)
        queue.send(b"1", headers={"at": datetime.now(UTC)})
    queue.send(b"2")
    sources.start(queue.source())
    assert sources.stored(2) == [1, 2]


def test_odd_kafka_records_are_mended_and_a_foreign_id_header_drops_nothing(sources, kafka, db):
    topic = Kafka(kafka)
    topic.protocol = "classic"
    topic.send(b"1", None, key=b"\0\1", headers=[("id", b"entity-7"), ("empty", None)])
    sources.start(topic.source())
    assert sources.stored(2, "key, headers ->> 'id', headers ->> 'empty'") == [("%00%01", "entity-7", "")] * 2
    assert take_in(db) == [1, None]


def test_a_body_over_the_clients_own_limit_is_still_read(sources, queue, monkeypatch):
    monkeypatch.setattr("pika.connection.Parameters.DEFAULT_MAX_INBOUND_MESSAGE_BODY_SIZE", 1000)
    queue.send(b"x" * 2000)
    sources.start(queue.source())
    assert sources.stored(1, "length(payload_bytes)") == [2000]


@pytest.mark.parametrize("sender", ["moto"], indirect=True)
def test_an_sqs_message_that_only_looks_like_a_relays_is_kept_aside(sources, sender):
    sender.send(b"1", **{"relay-id": "a", "relay-headers": "5"})
    sender.send(b"2", colour="red")
    sources.start(sender.source())
    assert sources.stored(1, "payload, key, headers ->> 'colour'") == [(2, "group", "red")]
    assert sources.refused("body") == [(b"1",)]
