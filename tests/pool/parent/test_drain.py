import os
import signal
import subprocess
import sys
import time

import pytest

BUSY = """
@host.service(per="worker")
class Busy(pool.BackgroundService):
    async def run(self, stopping):
        say("working")
        await stopping.wait()
        say("stopping")
        await appears("finish")
        say("finished")

    async def stop(self):
        say("flushed")
"""


@pytest.mark.parametrize("order", ["parent", "parent first", "children first"])
def test_sigterm_to_any_processes_twice_lets_work_finish_once(launch, order):
    app = launch(BUSY, workers=2)
    children = [record["pid"] for record in app.wait_for("working", 2)]
    targets = {"parent": [app.pid], "parent first": [app.pid, *children], "children first": children}[order]
    for pid in targets:
        os.kill(pid, signal.SIGTERM)
    app.wait_for("stopping", 2)
    for pid in [app.pid, *targets]:
        os.kill(pid, signal.SIGTERM)
    app.wait_for("host.draining")
    app.touch("finish")
    assert app.exit_code() == 0
    assert [len(app.events(name)) for name in ("working", "finished", "flushed")] == [2, 2, 2]
    assert app.records[-1]["message"] == "Stopped cleanly"
    assert app.group_is_gone()


def test_a_worker_that_alone_gets_sigterm_drains_and_is_replaced(launch):
    app = launch(BUSY)
    app.touch("finish")
    os.kill(app.wait_for("working")[0]["pid"], signal.SIGTERM)
    app.wait_for("working", 2)
    assert len(app.events("flushed")) == 1
    assert not app.events("worker.crashed")


def test_ctrl_c_drains_and_a_second_stops_at_once(launch):
    app = launch(BUSY, shutdown_timeout=600)
    app.wait_for("working")
    os.killpg(app.pid, signal.SIGINT)
    app.wait_for("stopping")
    assert app.process.poll() is None
    os.killpg(app.pid, signal.SIGINT)
    assert app.exit_code() == 130
    assert app.group_is_gone()
    assert "Traceback" not in app.output


def test_an_expired_drain_cancels_flushes_names_what_overran_and_ignores_threads(launch):
    hung_thread = """
@host.service(per="worker")
class Hung(pool.BackgroundService):
    async def run(self, stopping):
        await asyncio.to_thread(time.sleep, 600)
"""
    app = launch(BUSY + hung_thread, shutdown_timeout=0.2)
    app.wait_for("working")
    assert app.stop() == 0
    assert app.events("flushed") and not app.events("finished")
    assert app.records[-1]["message"] == "Stopped, but not cleanly: Busy.run overran; Hung.run overran"


def test_nothing_that_hangs_in_a_worker_or_the_parent_holds_up_the_exit(launch):
    app = launch(
        """
        @host.service(per="worker")
        class Frozen(pool.BackgroundService):
            async def run(self, stopping):
                say("working")
                hold_the_gil(600)

        @host.service(per="supervisor")
        class Unreachable(pool.BackgroundService):
            def __init__(self, workers: pool.Workers):
                workers.on_exit(lambda ended: say("exit", cause=ended.cause))

            async def run(self, stopping):
                await asyncio.to_thread(time.sleep, 600)
        """,
        shutdown_timeout=0,
    )
    app.wait_for("working")
    assert app.stop() == 0
    assert [record["cause"] for record in app.events("exit")] == ["stopped"]
    assert "had to be killed; Unreachable.run overran" in app.records[-1]["message"]


def test_a_log_handler_that_hangs_cannot_stall_the_supervisor(launch, tmp_path):
    app = launch("""
        class Hangs(logging.Handler):
            def emit(self, record):
                time.sleep(600)

        logging.getLogger("pool.supervisor").addHandler(Hangs())

        @host.service(per="worker")
        class Crashes(pool.BackgroundService):
            async def run(self, stopping):
                if first_time("crash"):
                    os._exit(1)
                say("replaced")
    """)
    app.wait_for("replaced")
    assert app.stop() == 0


def test_sigterm_at_any_moment_of_start_up_leaves_nothing_behind(run, write_app):
    main = "\nif __name__ == '__main__':\n    print(flush=True)\n    host.run()\n"
    write_app(BUSY.replace('await appears("finish")', ""), main)
    for step in range(8):
        app = run(sys.executable, "app.py", env={"APP_WORKERS": "2"}, stdout=subprocess.PIPE)
        with app.process.stdout as stdout:
            stdout.readline()
            time.sleep(step * 0.035)
            (os.killpg if step % 2 else os.kill)(app.pid, signal.SIGTERM)
            code = app.exit_code()
        # Before run() has its handlers there are no children, and the signal's default is right.
        assert code == 0 or (code == -signal.SIGTERM and not app.output)
        assert app.group_is_gone()
        assert all(record["level"] == "info" for record in app.records) and "Traceback" not in app.output


def test_a_stop_does_not_wait_for_a_slow_import(launch):
    app = launch(BUSY + "if __name__ != '__main__':\n    first_time('importing'); time.sleep(600)\n")
    app.until((app.folder / "importing").exists)
    assert app.stop() == 0
    assert app.records[-1]["message"] == "Stopped cleanly"


@pytest.mark.parametrize(
    "doing",
    [
        "if __name__ != '__main__':\n    first_time('there'); hold_the_gil(600)\n",
        "@host.every(0.01)\ndef idle():\n    first_time('there')\n",
        "@host.every(0.01)\ndef busy():\n    first_time('there'); hold_the_gil(600)\n",
    ],
    ids=["importing", "idle", "holding the GIL"],
)
def test_no_worker_outlives_a_killed_parent(launch, doing):
    app = launch(BUSY + doing)
    app.until((app.folder / "there").exists)
    assert app.children()
    app.signal(signal.SIGKILL)
    app.until(app.group_is_gone)


@pytest.mark.parametrize(("seconds", "timeout"), [(1.5, 60), (600, 0.5)])
def test_atexit_work_has_the_rest_of_the_drain_and_is_named_if_it_overruns(launch, seconds, timeout):
    source = f"""
    import atexit

    @host.service(per="worker")
    class Buffers(pool.BackgroundService):
        def start(self):
            atexit.register(lambda: (time.sleep({seconds}), say("flushed")))
    """
    app = launch(source, shutdown_timeout=timeout)
    app.wait_for("host.ready")
    assert app.stop() == 0
    last_word = app.events("host.stopped")[0]["message"]
    if seconds < timeout:
        assert app.events("flushed") and last_word == "Stopped cleanly"
    else:
        assert "atexit function overran" in last_word or "had to be killed" in last_word
