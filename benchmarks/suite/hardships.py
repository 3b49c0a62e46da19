"""What a scenario does to the database: slow commits, a slow link, an old snapshot."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.parse import quote, urlsplit

import psycopg

from benchmarks.suite.children import TrialError, spawn
from benchmarks.suite.contender import Stage


def slow_down(stage: Stage) -> dict[str, float]:
    """For the connections made from now on. Returns what a round trip and a commit then really take."""
    scenario = stage.scenario
    if not (scenario.commit_ms or scenario.link_ms):
        return {}
    # The server waits this long before each flush of its log, as it would for a slower disk.
    for setting in (f"commit_delay = {scenario.commit_ms * 1000}", "commit_siblings = 0"):
        stage.db.execute(f"ALTER DATABASE {stage.db.info.dbname} SET {setting}")
    if scenario.link_ms:
        stage.workers_dsn = _through_a_proxy(stage)
    with psycopg.connect(stage.workers_dsn, autocommit=True) as probe:
        probe.execute("CREATE TABLE probe ()")
        trip = _milliseconds(probe, "SELECT")
        return {"trip_ms": trip, "commit_ms": _milliseconds(probe, "INSERT INTO probe DEFAULT VALUES") - trip}


def _through_a_proxy(stage: Stage) -> str:
    server, script = stage.db.info, Path(__file__).with_name("proxy.py")
    arguments = [stage.folder / ".s.PGSQL.5432", server.host, str(server.port), str(stage.scenario.link_ms)]
    proxy = spawn(stage.stack, [sys.executable, "-I", script, *arguments], stdout=subprocess.PIPE)
    assert proxy.stdout
    with proxy.stdout:
        if not proxy.stdout.readline():
            raise TrialError("the proxy did not start")
    user = urlsplit(stage.dsn).netloc.rpartition("@")[0] or server.user
    return f"postgresql://{user}@{quote(str(stage.folder), safe='')}:5432/{server.dbname}"


def _milliseconds(probe: psycopg.Connection, statement: str) -> float:
    taken = []
    for _ in range(21):
        began = time.perf_counter()
        probe.execute(statement)
        taken.append((time.perf_counter() - began) * 1000)
    return median(taken)


@contextmanager
def old_snapshot(dsn: str) -> Iterator[None]:
    """Keeps vacuum from removing anything, as a long report or a backup does."""
    with psycopg.connect(dsn) as holder:
        holder.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        holder.execute("SELECT count(*) FROM pg_class")
        yield
