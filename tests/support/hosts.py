"""Real `relay` processes in a project folder of the test's own. Use the `project` fixture."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import psycopg

from relay.store.schema import migrate_sync
from tests.support.clocks import clean_up_after
from tests.support.waiting import wait_until

# What every test app starts with. `note` appends to the file that `Project.notes` reads.
PREAMBLE = """
import asyncio, json, os, signal, sys, time
from pathlib import Path
import pool, relay

app = relay.App()
HERE = Path(__file__).parent

def note(message=None, **fields):
    if message is not None:
        fields = dict(id=message.id_text, topic=message.topic, key=message.key, attempt=message.attempt,
                      payload=message.body.hex() if message.binary else json.loads(message.body)) | fields
    with open(HERE / "notes", "ab", buffering=0) as notes:
        notes.write(json.dumps(fields | {"pid": os.getpid(), "at": time.monotonic()}).encode() + b"\\n")

async def gate(name):
    while not (HERE / name).exists():
        await asyncio.sleep(0.01)
"""


def inherited_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith(("RELAY_", "WEB_CONCURRENCY"))}


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class RunningHost:
    def __init__(self, command, folder, environment, number):
        self._log, self._output = folder / f"host-{number}.log", folder / f"host-{number}.out"
        with self._log.open("wb") as log, self._output.open("wb") as output:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=log,
                start_new_session=True,
            )  # fmt: skip
        self.pid = self.process.pid
        self._has_fake_clock = "FAKETIME_TIMESTAMP_FILE" in environment

    @property
    def log(self):
        return self._log.read_text()

    @property
    def output(self):
        return self._output.read_text()

    def events(self, name):
        lines = [line for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [record for record in map(json.loads, lines) if record.get("event") == name]

    def wait_for_event(self, name, count=1):
        wait_until(lambda: len(self.events(name)) >= count, explain=lambda: self.log)
        return self.events(name)[count - 1]

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal_all(self, number):
        """To the parent and to every worker, as Heroku and systemd do."""
        for process in [psutil.Process(self.pid), *self.descendants()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait(self, timeout=40):
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"The host is still running after {timeout} s.\n{self.log}") from None

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        """The whole host vanishes."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.signal_all(signal.SIGKILL)
            self.process.wait()
        if self._has_fake_clock:
            self._has_fake_clock = False
            clean_up_after(self.pid)


class Project:
    def __init__(self, folder: Path, database_url, db):
        self.folder = folder
        self.db = db
        self.hosts = []
        self.environment = inherited_environment() | {"DATABASE_URL": database_url, "RELAY_WORKERS": "1"}

    def write(self, name, text=""):
        (self.folder / name).write_text(textwrap.dedent(text))

    def settings(self, text):
        self.write("relay.toml", text)

    def app(self, text):
        """Writes app.py, which later commands use without being told."""
        self.write("app.py", PREAMBLE + textwrap.dedent(text))
        self.environment["RELAY_APP"] = "app:app"

    def cli(self, *arguments, check=True, input=None, **settings):
        """Runs a command to its end. Keyword arguments are settings, passed as RELAY_ variables."""
        done = subprocess.run(
            [sys.executable, "-m", "relay", *map(str, arguments)], cwd=self.folder,
            env=self._environment(settings), input=input or "", capture_output=True, text=True, timeout=90,
        )  # fmt: skip
        assert not check or done.returncode == 0, done.stderr
        return done

    def json(self, *arguments, **settings):
        return json.loads(self.cli(*arguments, "--json", **settings).stdout)

    def drain(self, *arguments, **settings):
        return self.cli("run", "--until-empty", *arguments, **settings)

    def spawn(self, *arguments, prefix=(), clock=None, **settings):
        """Starts any command, and does not wait for it."""
        environment = self._environment(settings) | (clock.environment if clock else {})
        command = [*prefix, sys.executable, "-m", "relay", *map(str, arguments)]
        self.hosts.append(RunningHost(command, self.folder, environment, len(self.hosts)))
        return self.hosts[-1]

    def start(self, *arguments, wait=True, prefix=(), clock=None, **settings):
        """Starts `relay run`, and waits until its workers have joined."""
        host = self.spawn("run", *arguments, prefix=prefix, clock=clock, **settings)
        if wait:
            workers = int(self._environment(settings)["RELAY_WORKERS"])
            self.wait_until(lambda: len(self.worker_pids(host)) >= workers)
        return host

    def worker_pids(self, host):
        assert host.process.poll() is None, host.log
        joined = {pid for (pid,) in self.db.execute("SELECT pid FROM relay.heartbeat")}
        return sorted(joined & {process.pid for process in host.descendants()})

    def send(self, *payloads, topic="test", key=None):
        """Enqueues the payloads in one transaction, and returns their ids as text."""
        rows = self.db.execute(
            "INSERT INTO relay.outbox (topic, key, payload)"
            " SELECT %s, %s, payload FROM json_array_elements(%s::json) payload RETURNING id::text",
            [topic, key, json.dumps(payloads)],
        )
        return [id for (id,) in rows]

    def notes(self, **matching):
        path = self.folder / "notes"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note for note in map(json.loads, lines) if matching.items() <= note.items()]

    def payloads(self, **matching):
        return [note["payload"] for note in self.notes(**matching)]

    def wait_for_notes(self, count, **matching):
        self.wait_until(lambda: len(self.notes(**matching)) >= count)
        return self.notes(**matching)

    def count(self, rows):
        """`count("run WHERE attempts > 0")`"""
        return self.db.execute(f"SELECT count(*) FROM relay.{rows}").fetchone()[0]

    def wait_until_settled(self):
        """Until the outbox is empty and nothing is owed but what dead letters hold."""
        owed = "SELECT EXISTS (SELECT FROM relay.outbox UNION ALL SELECT FROM relay.run WHERE isfinite(due))"
        self.wait_until(lambda: not self.db.execute(owed).fetchone()[0])

    def wait_until(self, condition, timeout=40):
        return wait_until(
            condition, timeout, explain=lambda: "\n".join(host.log[-6000:] for host in self.hosts)
        )

    def close(self):
        for host in self.hosts:
            host.kill()

    def _environment(self, settings):
        return self.environment | {f"RELAY_{name.upper()}": str(value) for name, value in settings.items()}


@contextlib.contextmanager
def project_on(url, folder):
    """A project on a server of the test's own. After a restart, `project.db` needs connecting again."""
    migrate_sync(url)
    project = Project(folder, url, psycopg.connect(url, autocommit=True))
    try:
        yield project
    finally:
        project.close()
        project.db.close()


def first_arrivals(notes):
    """Each key's payloads in the order in which they first arrived."""
    arrived = {}
    for note in notes:
        arrived.setdefault(note["key"], {}).setdefault(note["payload"])
    return {key: list(payloads) for key, payloads in arrived.items()}
