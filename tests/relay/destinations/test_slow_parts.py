"""One part of a broker that does not answer holds up no other."""

import asyncio

from relay.destinations.broker import Broker
from relay.destinations.link import Link, Lost, Postponed
from relay.options import RouteOptions
from relay.testing.conformance import arrived, attempt, message, until_acknowledged, using
from tests.support.consumers import KafkaHarness


async def test_each_final_answer_is_reported_while_its_batch_still_waits():
    published, reported = asyncio.Queue(), asyncio.Queue()

    class Scripted(Broker, Link):
        def configure(self, address, options):
            Link.__init__(self)

        async def connect(self):
            return self

        async def publish(self, messages, answers):
            published.put_nowait(answers)

    broker = Scripted("scripted", RouteOptions(timeout=100), None)
    broker.report = lambda *told: reported.put_nowait(told)
    quick, later, lost = batch = [message() for _ in range(3)]
    sending = asyncio.create_task(broker.send_batch(batch))
    async with asyncio.timeout(30):
        answers = await published.get()
        answers.give(0, None)
        assert await reported.get() == (quick, None)
        answers.give(2, Lost())  # not final: it is sent once more
        answers.give(1, None)
        assert await reported.get() == (later, None)
        (await published.get()).give(0, None)
        assert await sending == [None] * 3
    assert reported.empty() or reported.get_nowait() == (lost, None)


def test_a_kafka_partition_with_no_leader_frees_its_slots_and_uses_no_attempt(kafka):
    # The leader is gone before the client first asks, so nothing depends on when it would notice.
    harness = KafkaHarness(kafka)
    kafka.control("leader", harness.name, 0, -1)
    sent = [message(key=f"key-{n}") for n in range(100)]

    async def work(destination):
        return dict(zip(sent, await attempt(destination, sent), strict=True))

    results = using(harness.destination(timeout=100), work)
    waiting = [m for m in sent if results[m]]
    assert all(type(results[m]) is Postponed and "partition 0" in str(results[m]) for m in waiting)

    kafka.control("leader", harness.name, 0, 1)
    using(harness.destination(), lambda destination: until_acknowledged(destination, waiting))
    assert len(arrived(harness, sent)) == len(sent)
    in_first = {record.key().decode() for record in harness.records() if record.partition() == 0}
    assert in_first and in_first == {m.key for m in waiting}
