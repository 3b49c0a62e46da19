"""pgqueuer on asyncpg and uvloop, with its default (durable) tables."""

import asyncpg
import harness
import orjson
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager


def enqueue_many(queries, batch):
    return queries.enqueue(["bench"] * len(batch), [orjson.dumps(body) for body in batch], [0] * len(batch))


class Peer:
    async def load(self, run, batches):
        queries = Queries(AsyncpgDriver(await asyncpg.connect(run.dsn)))
        await queries.install()
        for batch in batches:
            await enqueue_many(queries, batch)

    async def worker(self, run, handle):
        options = dict(run.settings)
        if size := options.pop("pool"):
            driver = AsyncpgPoolDriver(await asyncpg.create_pool(run.dsn, min_size=size, max_size=size))
        else:
            driver = AsyncpgDriver(await asyncpg.connect(run.dsn))
        manager = QueueManager(Queries(driver))

        @manager.entrypoint("bench")
        async def bench(job):
            await handle(orjson.loads(job.payload))

        return lambda: manager.run(**options)

    async def producer(self, run):
        connection = await asyncpg.connect(run.dsn)
        queries = Queries(AsyncpgDriver(connection))
        if run.burst > 1:
            return connection, lambda bodies: enqueue_many(queries, bodies)
        return connection, lambda body: queries.enqueue("bench", orjson.dumps(body))


if __name__ == "__main__":
    harness.main(Peer())
