"""A recycled or stuck worker is replaced at once, and lives on for its healthy work."""

import os
import signal
import sys

import pytest

from tests.pool.conftest import is_gone

# The file "retire-PID" or "stick-PID" makes a worker leave, and "finish-PID" ends its work.
BUSY = """
@host.service(per="supervisor")
class Exits(pool.BackgroundService):
    def __init__(self, workers: pool.Workers):
        workers.on_exit(lambda ended: say("exit", of=ended.pid, cause=ended.cause, overdue=ended.overdue))

@host.service(per="worker")
class Busy(pool.BackgroundService):
    def __init__(self, worker: pool.Worker):
        self.worker, self.slots = worker, worker.reserve(2, 7)
        worker.retiring.on_set(lambda: say("retiring"))

    async def run(self, stopping):
        self.slots.deadlines[0] = time.monotonic() + 600
        say("working")
        while not os.path.exists(f"finish-{os.getpid()}"):
            if not await stopping.sleep(0.01):
                return say("cut_short")
            for how in ("retire", "stick", "block"):
                if os.path.exists(f"{how}-{os.getpid()}") and first_time(f"{how}-{os.getpid()}-seen"):
                    self.slots.deadlines[1] = 0 if how == "retire" else time.monotonic()
                    while how == "block" and not os.path.exists(f"finish-{os.getpid()}"):
                        time.sleep(0.01)
                    self.worker.retire("it was told to", stuck=how != "retire")
                    await asyncio.sleep(0.3)
                    say("asked", retiring=self.worker.retiring.is_set())
        self.slots.deadlines[0] = 0
        say("finished")
        await stopping.wait()
"""


@pytest.mark.parametrize(("how", "cause"), [("retire", "stopped"), ("stick", "stuck"), ("block", "stuck")])
def test_healthy_work_outlasts_the_shutdown_timeout_while_a_successor_runs(launch, how, cause):
    app = launch(BUSY, shutdown_timeout=0.01)
    first = app.wait_for("working")[0]["pid"]
    app.touch(f"{how}-{first}")
    app.wait_for("working", 2)
    assert not app.events("cut_short") and not app.events("exit")
    app.touch(f"finish-{first}")
    (ended,) = app.wait_for("exit")
    assert (ended["of"], ended["cause"], len(ended["overdue"])) == (first, cause, how != "retire")
    assert app.events("finished") and not app.events("cut_short")


def test_with_no_room_to_linger_a_worker_serves_on_until_there_is(launch):
    app = launch(BUSY, max_lingering=1)
    first = app.wait_for("working")[0]["pid"]
    app.touch(f"retire-{first}")
    second = app.wait_for("working", 2)[1]["pid"]
    app.touch(f"retire-{second}")
    app.wait_for("asked", 2)
    assert [record["pid"] for record in app.events("retiring")] == [first]
    os.kill(first, signal.SIGKILL)
    assert app.wait_for("exit")[0]["cause"] == "crashed"
    app.wait_for("working", 3)
    assert not app.events("cut_short")
    assert app.stop() == 0
    assert len(app.events("cut_short")) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can find them")
def test_programs_end_with_the_worker_or_the_host_that_started_them(launch):
    app = launch("""
    import subprocess

    @host.service(per="worker")
    class Starts(pool.BackgroundService):
        def start(self):
            daemon = "import os, time; pid = os.fork(); print(pid) if pid else (os.close(1), time.sleep(300))"
            started = subprocess.check_output([sys.executable, "-c", daemon], env={}, start_new_session=True)
            say("started", program=int(started))
    """)
    (first,) = app.wait_for("started")
    assert not is_gone(first["program"])
    os.kill(first["pid"], signal.SIGKILL)
    second = app.wait_for("started", 2)[1]
    app.until(lambda: is_gone(first["program"]))
    assert not is_gone(second["program"])
    app.signal(signal.SIGKILL)
    app.until(lambda: is_gone(second["program"]))
