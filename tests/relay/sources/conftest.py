import asyncio
import threading
from contextlib import ExitStack, contextmanager

import pytest

import pool
import relay
from relay.sources.reader import Reader
from relay.store.database import Database
from tests.support.brokers import kafka, moto, rabbitmq
from tests.support.waiting import wait_until

__all__ = ["kafka", "moto", "rabbitmq"]


class Sources:
    """Reads sources on a thread of this process. No worker runs, so what they store stays in the outbox."""

    def __init__(self, folder, url, db, caplog):
        self.folder, self.url, self.db, self.caplog = folder, url, db, caplog
        self.running = ExitStack()

    def checked(self, settings, app=None):
        (self.folder / "sources.toml").write_text(settings)
        app = app or relay.App()
        app.configure(config=self.folder / "sources.toml")
        app.check()
        return app

    def start(self, settings, change=lambda source: None):
        for source in self.checked(settings).sources:
            change(source)
            self.running.enter_context(self.reading(source))

    def stop(self):
        self.running.close()

    @contextmanager
    def reading(self, source):
        stopping = pool.Stopping()

        async def read():
            reader = Reader(source, Database(self.url, "relay", 30), lease=15)
            await reader.run(stopping)
            await reader.close()

        thread = threading.Thread(target=asyncio.run, args=[read()], daemon=True)
        thread.start()
        yield
        stopping.set()
        thread.join(30)

    def stored(self, count=0, columns="payload"):
        """Waits for that many, and returns all."""
        query = f"SELECT {columns} FROM relay.outbox ORDER BY position"
        self.wait_until(lambda: self.db.execute("SELECT count(*) FROM relay.outbox").fetchone()[0] >= count)
        return [row if len(row) > 1 else row[0] for row in self.db.execute(query)]

    def refused(self, columns):
        return self.db.execute(f"SELECT {columns} FROM relay.refused ORDER BY position").fetchall()

    def wait_for_event(self, name):
        self.wait_until(lambda: any(getattr(r, "event", None) == name for r in self.caplog.records))

    def wait_until(self, condition):
        return wait_until(condition, explain=lambda: self.caplog.text)


@pytest.fixture
def sources(tmp_path, database_url, db, caplog):
    sources = Sources(tmp_path, database_url, db, caplog)
    yield sources
    sources.stop()
