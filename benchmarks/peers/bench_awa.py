"""awa-pg on its queue-storage engine.

Its ordering_key picks a shard and takes no per-key lock, so there is no ordered scenario.
With enough partitions, each process serves its own share of them.
"""

from dataclasses import dataclass

import awa
import harness
from awa.bridge import insert_job


@dataclass
class Bench:
    n: int
    key: str
    event: str
    note: object


class Peer:
    async def load(self, run, batches):
        client = awa.AsyncClient(run.dsn)
        await client.migrate()
        await client.install_queue_storage()
        queue = awa.PartitionedQueue("bench", run.settings["partitions"])
        for batch in batches:
            routes = [queue.route_by_key(body["key"]) for body in batch]
            await client.enqueue_many_copy([Bench(**body) for body in batch], opts=routes)
        await client.close()

    async def worker(self, run, handle):
        settings = run.settings
        client = awa.AsyncClient(run.dsn, settings["pool"])
        queues = awa.PartitionedQueue("bench", settings["partitions"]).queue_configs(
            settings["max_workers"],
            claimers=settings["claimers"],
            claim_batch_size=settings["claim_batch_size"],
        )
        if len(queues) >= run.workers:
            queues = queues[run.index :: run.workers]

        @client.task(Bench, queue=queues[0]["name"])
        async def bench(job):
            await handle(vars(job.args))

        return lambda: client.start(queues)

    async def producer(self, run):
        import asyncpg

        connection = await asyncpg.connect(run.dsn)
        return connection, harness.one_by_one(
            run, lambda body: insert_job(connection, Bench(**body), queue="bench")
        )


if __name__ == "__main__":
    harness.main(Peer())
