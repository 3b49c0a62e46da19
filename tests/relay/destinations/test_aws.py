import json
import re
from collections import Counter

import pytest

from relay.destinations import find
from relay.destinations.link import BrokerError, Postponed
from relay.errors import Reject, Unreachable
from relay.testing.conformance import EXACT_JSON, Harness, attempt, message, round_trip, using
from tests.support.brokers import AWS_SETTINGS, need_module
from tests.support.consumers import (
    EventBridgeHarness,
    KinesisHarness,
    SnsHarness,
    SqsHarness,
    StandardSqsHarness,
)
from tests.support.receiver import Receiver, reply

need_module("boto3")

from relay.destinations.aws import AwsOptions, Target  # noqa: E402
from relay.destinations.sqs import parse_queue  # noqa: E402


@pytest.fixture
def scripted(monkeypatch):
    """A stand-in for AWS, whose `on_batch(entries)` gives the status and body of each reply."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    harness = Harness()

    def answer(request):
        asked = json.loads(request.body)
        entries = asked.get("Entries") or asked.get("Records")
        status, body = (
            harness.on_batch(entries) if entries else (200, {"QueueUrl": f"{receiver.url}/1/orders"})
        )
        return reply(status, body=json.dumps(body).encode())

    with Receiver(answer) as receiver:
        harness.to, harness.options = "sqs://orders", AwsOptions(**AWS_SETTINGS, endpoint_url=receiver.url)
        yield harness


def test_only_the_failed_entries_of_a_batch_are_sent_again(scripted):
    calls, accepted = [], Counter()

    def on_batch(entries):
        calls.append(entries)
        if len(calls) == 3:
            return 500, {"__type": "InternalError"}
        # The first call refuses two entries, and says nothing at all of a third.
        refused, kept = (entries[:2], entries[3:]) if len(calls) == 1 else ([], entries)
        accepted.update(entry["MessageBody"] for entry in kept)
        failed = [{"Id": entry["Id"], "SenderFault": False, "Code": "InternalError"} for entry in refused]
        return 200, {"Successful": [{"Id": entry["Id"]} for entry in kept], "Failed": failed}

    async def work(destination):
        waiting = [message(b"%d" % n) for n in range(25)]
        while waiting:
            batch, waiting = waiting[:10], waiting[10:]
            results = await attempt(destination, batch)
            assert all(result is None or type(result) in (BrokerError, Unreachable) for result in results)
            waiting += [sent for sent, result in zip(batch, results, strict=True) if result]

    scripted.on_batch = on_batch
    using(scripted.destination(), work)
    assert accepted == {str(n): 1 for n in range(25)}


def test_a_queue_with_a_lower_limit_rejects_only_the_message_that_is_over_it(scripted):
    def on_batch(entries):
        if any(len(entry["MessageBody"]) > 1024 for entry in entries):
            return 400, {
                "__type": "InvalidParameterValue",
                "message": "Message must be shorter than 1024 bytes.",
            }
        return 200, {"Successful": [{"Id": entry["Id"]} for entry in entries]}

    scripted.on_batch = on_batch
    sent = [message(), message(b"1" * 2000), message()]
    results = using(scripted.destination(), lambda destination: attempt(destination, sent))
    assert [result and type(result) for result in results] == [None, Reject, None]


@pytest.mark.parametrize("kind", [StandardSqsHarness, SnsHarness])
def test_ten_messages_near_the_size_limit_arrive(moto, kind):
    harness = kind(moto)
    assert len(round_trip(harness, *(message(b"1" * (harness.too_large * 6 // 10)) for _ in range(10)))) == 10


@pytest.mark.parametrize(
    "headers", [{f"h{n}": "x" for n in range(11)}, {"AWS.x": "1"}, {"a": ""}, {"a": "\1"}]
)
def test_headers_that_do_not_fit_as_attributes_are_packed_into_one(moto, headers):
    harness = StandardSqsHarness(moto)
    assert round_trip(harness, message(headers=headers))[0].headers == headers
    assert set(harness.records()[0]["MessageAttributes"]) == {"relay-id", "relay-topic", "relay-headers"}


def test_a_fifo_group_is_the_key_or_a_digest_of_a_key_that_sqs_would_refuse(moto):
    harness, keyless = SqsHarness(moto), message()
    round_trip(harness, keyless, *(message(key=key) for key in ["order-7", "a b", "a b", "k" * 129]))
    groups = Counter(record["Attributes"]["MessageGroupId"] for record in harness.records())
    assert groups.pop("order-7") == groups.pop(keyless.id_text) == 1
    assert sorted((len(group), count) for group, count in groups.items()) == [(64, 1), (64, 2)]


def test_a_throttled_shard_postpones_only_its_own_records(scripted):
    results = [{"ErrorCode": "ProvisionedThroughputExceededException"}, {"SequenceNumber": "1"}, {}]
    scripted.on_batch = lambda records: (200, {"Records": results})
    scripted.to, scripted.options = "kinesis://orders", find("kinesis:").Options(**vars(scripted.options))
    sent = using(scripted.destination(), lambda kinesis: attempt(kinesis, [message() for _ in results]))
    assert [result and type(result) for result in sent] == [Postponed, None, BrokerError]


@pytest.mark.parametrize("envelope", [True, False])
def test_an_events_detail_has_the_payloads_own_text(scripted, envelope):
    details = []
    scripted.on_batch = lambda entries: details.extend(entries) or (200, {"Entries": [{"EventId": "1"}]})
    scripted.to = "eventbridge://default"
    scripted.options = find(scripted.to).Options(**vars(scripted.options), envelope=envelope)
    sent = [message(EXACT_JSON), message(topic="t" * 129), *[message(b"[]")] * (not envelope)]
    results = using(scripted.destination(), lambda bus: attempt(bus, sent))
    assert results[0] is None and all(type(result) is Reject for result in results[1:])
    [event] = details
    assert event["DetailType"] == sent[0].topic
    assert event["Detail"].encode().endswith(b'"payload":%b}' % EXACT_JSON if envelope else EXACT_JSON)


@pytest.mark.parametrize("kind", [SqsHarness, SnsHarness, KinesisHarness, EventBridgeHarness])
def test_a_missing_queue_or_topic_is_named_and_uses_no_attempt(moto, kind):
    harness = kind(moto)
    harness.to = harness.to.replace(harness.name, "absent")
    [refusal] = using(harness.destination(), lambda destination: attempt(destination, [message()]))
    assert (
        isinstance(refusal, Unreachable)
        and "absent" in str(refusal)
        and re.search("exist|found", str(refusal))
    )


def test_a_queue_may_be_named_as_in_its_url():
    address = "sqs://sqs.eu-north-1.amazonaws.com/123456789012/Orders.fifo"
    assert parse_queue(address) == Target("Orders.fifo", "123456789012", "eu-north-1")


def test_a_queue_that_is_deleted_while_in_use_costs_no_attempt(moto):
    harness = SqsHarness(moto)

    async def work(destination):
        assert await attempt(destination, [message()]) == [None]
        harness.sqs.delete_queue(QueueUrl=harness.queue)
        return await attempt(destination, [message()])

    [refusal] = using(harness.destination(), work)
    assert isinstance(refusal, Unreachable)
