"""Hosts find a database that restarted or moved, and a client that is cut off blocks none of them."""

import time
from contextlib import closing
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest

from tests.support.brokers import free_port
from tests.support.hosts import project_on
from tests.support.proxy import Proxy
from tests.support.servers import alter_system, own_server, promote, synchronous_standby

NOTE_ALL = """
@app.handler("*")
async def everything(message):
    note(message)
"""
NEVER_POLLS_WHEN_IDLE = """
from relay.parent import waker
assert waker.POLL_EVERY_WHEN_NOTIFIED
waker.POLL_EVERY_WHEN_NOTIFIED = 600
"""
ASKS_FOR_NOTIFY = """
SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2 AND mode = 'ExclusiveLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@pytest.fixture
def server():
    with own_server() as server:
        yield server


def test_a_host_listens_again_after_a_restart_and_does_not_spin_meanwhile(server, tmp_path):
    with project_on(server.url, tmp_path) as project, Proxy(server.url) as proxy:
        project.app(NOTE_ALL + NEVER_POLLS_WHEN_IDLE)
        project.start(database_url=proxy.url)
        project.db.close()
        proxy.refusing, proxy.links_asked_for, began = True, 0, time.monotonic()
        server.restart()
        project.db = psycopg.connect(server.url, autocommit=True)
        project.send("before it is back")
        project.wait_until(lambda: proxy.links_asked_for >= 14)
        assert time.monotonic() - began > 0.5  # seven tries each, backing off
        proxy.refusing = False
        project.wait_for_notes(1)
        for count in range(2, 6):
            project.wait_until(lambda: project.db.execute(ASKS_FOR_NOTIFY).rowcount)
            project.send("after")
            project.wait_for_notes(count)
            project.wait_until_settled()


def test_polling_alone_delivers_and_asks_producers_for_no_notify(project, db):
    project.app(NOTE_ALL)
    project.start(notify=False)
    [(outbox,)] = db.execute("SELECT 'relay.outbox'::regclass::oid")
    db.execute(f"LISTEN relay_{outbox}")
    for count in (1, 2):
        project.send(count)
        project.wait_for_notes(count)
        assert not list(db.notifies(timeout=0.5))  # long enough to count as idle


def test_a_host_leaves_a_read_only_server_for_the_writable_copy_and_is_not_ready_meanwhile(server, tmp_path):
    port = free_port()

    def is_ready():
        return httpx.get(f"http://127.0.0.1:{port}/health/ready", trust_env=False).status_code == 200

    with project_on(server.url, tmp_path) as project, Proxy(server.url) as proxy:
        project.app(NOTE_ALL)
        host = project.start(database_url=proxy.url, health__port=port, health__address="127.0.0.1")
        workers = project.worker_pids(host)
        project.wait_until(is_ready)
        with closing(synchronous_standby(server, tmp_path / "copy")) as copy:
            alter_system(project.db, "default_transaction_read_only", "on")
            project.wait_until(lambda: not is_ready())
            with project.db.transaction():
                project.db.execute("SET TRANSACTION READ WRITE")
                project.send("owed", key="k")
            promote(copy)
            proxy.target(copy.url)  # the old server stays up, and no link to it is cut
            project.db.close()
            project.db = psycopg.connect(copy.url, autocommit=True)
            project.send("new", key="k")
            project.wait_until_settled()
            project.wait_until(is_ready)
            assert project.payloads() == ["owed", "new"]
            assert project.worker_pids(host) == workers


def test_of_several_servers_in_the_url_the_writable_one_is_used(server, tmp_path):
    with (
        project_on(server.url, tmp_path) as project,
        closing(synchronous_standby(server, tmp_path / "copy")) as copy,
    ):
        both = copy.url.removesuffix("/postgres")
        both += f",127.0.0.1:{urlsplit(server.url).port}/postgres"
        project.app(NOTE_ALL)
        project.cli("migrate", database_url=both)
        project.send(1)
        project.drain(database_url=both)
        assert project.payloads() == [1]


def test_a_host_that_is_cut_off_as_it_registers_its_routes_does_not_stop_the_others(project, database_url):
    project.app(NOTE_ALL)
    project.start()
    with Proxy(database_url) as proxy:
        proxy.freeze_after = b".register_host("
        project.start(database_url=proxy.url, wait=False)
        project.wait_until(lambda: not proxy.freeze_after)
        for count in (1, 2):
            project.send(count)
            project.wait_for_notes(count)


def test_a_command_that_is_cut_off_halfway_does_not_stop_a_crashed_workers_recovery(project, database_url):
    project.app("""
    @app.handler("*")
    async def picky(message):
        if message.payload == "bad":
            raise relay.Reject("no")
        if message.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        note(message)
    """)
    project.start()
    project.send("bad")
    project.wait_until(lambda: project.count("dead_letter"))
    with Proxy(database_url) as proxy:
        proxy.freeze_after = b".resolve_dead("
        project.spawn("dead", "retry", "--all", database_url=proxy.url)
        project.wait_until(lambda: not proxy.freeze_after)
        project.send("crashes once")
        project.wait_for_notes(1)
