"""The app that `relay run` serves in a trial. Its handler does what the peers' handlers do."""

import asyncio
import json
import os
from array import array
from collections.abc import Callable
from time import monotonic
from types import SimpleNamespace

import pool
import relay
from benchmarks.suite.scenarios import MATCHES

run = SimpleNamespace(**json.loads(os.environ["BENCHMARK_RUN"]))
fan_out = min(run.routes, MATCHES)
seen, times = array("q"), array("d")
app = relay.App()


async def record(message: relay.Message) -> None:
    seen.append(message.payload["n"])
    times.append(monotonic())


def record_on_a_thread(message: relay.Message) -> None:
    seen.append(message.payload["n"])
    times.append(monotonic())


async def record_slowly(message: relay.Message) -> None:
    await asyncio.sleep(run.handler_seconds)
    await record(message)


async def record_or_fail(message: relay.Message) -> None:
    n = message.payload["n"]
    if (n + 1) % run.fail_every == 0 and message.attempt == 1:
        raise RuntimeError("this attempt was meant to fail")
    seen.append(n)
    times.append(monotonic())


async def record_once(message: relay.Message, transaction: relay.AsyncTransaction) -> None:
    await transaction.execute("INSERT INTO plain (key) VALUES (%s)", [message.id_text])
    await record(message)


async def record_batch_once(messages: list[relay.Message], transaction: relay.AsyncTransaction) -> None:
    ids = [message.id_text for message in messages]
    await transaction.execute("INSERT INTO plain (key) SELECT unnest(%s::text[])", [ids])
    for message in messages:
        await record(message)


async def take_ballast(message: relay.Message) -> None:
    if run.ballast == "held":
        raise relay.Reject("this dead letter is meant to hold its key")


def add_one_of_many(route: int) -> None:
    topics = [f"order.{(route - back) % run.routes}" for back in range(fan_out)]

    @app.handler(*topics, name=f"bench{route}")
    async def record_for_route(message: relay.Message) -> None:
        n = message.payload["n"]
        seen.append(n * fan_out + (route - n) % run.routes)
        times.append(monotonic())


def choose_handler() -> Callable[[relay.Message], object]:
    if run.role == "ballast":
        return take_ballast
    if run.destination == "def":
        return record_on_a_thread
    if run.destination == "once":
        return record_once
    return record_slowly if run.handler_seconds else record_or_fail if run.fail_every else record


if run.routes > 1:
    for route in range(run.routes):
        add_one_of_many(route)
elif run.destination == "once-batch":
    app.handler("order.*", name="bench", batch=500, concurrency=1000)(record_batch_once)
elif not run.url:
    app.handler("order.*", name="bench")(choose_handler())


class Gate(pool.BackgroundService):
    """Holds back the relay's own service, which starts after it, until every worker is ready.

    So the clock runs while a worker connects, joins and takes in the outbox, but not while it imports.
    """

    async def start(self) -> None:
        self._orders, self._lines = await asyncio.open_unix_connection("gate")
        self._say(ready=os.getpid())
        if run.kind != "start":
            await self._orders.readline()

    async def run(self, stopping: pool.Stopping) -> None:
        stop, told = asyncio.ensure_future(self._orders.readline()), 0
        while not stop.done() and not stopping.is_set():
            await asyncio.sleep(run.report_every)
            if len(seen) != told:
                self._say(count=(told := len(seen)))
        if stop.done():
            self._say(seen=seen.tolist(), times=times.tolist())

    def _say(self, **line: object) -> None:
        self._lines.write(json.dumps(line).encode() + b"\n")


if run.role == "work":
    app.service(per="worker")(Gate)
