"""One job's hang, or its worker's recycling, never cuts another job short."""

import pytest

EXPORT = """
@app.handler("export", timeout="30m")
def export(message, stopping: pool.Stopping):
    note(message, step="start")
    while not (HERE / "go").exists():
        time.sleep(0.01)
    note(message, step="end", was_stopped=stopping.is_set())

@app.handler("hang", timeout=0.1, max_attempts=1)
def hang(message):
    note(message)
    time.sleep(600)

@app.handler("quick")
async def quick(message):
    note(message)
"""


@pytest.mark.parametrize("cause", ["hang", "recycling"])
def test_a_worker_that_is_replaced_lives_until_its_healthy_work_ends(project, db, cause):
    project.app(EXPORT)
    project.send("long", topic="export")
    host = project.start(shutdown_timeout=0.1, recycle__messages=20)
    [began] = project.wait_for_notes(1, step="start")
    project.send(*range(1 if cause == "hang" else 20), topic="hang" if cause == "hang" else "quick")
    project.wait_until(lambda: len(project.worker_pids(host)) == 2)
    project.send("after", topic="quick")
    assert project.wait_for_notes(1, payload="after")[0]["pid"] != began["pid"]
    if cause == "hang":
        [(attempts, error)] = project.wait_until(
            lambda: db.execute("SELECT attempts, error FROM relay.dead_letter").fetchall()
        )
        assert (attempts, "timeout of 0.1 s" in error, len(project.notes(topic="hang"))) == (1, True, 1)

    project.write("go")
    project.wait_until(lambda: began["pid"] not in project.worker_pids(host))
    project.wait_until_settled()
    steps = [(note["step"], note["pid"], note.get("was_stopped")) for note in project.notes(topic="export")]
    assert steps == [("start", began["pid"], None), ("end", began["pid"], False)]


def test_a_job_can_wait_poll_and_meet_its_soft_timeout_on_one_attempt(project, db):
    project.app("""
    from relay.errors import Cancelled, Snooze
    polls = []

    @app.handler("*", max_attempts=1, timeout=100, soft_timeout=0.01)
    def waits(message, stopping: pool.Stopping):
        note(message)
        if message.payload == "polls" and len(polls) < 3:
            polls.append(stopping.wait_sync())
            raise Snooze(after=0.01)
        if message.payload == "unwanted":
            raise Cancelled("the order is gone")
    """)
    project.send("polls", "unwanted", "behind", key="k")
    project.drain()
    assert project.payloads(attempt=1) == ["polls"] * 4 + ["unwanted", "behind"]
    assert (project.count("dead_letter"), project.count("dropped WHERE how = 'cancelled'")) == (0, 1)


def test_a_handler_that_blocks_the_loop_past_its_timeout_has_used_its_attempt(project, db):
    project.app("""
    @app.handler("*", timeout=0.1, max_attempts=1)
    async def blocks(message):
        note(message)
        time.sleep(600)
    """)
    project.send(1)
    project.start(wait=False)
    project.wait_until(lambda: project.count("dead_letter"))
    assert len(project.notes()) == 1
