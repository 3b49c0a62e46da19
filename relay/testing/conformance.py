"""The tests that every destination passes. Subclass them, and supply a `harness` fixture.

They call the destination as the relay does, and need no database and no pytest plug-in.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar
from uuid import uuid4

from pool import Secret
from relay.destination import Destination
from relay.destinations import find
from relay.errors import Reject, SlowDown, Snooze, Unreachable
from relay.message import Message
from relay.options import RouteOptions

T = TypeVar("T")
Result = BaseException | None

TOPIC = "conformance.event"
PATIENCE = 30.0
EXACT_JSON = '{"b": 1e400,  "a":0.10000000000000000000000000001, "a": "\\u0000 \\ud800 é 😀 \uffff"}'.encode()
AWKWARD_TEXT = ' a\r\nx-injected: 1\t"100%" é 😀 '

_log_positions = count(1)


@dataclass(frozen=True)
class Arrival:
    """A message as the destination's consumer reads it, with any transport encoding undone."""

    id: str
    topic: str
    key: str | None
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)


class Harness:
    """An empty server for one test. Every message of the suite has the topic `TOPIC`."""

    to: str
    options: Any = None
    """The destination's `Options`, if not the default ones."""

    too_large: int | None = None
    """A size of payload that the server refuses, if there is one."""

    notices_hang: bool = True
    """Whether connecting needs an answer from the server, so that a hung one is unreachable."""

    def arrivals(self) -> Iterable[Arrival]:
        """Everything that has arrived so far, in order within each key."""
        raise NotImplementedError

    def destination(self, timeout: float = PATIENCE) -> Destination:
        """Override this for a class that is not installed as a plug-in."""
        kind = find(self.to)
        route = RouteOptions(to=Secret(self.to), timeout=timeout, concurrency=kind.concurrency)
        return kind("conformance", route, self.options or kind.Options())

    def faults(self) -> Iterable[AbstractContextManager[object]]:
        """For `FaultConformance`: while in each, the server is up but full, throttling or denying access."""
        raise NotImplementedError

    def stop(self) -> None:
        """Kills the server. This and the next three are for `OutageConformance`."""
        raise NotImplementedError

    def start(self) -> None:
        """Starts the server again at the same address, and returns once it is ready."""
        raise NotImplementedError

    def freeze(self) -> None:
        """Leaves the server's sockets open but unanswered, as SIGSTOP does."""
        raise NotImplementedError

    def thaw(self) -> None:
        raise NotImplementedError


def message(body: bytes = b"{}", key: str | None = None, topic: str = TOPIC, **fields: Any) -> Message:
    fresh: dict[str, Any] = {"id_text": str(uuid4()), "seq": next(_log_positions), "enqueued": time.time()}
    return Message(topic, body, key, **fresh | fields)


async def attempt(destination: Destination, messages: Sequence[Message]) -> list[Result]:
    """One attempt at each message, in overlapping calls within the route's timeout."""

    async def call(batch: Sequence[Message]) -> Sequence[Result]:
        try:
            async with asyncio.timeout(destination.route.timeout):
                if destination.batch_size == 1:
                    await destination.send(batch[0])
                    return [None]
                results = await destination.send_batch(batch)
        except Exception as error:
            return [error] * len(batch)
        assert len(results) == len(batch), "send_batch must return one result for each message"
        return results

    size = destination.batch_size
    calls = [call(messages[start : start + size]) for start in range(0, len(messages), size)]
    return [result for results in await asyncio.gather(*calls) for result in results]


async def deliver(destination: Destination, messages: Sequence[Message]) -> dict[Message, Result]:
    """Sends in key order, as the relay does. A failure holds its key, so later messages get no result."""
    results: dict[Message, Result] = {}
    waiting = list(messages)
    while waiting:
        if destination.keeps_order:
            ready = waiting[: destination.batch_size]
        else:
            heads = {m if m.key is None else m.key: m for m in reversed(waiting)}.values()
            ready = list(heads)[: destination.route.concurrency]
        results.update(zip(ready, await attempt(destination, ready), strict=True))
        held = {m.key for m in ready if results[m] and m.key is not None}
        waiting = [m for m in waiting if m not in results and m.key not in held]
    return results


def using(destination: Destination, work: Callable[[Destination], Awaitable[T]]) -> T:
    async def run() -> T:
        try:
            return await work(destination)
        finally:
            async with asyncio.timeout(5):  # or a drain could not end on time
                await destination.close()

    return asyncio.run(run())


def arrived(harness: Harness, messages: Iterable[Message]) -> Sequence[Arrival]:
    """Waits for these messages, and returns all arrivals."""
    wanted = {m.id_text for m in messages}
    deadline = time.monotonic() + PATIENCE
    while missing := wanted - {arrival.id for arrival in harness.arrivals()}:
        assert time.monotonic() < deadline, f"{len(missing)} acknowledged messages never arrived"
        time.sleep(0.02)
    return list(harness.arrivals())


def round_trip(harness: Harness, *messages: Message) -> Sequence[Arrival]:
    results = using(harness.destination(), lambda destination: deliver(destination, messages))
    assert not any(results.values()), f"not acknowledged: {results}"
    arrivals = arrived(harness, messages)
    assert len(arrivals) == len(messages), "a message arrived twice"
    return arrivals


class Conformance:
    def test_closes_without_having_sent_anything(self, harness: Harness) -> None:
        using(harness.destination(), lambda _: asyncio.sleep(0))
        assert not list(harness.arrivals())

    def test_json_arrives_byte_for_byte(self, harness: Harness) -> None:
        bodies = [EXACT_JSON, b"null", b'""', b'"%b"' % (b"x" * 100_000)]
        arrivals = round_trip(harness, *map(message, bodies))
        assert sorted(arrival.body for arrival in arrivals) == sorted(bodies)

    def test_binary_arrives_byte_for_byte(self, harness: Harness) -> None:
        bodies = [bytes(range(256)), b"\r\n\r\n", b""]
        arrivals = round_trip(harness, *(message(body, binary=True) for body in bodies))
        assert sorted(arrival.body for arrival in arrivals) == sorted(bodies)

    def test_id_topic_key_and_headers_arrive(self, harness: Harness) -> None:
        sent = message(key="order-7", headers={"tenant": "acme"})
        [got] = round_trip(harness, sent)
        assert (got.id, got.topic, got.key) == (sent.id_text, TOPIC, "order-7")
        assert got.headers.get("tenant") == "acme"

    def test_any_text_stays_text(self, harness: Harness) -> None:
        [got] = round_trip(harness, message(key=AWKWARD_TEXT, headers={"note": AWKWARD_TEXT, "a b:\n": ""}))
        assert (got.key, got.headers.get("note")) == (AWKWARD_TEXT, AWKWARD_TEXT)
        assert "x-injected" not in got.headers

    def test_headers_cannot_pose_as_the_id_topic_or_key(self, harness: Harness) -> None:
        sent = message(
            headers=dict.fromkeys(["id", "webhook-id", "relay-id", "relay-topic", "relay-key"], "x")
        )
        [got] = round_trip(harness, sent)
        assert (got.id, got.topic, got.key) == (sent.id_text, TOPIC, None)

    def test_each_key_arrives_in_order(self, harness: Harness) -> None:
        arrivals = round_trip(harness, *(message(b"%d" % n, f"key-{n % 12}") for n in range(60)))
        for key in range(12):
            assert [int(a.body) for a in arrivals if a.key == f"key-{key}"] == list(range(key, 60, 12))

    def test_an_oversized_message_is_rejected_alone_and_not_overtaken(self, harness: Harness) -> None:
        large = message(b'"%b"' % (b"x" * (harness.too_large or 2**20)), "b")
        behind = message(key="b")
        others = [message(key=key) for key in "abcac"]
        sent = [*others[:4], large, behind, others[4]]
        results = using(harness.destination(), lambda destination: deliver(destination, sent))
        assert not any(results[m] for m in others), f"its neighbours failed too: {results}"
        ids = [arrival.id for arrival in arrived(harness, (m for m in results if not results[m]))]
        assert len(ids) <= 2 * len(sent), "its neighbours were repeated again and again"
        if harness.too_large:
            assert isinstance(results[large], Reject), f"expected Reject, not {results[large]!r}"
            assert large.id_text not in ids
            assert behind.id_text not in ids, "a later message overtook the one that failed"
        else:
            assert results[large] is None


class OutageConformance(Conformance):
    """Also stops and freezes the server."""

    def test_a_stopped_server_is_unreachable_until_it_is_back(self, harness: Harness) -> None:
        sent = [message() for _ in range(3)]

        async def work(connected: Destination) -> None:
            await until_acknowledged(connected, [message()])
            await asyncio.to_thread(harness.stop)
            try:
                fresh = harness.destination()
                results = [*await attempt(connected, sent), *await attempt(fresh, sent)]
                await fresh.close()
            finally:
                await asyncio.to_thread(harness.start)
            assert all(isinstance(r, Unreachable) for r in results), f"attempts were used up: {results}"
            await until_acknowledged(connected, sent)

        using(harness.destination(timeout=10), work)
        arrived(harness, sent)

    def test_a_hung_server_acknowledges_nothing_until_it_wakes(self, harness: Harness) -> None:
        sent = [message() for _ in range(3)]

        async def work(destination: Destination) -> None:
            await until_acknowledged(destination, [message()])
            harness.freeze()
            try:
                results = await attempt(destination, sent)
            finally:
                harness.thaw()
            expected = Unreachable if harness.notices_hang else Exception
            assert all(isinstance(r, expected) for r in results), f"expected {expected.__name__}: {results}"
            await until_acknowledged(destination, sent)

        using(harness.destination(timeout=6 if harness.notices_hang else 2.5), work)
        arrived(harness, sent)

    def test_a_hung_server_does_not_hold_up_a_drain(self, harness: Harness) -> None:
        async def work(destination: Destination) -> None:
            await until_acknowledged(destination, [message()])
            harness.freeze()
            sending = asyncio.create_task(attempt(destination, [message()]))
            assert not (await asyncio.wait([sending], timeout=0.2))[0], "the server is not frozen"
            sending.cancel()
            await asyncio.wait([sending], timeout=5)
            assert sending.cancelled(), "the call outlived its cancellation"

        try:
            using(harness.destination(), work)
        finally:
            harness.thaw()


class FaultConformance(Conformance):
    """Also has the server refuse every message, for no fault of theirs."""

    def test_a_fault_of_the_whole_server_uses_no_attempt_and_loses_nothing(self, harness: Harness) -> None:
        async def work(destination: Destination) -> None:
            await asyncio.to_thread(fault.__enter__)
            try:
                # Twice, since a server may take the second for a repeat of what it never stored.
                results = [*await attempt(destination, sent), *await attempt(destination, sent)]
            finally:
                await asyncio.to_thread(fault.__exit__, None, None, None)
            assert all(results), f"acknowledged, though the server refused: {results}"
            assert all(isinstance(r, Unreachable | SlowDown | Snooze) for r in results), f"charged: {results}"
            await until_acknowledged(destination, sent)

        faults = list(harness.faults())
        assert faults, "the harness names no fault"
        for fault in faults:  # noqa: B007
            sent = [message(key=f"key-{n}") for n in range(5)]
            using(harness.destination(), work)
            arrived(harness, sent)


async def until_acknowledged(destination: Destination, messages: Sequence[Message]) -> None:
    deadline = time.monotonic() + PATIENCE
    while any(results := await attempt(destination, messages)):
        assert time.monotonic() < deadline, f"the destination did not recover: {results}"
        await asyncio.sleep(0.1)
