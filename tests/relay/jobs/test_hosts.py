"""Jobs and groups under real deploys and kills."""

import os
import signal

import pytest

import relay

LONG_JOB = """
@app.handler("long", max_attempts=1, timeout="5m", isolate=%s)
def long(message: relay.Message, job: relay.Job, stopping: pool.Stopping):
    for step in range(job.checkpoint or 0, 6):
        note(step=step, attempt=message.attempt)
        while (step == 1 and not stopping.is_set()) or (step == 4 and not (HERE / "go").exists()):
            time.sleep(0.01)
        job.save(step + 1)
    return "done"
"""


@pytest.mark.parametrize("isolate", [False, True])
def test_a_job_survives_a_deploy_and_a_kill_and_repeats_only_what_it_had_not_saved(isolate, project, db):
    project.app(LONG_JOB % isolate)
    id = relay.enqueue(db, "long", 1)
    old = project.start()
    project.wait_for_notes(1, step=1)
    assert old.stop() == 0

    new = project.start()
    project.wait_for_notes(1, step=4)
    os.kill(project.worker_pids(new)[0], signal.SIGKILL)
    project.wait_for_notes(2, step=4)
    project.write("go")
    assert relay.result(db, id, wait=30).value == "done"
    assert [note["step"] for note in project.notes(attempt=1)] == [0, 1, 2, 3, 4]
    assert [note["step"] for note in project.notes(attempt=2)] == [4, 5]


def test_cancelling_stops_handlers_that_never_save_and_spares_their_neighbours(project, db):
    project.app("""
        @app.handler("async", track=True, timeout="5m")
        async def waiting(message: relay.Message):
            note(message)
            await gate("go")
            return "spared"

        @app.handler("isolated", isolate=True, timeout="5m")
        def sleeping(message: relay.Message, job: relay.Job):
            note(message)
            time.sleep(300)
    """)
    project.start()
    *unwanted, neighbour = relay.enqueue_many(db, [("async", 1), ("isolated", 2), ("async", 3)])
    project.wait_for_notes(3)
    assert all(relay.cancel(db, id=id) for id in unwanted)
    assert [relay.result(db, id, wait=30).state for id in unwanted] == ["cancelled"] * 2
    project.write("go")
    assert relay.result(db, neighbour, wait=30).value == "spared"
    assert (len(project.notes()), project.count("dead_letter")) == (3, 0)


def test_a_group_ends_once_though_a_part_kills_its_worker_and_until_empty_waits_for_it(project, db):
    project.app("""
        @app.handler("part", track=True)
        async def part(message: relay.Message):
            if message.payload == 150 and not (HERE / "killed").exists():
                (HERE / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if message.payload % 100 == 0:
                raise relay.Reject
            return message.payload

        @app.handler("then")
        async def then(message: relay.Message):
            note(**message.headers)
    """)
    ids = relay.enqueue_many(db, [("part", number) for number in range(300)], then=("then", 1))
    project.drain()
    assert [(note["group-succeeded"], note["group-failed"]) for note in project.notes()] == [("297", "3")]
    assert [relay.result(db, id).value for id in ids[101:200]] == list(range(101, 200))
