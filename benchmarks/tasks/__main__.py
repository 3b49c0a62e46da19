"""Drains a backlog of tasks with two processes, and prints tasks a second.

    python -m benchmarks.tasks --peers-python VENV/bin/python

Run it on Python 3.12 or later with Django 6. VENV has: celery[redis] dramatiq[redis] hiredis django
psycopg[binary]. PostgreSQL commits durably. Redis, which must be on PATH, saves nothing. Both are private,
and reached by Unix sockets. A rate leaves out the first fifth of the tasks, and so the workers' start.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from benchmarks.suite.children import TrialError, spawn
from relay.embedded import EmbeddedPostgres
from relay.store.schema import migrate_sync
from relay.testing import throwaway_database

HERE = Path(__file__).parent
MARK_EVERY = 50  # as in work.py, which needs a trial's environment
SERVER = {"shared_buffers": "512MB", "min_wal_size": "1GB"}
TASK = """'django.tasks.default.default', json_build_object(
    'task', 'with_django_tasks.run', 'args', json_build_array('{}', n), 'kwargs', '{{}}'::json),
    '{{"task": "with_django_tasks.run"}}', 0"""


@dataclass(frozen=True)
class Trial:
    tasks: int
    against: str | None = None
    row: str | None = None
    """For the relay: a task's topic, payload, headers and priority, in SQL, from its number n."""
    app: str = "with_handlers:app"


TRIALS = {
    "celery nothing": Trial(4000),
    "dramatiq nothing": Trial(6000, "celery nothing"),
    "django nothing": Trial(30_000, "celery nothing", TASK.format("nothing"), "relay.django.worker:app"),
    "celery query": Trial(1000),
    "dramatiq query": Trial(1000, "celery query"),
    "django query": Trial(10_000, "celery query", TASK.format("query"), "relay.django.worker:app"),
    "plain": Trial(200_000, None, "'plain', to_json(n), NULL, 0"),
    "tracked": Trial(100_000, "plain", "'tracked', to_json(n), NULL, 0"),
    "job": Trial(50_000, "plain", "'job', to_json(n), NULL, 0"),
    "priorities": Trial(200_000, "plain", "'plain', to_json(n), NULL, n % 5"),
    "tenants": Trial(
        200_000, "plain", "'plain', to_json(n), jsonb_build_object('tenant', (n % 1000)::text), 0"
    ),
}
PEERS = {
    "celery": [
        "-m",
        "celery",
        "--quiet",
        "-A",
        "with_celery",
        "worker",
        "--concurrency=2",
        "--without-mingle",
    ],
    "dramatiq": ["-m", "dramatiq", "with_dramatiq", "--processes=2", "--threads=8"],
}


def measure(name: str, tasks: int, server_url: str, peers_python: str | None) -> float:
    trial = TRIALS[name]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        url = stack.enter_context(throwaway_database(server_url))
        marks, socket = folder / "marks", folder / "redis.sock"
        marks.touch()
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("RELAY_")}
        given = {
            "DATABASE_URL": url,
            "MARKS": marks,
            "REDIS_SOCKET": socket,
            "DJANGO_SETTINGS_MODULE": "work",
        }
        log = stack.enter_context((folder / "log").open("w"))
        options = {"cwd": HERE, "env": inherited | given, "stdout": log, "stderr": log}
        if trial.row:
            migrate_sync(url)
            with psycopg.connect(url, autocommit=True) as db:
                columns = "topic, payload, headers, priority"
                db.execute(
                    f"INSERT INTO relay.outbox ({columns}) SELECT {trial.row}"
                    f" FROM generate_series(1, {tasks}) n"
                )
                db.execute("VACUUM ANALYZE relay.outbox")
            command = [sys.executable, "-m", "relay", "run", trial.app, "--workers", "2"]
        else:
            peer, kind = name.split()
            redis = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", "", "--dir", folder]
            wait_for(socket.exists, spawn(stack, redis, **options), folder)
            subprocess.run([peers_python, f"with_{peer}.py", kind, str(tasks)], check=True, **options)
            command = [peers_python, *PEERS[peer]]
        wanted = tasks // MARK_EVERY - 1  # each of the two processes may stop short of a mark
        worker = spawn(stack, command, **options)
        wait_for(lambda: marks.read_bytes().count(b"\n") >= wanted, worker, folder)
        times = sorted(map(float, marks.read_text().split()))[wanted // 5 : wanted]
        if trial.row:  # until the database has recorded them all
            with psycopg.connect(url, autocommit=True) as db:
                wait_for(lambda: not db.execute("SELECT FROM relay.run LIMIT 1").rowcount, worker, folder)
            times[-1] = time.monotonic()
        return MARK_EVERY * (len(times) - 1) / (times[-1] - times[0])


def wait_for(condition, process: subprocess.Popen, folder: Path) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            raise TrialError(f"{process.args} did not finish:\n{(folder / 'log').read_text()[-3000:]}")
        time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"by default all: {', '.join(TRIALS)}")
    parser.add_argument("--peers-python", help="without it, Celery and Dramatiq are left out")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="times the usual backlogs")
    arguments = parser.parse_args()
    if unknown := set(arguments.trials) - TRIALS.keys():
        parser.error(f"no trial is named {min(unknown)!r}")
    names = [name for name in arguments.trials or TRIALS if TRIALS[name].row or arguments.peers_python]
    rates: dict[str, list[float]] = {name: [] for name in names}
    with EmbeddedPostgres(settings=SERVER) as server:
        for name in names * arguments.repeats:  # they take turns
            tasks = max(int(TRIALS[name].tasks * arguments.scale), 10 * MARK_EVERY)
            rates[name].append(measure(name, tasks, server.url, arguments.peers_python))
            print(f"{name}: {rates[name][-1]:,.0f}", file=sys.stderr)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    for name, rate in medians.items():
        against = TRIALS[name].against
        ratio = f"  {rate / medians[against]:.2f} x {against}" if against in medians else ""
        print(f"{name:18}{rate:>9,.0f} a second{ratio}")


if __name__ == "__main__":
    main()
