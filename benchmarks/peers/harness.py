"""The processes that a benchmark starts for a Python driver. harness.mjs is the same for Node.

BENCHMARK_RUN holds the scenario as JSON, with one of three roles:

  load     install the schema and preload the backlog (not timed)
  work     import, wait for "go", then handle messages until "stop"
  produce  enqueue, `burst` messages to each BEGIN and COMMIT

They report in JSON lines. All times are CLOCK_MONOTONIC, which Python and Node share.
"""

import asyncio
import json
import os
import random
import sys
import time
from array import array
from functools import cache
from types import SimpleNamespace

import uvloop

BATCH = 1000  # so one transaction never holds any of 1,000 keys twice


@cache
def order_lines(size):
    """Some lists of about `size` bytes each, with the names, ids and floats of a real event."""
    pick = random.Random(size)
    words = ["blue", "cotton", "shirt", "steel", "lamp", "garden", "chair", "small", "oak", "travel"]

    def line():
        return {
            "sku": pick.randbytes(8).hex(),
            "name": " ".join(pick.sample(words, 3)),
            "quantity": pick.randint(1, 9),
            "price": pick.randint(100, 99_999) / 100,
            "weight": pick.random(),
        }

    return [[line() for _ in range(size // 107)] for _ in range(min(64, 8_000_000 // size))]


def key_of(run, n):
    """Keys take turns, or with `zipf` come as often as 1 / their rank. Each copy has keys of its own."""
    n, copy = divmod(n, run.copies)
    key = int(run.keys ** (n * 0.6180339887498949 % 1)) if run.zipf else n % (run.keys or BATCH)
    return f"k{key * run.copies + copy}"


def message(run, n):
    """About `run.size` bytes of JSON."""
    if run.size < 100:
        return {"n": n, "a": 0}
    lists = ["x" * (run.size - 65)] if run.size < 1000 else order_lines(run.size)
    return {"n": n, "key": key_of(run, n), "event": "order.created", "note": lists[n % len(lists)]}


def one_by_one(run, enqueue):
    """For a peer that cannot add many jobs at once inside the caller's transaction."""

    async def enqueue_each(bodies):
        for body in bodies:
            await enqueue(body)

    return enqueue_each if run.burst > 1 else enqueue


def say(**line):
    print(json.dumps(line), flush=True)


async def load(peer, run):
    numbers, step = range(run.preload), min(BATCH, 20_000_000 // run.size)
    await peer.load(run, ([message(run, n) for n in numbers[i : i + step]] for i in numbers[::step]))


async def work(peer, run):
    seen, times = array("q"), array("d")

    async def record(body):
        seen.append(body["n"])
        times.append(time.monotonic())

    handle = record
    if run.url:
        import aiohttp
        import yarl

        url, headers = yarl.URL(run.url), {"content-type": "application/json"}
        http = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())

        async def handle(body):
            async with http.post(url, data=json.dumps(body).encode(), headers=headers) as reply:
                reply.raise_for_status()
            await record(body)

    start = await peer.worker(run, handle)
    say(ready=os.getpid())
    await asyncio.to_thread(sys.stdin.readline)
    worker = asyncio.ensure_future(start())
    stop = asyncio.ensure_future(asyncio.to_thread(sys.stdin.readline))
    told = 0
    while not stop.done():
        await asyncio.sleep(run.report_every)
        if worker.done() and worker.exception():
            print(repr(worker.exception()), file=sys.stderr)
            os._exit(1)
        if len(seen) != told:
            say(count=(told := len(seen)))
    say(seen=seen.tolist(), times=times.tolist())
    os._exit(0)


async def produce(peer, run):
    lanes = [await peer.producer(run) for _ in range(run.connections)]
    firsts, commits = iter(range(0, run.messages, run.burst)), {}
    message(run, 0)
    began = time.monotonic()

    async def lane(connection, enqueue):
        for first in firsts:
            if run.rate:
                await asyncio.sleep(began + first / run.rate - time.monotonic())
            bodies = [message(run, n) for n in range(first, min(first + run.burst, run.messages))]
            async with connection.transaction():
                await enqueue(bodies if run.burst > 1 else bodies[0])
                commits[first] = time.monotonic()  # just before COMMIT is sent

    await asyncio.gather(*(lane(*pair) for pair in lanes))
    say(seconds=time.monotonic() - began, commits=[commits[first] for first in sorted(commits)])
    os._exit(0)


def main(peer):
    run = SimpleNamespace(**json.loads(os.environ["BENCHMARK_RUN"]))
    uvloop.run({"load": load, "work": work, "produce": produce}[run.role](peer, run))
