import os
import signal
import sys

import pytest

import pool

IDLE = """
@host.service(per="worker")
class Idle(pool.BackgroundService):
    async def run(self, stopping):
        say("working", modules=sorted(sys.modules), loop=type(asyncio.get_running_loop()).__module__)
"""


def errors(app):
    return [record["message"] for record in app.records if record["level"] == "error"]


def test_services_run_once_in_the_host_or_in_every_worker_and_never_in_the_parent(launch):
    app = launch(IDLE + "@host.every('1h', at_start=True)\ndef once():\n    say('once')\n", workers=2)
    pids = [record["pid"] for record in app.wait_for("working", 2) + app.wait_for("once")]
    assert sorted(pids) == sorted(app.children()) and len(pids) == 3
    assert app.stop() == 0


def test_a_worker_runs_on_uvloop_and_imports_neither_the_launcher_nor_unused_libraries(
    run, write_app, tmp_path
):
    write_app(IDLE)
    (tmp_path / "launcher.py").write_text("import click, pool\npool.load('app:host').run()\n")
    app = run(sys.executable, "launcher.py", env={"APP_WORKERS": "1"})
    (record,) = app.wait_for("working")
    assert record["loop"] == "uvloop"
    assert not {"click", "dotenv", "watchfiles", "http.server", "psycopg", "relay"} & set(record["modules"])


def test_an_empty_host_spawns_nothing(launch):
    app = launch("")
    app.wait_for("host.ready")
    assert app.children() == []
    assert app.stop() == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (IDLE + "    async def start(self):\n        1 / 0\n", "Idle failed to start: ZeroDivisionError"),
        (IDLE + "    def start(self):\n        sys.exit(4)\n", "SystemExit(4)"),
        (IDLE + "if __name__ != '__main__':\n    import not_installed\n", "No module named 'not_installed'"),
        (IDLE + "    def __init__(self, missing: pathlib.Path): ...\n", "Nothing provides Path"),
        (IDLE + "    def __init__(self, w: pool.Worker): w.reserve(65_537, 0)\n", "Lower the concurrency"),
        (IDLE + "host.run()\n", "under `if __name__ == '__main__':`"),
        (IDLE + "del host\nhost = pool.Host()\n" + IDLE + "[host, host := None][0].run()\n", "top level"),
        (
            IDLE + "@host.service(per='supervisor')\nclass S(pool.BackgroundService):\n"
            "    async def start(self):\n        raise pool.StartError('Run the migration.')\n",
            "Run the migration.",
        ),
    ],
    ids=["start", "exit", "import", "dependency", "slots", "no guard", "no name", "supervisor service"],
)
def test_an_app_that_cannot_start_says_why_once_and_exits_1(launch, source, cause):
    app = launch(source, workers=2)
    assert app.exit_code() == 1
    (error,) = errors(app)
    assert cause in error and "Traceback" not in app.output
    assert not app.events("working") and not app.events("host.ready")
    assert app.group_is_gone()


def test_a_bad_setting_is_one_line(launch):
    app = launch(IDLE, workers=0)
    assert app.exit_code() == 1
    (error,) = errors(app)
    assert "workers must be more than 0" in error


def test_a_worker_that_dies_at_every_start_makes_the_host_give_up(launch):
    quick = "import pool.parent.roster\npool.parent.roster.MOST_FAILED_STARTS = 3\n"
    app = launch(IDLE + quick + "if __name__ != '__main__':\n    os._exit(9)\n")
    assert app.exit_code() == 1
    assert errors(app)[-1].startswith("Giving up after 3 failed starts") and "exit code 9" in errors(app)[-1]


def test_a_replacement_that_cannot_start_is_tried_again(launch):
    app = launch(IDLE + "    def start(self):\n        assert not os.path.exists('outage')\n")
    (first,) = app.wait_for("working")
    app.wait_for("host.ready")
    app.touch("outage")
    os.kill(first["pid"], signal.SIGKILL)
    app.wait_for("worker.start_failed")
    (app.folder / "outage").unlink()
    app.wait_for("working", 2)


@pytest.mark.parametrize(("action", "code"), [("raise KeyError('late')", 1), ("self.lifetime.stop(7)", 7)])
def test_a_service_ends_the_whole_host_by_failing_or_asking(launch, action, code):
    app = launch(f"""{IDLE}
@host.service()
class Ends(pool.BackgroundService):
    def __init__(self, lifetime: pool.Lifetime):
        self.lifetime = lifetime

    def run(self, stopping):
        {action}
""")
    assert app.exit_code() == code
    assert ("KeyError: 'late'" in app.output) == (code == 1)


def test_a_host_started_from_another_folder_finds_its_settings(run, write_app, tmp_path):
    write_app(IDLE)
    (tmp_path / "app.toml").write_text("workers = 3")
    app = run(sys.executable, tmp_path / "app.py", cwd="/")
    assert app.wait_for("host.ready")[0]["workers"] == 3


def test_a_factorys_settings_are_found_beside_it_by_parent_and_children(run, write_app, tmp_path):
    source = """
        def make():
            made = pool.Host("made")
            made.every("1h", at_start=True)(show)
            return made

        def show(options: pool.HostOptions):
            say("options", timeout=options.shutdown_timeout)
    """
    write_app(source)
    (tmp_path / "made.toml").write_text("shutdown_timeout = 7")
    command = "import pool; pool.load('app:make').run()"
    app = run(sys.executable, "-c", command, cwd="/", env={"PYTHONPATH": str(tmp_path)})
    assert app.wait_for("options")[0]["timeout"] == 7


def test_configure_reaches_the_children_of_a_module_run_with_dash_m(run, write_app, tmp_path):
    main = """
if __name__ == "__main__":
    host.configure(config=pathlib.Path("other.toml"), overrides={"shutdown_timeout": 7})
    host.run()
"""
    source = """
        @host.every("1h", at_start=True)
        def show(options: pool.HostOptions):
            say("options", values=[options.shutdown_timeout, options.heartbeat_timeout])
    """
    write_app(source, main)
    (tmp_path / "other.toml").write_text("heartbeat_timeout = 9\nshutdown_timeout = 1")
    assert run(sys.executable, "-m", "app").wait_for("options")[0]["values"] == [7, 9]


def test_serve_supervises_processes_and_drains_when_cancelled(run, write_app):
    main = """
async def main():
    serving = asyncio.create_task(host.serve())
    await appears("cancel")
    serving.cancel()
    await asyncio.wait([serving])
    say("after", restored=signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)

if __name__ == "__main__":
    asyncio.run(main())
"""
    write_app(IDLE, main)
    app = run(sys.executable, "app.py", env={"APP_WORKERS": "1"})
    assert app.wait_for("working")[0]["pid"] != app.pid
    app.touch("cancel")
    assert app.exit_code() == 0
    assert [record["event"] for record in app.records[-2:]] == ["host.stopped", "after"]
    assert app.records[-1]["restored"]


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield (tmp_path / "loaded_app.py").write_text
    sys.modules.pop("loaded_app", None)


@pytest.mark.parametrize("path", ["loaded_app:host", "loaded_app.py:host", "loaded_app:make"])
def test_load_finds_a_host_or_calls_its_factory(module, path):
    module("import pool\nmake = lambda: pool.Host('found')\nhost = make()")
    assert pool.load(path).name == "found"


@pytest.mark.parametrize(
    ("source", "path", "cause"),
    [
        ("", "loaded_app", "Write it as module:attribute"),
        ("", ":host", "Write it as module:attribute"),
        ("", "no_such.app:host", "There is no module 'no_such.app'"),
        ("import pool\nhost = pool.Host()", "loaded_app:app", "Did you mean loaded_app:host?"),
        ("app = 3", "loaded_app:app", "not a host"),
        ("\nimport absent", "loaded_app:app", r"No module named 'absent' \(.*loaded_app.py, line 2\)"),
        ("def (", "loaded_app:app", "SyntaxError.*line 1"),
        ("raise SystemExit('no key')", "loaded_app:app", "no key"),
    ],
)
def test_load_names_what_is_wrong(module, source, path, cause):
    module(source)
    with pytest.raises(pool.StartError, match=cause):
        pool.load(path)


def test_every_public_name_can_be_imported_and_none_is_loaded_unasked(run):
    assert all(getattr(pool, name) for name in pool.__all__)
    code = "import pool, sys; sys.exit(any(name.startswith(('pool.', 'asyncio')) for name in sys.modules))"
    assert run(sys.executable, "-c", code).exit_code() == 0


def test_a_service_that_would_do_nothing_is_refused():
    class Misnamed(pool.BackgroundService):
        async def execute(self, stopping): ...

    with pytest.raises(pool.StartError, match="Misnamed would do nothing"):
        pool.Host().service()(Misnamed)


def test_gevents_patch_is_named(launch):
    app = launch("from gevent import monkey\nmonkey.patch_all()\n" + IDLE)
    assert app.exit_code() == 1
    assert "gevent monkey-patch" in app.events("host.failed")[0]["message"]
