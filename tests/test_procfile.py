"""The checkout's Procfile, run as a platform would run it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.hosts import Project, RunningHost

PROCFILE = Path(__file__).parents[1] / "Procfile"
APP = """
@app.handler()
async def record(message):
    note(message, stage="started")
    await gate("finish")
    note(message, stage="finished")
"""


def test_release_prepares_an_empty_database_and_worker_relays_and_drains(tmp_path, empty_url):
    with psycopg.connect(empty_url, autocommit=True) as db:
        project = Project(tmp_path, empty_url, db)
        project.app(APP)
        del project.environment["RELAY_WORKERS"]
        path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        environment = project.environment | {"PATH": path, "WEB_CONCURRENCY": "2"}
        honcho = [sys.executable, "-m", "honcho", "start"]
        shutil.copy(PROCFILE, tmp_path)

        for _ in range(2):  # every deploy repeats it
            subprocess.run([*honcho, "release"], cwd=tmp_path, env=environment, check=True, timeout=60)
        assert db.execute("SELECT name FROM relay.route").fetchall() == [("record",)]

        dyno = RunningHost([*honcho, "worker"], tmp_path, environment, 0)
        project.hosts.append(dyno)
        try:
            project.wait_until(lambda: len(project.worker_pids(dyno)) == 2)
            processes = dyno.descendants()
            project.send(1, 2, key="one key")
            project.wait_for_notes(1)
            dyno.process.terminate()  # honcho passes it on to every process
            project.wait_until(lambda: "host.draining" in dyno.output)
            project.wait_until(lambda: project.count("heartbeat WHERE state = 'running'") == 0)
            project.write("finish")
            dyno.wait()
        finally:
            project.close()

        assert "Stopped cleanly" in dyno.output
        assert project.payloads(stage="started") == project.payloads(stage="finished") == [1]
        assert db.execute("SELECT size, attempts, worker FROM relay.run").fetchall() == [(1, 0, None)]
        project.wait_until(lambda: not any(map(is_running, processes)))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
