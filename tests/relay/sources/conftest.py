import asyncio
import json
import re
import threading
from contextlib import ExitStack, contextmanager

import pytest
from click.testing import CliRunner
from psycopg.rows import dict_row

import pool
import relay
from relay.cli.sources import command
from relay.routing.routes import deploy
from relay.sources.reader import Reader
from relay.sources.settings import build_sources
from relay.store.connection import connect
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

    def built(self, settings):
        return build_sources(self.checked(settings).settings)

    def migrate(self, settings, url=None):
        """Returns what it says that it did."""
        with connect(url or self.url) as conn:
            return " ".join(deploy(conn, "relay", self.checked(settings).routing))

    def command(self, *arguments, code=0):
        """Runs `relay sources` in this process, with the settings that were last given."""
        given = [*map(str, arguments), "--config", self.folder / "sources.toml"]
        done = CliRunner().invoke(command, given, env={"DATABASE_URL": self.url}, catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done.output if code or "--text" in arguments else json.loads(done.stdout)

    def state(self):
        """That of the only source, or nothing."""
        with self.db.cursor(row_factory=dict_row) as cursor:
            return cursor.execute("SELECT * FROM relay.source_states()").fetchone() or {}

    def start(self, settings, change=lambda source: None):
        for source in self.built(settings).brokers:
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
        try:
            yield
        finally:
            stopping.set()
            thread.join(30)

    def stored(self, count=0, columns="payload"):
        """Waits for that many, and returns all."""
        columns = re.sub(r"\bpayload\b", "relay.payload_of(payload, payload_id)", columns)
        columns = columns.replace("payload_bytes", "relay.bytes_of(payload_bytes, payload_id)")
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
