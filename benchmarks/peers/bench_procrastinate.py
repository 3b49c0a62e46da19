"""Procrastinate on psycopg 3; the ordered scenario uses one lock per key."""

import logging

import harness
import procrastinate
import psycopg

logging.getLogger("procrastinate").setLevel(logging.ERROR)


async def open_app(run, handle=None, pool=1):
    connector = procrastinate.PsycopgConnector(conninfo=run.dsn, min_size=pool, max_size=pool)
    app = procrastinate.App(connector=connector)

    @app.task(name="bench")
    async def bench(**body):
        await handle(body)

    await app.open_async()
    return app, bench


class Peer:
    async def load(self, run, batches):
        app, task = await open_app(run)
        await app.schema_manager.apply_schema_async()
        for batch in batches:
            lock = (lambda body: body["key"]) if run.keys else (lambda body: None)
            jobs = [task.configure(lock=lock(body)).make_new_job(**body) for body in batch]
            await app.job_manager.batch_defer_jobs_async(jobs)
        await app.close_async()

    async def worker(self, run, handle):
        options = dict(run.settings)
        app, _ = await open_app(run, handle, options.pop("pool"))
        return lambda: app.run_worker_async(install_signal_handlers=False, **options)

    async def producer(self, run):
        _, task = await open_app(run)
        connection = await psycopg.AsyncConnection.connect(run.dsn, autocommit=True)
        deferrer = task.configure(connection=connection)
        return connection, harness.one_by_one(run, lambda body: deferrer.defer_async(**body))


if __name__ == "__main__":
    harness.main(Peer())
