"""pgqueuer on asyncpg and uvloop, with its default (durable) tables."""

import json

import asyncpg
import harness
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager


class Peer:
    async def load(self, run, batches):
        queries = Queries(AsyncpgDriver(await asyncpg.connect(run.dsn)))
        await queries.install()
        for batch in batches:
            bodies = [json.dumps(body).encode() for body in batch]
            await queries.enqueue(["bench"] * len(batch), bodies, [0] * len(batch))

    async def worker(self, run, handle):
        options = dict(run.settings)
        if size := options.pop("pool"):
            driver = AsyncpgPoolDriver(await asyncpg.create_pool(run.dsn, min_size=size, max_size=size))
        else:
            driver = AsyncpgDriver(await asyncpg.connect(run.dsn))
        manager = QueueManager(Queries(driver))

        @manager.entrypoint("bench")
        async def bench(job):
            await handle(json.loads(job.payload))

        return lambda: manager.run(**options)

    async def producer(self, run):
        connection = await asyncpg.connect(run.dsn)
        queries = Queries(AsyncpgDriver(connection))
        return connection, lambda body: queries.enqueue("bench", json.dumps(body).encode())


if __name__ == "__main__":
    harness.main(Peer())
