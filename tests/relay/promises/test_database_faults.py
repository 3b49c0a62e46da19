"""The promises hold while the database, or the way to it, fails."""

import time

import psycopg
import pytest

from relay.store.schema import migrate_sync
from tests.support.hosts import Project
from tests.support.proxy import Proxy
from tests.support.servers import own_server

NOTE_ALL = """
@app.handler("*", timeout=100)
async def everything(message):
    note(message)
    if message.payload == "long":
        await gate("go")
"""


def test_an_outage_of_several_heartbeat_timeouts_kills_nobody_and_repeats_nothing(tmp_path):
    with own_server() as server:
        migrate_sync(server.url)
        project = Project(tmp_path, server.url, psycopg.connect(server.url, autocommit=True))
        project.app(NOTE_ALL)
        try:
            hosts = [project.start(heartbeat_timeout=1.5) for _ in range(2)]
            workers = [project.worker_pids(host) for host in hosts]
            project.send("long")
            project.wait_for_notes(1)
            project.db.close()
            server.stop("immediate")
            back_at = time.monotonic() + 3.5
            project.wait_until(lambda: time.monotonic() > back_at)
            server.start()
            project.db = psycopg.connect(server.url, autocommit=True)
            project.send("after")
            project.wait_for_notes(2)
            project.write("go")
            project.wait_until_settled()
            assert project.payloads() == ["long", "after"]
            assert [project.worker_pids(host) for host in hosts] == workers
        finally:
            project.close()
            project.db.close()


@pytest.mark.parametrize("call", [b".exchange(", b".settle("])
def test_a_reply_lost_just_after_its_commit_strands_and_repeats_nothing(project, database_url, call):
    project.app(NOTE_ALL)
    with Proxy(database_url) as proxy:
        host = project.start(database_url=proxy.url, heartbeat_timeout=600)
        project.send(0, key="k")
        project.wait_until_settled()
        proxy.cut_after = call
        project.send(*range(1, 100), key="k")
        host.wait_for_event("database.lost")
        project.wait_until_settled()
    assert project.payloads() == list(range(100))


def test_a_link_that_goes_silent_is_replaced(project, database_url):
    project.app(NOTE_ALL)
    with Proxy(database_url) as proxy:
        host = project.start(database_url=proxy.url, database_timeout=1)
        proxy.freeze(new_links_too=False)
        project.send(1)
        project.wait_for_notes(1)
    assert "no reply within 1 s" in host.log


def test_a_database_that_was_read_only_for_a_while_is_used_again(project, db, server_url, database_url):
    project.app(NOTE_ALL)
    host = project.start(database_url=database_url)  # a pooler's own sessions would stay writable
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_read_only = on")
        db.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE datname = current_database() AND application_name = 'relay'"
        )
        project.send(1)
        project.wait_until(lambda: "read-only" in host.log)
        server.execute(f"ALTER DATABASE {db.info.dbname} RESET default_transaction_read_only")
    assert [note["payload"] for note in project.wait_for_notes(1)] == [1]


def test_a_database_whose_default_is_serializable_needs_no_setting(project, db):
    db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_isolation = serializable")
    project.app(NOTE_ALL)
    host = project.start(workers=3)
    for n in range(300):
        project.send(n, key="k")
    project.wait_until_settled()
    assert project.payloads() == list(range(300))
    assert not host.events("database.lost")


LOCK_HELD = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 AND database = %s"


def test_producers_send_notify_only_while_a_host_is_idle(project, db, database_url):
    [(database, outbox)] = db.execute(
        "SELECT oid, 'relay.outbox'::regclass::oid FROM pg_database WHERE datname = current_database()"
    )
    db.execute(f"LISTEN relay_{outbox}")
    project.send("unheard")
    assert not list(db.notifies(timeout=0))
    project.app(NOTE_ALL)
    project.start(database_url=database_url)  # behind a pooler it never asks
    project.wait_until(lambda: db.execute(LOCK_HELD, [database]).fetchone()[0])
    project.send("heard")
    assert list(db.notifies(timeout=30, stop_after=1))

    def is_released_under_traffic():
        for n in range(50):
            project.send(n)
        return not db.execute(LOCK_HELD, [database]).fetchone()[0]

    project.wait_until(is_released_under_traffic)
