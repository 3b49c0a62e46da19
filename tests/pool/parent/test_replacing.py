import signal

import pytest

VERSIONED = """
VERSION = 1

class Versioned(pool.BackgroundService):
    async def start(self):
        say("start", version=VERSION, kind=type(self).__name__)

    async def stop(self):
        say("stop", version=VERSION, kind=type(self).__name__)

@host.service(per="worker")
class Each(Versioned): ...
"""
ONCE = "@host.service()\nclass Once(Versioned): ...\n"


def history(app, kind):
    return [(record["event"], record["version"]) for record in app.records if record.get("kind") == kind]


def test_sighup_brings_fresh_code_and_settings_with_no_gap_and_no_overlap_per_host(
    launch, write_app, tmp_path
):
    (tmp_path / "app.toml").write_text("workers = 3")
    app = launch(VERSIONED + ONCE, workers=None)
    app.wait_for("host.ready")
    write_app(VERSIONED.replace("VERSION = 1", "VERSION = 2") + ONCE)
    (tmp_path / "app.toml").write_text("workers = 2")
    app.signal(signal.SIGHUP)
    app.wait_for("stop", 4)
    app.wait_for("host.ready", 2)
    assert history(app, "Once") == [("start", 1), ("stop", 1), ("start", 2)]
    running = [0]
    for event, _ in history(app, "Each"):
        running.append(running[-1] + (1 if event == "start" else -1))
    assert min(running[3:]) == running[-1] == 2
    assert history(app, "Each").count(("start", 2)) == 2


def test_sighups_in_quick_succession_end_on_the_newest_code(launch, write_app):
    slow = "if __name__ != '__main__':\n    first_time(f'importing{VERSION}'); time.sleep(0.2)\n"
    source = VERSIONED.replace('@host.service(per="worker")', "") + ONCE + slow
    app = launch(source)
    app.wait_for("host.ready")
    for version in (2, 3):
        write_app(source.replace("VERSION = 1", f"VERSION = {version}"))
        app.signal(signal.SIGHUP)
        app.until((app.folder / f"importing{version}").exists)
    app.until(lambda: history(app, "Once")[-1] == ("start", 3))
    assert len(app.children()) == 1


def test_a_reload_with_broken_code_or_settings_leaves_the_old_workers_running(launch, write_app, tmp_path):
    app = launch(VERSIONED + ONCE)
    app.wait_for("host.ready")
    before = sorted(app.children())
    (tmp_path / "app.toml").write_text("shutdown_timeout = 'soon'")
    app.signal(signal.SIGHUP)
    assert "shutdown_timeout" in app.wait_for("host.reload_failed")[0]["message"]
    (tmp_path / "app.toml").unlink()
    write_app("def (")
    app.signal(signal.SIGHUP)
    assert "SyntaxError" in app.wait_for("worker.start_failed")[0]["message"]
    app.wait_for("host.ready", 2)
    assert sorted(app.children()) == before and not app.events("stop")


def test_the_reload_setting_follows_file_changes(launch, write_app):
    app = launch(VERSIONED, reload="true")
    app.wait_for("host.ready")
    write_app(VERSIONED.replace("VERSION = 1", "VERSION = 2"))
    app.until(lambda: ("start", 2) in history(app, "Each"))
    assert app.stop() == 0


@pytest.mark.parametrize(("limit", "value"), [("age", "300ms"), ("messages", 100), ("memory", "60MB")])
def test_a_worker_past_a_limit_is_drained_and_replaced(launch, limit, value):
    source = """
@host.service(per="worker")
class Grows(pool.BackgroundService):
    def __init__(self, worker: pool.Worker):
        self.worker, self.held = worker, b"x" * 60_000_000

    async def run(self, stopping):
        while await stopping.sleep(0.01):
            self.worker.count(10)
"""
    app = launch(VERSIONED + source, **{f"recycle__{limit}": value})
    app.wait_for("start", 2)
    app.wait_for("stop")
    assert f"recycle.{limit}" in app.wait_for("worker.retiring")[0]["message"]
    assert not app.events("worker.crashed")
