"""What a fault run starts: PostgreSQL, a webhook receiver, and hosts behind a proxy each."""

import json
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import psycopg

from tests.faults.moving import BRISK
from tests.faults.webhook import Webhook
from tests.support.clocks import FakeClock, can_fake_clocks
from tests.support.hosts import RunningHost, inherited_environment, is_alive
from tests.support.proxy import Proxy
from tests.support.servers import own_server, promote, synchronous_standby
from tests.support.waiting import wait_until

WORKERS = 2
HEARTBEAT_TIMEOUT = 3
SHUTDOWN_TIMEOUT = 5
DATABASE_TIMEOUT = 3
WEBHOOK_TIMEOUT = 2
ROUTES = {
    "coroutine": ["order.*", "refund"],
    "thread": ["refund"],
    "webhook": ["order.paid", "refund"],
    "job": ["job"],
    "once": ["refund"],
    "deployed": ["order.paid"],
    "poison": ["poison"],
    "late": ["unrouted"],
}
# The timeouts are short, so that faults of a few seconds outlast them. Retention runs all the time.
SETTINGS = f"""
app = "app:app"
workers = {WORKERS}
heartbeat_timeout = {HEARTBEAT_TIMEOUT}
shutdown_timeout = {SHUTDOWN_TIMEOUT}
database_timeout = {DATABASE_TIMEOUT}
transactions = 2
retention_size = "4MB"

[health]
address = "127.0.0.1"
port = 0

[routes.webhook]
topics = {json.dumps(ROUTES["webhook"])}
timeout = {WEBHOOK_TIMEOUT}
concurrency = 16
backoff = 0.1
backoff_max = 1
max_attempts = 1000
"""
POSTGRES = BRISK | {"max_connections": 90, "max_wal_size": "128MB", "autovacuum_naptime": "10s"}
APPLICATION = """
CREATE TABLE business (transaction integer PRIMARY KEY);
CREATE TABLE effect (id uuid NOT NULL, nonce uuid PRIMARY KEY DEFAULT gen_random_uuid());
CREATE TABLE disk_is_full (it_is boolean PRIMARY KEY);
CREATE FUNCTION need_room() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF EXISTS (SELECT FROM public.disk_is_full) THEN
        RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER need_room BEFORE INSERT ON relay.message EXECUTE FUNCTION need_room();
"""
CONNECTIONS = "SELECT application_name, count(*) FROM pg_stat_activity WHERE usename = 'hosts' GROUP BY 1"
IS_REPAIRED = "SELECT relay.last_position() >= coalesce(max(position), 0) FROM relay.outbox"


class World(ExitStack):
    def __init__(self, folder, slack):
        """With `slack`, the application waits that long before it looks for a deadlock."""
        super().__init__()
        self.has_clocks = can_fake_clocks()
        self._settings = POSTGRES | {"deadlock_timeout": f"{max(slack, 1):.0f}s"}
        self._passwords = {"hosts": secrets.token_hex(12), "shop": secrets.token_hex(12)}
        self.folder = folder
        self.hosts = []
        self.producers = None
        self._locks = {}
        self._numbers = count()

    def start(self, hosts):
        shutil.copy(Path(__file__).with_name("app.py"), self.folder)
        (self.folder / "relay.toml").write_text(SETTINGS)
        self.server = self.add_server()
        self.webhook = Webhook(self.folder / "arrived.webhook")
        self.callback(self.webhook.close)
        self.producers_link = self.enter_context(Proxy(self.server.url))
        for number in range(hosts):
            self.hosts.append(Host(self, f"host-{number}", skew=600 * (number - 1)))
        self.rotate_password()
        self.migrate("old")
        with self.admin() as admin:
            admin.execute(APPLICATION)
        for host in self.hosts:
            host.start()
        self._count_connections()

    def add_server(self):
        server = own_server(self._new_folder(), **self._settings)
        self.callback(_discard, server)
        server.start()
        with psycopg.connect(server.url, autocommit=True) as admin:
            for role, password in self._passwords.items():
                admin.execute(f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{password}'")
            admin.execute("ALTER ROLE hosts SET deadlock_timeout = '1s'")
        return server

    def url_for(self, role, link):
        address = urlsplit(link.url)
        return address._replace(netloc=f"{role}:{self._passwords[role]}@127.0.0.1:{address.port}").geturl()

    def rotate_password(self):
        password = self._passwords["hosts"] = secrets.token_hex(12)
        with self.admin() as admin:
            admin.execute(f"ALTER ROLE hosts PASSWORD '{password}'")
        for host in self.hosts:
            self._write(
                f"{host.name}.url", f"{self.url_for('hosts', host.link)}&application_name={host.name}"
            )

    def set_release(self, name, release):
        self._write(f"{name}.release", release)

    def migrate(self, release):
        """Tries again while another fault keeps the database away."""
        self.set_release("command", release)

        def attempt():
            with self.lock("reindexing"):
                return self._command("migrate").returncode == 0

        wait_until(attempt, 180)

    def note(self, name, **record):
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def note_harm(self, text):
        self.note("harm", text=text)

    @contextmanager
    def fault(self, kind, scope, alone=False):
        with self.lock(scope):
            record = {"kind": kind, "scope": scope, "alone": alone, "began": time.monotonic()}
            yield record
            self.note("faults", **record, ended=time.monotonic())

    def lock(self, scope):
        """Faults overlap, but not on one thing."""
        return self._locks.setdefault(scope, threading.Lock())

    def connect(self):
        return psycopg.connect(self.server.url, autocommit=True)

    def admin(self):
        """Waits for the last fault's connections to have gone."""

        def attempt():
            with suppress(psycopg.OperationalError):
                return self.connect()

        return wait_until(attempt, 120)

    def holds(self, query, *parameters):
        """False while the database is away, too."""
        with suppress(psycopg.OperationalError), self.connect() as admin:
            return admin.execute(query, parameters).fetchone()[0]
        return False

    def cli(self, *arguments, **variables):
        done = self._command(*arguments, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def complaint(self, *arguments):
        """What a command says, if it fails."""
        done = self._command(*arguments)
        return done.stdout + done.stderr if done.returncode else ""

    def _command(self, *arguments, **variables):
        return subprocess.run(
            [sys.executable, "-m", "relay", *arguments], cwd=self.folder, capture_output=True, text=True,
            env=self.environment("command") | {"DATABASE_URL": self.server.url} | variables, timeout=600,
        )  # fmt: skip

    def environment(self, name):
        inherited = {key: value for key, value in inherited_environment().items() if key != "DATABASE_URL"}
        return inherited | {
            "RELAY_ROUTES__WEBHOOK__TO": f"{self.webhook.url}/{name}",
            "FAULTS_FOLDER": str(self.folder),
            "FAULTS_HOST": name,
            "PYTHONDONTWRITEBYTECODE": "",  # processes start by the hundred
            "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode"),
        }

    def add_standby(self):
        standby = synchronous_standby(self.server, self._new_folder())
        self.callback(_discard, standby)
        return standby

    def fail_over(self, standby):
        old, self.server = self.server, standby
        _discard(old)
        promote(standby)
        for link in (self.producers_link, *(host.link for host in self.hosts)):
            link.target(standby.url)

    def move_to(self, new):
        """The hosts first, as docs/moving.md says."""
        old, self.server = self.server, new
        _discard(old)
        for host in self.hosts:
            host.link.target(new.url)
        wait_until(lambda: self.holds(IS_REPAIRED) or time.sleep(0.1), 120)
        self.producers_link.target(new.url)

    def _count_connections(self):
        def keep_counting():
            while not ending.wait(0.3):
                with suppress(psycopg.Error), self.connect() as admin:
                    counts = dict(admin.execute(CONNECTIONS).fetchall())
                    self.note("connections", at=time.monotonic(), counts=counts)

        ending, counter = threading.Event(), threading.Thread(target=keep_counting)
        counter.start()
        self.callback(counter.join)
        self.callback(ending.set)

    def _write(self, name, text):
        (self.folder / f"{name}.draft").write_text(text)
        (self.folder / f"{name}.draft").replace(self.folder / name)

    def _new_folder(self):
        return self.folder / f"postgres-{next(self._numbers)}"


def _discard(server):
    if not server.directory.exists():
        return
    server.stop("immediate")
    server.close()
    shutil.copy(server.directory / "log", server.directory.with_suffix(".log"))
    shutil.rmtree(server.directory)


class Host:
    """A place for one `relay run`, which is started again whenever it ends, as a platform would do."""

    def __init__(self, world, name, skew):
        self.name = name
        self.link = world.enter_context(Proxy(world.server.url))
        self.clock = FakeClock(world.folder / f"{name}.clock", skew) if world.has_clocks else None
        world.set_release(name, "old")
        self.running = None
        self._world = world
        self._starts = count()

    def start(self):
        environment = self._world.environment(self.name) | (self.clock.environment if self.clock else {})
        environment["DATABASE_URL_FILE"] = str(self._world.folder / f"{self.name}.url")
        command, give_up_at = [sys.executable, "-m", "relay", "run"], time.monotonic() + 120
        while True:
            label = f"{self.name.removeprefix('host-')}.{next(self._starts)}"
            new = self.running = RunningHost(command, self._world.folder, environment, label)
            self._world.callback(new.kill)
            wait_until(lambda new=new: self._times_ready(new) or new.process.poll() is not None, 120)
            if new.process.poll() is None:
                return
            assert time.monotonic() < give_up_at, new.log
            time.sleep(0.3)  # it has refused to start on a database that is full or read-only

    def reload(self):
        before = self._times_ready(self.running)
        self.running.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self._times_ready(self.running) > before, 120, explain=lambda: self.running.log)

    def _times_ready(self, running):
        """Not from its log: under libfaketime, a line is lost if it has to wait for another."""
        events = self._world.folder / "events"
        ready = f'"host.ready", "host": "{self.name}", "pid": {running.pid},'
        return events.read_text().count(ready) if events.exists() else 0

    def metrics(self):
        events = map(json.loads, (self._world.folder / "events").read_text().split("\n")[:-1])
        [port] = [event["port"] for event in events if "port" in event and event["pid"] == self.running.pid]
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics", timeout=60) as page:
            return page.read().decode()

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
