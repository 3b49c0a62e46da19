"""Addresses as other tools write them."""

import pytest

from relay.destinations import find
from relay.destinations.addresses import split_cluster_url
from relay.options import RouteOptions
from relay.testing.conformance import message, round_trip
from tests.support.brokers import need_module
from tests.support.consumers import KinesisHarness, RabbitMQHarness, RedisHarness


def test_celerys_and_rabbitmqs_own_addresses_deliver(rabbitmq):
    harness = RabbitMQHarness(rabbitmq)
    harness.to = rabbitmq.url.replace("amqp:", "pyamqp:") + "/"
    round_trip(harness, message())
    harness = RabbitMQHarness(rabbitmq)
    harness.to = f"{rabbitmq.tls_url}%2F?cacertfile={rabbitmq.certificates.ca}&connection_timeout=10000"
    round_trip(harness, message())


def test_celerys_way_to_accept_any_certificate_delivers_to_valkeys_scheme(redis_server):
    harness = RedisHarness(redis_server)
    harness.to = redis_server.tls_url.replace("rediss:", "valkeys:") + "/0?ssl_cert_reqs=CERT_NONE"
    round_trip(harness, message())


@pytest.mark.parametrize(
    ("to", "kind"),
    [
        ("https://sqs.eu-west-1.amazonaws.com/123456789012/orders", "Sqs"),
        ("arn:aws:sqs:eu-west-1:123456789012:orders", "Sqs"),
        ("arn:aws:sns:eu-west-1:123456789012:orders", "Sns"),
        ("arn:aws:kinesis:eu-west-1:123456789012:stream/orders", "Kinesis"),
        ("arn:aws:events:eu-west-1:123456789012:event-bus/orders", "EventBridge"),
    ],
)
def test_what_awss_console_shows_is_an_address(to, kind):
    need_module("boto3")
    destination = find(to)("route", RouteOptions(to=to), find(to).Options())
    assert (type(destination).__name__, *destination.target[:3]) == (
        kind,
        "orders",
        "123456789012",
        "eu-west-1",
    )


def test_a_stream_is_reached_by_its_arn(moto):
    harness = KinesisHarness(moto)
    harness.to = f"arn:aws:kinesis:eu-west-1:123456789012:stream/{harness.name}"
    round_trip(harness, message(key="é" * 300))
    assert len(harness.records()[0]["PartitionKey"]) == 64


@pytest.mark.parametrize(
    ("address", "scheme", "password"),
    [
        ("kafka+ssl://a:1,kafka+ssl://b:2", "kafkas", None),
        ("SASL_SSL://u:p,q@a:1, b:2", "kafkas", "p,q"),
        ("tls://u:p@a:1, tls://u:p@b:2", "natss", "p"),
    ],
)
def test_a_list_of_servers_may_repeat_its_scheme_and_login(address, scheme, password):
    parts, servers = split_cluster_url(address, "")
    assert (parts.scheme, parts.password, servers) == (scheme, password, ["a:1", "b:2"])


@pytest.mark.parametrize(
    ("address", "complaint"),
    [
        ("nats://u:hush@a,nats://u:other@b", "same user and password"),
        ("nats://u:hush@a,tls://b", "same scheme"),
        ("kafka://u:hush@a?security_protocol=SSL", "the parameter 'security_protocol'"),
    ],
)
def test_the_part_that_is_in_the_way_is_named(address, complaint):
    with pytest.raises(ValueError, match=complaint) as refusal:
        split_cluster_url(address, "")
    assert "hush" not in str(refusal.value)
