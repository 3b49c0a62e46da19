"""What is particular to each broker."""

import asyncio
import socket
import ssl
from contextlib import ExitStack, closing, suppress
from uuid import uuid4

import pytest

from relay.destinations.link import BrokerError
from relay.errors import Reject, Unreachable
from relay.testing.conformance import arrived, attempt, message, round_trip, until_acknowledged, using
from tests.support.brokers import (
    HOST,
    PASSWORD,
    URL_PASSWORD,
    Certificates,
    KafkaMock,
    Mosquitto,
    NatsServer,
    free_port,
    need_module,
)
from tests.support.consumers import (
    KafkaHarness,
    MqttHarness,
    NatsHarness,
    RabbitMQHarness,
    RedisHarness,
    SqsHarness,
)
from tests.support.waiting import wait_until

WITH_PASSWORDS = [
    (RabbitMQHarness, "rabbitmq"),
    (RedisHarness, "redis_server"),
    (NatsHarness, "nats_server"),
    (MqttHarness, "mosquitto"),
]


def send(harness, *messages):
    return using(harness.destination(), lambda destination: attempt(destination, messages))


def kinds(results):
    return [result and type(result) for result in results]


@pytest.fixture(scope="module")
def nats_tls(tmp_path_factory):
    with NatsServer(tmp_path_factory.mktemp("nats-tls"), tls=True) as server:
        server.tls_url = server.url
        yield server


@pytest.mark.parametrize(
    ("kind", "server"), [*WITH_PASSWORDS[:2], (NatsHarness, "nats_tls"), (MqttHarness, "mosquitto")]
)
def test_a_private_certificate_needs_its_authority_or_an_opt_out(request, kind, server):
    server = request.getfixturevalue(server)
    harness = kind(server, ca_file=server.certificates.ca)
    harness.to = server.tls_url
    assert send(harness, message()) == [None]
    harness.settings["ca_file"] = None
    [refusal] = send(harness, message())
    assert isinstance(refusal, Unreachable) and "Set ca_file" in str(refusal)
    harness.settings["tls_verify"] = False
    assert send(harness, message()) == [None]


def test_nats_never_goes_without_the_tls_that_its_address_asks_for(nats_server):
    harness = NatsHarness(nats_server)
    harness.to = harness.to.replace("nats://", "natss://")
    assert kinds(send(harness, message())) == [Unreachable]


@pytest.mark.parametrize(("kind", "server"), WITH_PASSWORDS)
def test_a_wrong_password_is_named_and_uses_no_attempt(request, kind, server):
    harness = kind(request.getfixturevalue(server))
    harness.to = harness.to.replace(URL_PASSWORD, "hush")
    [refusal] = send(harness, message())
    assert isinstance(refusal, Unreachable) and "hush" not in str(refusal)
    assert any(
        word in str(refusal)
        for word in ("ACCESS_REFUSED", "invalid username-password", "Authorization", "Not authorized")
    )


@pytest.mark.parametrize(("kind", "server"), [(NatsHarness, "nats_server"), (SqsHarness, "moto")])
def test_a_repeat_is_deduplicated_but_not_a_replay_another_outbox_or_another_route(request, kind, server):
    harness = kind(request.getfixturevalue(server))
    first = message(b"1", "k", seq=1)
    repeat = message(b"2", "k", seq=1, id_text=first.id_text, attempt=2)
    replay = message(b"3", "k", seq=2, id_text=first.id_text)
    for sent in first, repeat, replay, message(b"4", "k", seq=1):
        assert send(harness, sent) == [None]
    ours = harness.destination()
    assert using(type(ours)("other", ours.route, ours.options), lambda other: attempt(other, [first])) == [
        None
    ]
    assert [arrival.body for arrival in harness.arrivals()] == [b"1", b"3", b"4", b"1"]


class TestRabbitMQ:
    def test_an_unroutable_message_fails_alone_until_it_has_a_binding(self, rabbitmq):
        harness = RabbitMQHarness(rabbitmq)
        stray = message(topic="unbound")
        results = send(harness, message(), stray, message(id_text=stray.id_text))
        assert kinds(results) == [None, BrokerError, None] and "NO_ROUTE" in str(results[1])
        with harness.channel() as channel:
            channel.queue_bind(harness.name, harness.name, "unbound")
        assert send(harness, stray) == [None]
        assert harness.arrivals()[-1].topic == "unbound"

    def test_messages_are_persistent_and_carry_their_properties(self, rabbitmq):
        harness = RabbitMQHarness(rabbitmq)
        round_trip(harness, message(headers={"correlation_id": "7", "CC": "elsewhere"}))
        [(properties, _)] = harness.records()
        assert (properties.delivery_mode, properties.content_type) == (2, "application/json")
        assert (properties.correlation_id, properties.headers["relay-header-CC"]) == ("7", "elsewhere")

    def test_a_full_queue_acknowledges_nothing(self, rabbitmq):
        harness = RabbitMQHarness(rabbitmq, exchange="", routing_key="full")
        with harness.channel() as channel:
            limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
            channel.queue_declare("full", durable=True, arguments=limit)
        assert kinds(send(harness, message()) + send(harness, message())) == [None, Unreachable]

    def test_a_missing_exchange_is_named_and_uses_no_attempt(self, rabbitmq):
        [refusal] = send(RabbitMQHarness(rabbitmq, exchange="absent"), message())
        assert isinstance(refusal, Unreachable) and "no exchange 'absent'" in str(refusal)

    def test_what_amqp_cannot_encode_is_rejected_alone(self, rabbitmq):
        harness = RabbitMQHarness(rabbitmq, routing_key="{topic}.{key}")
        sent = message(key="k" * 300), message(key="k", headers={"n" * 300: ""}), message(), message(key="k")
        assert kinds(send(harness, *sent)) == [Reject, Reject, Reject, None]

    def test_a_message_that_closes_the_channel_fails_alone_and_its_retry_repeats_no_other(self, rabbitmq):
        harness = RabbitMQHarness(rabbitmq)
        fields = {"headers": {"reply_to": "amq.rabbitmq.reply-to"}, "id_text": "poison"}
        later = [message() for _ in range(20)]

        async def work(destination):
            first = await attempt(destination, [message(), message(**fields), message()])
            return first + await attempt(destination, [*later, message(**fields, attempt=2)])

        assert kinds(using(harness.destination(), work)) == [None, BrokerError, *[None] * 21, BrokerError]
        ids = [arrival.id for arrival in harness.arrivals()]
        assert [ids.count(sent.id_text) for sent in later] == [1] * 20

    def test_an_alarm_is_named_uses_no_attempt_and_piles_up_no_copies(self, rabbitmq):
        harness, sent = RabbitMQHarness(rabbitmq), message()

        async def work(destination):
            await asyncio.to_thread(rabbitmq.control, "set_vm_memory_high_watermark", "0")
            try:
                results = [(await attempt(destination, [sent]))[0] for _ in range(5)]
            finally:
                await asyncio.to_thread(rabbitmq.control, "set_vm_memory_high_watermark", "0.4")
            assert all(isinstance(r, Unreachable) and "low on memory" in str(r) for r in results)
            await until_acknowledged(destination, [sent])

        using(harness.destination(timeout=12), work)
        assert len(harness.arrivals()) <= 2

    def test_idling_for_three_heartbeats_costs_no_attempt(self, rabbitmq):
        harness = RabbitMQHarness(rabbitmq)
        harness.to += "?heartbeat=1"

        async def work(destination):
            first = await attempt(destination, [message()])
            await asyncio.sleep(3.2)
            return first + await attempt(destination, [message()])

        assert using(harness.destination(), work) == [None, None]
        assert len(harness.arrivals()) == 2


class TestRedis:
    def test_a_refused_entry_fails_alone(self, redis_server):
        harness = RedisHarness(redis_server, stream="{key}")
        with harness.client() as client:
            client.set("not-a-stream", 1)
        results = send(harness, *(message(key=key) for key in (harness.name, "not-a-stream", harness.name)))
        assert kinds(results) == [None, BrokerError, None] and "WRONGTYPE" in str(results[1])

    def test_a_user_who_may_only_add_entries_is_enough(self, redis_server):
        harness = RedisHarness(redis_server)
        with harness.client() as client:
            client.execute_command("ACL", "SETUSER", "adder", "on", f">{PASSWORD}", "~*", "+xadd")
        harness.to = harness.to.replace("//:", "//adder:")
        assert send(harness, message()) == [None]

    def test_a_primary_that_has_become_a_replica_uses_no_attempt(self, redis_server):
        harness = RedisHarness(redis_server)
        with harness.client() as client, socket.create_server((HOST, 0)) as silent_primary:
            client.replicaof(*silent_primary.getsockname())
            try:
                assert kinds(send(harness, message(), message())) == [Unreachable] * 2
            finally:
                client.replicaof("NO", "ONE")

    def test_max_length_trims_the_stream(self, redis_server):
        harness = RedisHarness(redis_server, max_length=100)
        assert not any(send(harness, *(message() for _ in range(1000))))
        assert 100 <= len(harness.arrivals()) <= 200

    def test_a_connection_that_the_server_closed_costs_no_attempt(self, redis_server):
        harness = RedisHarness(redis_server)

        async def work(destination):
            first = await attempt(destination, [message()])
            with harness.client() as client:  # blocks the loop, so the destination cannot notice in time
                assert client.client_kill_filter(_type="normal", skipme=True)
            return first + await attempt(destination, [message()])

        assert using(harness.destination(), work) == [None, None]

    def test_a_slow_server_is_waited_for_and_gets_no_repeat(self, redis_server):
        harness = RedisHarness(redis_server)
        with harness.client() as client:
            client.client_pause(3000, all=False)
        assert using(harness.destination(timeout=10), lambda slow: attempt(slow, [message()])) == [None]
        assert len(harness.arrivals()) == 1


class TestJetStream:
    def test_a_subject_that_is_unbound_forbidden_or_malformed_fails_alone(self, nats_server):
        harness = NatsHarness(nats_server, subject="{topic}")
        topics = ["unbound", "forbidden.X", "a b", "a..b", "a.*", f"$JS.API.STREAM.DELETE.{harness.name}"]
        results = send(harness, *(message(topic=t) for t in [*topics, f"{harness.name}.conformance.ok"]))
        assert kinds(results) == [BrokerError, BrokerError, *[Reject] * 4, None]
        assert "no JetStream stream" in str(results[0]) and "may not publish" in str(results[1])

    def test_a_plain_subscribers_reply_is_no_acknowledgement(self, nats_server):
        async def work(destination):
            async def respond(request):
                await request.respond(b"{}")

            async with await need_module("nats").connect(
                **client_settings(harness.to, harness.options)
            ) as client:
                await client.subscribe("overheard", cb=respond)
                await client.flush()
                return await attempt(destination, [message(topic="overheard")])

        from relay.destinations.nats import client_settings

        harness = NatsHarness(nats_server, subject="{topic}")
        assert "no JetStream stream" in str(using(harness.destination(), work)[0])

    def test_a_message_cannot_set_the_servers_own_headers(self, nats_server):
        headers = {"Nats-Msg-Id": "same", "Nats-Rollup": "all"}
        arrivals = round_trip(NatsHarness(nats_server), message(headers=headers), message(headers=headers))
        assert [arrival.headers["relay-header-Nats-Rollup"] for arrival in arrivals] == ["all", "all"]

    def test_size_limits_count_the_headers_and_include_the_streams_own(self, nats_server):
        harness = NatsHarness(nats_server)
        assert kinds(send(harness, message(b"1" * (harness.too_large - 10)), message())) == [Reject, None]

        harness.limit(max_msg_size=1000)
        assert kinds(send(harness, message(b"1" * 2000), message())) == [Reject, None]

    def test_an_answer_with_no_sequence_is_no_acknowledgement(self, nats_server, monkeypatch):
        """A replicated stream of NATS 2.10 gives it for an id that it once refused."""
        from relay.destinations.nats import client_settings

        async def work(destination):
            async def respond(request):
                ids.append(request.headers["Nats-Msg-Id"])
                await request.respond(b'{"stream": "s", "seq": %d, "duplicate": true}' % (len(ids) == 4))

            settings = client_settings(harness.to, harness.options)
            async with await need_module("nats").connect(**settings, connect_timeout=30) as client:
                await client.subscribe("posing", cb=respond)
                await client.flush(30)
                return await attempt(destination, [sent]) + await attempt(destination, [sent])

        monkeypatch.setattr("relay.destinations.nats.SILENCE_SECONDS", 60)
        harness, sent, ids = NatsHarness(nats_server, subject="{topic}"), message(topic="posing"), []
        assert kinds(using(harness.destination(), work)) == [BrokerError, None]
        assert ids[0] == ids[2] and len(set(ids)) == 3

    def test_a_replicated_stream_that_was_full_gets_every_message_that_counts_as_delivered(self, tmp_path):
        class Replicated(NatsHarness):
            def prepare(self):
                self.settings["subject"] = self.name
                self.call("add_stream", max_msgs=5)

            def call(self, method, **limits):
                async def ask(js):
                    with suppress(need_module("nats.errors").Error, TimeoutError):  # while it has no leader
                        stream = {"name": self.name, "subjects": [self.name], "num_replicas": 3}
                        return await asyncio.wait_for(
                            getattr(js, method)(**stream, discard="new", **limits), 2
                        )

                wait_until(lambda: self.jetstream(ask), 60)

        async def work(destination):
            delivered = set()
            for _ in range(2):
                results = zip(sent, await attempt(destination, sent), strict=True)
                delivered |= {m for m, result in results if result is None}
            assert len(delivered) <= 5
            await asyncio.to_thread(harness.call, "update_stream", max_msgs=-1)
            await until_acknowledged(destination, [m for m in sent if m not in delivered])

        ports, sent = [free_port() for _ in range(3)], [message() for _ in range(20)]
        routes = ", ".join(f'"nats://{HOST}:{port}"' for port in ports)
        with ExitStack() as servers:
            for port in ports:
                (folder := tmp_path / str(port)).mkdir()
                cluster = f'cluster {{name: c, listen: "{HOST}:{port}", routes: [{routes}]}}'
                server = servers.enter_context(NatsServer(folder, more=f"server_name: n{port}\n{cluster}"))
            wait_until(lambda: "metadata leader" in server.log.read_text(), 60)
            harness = Replicated(server)
            using(harness.destination(), work)
            arrived(harness, sent)

    def test_an_inbox_that_is_denied_is_named_and_another_prefix_will_do(self, nats_server):
        [refusal] = send(NatsHarness(nats_server, inbox_prefix="denied"), message())
        assert isinstance(refusal, Unreachable) and "may not subscribe to denied.>" in str(refusal)
        assert send(NatsHarness(nats_server, inbox_prefix="allowed"), message()) == [None]

    def test_any_server_of_a_list_will_do(self, nats_server):
        harness = NatsHarness(nats_server)
        harness.to += f",nats://127.0.0.1:{free_port()}"
        assert [send(harness, message()) for _ in range(6)] == [[None]] * 6


class TestMqtt:
    def test_a_topic_that_is_unheard_forbidden_or_malformed_fails_alone(self, mosquitto):
        harness = MqttHarness(mosquitto, mqtt_topic="{topic}")
        topics = ["unheard", "forbidden/x", "a/+", "a\n", "$CONTROL/x", f"{harness.name}/ok"]
        results = send(harness, *(message(topic=topic) for topic in topics))
        assert kinds(results) == [BrokerError, BrokerError, *[Reject] * 3, None]
        assert "nobody subscribes" in str(results[0]) and "Not authorized" in str(results[1])
        harness.settings["require_subscriber"] = False
        assert send(harness, message(topic="unheard")) == [None]

    def test_a_limit_that_the_broker_does_not_announce_fails_only_what_is_over_it(self, tmp_path):
        with Mosquitto(tmp_path, "message_size_limit 1000") as server:
            results = send(MqttHarness(server), message(), message(b"1" * 2000), message())
        assert [bool(result) for result in results] == [False, True, False]

    def test_a_retained_message_needs_no_subscriber(self, mosquitto):
        name, sent = f"retained-{uuid4().hex}", message()
        harness = MqttHarness(mosquitto, mqtt_topic=f"{name}/state", retain=True)
        assert send(harness, sent) == [None]
        harness.name = name
        assert [arrival.id for arrival in harness.arrivals()] == [sent.id_text]

    def test_more_messages_than_the_broker_takes_at_once_all_arrive(self, mosquitto):
        round_trip(MqttHarness(mosquitto), *(message() for _ in range(500)))


class TestKafka:
    def test_a_header_can_give_the_records_timestamp(self, kafka):
        harness = KafkaHarness(kafka, timestamp_header="at")
        times = ["2027-01-01 09:00:00.25+09", "2027-01-01 00:00:00.25", "1798761600250", "soon"]
        assert kinds(send(harness, *(message(headers={"at": at}) for at in times))) == [*[None] * 3, Reject]
        assert [record.timestamp()[1] for record in harness.records()] == [1798761600250] * 3

    def test_keys_get_the_partitions_that_javas_client_gives_them(self, kafka):
        harness = KafkaHarness(kafka)
        # From the test vectors of murmur2 in Apache Kafka's UtilsTest.
        hashes = {
            "21": -973932308,
            "foobar": -790332482,
            "abc": 479470107,
            "a-little-bit-long-string": -985981536,
        }
        round_trip(harness, *(message(key=key) for key in hashes))
        partitions = {record.key().decode(): record.partition() for record in harness.records()}
        assert partitions == {key: (value & 0x7FFFFFFF) % harness.partitions for key, value in hashes.items()}

    def test_null_becomes_a_tombstone_when_asked(self, kafka):
        sent = message(b"null", "a"), message(b"", "b", binary=True), message(b"null", "c", binary=True)
        arrivals = round_trip(KafkaHarness(kafka, tombstones=True), *sent)
        assert {arrival.key: arrival.body for arrival in arrivals} == {"a": None, "b": None, "c": b"null"}

    def test_a_missing_topic_fails_alone_until_it_exists(self, kafka):
        harness = KafkaHarness(
            kafka, kafka_topic="{topic}", client={"topic.metadata.refresh.interval.ms": 200}
        )
        early = message(topic="missing")
        kafka.control("topic-error", "missing", 3)

        async def work(destination):
            results = await attempt(destination, [early, message(topic=harness.name), message(topic="a b")])
            assert kinds(results) == [BrokerError, None, Reject] and "Unknown topic" in str(results[0])
            kafka.control("topic-error", "missing", 0)
            await until_acknowledged(destination, [early])

        using(harness.destination(), work)
        harness.name = "missing"
        arrived(harness, [early])

    def test_a_record_batch_that_the_broker_finds_too_large_rejects_only_a_message_refused_alone(self, kafka):
        harness = KafkaHarness(kafka, client={"linger.ms": 500})
        too_large = need_module("confluent_kafka").KafkaError.MSG_SIZE_TOO_LARGE
        kafka.control("produce-errors", too_large, 0, too_large, 0)
        assert kinds(send(harness, *(message(b"%d" % n, "k") for n in range(3)))) == [None, Reject, None]
        assert [arrival.body for arrival in harness.arrivals()] == [b"0", b"2"]

    def test_tls_is_verified(self, tmp_path):
        certificates = Certificates(tmp_path)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificates.cert, certificates.key)

        async def copy(reader, writer):
            with suppress(OSError), closing(writer):
                while data := await reader.read(65536):
                    writer.write(data)

        async def decrypt(reader, writer):
            replies, requests = await asyncio.open_connection(HOST, mock.port)
            await asyncio.gather(copy(reader, requests), copy(replies, writer))

        async def through_tls(**settings):
            """The mock has no TLS of its own."""
            with closing(await asyncio.start_server(decrypt, HOST, 0, ssl=context)) as front:
                port = front.sockets[0].getsockname()[1]
                mock.control("advertise", HOST, port)
                harness = KafkaHarness(mock, **settings)
                harness.to = f"kafkas://{HOST}:{port}"
                return (await asyncio.to_thread(send, harness, message()))[0]

        with KafkaMock(tmp_path) as mock:
            refusal = asyncio.run(through_tls())
            assert isinstance(refusal, Unreachable) and "Set ca_file" in str(refusal)
            assert asyncio.run(through_tls(ca_file=certificates.ca)) is None
            assert asyncio.run(through_tls(tls_verify=False)) is None

    def test_the_address_gives_servers_tls_and_sasl(self, kafka):
        from relay.destinations.kafka import KafkaOptions
        from relay.destinations.kafka_client import client_settings

        options = KafkaOptions(sasl_mechanism="SCRAM-SHA-512", client={"compression_type": "zstd"})
        settings = client_settings("kafkas://me:p%40ss@a.test:1,b.test:2", options)
        assert settings.items() >= {
            ("bootstrap.servers", "a.test:1,b.test:2"),
            ("security.protocol", "sasl_ssl"),
            ("sasl.mechanism", "SCRAM-SHA-512"),
            ("sasl.password", "p@ss"),
            ("compression.type", "zstd"),
        }
