"""Oban for Python, open-source edition."""

import harness
import psycopg
from oban import Oban, schema, worker


@worker(queue="bench")
class Bench:
    handle = None

    async def process(self, job):
        await Bench.handle(job.args)


class Peer:
    async def load(self, run, batches):
        pool = await Oban.create_pool(run.dsn)
        await schema.install(pool)
        oban = Oban(pool=pool)
        for batch in batches:
            await oban.enqueue_many(Bench.new(body) for body in batch)
        await pool.close()

    async def worker(self, run, handle):
        Bench.handle = handle
        settings = run.settings
        pool = await Oban.create_pool(run.dsn, min_size=2, max_size=settings["pool"])
        stager = {"interval": settings["stager_interval"]}
        return Oban(pool=pool, queues={"bench": settings["limit"]}, stager=stager).start

    async def producer(self, run):
        oban = Oban(pool=await Oban.create_pool(run.dsn))
        connection = await psycopg.AsyncConnection.connect(run.dsn, autocommit=True)
        if run.burst > 1:
            return connection, lambda bodies: oban.enqueue_many(map(Bench.new, bodies), conn=connection)
        return connection, lambda body: oban.enqueue(Bench.new(body), conn=connection)


if __name__ == "__main__":
    harness.main(Peer())
