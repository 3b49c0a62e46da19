"""No failure of a handler strands its message, stalls its worker or makes it spin."""

import time

import psutil
import pytest

LONG_JOB = """
@app.handler("*", backoff=0.3, {options})
async def long_job(message):
    note(message)
    if message.payload == "fails":
        raise ValueError
    await asyncio.sleep(20)
"""


def sleeps_a_second(pid):
    """A busy machine can only lower it."""
    process, began = psutil.Process(pid), time.monotonic()
    before = process.num_ctx_switches().voluntary
    time.sleep(1)
    return (process.num_ctx_switches().voluntary - before) / (time.monotonic() - began)


@pytest.mark.parametrize("error", ["GeneratorExit", "Throttled"])
def test_any_exception_leads_to_a_retry(project, error):
    project.app(f"""
    class Throttled(relay.Retry):
        def __init__(self): ...

    @app.handler("*", backoff=0.01)
    async def fails_once(message):
        note(message)
        if message.attempt == 1:
            raise {error}
    """)
    project.send(1)
    project.start()
    project.wait_until_settled()
    assert [note["attempt"] for note in project.notes()] == [1, 2]


def test_a_draining_worker_rests_when_a_retry_comes_due(project):
    project.app(LONG_JOB.format(options=""))
    project.send("long", "fails")
    host = project.start()
    project.wait_until(lambda: project.count("run WHERE attempts > 0"))
    host.process.terminate()
    assert sleeps_a_second(project.notes()[0]["pid"]) < 300


def test_a_spare_worker_rests_while_the_routes_limit_is_used_up(project, db):
    project.app(LONG_JOB.format(options="max_in_flight=1"))
    project.send("long", "suspect")
    host = project.start()
    busy = project.wait_for_notes(1)[0]["pid"]
    db.execute("UPDATE relay.run SET suspicion = 2 WHERE worker IS NULL")
    [spare] = project.wait_until(lambda: set(project.worker_pids(host)) - {busy})
    assert sleeps_a_second(spare) < 300
