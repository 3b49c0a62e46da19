"""The app that `relay run` serves in a trial. Its handler does what the peers' handlers do."""

import asyncio
import json
import os
from array import array
from time import monotonic
from types import SimpleNamespace

import pool
import relay

run = SimpleNamespace(**json.loads(os.environ["BENCHMARK_RUN"]))
seen, times = array("q"), array("d")
app = relay.App()


async def record(message: relay.Message) -> None:
    seen.append(message.payload["n"])
    times.append(monotonic())


def record_on_a_thread(message: relay.Message) -> None:
    seen.append(message.payload["n"])
    times.append(monotonic())


if not run.url:
    app.handler(name="bench")(record_on_a_thread if run.destination == "def" else record)


@app.service(per="worker")
class Gate(pool.BackgroundService):
    """Holds back the relay's own service, which starts after it, until every worker is ready.

    So the clock runs while a worker connects, joins and takes in the outbox, but not while it imports.
    """

    async def start(self) -> None:
        self._orders, self._lines = await asyncio.open_unix_connection("gate")
        self._say(ready=os.getpid())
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
