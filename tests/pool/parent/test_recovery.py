import os
import signal
import sys
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pool.parent.roster import HOST, WORKER, wait_after_crash
from pool.parent.stuck import StuckWatch
from pool.service import backoff

EXITS = """
@host.service(per="supervisor")
class Exits(pool.BackgroundService):
    def __init__(self, workers: pool.Workers):
        workers.on_exit(lambda ended: say("exit", **vars(ended)))
"""


def worker(body):
    lines = "\n".join(f"        {line}" for line in body)
    return f"""{EXITS}
@host.service(per="worker")
class Work(pool.BackgroundService):
    def __init__(self, worker: pool.Worker):
        self.worker = worker
        worker.reserve(3, label=1)
        self.slots = worker.reserve(2, label=7)

    def mark(self, seconds):
        self.slots.deadlines[1], self.slots.tags[1] = time.monotonic() + seconds, 2**40

    async def run(self, stopping):
        say("working", index=self.worker.index)
{lines}
"""


def test_a_killed_worker_is_replaced_and_its_marks_are_reported(launch):
    app = launch(worker(["self.mark(60)", "say('marked')"]), workers=2)
    victim = app.wait_for("marked", 2)[0]
    os.kill(victim["pid"], signal.SIGKILL)
    (ended,) = app.wait_for("exit")
    assert (ended["id"], ended["pid"]) == (victim["worker"], victim["pid"])
    assert (ended["cause"], ended["detail"], ended["marks"]) == ("crashed", "signal SIGKILL", [[7, 2**40]])
    indexes = {record["pid"]: record["index"] for record in app.wait_for("working", 3)}
    assert list(indexes.values())[-1] == indexes[victim["pid"]]
    assert sorted(app.children()) == sorted(indexes.keys() - {victim["pid"]})


def test_a_crash_is_seen_though_a_forked_process_keeps_the_workers_sockets(launch):
    app = launch(worker(["if first_time('crash'):", "    os._exit(3) if os.fork() else time.sleep(600)"]))
    assert app.wait_for("exit")[0]["detail"] == "exit code 3"


def test_a_segfault_is_logged_with_its_stack(launch):
    app = launch(worker(["if first_time('crash'):", "    ctypes.string_at(0)"]))
    message = app.wait_for("worker.crashed")[0]["message"]
    assert "SIGSEGV" in message and "app.py" in message


def test_crashes_after_a_start_back_off_and_never_end_the_host(launch):
    app = launch(worker(["say('at', clock=time.monotonic())", "os._exit(1)"]))
    times = [record["clock"] for record in app.wait_for("at", 6)]
    assert times[5] - times[4] >= wait_after_crash((WORKER, 0), 5) > 0
    assert app.stop() == 0


@given(st.integers(1, 10**6))
def test_back_off_starts_at_nothing_and_grows_to_a_few_seconds(failures):
    assert backoff(1) == 0 <= backoff(failures) <= backoff(failures + 1) <= 3


def test_the_first_worker_alone_is_spared_the_longer_waits():
    assert [wait_after_crash(place, 50) for place in [(WORKER, 0), (WORKER, 1), (HOST, 0)]] == [0.4, 3, 3]


def test_a_blocked_loop_has_its_stack_logged_and_is_replaced(launch):
    app = launch(
        worker(["if first_time('hang'):", "    hold_the_gil(600); time.sleep(600)"]), heartbeat_timeout=1
    )
    assert app.wait_for("exit")[0]["cause"] == "stuck"
    assert "in hold_the_gil" in app.wait_for("worker.stuck")[0]["message"]
    app.wait_for("working", 2)


def test_a_held_gil_is_fatal_only_past_the_deadline_of_its_work(launch):
    body = ["self.mark(60); hold_the_gil(2.2)", "say('survived')", "self.mark(0); time.sleep(600)"]
    app = launch(worker(body), heartbeat_timeout=1)
    ended = app.wait_for("exit")[0]
    assert app.events("survived")[0]["pid"] == ended["pid"]
    assert (ended["cause"], ended["marks"]) == ("stuck", [[7, 2**40]])
    assert "past the timeout of all its work" in app.wait_for("worker.stuck")[0]["message"]


def test_a_suspended_host_kills_nobody_for_the_gap(launch):
    app = launch(
        """
        @host.service(per="worker", stuck_after=1.5)
        class Beats(pool.BackgroundService):
            async def run(self, stopping):
                while await stopping.sleep(0.1):
                    self.beat()
                    say("beat")
        """,
        heartbeat_timeout=2,
    )
    os.kill(app.wait_for("beat")[0]["pid"], signal.SIGSTOP)
    time.sleep(0.3)  # so the parent has seen the last stamp
    app.signal(signal.SIGSTOP)
    time.sleep(2)  # the suspension under test
    app.signal(signal.SIGCONT)
    time.sleep(0.3)  # so the parent looks before its worker can stamp
    os.killpg(app.pid, signal.SIGCONT)
    beats = app.wait_for("beat", len(app.events("beat")) + 5)
    assert len({record["pid"] for record in beats}) == 1
    assert not app.events("worker.stuck")


@pytest.mark.parametrize(("kind", "wait"), [("async def", "await asyncio.sleep"), ("def", "time.sleep")])
def test_a_service_that_stops_beating_has_its_stack_logged_and_its_process_replaced(launch, kind, wait):
    app = launch(f"""
        {kind} forgotten_wait():
            {wait}(600)

        @host.service(stuck_after="300ms")
        class Silent(pool.BackgroundService):
            {kind} run(self, stopping):
                say("working")
                {"await " * (kind != "def")}forgotten_wait()

            def stop(self):
                say("stopped")
    """)
    app.wait_for("working", 2)
    message = app.events("worker.stuck")[0]["message"]
    assert "Silent has not beaten" in message and "in forgotten_wait" in message
    assert [r["event"] for r in app.records if r["logger"] == "app"][:3] == ["working", "stopped", "working"]


def test_a_worker_that_retires_is_replaced_while_it_still_drains(launch):
    body = ["if first_time('retire'):", "    self.worker.retire('a hung thread', stuck=True)"]
    app = launch(worker([*body, "    await appears('finish')"]))
    app.wait_for("working", 2)
    assert not app.events("exit")
    app.touch("finish")
    assert app.wait_for("exit")[0]["cause"] == "stuck"


def test_an_import_that_hangs_is_killed_with_its_stack(launch):
    hang = "if __name__ != '__main__' and first_time('hang'):\n    time.sleep(600)\n"
    app = launch(worker([]) + hang, start_timeout=1.5)
    assert "start_timeout" in app.wait_for("worker.stuck")[0]["message"]


def test_supervisor_services_lease_wake_and_start_one_spare(launch):
    app = launch(f"""{EXITS}
@host.service(per="supervisor")
class Waker(pool.BackgroundService):
    def __init__(self, workers: pool.Workers):
        self.workers = workers

    async def run(self, stopping):
        self.workers.start_spare()
        self.workers.start_spare()
        while await stopping.sleep(0.01):
            for handle in self.workers.live():
                handle.lease = 12.5
                for _ in range(2000):  # more than its socket holds
                    handle.wake()

    async def stop(self):
        say("last", live=len(self.workers.live()))

@host.service(per="worker", spare=True)
class Woken(pool.BackgroundService):
    def __init__(self, worker: pool.Worker):
        self.worker, self.woken = worker, asyncio.Event()
        worker.on_wake(self.woken.set)

    async def run(self, stopping):
        await self.woken.wait()
        say("woken", lease=self.worker.lease, spare=self.worker.spare)
        if self.worker.spare:
            self.worker.retire("done")

@host.service(per="worker")
class NotInSpares(pool.BackgroundService):
    async def run(self, stopping):
        say("ordinary")
""")
    app.wait_for("woken", 2)
    app.wait_for("exit")
    assert app.stop() == 0
    assert sorted((r["spare"], r["lease"]) for r in app.events("woken")) == [(False, 12.5), (True, 12.5)]
    assert [(r["spare"], r["cause"]) for r in app.events("exit")] == [(True, "stopped"), (False, "stopped")]
    assert len(app.events("ordinary")) == 1
    assert app.records[-2]["event"] == "last" and app.records[-2]["live"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
def test_as_a_subreaper_it_collects_strangers_and_reports_no_crash(launch):
    app = launch("""
        if __name__ == "__main__":
            ctypes.CDLL(None).prctl(36, ctypes.c_ulong(1))

        @host.service(per="worker")
        class Litters(pool.BackgroundService):
            def run(self, stopping):
                stranger = "(while [ ! -e finish ]; do sleep 0.2; done; exit $((n % 4 + 1))) &"
                os.system(f"for n in $(seq 20); do {stranger} done")
                say("littered")
    """)
    (littered,) = app.wait_for("littered")
    assert len(app.children()) == 22  # with the worker, and the shell that guards against our death
    app.touch("finish")
    app.until(lambda: len(app.children()) == 2)
    assert psutil.Process(littered["pid"]).status() != psutil.STATUS_ZOMBIE
    assert app.stop() == 0
    assert not app.events("worker.crashed")


def watch_until(watch, start, end, last_deadline, patience=15):
    """The first time at which a worker that last stamped at `start` is called stuck."""
    for quarter in range(int(start * 4), int(end * 4)):
        watch.look(quarter / 4, 1.0)
        if watch.verdict(last_deadline, patience):
            return quarter / 4
    return None


@given(timeout=st.integers(1, 300), gap=st.sampled_from([0, 3, 3600]))
def test_blocked_work_is_stuck_two_seconds_past_its_deadline_not_counting_a_suspension(timeout, gap):
    watch = StuckWatch(100)
    assert watch_until(watch, 100, 101, 100 + timeout) is None
    verdict_at = watch_until(watch, 101 + gap, 500 + gap, 100 + timeout)
    assert 2 <= verdict_at - (100 + timeout + gap) <= 2.5


def test_a_long_call_that_has_just_freed_its_slot_is_not_stuck():
    watch = StuckWatch(100)
    assert watch_until(watch, 100, 150, last_deadline=160) is None
    assert watch_until(watch, 150, 200, last_deadline=0) == 165


@pytest.mark.parametrize("call", ["fork_and_end()", "await asyncio.to_thread(fork_and_end)"])
def test_ending_a_fork_ends_it_and_not_its_worker(launch, call):
    app = launch(f"""
    import multiprocessing

    def fork_and_end():
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
        fork.start()
        fork.terminate()
        fork.join()
        return fork.exitcode

    @host.service(per="worker")
    class Forks(pool.BackgroundService):
        async def run(self, stopping):
            code = {call}
            program = await asyncio.create_subprocess_exec("sleep", "5")
            program.terminate()
            say("ended", codes=[code, await program.wait()], stopping=stopping.is_set())
            await stopping.wait()
    """)
    ended = app.wait_for("ended")[0]
    assert (ended["codes"], ended["stopping"]) == ([-signal.SIGTERM] * 2, False)
    os.kill(ended["pid"], signal.SIGTERM)
    app.wait_for("ended", 2)
