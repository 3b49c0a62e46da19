import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psycopg
import pytest

from tests.backups.kept import APP, DUMPS, ODD_JSON, dump, load
from tests.support.hosts import first_arrivals, project_on
from tests.support.servers import own_server
from tests.upgrades.released import COMMITS

BUSY = """
@app.handler("*", backoff=0.05, concurrency=16)
async def busy(message):
    if not (HERE / "restored").exists():
        await asyncio.sleep(0.01)
        if message.attempt == 1 and message.payload % 50 == 0:
            raise ValueError
    note(message)
"""
PRODUCE = """
WITH placed AS (INSERT INTO orders SELECT generate_series(%s::integer, %s + 19) RETURNING n)
INSERT INTO relay.outbox (topic, key, payload) SELECT 't', nullif(n %% 10, 0), to_json(n)
FROM placed ORDER BY n
"""


def produce(url, enough):
    with psycopg.connect(url, autocommit=True) as conn:
        for first in count(0, 20):
            conn.execute(PRODUCE, [first, first])
            if enough.wait(0.01):
                return


def test_a_dump_taken_under_load_delivers_all_that_it_owed_from_a_new_cluster(tmp_path):
    (tmp_path / "old").mkdir()
    with (
        own_server() as server,
        project_on(server.url, tmp_path / "old") as old,
        ThreadPoolExecutor() as threads,
    ):
        old.db.execute("CREATE TABLE orders (n integer)")
        old.app(BUSY)
        old.start(workers=2, heartbeat_timeout=2)
        producing = threads.submit(produce, server.url, enough := threading.Event())
        try:
            old.wait_for_notes(1500)
            # With the snapshot in hand, what had arrived by then is known.
            with psycopg.connect(server.url) as holder:
                holder.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
                [(snapshot,)] = holder.execute("SELECT pg_export_snapshot()")
                before = old.notes()
                script = dump(server, f"--snapshot={snapshot}")
        finally:
            enough.set()
        producing.result()

    with own_server() as server:
        load(server, script)
        with project_on(server.url, tmp_path) as new:
            new.app(BUSY)
            new.write("restored")
            assert new.count("run WHERE worker IS NOT NULL")
            [(placed,)] = new.db.execute("SELECT count(*) FROM orders")
            new.db.execute(PRODUCE, [placed, placed])
            new.drain()
            after = new.notes()
    assert len(after) > 20
    arrived = first_arrivals([note for note in before if note["payload"] < placed] + after)
    assert sorted(arrived.pop(None)) == list(range(0, placed + 20, 10))
    assert arrived == {str(key): list(range(key, placed + 20, 10)) for key in range(1, 10)}


@pytest.mark.parametrize("version", COMMITS)
def test_the_dump_kept_from_each_version_opens_whole(tmp_path, version):
    """A version needs its dump when it is released: python -m tests.backups"""
    with own_server() as server:
        load(server, gzip.decompress((DUMPS / f"{version:03}.sql.gz").read_bytes()))
        with project_on(server.url, tmp_path) as project:
            project.app(APP)
            status = project.json("status")
            assert (status["routes"]["orders"]["dead"], status["unrouted"]) == (2, 1)
            project.drain()
            assert project.payloads(key="b") == ["retrying", "behind the retry"]
            assert project.notes(payload="retrying")[0]["attempt"] == 2
            assert project.payloads(key="d") == ["in flight", "pending", "in the outbox"]
            odd = [(bytes.fromhex(note["body"]), note["headers"]) for note in project.notes(key="f")]
            assert odd == [(ODD_JSON.encode(), {"tenant": "7"}), (b"\0\xff\n", {})]
            assert project.payloads(key="g") == ["delayed"]
            assert len(project.notes()) == 8

            errors = project.db.execute("SELECT error FROM relay.dead_letter").fetchall()
            assert errors == [("no such customer",)] * 2
            project.cli("dead", "retry", "--all")
            project.app(APP.replace('"order.*"', '"*"'))
            project.drain()
            assert project.payloads(key="c") == ["dead", "held"]
            assert project.payloads(key=None) == ["dead"]
            assert project.payloads(key="e") == ["unrouted"]
            assert len(project.notes()) == 12
            assert project.count("outbox") == 1
