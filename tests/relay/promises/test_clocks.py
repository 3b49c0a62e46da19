"""No promise depends on a host's wall clock, or on its running without a pause."""

import signal
import time

import pytest

from tests.support.clocks import FakeClock

APP = """
@app.handler("test", timeout=100)
async def held_up(message):
    note(message)
    await gate("go")

@app.handler("later")
async def later(message):
    note(message)

@app.every(0.05, per="worker")
async def tell_the_time():
    note(ahead=round((time.time() - time.monotonic() - %f) / 600) * 600)
"""


def test_skewed_and_stepped_clocks_kill_nobody_steal_nothing_and_hide_no_death(project, db):
    project.app(APP % (time.time() - time.monotonic()))
    clock = FakeClock(project.folder / "clock")
    stepped = project.start(heartbeat_timeout=2, clock=clock)
    project.send("long")
    [first] = project.wait_for_notes(1, topic="test")
    other_clock = FakeClock(project.folder / "other clock", 600)
    project.start(heartbeat_timeout=2, clock=other_clock)
    db.execute("INSERT INTO relay.outbox (topic, payload, deliver_at) VALUES ('later', '1', now() + '5 min')")
    for offset in (3600, -3600):
        clock.set(offset)
        other_clock.set(-offset)
        project.wait_for_notes(15, ahead=offset, pid=first["pid"])
    assert project.payloads(topic="test") == ["long"]
    assert project.worker_pids(stepped) == [first["pid"]]
    assert not any(host.events("worker.vanished") for host in project.hosts)
    stepped.kill()
    project.wait_for_notes(2, topic="test")
    assert not project.notes(topic="later")


def test_schedules_resume_on_a_host_that_was_suspended_and_taken_for_dead(project):
    project.app("@app.cron(every=1)\nasync def tick(message): note(message)")
    sleeper = project.start(heartbeat_timeout=1)
    [worker] = project.worker_pids(sleeper)
    sleeper.signal_all(signal.SIGSTOP)
    other = project.start(heartbeat_timeout=1)
    other.wait_for_event("worker.vanished")
    assert other.stop() == 0
    before = len(project.notes(pid=worker))
    sleeper.signal_all(signal.SIGCONT)
    project.wait_for_notes(before + 2, pid=worker)


@pytest.mark.parametrize("pause", ["a held GIL", "a suspension"])
def test_a_pause_that_outlasts_other_works_timeout_does_not_make_its_worker_stuck(project, pause):
    project.app("""
    import ctypes

    @app.handler("test", timeout=1, backoff=0.01)
    async def waits(message):
        note(message)
        await gate("go")

    @app.handler("compute", timeout=100)
    async def computes(message):
        ctypes.PyDLL(None).sleep(4)
        (HERE / "computed").write_text(f"{os.getpid()} {message.attempt}")
    """)
    host = project.start()
    workers = project.worker_pids(host)
    project.send(1)
    project.wait_for_notes(1)
    if pause == "a suspension":
        host.signal_all(signal.SIGSTOP)
        time.sleep(3.2)
        host.signal_all(signal.SIGCONT)
    else:
        project.send(2, topic="compute")
    project.wait_for_notes(2)
    project.write("go")
    project.wait_until_settled()
    assert host.stop() == 0
    if pause == "a suspension":
        assert {note["pid"] for note in project.notes()} == set(workers)
        assert not host.events("worker.stuck")
    else:  # the parent cannot tell which call blocks the loop: it may start a successor, but kills nothing
        assert (project.folder / "computed").read_text() == f"{workers[0]} 1"
