"""Real hosts in real processes, watched through their logs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import urllib.error
import urllib.request

import psutil
import pytest

from tests.support.waiting import wait_until

PREAMBLE = """\
import asyncio, ctypes, logging, os, pathlib, signal, sys, time
import pool

host = pool.Host("app")

def say(event, **fields):
    logging.getLogger("app").info(event, extra={"event": event, "pid": os.getpid(), **fields})

def first_time(name):
    try:
        os.mkdir(name)
    except FileExistsError:
        return False
    return True

async def appears(name):
    while not os.path.exists(name):
        await asyncio.sleep(0.01)

def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
"""
MAIN = '\nif __name__ == "__main__":\n    host.run()\n'


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Running:
    """A command in a process group of its own, with its stderr kept."""

    def __init__(self, command, folder, env, **options):
        self.folder = folder
        self._log = folder / f"stderr-{time.monotonic_ns()}.log"
        with self._log.open("wb") as log:
            options = {"cwd": folder, "stderr": log, **options}
            self.process = subprocess.Popen(command, env=os.environ | env, start_new_session=True, **options)
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text()

    @property
    def records(self):
        return [json.loads(line) for line in self.output.split("\n")[:-1] if line.startswith("{")]

    def events(self, name):
        return [record for record in self.records if record.get("event") == name]

    def wait_for(self, name, count=1):
        self.until(lambda: len(self.events(name)) >= count)
        return self.events(name)

    def until(self, condition):
        return wait_until(condition, explain=lambda: self.output)

    def touch(self, name):
        (self.folder / name).touch()

    def signal(self, number):
        self.process.send_signal(number)

    def exit_code(self):
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.exit_code()

    def children(self):
        return [child.pid for child in psutil.Process(self.pid).children()]

    def group_is_gone(self):
        def in_group(pid):
            with contextlib.suppress(ProcessLookupError):
                return os.getpgid(pid) == self.pid and not is_gone(pid)

        return not any(map(in_group, psutil.pids()))

    def get(self, path, port=None):
        port = port or self.wait_for("health.listening")[0]["port"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(f"http://127.0.0.1:{port}{path}", timeout=20)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()


@pytest.fixture
def run(tmp_path):
    started = []

    def run(*command, env={}, **options):  # noqa: B006
        started.append(Running([str(part) for part in command], tmp_path, env, **options))
        return started[-1]

    yield run
    for running in started:
        if running.process.poll() is None or not running.group_is_gone():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(running.pid, signal.SIGKILL)
        running.process.wait()


@pytest.fixture
def write_app(tmp_path):
    def write_app(source, main=MAIN):
        (tmp_path / "app.py").write_text(PREAMBLE + textwrap.dedent(source) + main)

    return write_app


@pytest.fixture
def launch(run, write_app):
    """Runs `source` as an app with one worker. Keywords are settings; `health=True` opens a port."""

    def launch(source, *, env={}, prefix=(), health=False, **settings):  # noqa: B006
        write_app(source)
        settings = {"workers": 1, **settings}
        if health:
            settings |= {"health__port": 0, "health__address": "127.0.0.1"}
        variables = {
            f"APP_{name.upper()}": str(value) for name, value in settings.items() if value is not None
        }
        return run(*prefix, sys.executable, "app.py", env=variables | env)

    return launch
