"""However and whenever a host ends, it leaves no process behind and loses no message."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from tests.support.hosts import first_arrivals, is_alive


def group_of(host):
    """Unlike `descendants`, this finds orphans too."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError):
            found += [process] if os.getsid(process.pid) == host.pid and is_alive(process) else []
    return found


def test_sigterm_at_any_moment_of_start_up_loses_and_repeats_nothing(project):
    project.app("""
    @app.handler("*")
    async def paced(message):
        note(message)
        await asyncio.sleep(0.005)
    """)
    began = time.monotonic()
    timed = [project.start(wait=False) for _ in range(4)]
    project.wait_until(lambda: project.count("heartbeat") == 4)
    start_up = time.monotonic() - began
    assert [host.stop() for host in timed] == [0] * 4

    for wave in range(5):
        project.send(*range(wave * 40, wave * 40 + 40), key="k")
        began, hosts = time.monotonic(), [project.start(wait=False) for _ in range(4)]
        for nth, host in enumerate(hosts):
            time.sleep(max(began + start_up * (1 + wave + 5 * nth) / 18 - time.monotonic(), 0))
            (os.killpg if (wave + nth) % 2 else os.kill)(host.pid, signal.SIGTERM)
        for host in hosts:
            # Until it has its handlers it has done nothing, and the signal's default is right.
            assert host.wait() == 0 or (host.wait() == -signal.SIGTERM and not host.log), host.log
            assert "Traceback" not in host.log
        project.wait_until(lambda hosts=hosts: not any(map(group_of, hosts)))
    project.drain()
    assert project.payloads() == list(range(200))


@pytest.mark.parametrize("doing", ["idle", "busy", "importing"])
def test_a_killed_parent_takes_its_workers_with_it_and_loses_nothing(project, doing):
    project.app(f"""
    from pool.platforms.processes import is_child

    if {doing == "importing"} and is_child and not (HERE / "go").exists():
        note(importing=True)
        time.sleep(600)

    @app.handler("*")
    async def held_up(message):
        note(busy=True)
        await gate("go")
        note(message)
    """)
    if doing != "idle":
        project.send(*range(20), key="k")
    host = project.start(workers=2, heartbeat_timeout=1, wait=doing == "idle")
    if doing != "idle":
        project.wait_for_notes(1, **{doing: True})
    assert len(group_of(host)) >= 3
    host.process.kill()
    host.wait()
    project.wait_until(lambda: not group_of(host))
    if doing == "idle":
        project.send(*range(20), key="k")
    project.write("go")
    project.drain()
    assert first_arrivals(project.notes(topic="test")) == {"k": list(range(20))}


def test_a_connection_that_the_app_opens_on_import_is_shared_by_no_two_workers(project, database_url):
    project.app(f"""
    import psycopg
    connection = psycopg.connect({database_url!r}, autocommit=True)

    @app.handler("*", max_attempts=1)
    def echo(message):
        echoed, backend = connection.execute("SELECT %s, pg_backend_pid()", [message.payload]).fetchone()
        note(message, echoed=echoed, backend=backend)
        time.sleep(0.01)
    """)
    project.start(workers=4, recycle__messages=100)

    def has_replaced_workers():
        project.send(*range(200))
        project.wait_until_settled()
        return len({note["pid"] for note in project.notes()}) >= 6

    project.wait_until(has_replaced_workers)
    notes = project.notes()
    pairs = {(note["pid"], note["backend"]) for note in notes}
    assert len(pairs) == len({backend for _, backend in pairs})
    assert all(note["echoed"] == note["payload"] for note in notes)
    assert project.count("dead_letter") == 0
