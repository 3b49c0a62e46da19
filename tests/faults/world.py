"""What a fault run starts: PostgreSQL, a webhook receiver, and hosts behind a proxy each."""

import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import psycopg

from tests.faults.webhook import Webhook
from tests.support.clocks import FakeClock
from tests.support.hosts import RunningHost, inherited_environment, is_alive
from tests.support.proxy import Proxy
from tests.support.servers import own_server, promote, synchronous_standby
from tests.support.waiting import wait_until

WORKERS = 2
HEARTBEAT_TIMEOUT = 3
SHUTDOWN_TIMEOUT = 5
WEBHOOK_TIMEOUT = 2
ROUTES = {
    "coroutine": ["order.*", "refund"],
    "thread": ["refund"],
    "webhook": ["order.paid", "refund"],
    "job": ["job"],
    "poison": ["poison"],
    "late": ["unrouted"],
}
# The timeouts are short, so that faults of a few seconds outlast them. Retention runs all the time.
SETTINGS = f"""
app = "app:app"
workers = {WORKERS}
heartbeat_timeout = {HEARTBEAT_TIMEOUT}
shutdown_timeout = {SHUTDOWN_TIMEOUT}
database_timeout = 3
retention_size = "4MB"

[routes.webhook]
topics = {json.dumps(ROUTES["webhook"])}
timeout = {WEBHOOK_TIMEOUT}
concurrency = 16
backoff = 0.1
backoff_max = 1
max_attempts = 1000
"""
POSTGRES = {"max_connections": 60, "max_wal_size": "128MB", "autovacuum_naptime": "10s"}


class World(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.hosts = []
        self.producers = None
        self._locks = {}
        self._numbers = count()

    def start(self, hosts):
        shutil.copy(Path(__file__).with_name("app.py"), self.folder)
        (self.folder / "relay.toml").write_text(SETTINGS)
        self.server = own_server(self._new_folder(), **POSTGRES)
        self.callback(lambda: _discard(self.server))
        self.server.start()
        self.webhook = Webhook(self.folder / "arrived.webhook")
        self.callback(self.webhook.close)
        self.producers_link = self.enter_context(Proxy(self.server.url))
        for number in range(hosts):
            self.hosts.append(Host(self, f"host-{number}", skew=600 * (number - 1)))
        self.cli("migrate")
        for host in self.hosts:
            host.start()

    def lock(self, scope):
        """Faults overlap, but not on one thing."""
        return self._locks.setdefault(scope, threading.Lock())

    def admin(self):
        return psycopg.connect(self.server.url, autocommit=True)

    def holds(self, query, *parameters):
        """False while the database is away, too."""
        with suppress(psycopg.OperationalError), self.admin() as admin:
            return admin.execute(query, parameters).fetchone()[0]
        return False

    def cli(self, *arguments, **variables):
        done = subprocess.run(
            [sys.executable, "-m", "relay", *arguments], cwd=self.folder, capture_output=True, text=True,
            env=self.environment("command", self.server.url) | variables, timeout=600,
        )  # fmt: skip
        assert done.returncode == 0, done.stderr
        return done.stdout

    def environment(self, name, database_url):
        return inherited_environment() | {
            "DATABASE_URL": database_url,
            "RELAY_ROUTES__WEBHOOK__TO": f"{self.webhook.url}/{name}",
            "FAULTS_FOLDER": str(self.folder),
            "FAULTS_HOST": name,
            "PYTHONDONTWRITEBYTECODE": "",  # processes start by the hundred
            "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode"),
        }

    def add_standby(self):
        standby = synchronous_standby(self.server, self._new_folder())
        self.callback(standby.close)
        return standby

    def fail_over(self, standby):
        old, self.server = self.server, standby
        _discard(old)
        promote(standby)
        for link in (self.producers_link, *(host.link for host in self.hosts)):
            link.target(standby.url)

    def _new_folder(self):
        return self.folder / f"postgres-{next(self._numbers)}"


def _discard(server):
    server.stop("immediate")
    server.close()
    shutil.copy(server.directory / "log", server.directory.with_suffix(".log"))
    shutil.rmtree(server.directory)


class Host:
    """A place for one `relay run`, which is started again whenever it ends, as a platform would do."""

    def __init__(self, world, name, skew):
        self.name = name
        self.link = world.enter_context(Proxy(world.server.url))
        self.clock = FakeClock(world.folder / f"{name}.clock", skew)
        self.running = None
        self._world = world
        self._starts = count()

    def start(self):
        environment = self._world.environment(self.name, self.link.url) | self.clock.environment
        command, give_up_at = [sys.executable, "-m", "relay", "run"], time.monotonic() + 120
        while True:
            label = f"{self.name.removeprefix('host-')}.{next(self._starts)}"
            new = self.running = RunningHost(command, self._world.folder, environment, label)
            self._world.callback(new.kill)
            wait_until(lambda new=new: self._is_ready(new) or new.process.poll() is not None, 120)
            if new.process.poll() is None:
                return
            assert time.monotonic() < give_up_at, new.log
            time.sleep(0.3)  # it has refused to start on a database that is full or read-only

    def _is_ready(self, running):
        """Not from its log: under libfaketime, a line is lost if it has to wait for another."""
        events = self._world.folder / "events"
        ready = f'"host.ready", "host": "{self.name}", "pid": {running.pid},'
        return events.exists() and ready in events.read_text()

    def recent_jobs(self):
        with (self._world.folder / "started").open("a+") as started:
            started.seek(max(started.tell() - 4000, 0))
            return started.read()


def watch_end(running, how, end):
    """Calls `end`, which makes the host exit, and returns the evidence."""
    was_running = running.process.poll() is None
    children, began = running.descendants() if was_running else [], time.monotonic()
    if was_running:
        end()
    with suppress(subprocess.TimeoutExpired):
        running.process.wait(60)
    seconds = time.monotonic() - began
    with suppress(AssertionError):
        wait_until(lambda: not any(map(is_alive, children)), 10)
    survivors = [child for child in children if is_alive(child)]
    ending = {"how": how if was_running else "by itself", "code": running.process.poll(), "seconds": seconds}
    for survivor in survivors:
        survivor.kill()
    running.kill()
    return ending | {"survivors": len(survivors), "pids": [child.pid for child in children]}
