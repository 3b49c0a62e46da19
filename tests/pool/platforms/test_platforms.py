import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import types
from pathlib import Path

import psutil
import pytest

import pool
from pool.lifetime import Event
from pool.platforms import windows
from pool.platforms.resources import default_workers
from tests.support.validators import validator

SERVICE = """
@host.service(per="worker", spare=True)
class Service(pool.BackgroundService):
    async def run(self, stopping):
        say("working")
        async with stopping.interrupt():
            await appears("fail")
            raise KeyError("broken")

    async def stop(self):
        await asyncio.to_thread(say, "flushed")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="systemd")
@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_ready_status_watchdog_reloading_and_stopping(launch, tmp_path_factory, abstract):
    name = f"@pool-test-{os.getpid()}" if abstract else str(tmp_path_factory.mktemp("n") / "s")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.bind(name.replace("@", "\0"))
        notify.settimeout(30)
        app = launch(SERVICE, env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "300000"})

        def hear(line):
            while line not in notify.recv(4096).decode().split("\n"):
                pass

        hear("READY=1")
        assert len(app.children()) == 1
        hear("STATUS=Workers running: 1")
        hear("WATCHDOG=1")
        app.signal(signal.SIGHUP)
        hear("RELOADING=1")
        hear("READY=1")
        app.signal(signal.SIGTERM)
        hear("STOPPING=1")
        assert app.exit_code() == 0


def test_a_dead_notify_socket_is_harmless(launch, tmp_path):
    app = launch("", env={"NOTIFY_SOCKET": str(tmp_path / "absent"), "WATCHDOG_USEC": "nonsense"})
    app.wait_for("host.ready")
    assert app.stop() == 0


def test_a_unit_keeps_odd_arguments_literal_and_outlasts_the_drain():
    unit = pool.systemd_unit(
        "orders", ["/bin/x", 'a "b"\n$c%d'], directory=Path("/srv/5%"), shutdown_timeout=60
    )
    assert 'ExecStart=/bin/x "a \\x22b\\x22\\x0a$$c%%d"\n' in unit
    assert "WorkingDirectory=/srv/5%%\n" in unit and "TimeoutStopSec=65\n" in unit
    with pytest.raises(ValueError, match="control characters"):
        pool.systemd_unit("orders\nUser=root", ["/bin/x"], directory=Path("/srv"))


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "orders.service"
    unit.write_text(
        pool.systemd_unit("orders", [sys.executable, "my app.py"], directory=tmp_path, user="orders")
    )
    verify = subprocess.run(
        [validator("systemd-analyze"), "verify", "--recursive-errors=no", unit], capture_output=True
    )
    assert verify.returncode == 0, verify.stderr


def test_as_pid_1_it_drains_on_sigterm(launch):
    unshare = [validator("unshare"), "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    app = launch(SERVICE, prefix=unshare)
    assert app.wait_for("host.ready")[0]["pid"] == 1
    psutil.Process(app.pid).children()[0].terminate()
    assert app.exit_code() == 0
    assert app.events("flushed")


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({}, 64),
        ({"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, 64),
        ({"a/b/cpu.max": "250000 100000"}, 3),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "10000 100000"}, 1),
        ({"memory.max": 512 * 2**20}, 3),
        ({"memory.max": 64 * 2**20}, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 2),
        ({"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 64),
        ({"memory/c/memory.limit_in_bytes": 2**30}, 7),
    ],
)
def test_the_default_worker_count_fits_the_containers_cpus_and_memory(tmp_path, monkeypatch, files, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "2:cpu,cpuacct:/c\n1:memory:/c\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert default_workers(tmp_path) == workers


def test_a_service_that_fails_takes_its_web_server_down(run, write_app):
    write_app(SERVICE + "import fastapi\napp = fastapi.FastAPI(lifespan=host.lifespan)\n")
    app = run(sys.executable, "-m", "uvicorn", "--host", "127.0.0.1", "--port", "0", "app:app")
    app.until(lambda: "Uvicorn running" in app.output)
    app.touch("fail")
    assert app.exit_code() != 0
    assert app.events("service.failed") and app.events("flushed")


def test_a_thread_beside_a_wsgi_app_starts_real_spares_and_drains_at_exit(run, write_app):
    source = """
@host.service(per="supervisor")
class Spares(pool.BackgroundService):
    def __init__(self, workers: pool.Workers):
        workers.start_spare()

host.start_thread()
"""
    main = """
if __name__ == "__main__":
    from wsgiref.simple_server import demo_app, make_server

    server = make_server("127.0.0.1", 0, demo_app)
    say("serving", port=server.server_port)
    server.handle_request()
"""
    write_app(SERVICE + source, main)
    app = run(sys.executable, "app.py")
    assert sorted(record["pid"] for record in app.wait_for("working", 2)) == sorted(
        [app.pid, *app.children()]
    )
    assert app.get("/", app.wait_for("serving")[0]["port"])[0] == 200
    assert app.exit_code() == 0
    assert len(app.events("flushed")) == 2 and app.group_is_gone()


def test_a_thread_that_cannot_start_raises_in_its_caller(tmp_path):
    host = pool.Host(root=tmp_path)
    host.service()(type("Broken", (pool.BackgroundService,), {"start": lambda self: 1 / 0}))
    with pytest.raises(pool.StartError, match="Broken failed to start"):
        host.start_thread()


def test_a_windows_service_reports_each_state_and_its_failure_to_a_mock_of_pywin32(monkeypatch):
    states, event_log, hosted = [], [], []
    seen = {state: threading.Event() for state in ("starting", "running", "stopping", "stopped")}

    class ServiceFramework:
        def __init__(self, arguments):
            hosted.append(self)

        def ReportServiceStatus(self, state, waitHint=0, win32ExitCode=0, svcExitCode=0):
            states.append((state, svcExitCode))
            seen[state].set()

    modules = {
        "pywintypes": {"error": OSError},
        "win32serviceutil": {"ServiceFramework": ServiceFramework},
        "win32service": {
            "SERVICE_START_PENDING": "starting",
            "SERVICE_RUNNING": "running",
            "SERVICE_STOP_PENDING": "stopping",
            "SERVICE_STOPPED": "stopped",
        },
        "servicemanager": {
            "Initialize": lambda *_: None,
            "PrepareToHostSingle": hosted.append,
            "StartServiceCtrlDispatcher": lambda: hosted[0](["orders"]).SvcRun(),
            "LogErrorMsg": event_log.append,
        },
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setenv("POOL_WINDOWS_SERVICE", "")

    def supervise(attach):
        ready, stopping = Event(), Event()
        attach(types.SimpleNamespace(ready=ready, stopping=stopping, stop=stopping.set))
        seen["starting"].wait(30)
        ready.set()
        seen["running"].wait(30)
        hosted[1].SvcShutdown()
        seen["stopping"].wait(30)
        logging.getLogger("app").error("It broke")
        return 3

    assert windows.run_if_service("orders", supervise) == 3
    assert list(dict.fromkeys(states)) == [("starting", 0), ("running", 0), ("stopping", 0), ("stopped", 3)]
    assert event_log == ["It broke"]


@pytest.mark.parametrize("target", [["app.py"], ["-m", "app"]])
def test_the_windows_services_launcher_runs_an_app_from_its_folder(run, write_app, tmp_path, target):
    write_app(SERVICE)
    app = run(sys.executable, "-m", "pool.platforms.windows", tmp_path, *target, cwd="/")
    app.wait_for("working")
    assert app.stop() == 0


@pytest.mark.skipif(os.name == "nt", reason="would install a service")
def test_installing_a_windows_service_elsewhere_says_what_it_needs():
    with pytest.raises(pool.StartError, match="needs Windows"):
        pool.install_windows_service("orders", ["app.py"], directory=Path())
