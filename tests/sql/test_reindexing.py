"""REINDEX locks a table against writers, and then waits for its readers. None may be waiting to write."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.relay.endpoints.test_fan_out import add, log, plain
from tests.support.customers import customers  # noqa: F401
from tests.support.waiting import wait_until

WAITING = "SELECT count(*) FROM pg_locks WHERE pid = %s AND NOT granted"


@pytest.mark.parametrize("table", ["outbox_floor", "message", "run"])
def test_a_host_s_start_or_a_fan_out_never_deadlocks_a_reindex(customers, table):  # noqa: F811
    db = customers.project.db
    add(db, 1)
    seqs = log(db, plain(1))
    [(ids,)] = db.execute("SELECT array_agg(id) FROM relay.message")
    with (
        psycopg.connect(customers.url, autocommit=True) as db,  # a new one, since planning locks every index
        ThreadPoolExecutor() as threads,
        psycopg.connect(customers.url) as admin,
    ):
        admin.execute(f"LOCK relay.{table} IN SHARE MODE")
        pid = db.info.backend_pid
        if table == "outbox_floor":
            work = threads.submit(db.execute, "SELECT relay.register_host('[]')")
        else:
            work = threads.submit(db.execute, "SELECT relay.fan_out('customers', %s, %s, 10)", [seqs, ids])
        wait_until(lambda: admin.execute(WAITING, [pid]).fetchone()[0])
        admin.execute("SET LOCAL lock_timeout = '200ms'")
        admin.execute(f"REINDEX TABLE relay.{table}")
    assert work.exception() is None
