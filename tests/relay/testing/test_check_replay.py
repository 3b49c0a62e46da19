import asyncio
import itertools

import pytest
from hypothesis import find, given

import relay
from relay.testing import check_replay
from relay.testing.histories import Delivery, histories, together

DELIVERIES = [Delivery(nth, "r", lane, may_overlap=True) for nth, lane in enumerate("aaba")]


@pytest.fixture
def app(tmp_path):
    return relay.App(root=tmp_path)


def keyed(*keys):
    return [relay.Outgoing("t", nth, key=key) for nth, key in enumerate(keys, 1)]


def check(app, store, messages):
    check_replay(app, messages, reset=store.clear, state=lambda: store, max_examples=60)


def finding(app, store, messages):
    """The lines that tell the history."""
    with pytest.raises(AssertionError) as found:
        check(app, store, messages)
    return [line.strip() for line in str(found.value).splitlines()[1:-2]]


@given(histories(DELIVERIES))
def test_every_history_keeps_the_promises(history):
    firsts = [arrival.delivery for arrival in history if not arrival.is_repeat]
    of_a = [delivery.message for delivery in firsts if delivery.lane == "a"]
    assert of_a == sorted(set(of_a))
    for nth, arrival in enumerate(history):
        assert arrival.is_repeat == any(earlier.delivery == arrival.delivery for earlier in history[:nth])
    for group in together(history):
        lanes = [arrival.delivery.lane for arrival in group if not arrival.is_repeat]
        assert len(lanes) == len(set(lanes))


@pytest.mark.parametrize("order", [[2, 0, 1, 3], [0, 1, 0]])
def test_other_keys_overtake_and_repeats_come_late(order):
    find(histories(DELIVERIES), lambda history: [a.delivery.message for a in history] == order)


def test_a_late_repeat_that_undoes_a_newer_write_shrinks_to_three_arrivals(app):
    store = {}

    @app.handler(name="r")
    def last_write_wins(message):
        store[message.key] = message.payload

    assert finding(app, store, keyed("a", "b", "a", "c")) == [
        "r gets message 1: t key='a' 1",
        "r gets message 3: t key='a' 3",
        "r gets message 1, again: t key='a' 1",
    ]


@pytest.mark.parametrize(("keys", "ordered", "passes"), [("aa", True, 1), ("ab", True, 0), ("aa", False, 0)])
def test_a_handler_may_rely_on_order_only_within_a_key_of_an_ordered_route(app, keys, ordered, passes):
    store = []

    @app.handler(ordered=ordered)
    def append_once(message):
        if message.payload not in store:
            store.append(message.payload)

    if passes:
        check(app, store, keyed(*keys))
    else:
        assert [line[-1] for line in finding(app, store, keyed(*keys))] == ["2", "1"]


def test_a_check_that_is_not_atomic_with_its_effect_is_caught_by_an_overlap(app):
    store = []

    @app.handler(name="r")
    async def check_then_act(message):
        if message.payload not in store:
            await asyncio.sleep(0)
            store.append(message.payload)

    assert finding(app, store, keyed("a", "a"))[1].startswith("r gets message")
    [_, second] = finding(app, store, keyed("a"))
    assert second == "r gets message 1, again, while the one above is running: t key='a' 1"


def test_remembering_ids_in_a_singleton_does_not_survive_the_crash_that_repeats_a_message(app):
    store = []
    app.singleton(set, lambda: set())

    @app.handler()
    def in_memory(message, seen: set):
        if message.id not in seen:
            seen.add(message.id)
            store.append(message.payload)

    assert len(finding(app, store, keyed("a"))) == 2


def test_a_repeat_that_keeps_raising_is_a_dead_letter_and_so_a_finding(app):
    store = set()

    @app.handler()
    def insert(message):
        if message.payload in store:
            raise KeyError("duplicate")
        store.add(message.payload)

    with pytest.raises(AssertionError, match=r"(?s)raises KeyError.*dead letters: message 1 on insert"):
        check(app, store, keyed("a"))


def test_a_handler_that_retries_until_another_key_has_arrived_passes(app):
    store = set()

    @app.handler(batch=5)
    async def wait_for_the_first(messages):
        [message] = messages
        if message.payload == 4:
            return [relay.Reject("never")]
        if message.payload > 1 and message.payload - 1 not in store:
            return [relay.Retry()]
        return store.add(message.payload)

    check(app, store, keyed("a", "b", "b", "c", "c"))


def test_a_check_that_could_prove_nothing_is_refused(app):
    store, counter = [], itertools.count()
    app.handler("t", name="r")(lambda message: store.append(1 / message.payload))
    for messages, state, complaint in [
        ([("other", 1)], store.copy, "No handler"),
        ([("t", 1)] * 101, store.copy, "too many"),
        ([("t", 0)], store.copy, "fails even when"),
        ([("t", 1)], counter.__next__, "same history ended in"),
        ([("t", 1)], list, "with or without"),
    ]:
        with pytest.raises(relay.RelayError, match=complaint):
            check_replay(app, messages, reset=store.clear, state=state)
