import asyncio
from contextvars import ContextVar

import pytest

import pool
import relay
from relay.testing.calling import new_caller

tenant = ContextVar("tenant", default=None)


class Clock:
    pass


@pytest.fixture
def app(tmp_path):
    return relay.App(root=tmp_path)


async def deliver(app, *payloads):
    async with new_caller(app) as caller:
        return await caller.call(app.routes[0], [relay.Message("t", b"%d" % each) for each in payloads])


@pytest.mark.parametrize("is_async", [False, True])
async def test_middleware_of_either_kind_nests_round_a_handler_of_either_kind(app, is_async):
    seen = []
    app.singleton(Clock)

    @app.middleware
    def outer(message, route, clock: Clock):
        try:
            seen.append((route, type(clock), (yield)))
        except ZeroDivisionError:
            seen.append("swallowed")

    @app.middleware
    async def inner(message):
        token = tenant.set("acme")
        await asyncio.sleep(0)
        try:
            yield
        finally:
            tenant.reset(token)
            seen.append("reset")

    def plain(message):
        return tenant.get(), 6 / message.payload

    async def awaited(message):
        return plain(message)

    app.handler("t", name="work")(awaited if is_async else plain)
    assert await deliver(app, 2) == [None]
    assert seen == ["reset", ("work", Clock, ("acme", 3))]
    [error] = await deliver(app, 0)
    assert isinstance(error, ZeroDivisionError) and seen[2:] == ["reset", "swallowed"]


async def test_in_a_batch_each_message_has_its_own_outcome(app):
    seen = {}

    @app.middleware
    def check(message):
        if message.payload == 1:
            raise relay.Reject("not one")
        try:
            seen[message.payload] = yield
        except KeyError:
            raise relay.Retry("later") from None

    @app.handler("t", batch=5)
    def work(messages):
        return [KeyError() if message.payload == 2 else None for message in messages]

    results = await deliver(app, 1, 2, 3)
    assert [type(result) for result in results] == [relay.Reject, relay.Retry, type(None)]
    assert seen == {3: None}


def test_middleware_that_could_not_work_stops_the_start(tmp_path):
    def needs(message, clock: Clock):
        yield

    for function, expected in [(lambda message, call: None, "yield"), (needs, "Nothing provides Clock")]:
        app = relay.App(root=tmp_path)
        app.handler("t", name="work")(lambda message: None)
        app.middleware(function)
        with pytest.raises(pool.StartError, match=expected):
            app.check()
