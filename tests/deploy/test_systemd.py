"""The unit that `relay service` prints, under a real systemd user instance of the test's own."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.validators import validator
from tests.support.waiting import wait_until

# In a cgroup of its own, since systemd takes charge of every process in the one where it starts.
ENTER = 'echo $$ > "$0/cgroup.procs" && exec "$@"'
BOOT = """
mount -t cgroup2 none /sys/fs/cgroup && mount -t tmpfs none /run && mkdir -p /run/systemd/system && exec "$@"
"""
SETTINGS = ("DATABASE_URL", "RELAY_APP", "RELAY_WORKERS")


class Systemd:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {
            "PATH": os.defpath,
            "HOME": str(folder),
            "XDG_RUNTIME_DIR": str(folder),
            "SYSTEMD_LOG_TARGET": "console",
            **dict.fromkeys(
                ("SYSTEMD_UNIT_PATH", "SYSTEMD_GENERATOR_PATH", "SYSTEMD_ENVIRONMENT_GENERATOR_PATH"),
                str(folder / "units"),
            ),
        }
        (folder / "units").mkdir()
        for target in ("default", "basic"):
            self.add(f"{target}.target", "[Unit]\nDescription=Empty\n")

    def add(self, name, text):
        (self.folder / "units" / name).write_text(text)

    def ctl(self, *arguments, check=True):
        command = [validator("systemctl"), "--user", *arguments]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=60)
        assert not check or done.returncode == 0, done.stderr + (self.folder / "log").read_text()
        return done.stdout.strip()

    def show(self, name):
        return self.ctl("show", "--value", "--property", name, "relay")


@pytest.fixture
def systemd():
    manager, unshare = validator("systemd"), validator("unshare")
    isolated = [unshare, "--mount", "--cgroup", "--propagation", "private"]
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    may_unshare = subprocess.run([*isolated, "true"], capture_output=True).returncode == 0
    if not (may_unshare and mounts and os.access(Path(mounts[0], own), os.W_OK)):
        pytest.skip("needs the right to make namespaces and a cgroup")
    cgroup = Path(tempfile.mkdtemp(prefix="relay-test-", dir=Path(mounts[0], own)))
    # A short path, for its sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Path(folder, "log").open("w") as log:
        instance = Systemd(Path(folder))
        command = ["sh", "-c", ENTER, cgroup, *isolated, "sh", "-c", BOOT, "boot", manager, "--user"]
        process = subprocess.Popen(command, env=instance.environment, stdout=log, stderr=log)
        try:
            wait_until(
                lambda: instance.ctl("is-active", "default.target", check=False) == "active",
                explain=lambda: instance.ctl("is-active", "default.target"),
            )
            yield instance
        finally:
            wait_until(lambda: remove(cgroup))
            process.wait()


def remove(cgroup):
    """Only systemd and what it started are in there."""
    for folder, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):  # its processes are still ending
            for pid in Path(folder, "cgroup.procs").read_text().split():
                os.kill(int(pid), signal.SIGKILL)
            Path(folder).rmdir()
    return not cgroup.exists()


def test_the_unit_starts_reloads_restarts_after_a_kill_and_drains(systemd, project):
    project.app("""
    @app.handler("*")
    async def work(message: relay.Message, stopping: pool.Stopping):
        note(message)
        if message.payload == "slow":
            await stopping.wait()
            note(finished=True)
    """)
    project.write(".env", "\n".join(f"{name}={project.environment[name]}" for name in SETTINGS))
    unit = project.cli("service", "--user", "nobody").stdout
    # A user instance cannot change user, and this one has no journal.
    log = project.folder / "service.log"
    systemd.add("relay.service", unit.replace("User=nobody", f"StandardError=append:{log}"))
    systemd.ctl("daemon-reload")

    def deliver(payload):
        project.send(payload)
        return project.wait_for_notes(1, payload=payload)[0]["pid"]

    systemd.ctl("start", "relay")
    assert project.count("route") == 1  # `start` has waited for READY
    first, main = deliver("first"), systemd.show("MainPID")
    wait_until(lambda: systemd.show("StatusText") == "Workers running: 1")

    systemd.ctl("reload", "relay")
    project.wait_until(lambda: not project.count(f"heartbeat WHERE pid = {first}"))
    assert deliver("reloaded") != first and systemd.show("MainPID") == main

    project.wait_until_settled()
    systemd.ctl("kill", "--kill-who=main", "--signal=KILL", "relay")
    wait_until(lambda: (systemd.show("NRestarts"), systemd.show("ActiveState")) == ("1", "active"))

    deliver("slow")
    systemd.ctl("stop", "relay")
    assert project.notes(finished=True) and systemd.show("Result") == "success"
    assert "Stopped cleanly" in log.read_text()
