"""Results, checkpoints and cancelling, through the real SQL in this process."""

import json
import secrets
from uuid import UUID, uuid4

import asyncpg
import psycopg
import pytest
from click.testing import CliRunner

import pool
import relay
from relay.admin import Admin
from relay.admin.dead import EVERY
from relay.admin.replay import History
from relay.cli import main
from relay.jobs.tracking import Tracker
from tests.support.pages import code_blocks


def brief(db, id, **more):
    outcome = relay.result(db, id, **more)
    return outcome.state, outcome.value, outcome.progress, outcome.error


def test_a_job_is_followed_from_the_outbox_to_its_result_and_outlasts_the_log(app, outbox, db):
    seen = []

    @app.handler("t")
    def work(message: relay.Message, job: relay.Job):
        seen.append((job.checkpoint, brief(db, message.id)[0]))
        job.save({"at": "\0é"}, progress=0.25)
        if message.attempt == 1:
            raise OSError("not yet")
        return {"big": 10**30, "text": "\x01\0"}

    box = outbox()
    id = relay.enqueue(db, "t", 1, key="k")
    assert brief(db, id) == ("waiting", None, None, None)
    box.run_due(raise_errors=False)
    assert brief(db, id, wait=0.02) == ("waiting", None, 0.25, "OSError: not yet")
    box.advance("1m")
    box.run_due()
    assert seen == [(None, "running"), ({"at": "\0é"}, "running")]
    db.execute("DELETE FROM relay.message")
    assert brief(db, id, wait=30) == ("succeeded", {"big": 10**30, "text": "\x01\0"}, 1, None)
    with pytest.raises(relay.UnknownMessage):
        relay.result(db, uuid4())


async def test_async_jobs_that_start_together_each_get_their_own_checkpoint(app, outbox, db, database_url):
    @app.handler("t")
    async def work(message: relay.Message, job: relay.Job):
        if job.checkpoint is None:
            await job.asave(message.payload * 2)
            raise relay.Snooze(after="1m")
        return job.checkpoint

    box = outbox()
    ids = relay.enqueue_many(db, [("t", number) for number in range(5)])
    await box.arun_due()
    box.advance("2m")
    await box.arun_due()
    connection = await asyncpg.connect(database_url)
    assert [(await relay.aresult(connection, id)).value for id in ids] == [0, 2, 4, 6, 8]
    await connection.close()


def test_every_other_ending_has_its_state(app, outbox, db):
    @app.handler("t", track=True)
    def work(message: relay.Message):
        if message.payload == "bad":
            raise relay.Reject("no good")
        return message.payload

    box = outbox()
    dead, first, repeat = (
        relay.enqueue(db, "t", text, dedupe_key=text[0]) for text in ("bad", "one", "other")
    )
    expired = relay.enqueue(db, "t", 1, delay="1m", expires_in="2m")
    replaced, _ = (relay.enqueue(db, "t", 1, debounce="d") for _ in "12")
    unrouted = relay.enqueue(db, "nobody", 1)
    box.advance("3m")
    box.run_due()
    assert brief(db, dead) == ("dead", None, None, "no good")
    assert brief(db, first) == brief(db, repeat) == ("succeeded", "one", 1, None)
    assert [brief(db, id)[0] for id in (expired, replaced, unrouted)] == ["expired", "cancelled", "waiting"]
    assert relay.cancel(db, id=unrouted)
    assert brief(db, unrouted)[0] == "cancelled"


def test_a_message_that_snoozes_does_not_make_its_route_behind(app, outbox, db, database_url):
    @app.handler("t")
    def poll(message: relay.Message):
        raise relay.Snooze(after="1h")

    def waited():
        [(counted,)] = db.execute("SELECT waiting_seconds FROM relay.count_runs(NULL, 0)")
        return [counted > 300, Admin(database_url).status()["routes"]["poll"]["waiting_seconds"] > 300]

    box = outbox()
    relay.enqueue(db, "t", 1)
    box.run_due()
    box.advance("10m")
    assert waited() == [False, False]
    db.execute("UPDATE relay.route SET slowed_until = now() + interval '1h'")  # its destination's choice
    assert waited() == [True, True]


def test_the_tracked_route_answers_and_two_of_them_need_a_name(app, outbox, db):
    app.handler("*", name="audit")(lambda message: "unkept")
    app.handler("one", "two", name="a", track=True)(lambda message: "A")
    app.handler("two", name="b", track=True)(lambda message: "B")
    box = outbox()
    one, two = relay.enqueue_many(db, [("one", 1), ("two", 1)])
    box.run_due()
    assert (relay.result(db, one).value, relay.result(db, two, route="b").value) == ("A", "B")
    assert brief(db, two, route="audit") == ("succeeded", None, None, None)
    with pytest.raises(relay.RelayError, match="a, b"):
        relay.result(db, two)
    assert db.execute("SELECT count(*) FROM relay.job").fetchone() == (3,)


@pytest.mark.parametrize(
    ("value", "why"), [("x" * 2**20, "limit is 1 MB"), ({1, 2}, "set")], ids=["size", "type"]
)
def test_what_cannot_be_kept_says_why_and_repeats_no_work(value, why, app, outbox, db):
    @app.handler("t")
    def work(message: relay.Message, job: relay.Job):
        return value if message.payload == "return" else job.save(value)

    box = outbox()
    returned, saved = relay.enqueue_many(db, [("t", "return"), ("t", "save")])
    assert len(box.run_due()) == 2
    for id, state in (returned, "succeeded"), (saved, "dead"):
        outcome = relay.result(db, id)
        assert (outcome.state, outcome.value) == (state, None) and why in outcome.error


def test_a_retried_dead_letter_goes_on_from_its_checkpoint(app, outbox, db, database_url):
    @app.handler("t", max_attempts=1)
    def work(message: relay.Message, job: relay.Job):
        if job.checkpoint is None:
            job.save(7)
            raise relay.Reject("broken")
        return job.checkpoint

    box = outbox()
    id = relay.enqueue(db, "t", 1)
    box.run_due()
    retry = CliRunner().invoke(
        main, ["dead", "retry", str(id), "--yes"], env={"RELAY_DATABASE_URL": database_url}
    )
    assert retry.exit_code == 0, retry.output
    assert brief(db, id)[0] == "waiting"
    box.run_due()
    assert brief(db, id)[:2] == ("succeeded", 7)


@pytest.mark.parametrize("case", ["saves only progress", "is past retention", "is a replay"])
def test_a_retried_dead_letter_keeps_its_checkpoint_though_it(case, app, outbox, db, database_url):
    seen, admin = [], Admin(database_url)

    @app.handler("t")
    def work(message: relay.Message, job: relay.Job):
        seen.append(job.checkpoint)
        if case == "is a replay" and len(seen) == 1:
            return
        if job.checkpoint is None:
            job.save(7)
            raise relay.Reject("broken")
        if case == "saves only progress" and message.attempt == 1:
            job.save(progress=0.5)
            raise relay.Retry(after=0)

    box = outbox()
    relay.enqueue(db, "t", 1)
    box.run_due()
    if case == "is a replay":
        assert admin.replay.send(History("work")) == 1
        box.run_due()
    assert admin.dead.retry(EVERY) == 1
    if case == "is past retention":
        db.execute("SELECT relay.prune_jobs(0, 100, NULL, NULL)")
    box.run_due()
    box.advance("1m")
    box.run_due()
    assert (seen[-1], box.dead_letters()) == (7, [])


def test_an_overtaken_attempt_cannot_turn_the_checkpoint_back(app, outbox, db):
    @app.handler("t")
    def work(message: relay.Message, job: relay.Job):
        if job.checkpoint is None:
            job.save("mine")
            successor = relay.Job(message, job._place)
            successor.save("newer")
            job.save("stale")
            raise AssertionError("it went on")
        return job.checkpoint

    box = outbox()
    id = relay.enqueue(db, "t", 1)
    box.run_due()
    assert brief(db, id)[:2] == ("succeeded", "newer")


def test_a_checkpoint_is_refused_beside_a_transaction_that_could_roll_back(app, outbox, db):
    @app.handler("t")
    def work(message: relay.Message, job: relay.Job, transaction: relay.Transaction):
        job.save(progress=0.5)
        return job.save(1) if message.payload else "done"

    box = outbox()
    good, bad = relay.enqueue_many(db, [("t", False), ("t", True)])
    box.run_due()
    assert brief(db, good)[:2] == ("succeeded", "done")
    assert "outlive the handler's transaction" in brief(db, bad)[3]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_value_is_committed_with_the_handlers_transaction(app, outbox, db, monkeypatch, is_async):
    def work(message: relay.Message, transaction: relay.Transaction):
        return {"100%": message.payload}

    async def work_async(message: relay.Message, transaction: relay.AsyncTransaction):
        return {"100%": message.payload}

    app.handler("t", track=True)(work_async if is_async else work)
    monkeypatch.setattr(Tracker, "succeeded", lambda *_: None)  # as if the worker died before it wrote
    box = outbox()
    id = relay.enqueue(db, "t", "é")
    box.run_due()
    assert brief(db, id)[:2] == ("succeeded", {"100%": "é"})


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("limit", ["SET LOCAL ROLE pg_read_all_data", "SET TRANSACTION READ ONLY"])
def test_a_job_succeeds_though_its_transaction_may_not_record_the_value(app, outbox, db, limit, is_async):
    def work(message: relay.Message, transaction: relay.Transaction):
        transaction.execute(limit)
        return 7

    async def work_async(message: relay.Message, transaction: relay.AsyncTransaction):
        await transaction.execute(limit)
        return 7

    app.handler("t", track=True)(work_async if is_async else work)
    box = outbox()
    id = relay.enqueue(db, "t", 1)
    box.run_due()
    assert brief(db, id)[:2] == ("succeeded", 7)


def test_an_after_dead_function_is_no_part_of_the_outcome(app, outbox, db):
    mended = []

    @app.handler("t")
    def work(message: relay.Message):
        if not mended:
            raise relay.Reject("broken")

    @app.after_dead("work", track=True)
    def tell(message: relay.Message):
        if message.key == "untold":
            raise relay.Reject("the pager is down")

    box = outbox()
    ids = [relay.enqueue(db, "t", 1, key=key) for key in ("told", "untold")]
    box.run_due()
    assert [brief(db, id) for id in ids] == [("dead", None, None, "broken")] * 2
    mended.append(True)
    db.execute(
        "SELECT relay.resolve_dead(array_agg(route), array_agg(seq), true)"
        " FROM relay.dead_letter WHERE error = 'broken'"
    )
    box.run_due()
    assert [brief(db, id)[0] for id in ids] == ["succeeded"] * 2


def test_a_route_that_is_catching_up_answers_for_itself(app, outbox, db):
    app.handler("t", name="audit")(lambda message: None)
    relay.enqueue_many(db, [("backlog", 1)] * 50)
    outbox().run_due()
    app.handler("backlog", "t", name="new", track=True)(lambda message: "done")
    box = outbox()
    id = relay.enqueue(db, "t", 1)
    for _ in range(8):
        db.execute("SELECT relay.intake(10, 60)")
        outcome = relay.result(db, id)
        assert (outcome.state, outcome.route) in [("waiting", "new"), ("waiting", None)]
    box.run_due()
    assert relay.result(db, id).value == "done"


def test_an_async_handler_behind_a_plain_decorator_succeeds_only_once_it_has_run(app, outbox, db):
    async def work(message):
        return 1 / message.payload

    app.handler("t", name="wrapped", track=True)(lambda message: work(message))
    box = outbox()
    good, bad = relay.enqueue_many(db, [("t", 2), ("t", 0)])
    box.run_due(raise_errors=False)
    assert [brief(db, id)[:2] for id in (good, bad)] == [("succeeded", 0.5), ("waiting", None)]


def test_a_route_is_not_failing_while_its_job_goes_on_after_a_failure(app, outbox, db, database_url):
    failing = []

    @app.handler("t")
    def work(message: relay.Message, job: relay.Job):
        db.execute("INSERT INTO relay.route_failing SELECT id, now() - interval '1h' FROM relay.route")
        for failed_ago in "0", "1h":
            db.execute("UPDATE relay.route SET last_error_at = now() - %s::interval", [failed_ago])
            job.save(progress=0.5)
            failing.append(Admin(database_url).status()["routes"]["work"]["failing_since"] is not None)

    box = outbox()
    relay.enqueue(db, "t", 1)
    box.run_due()
    assert failing == [True, False]


def test_a_batch_handler_cannot_be_tracked(app):
    app.handler("t", name="many", batch=5, track=True)(lambda messages: None)
    with pytest.raises(pool.StartError, match="many has batch"):
        app.check()


def test_cancelling_reaches_each_stage_and_frees_the_key(app, outbox, db):
    ran = []

    @app.handler("t")
    def work(message: relay.Message, job: relay.Job):
        ran.append(message.payload)
        if message.payload == "backing off":
            raise relay.Retry(after="1h")
        if message.payload == "running":
            assert relay.cancel(db, id=message.id)
            job.save(1)
            ran.append("past the save")

    box = outbox()
    ids = {
        name: relay.enqueue(db, "t", name, key="k") for name in ("backing off", "behind", "running", "last")
    }
    box.run_due()
    ids |= {"delayed": relay.enqueue(db, "t", "delayed", delay=60), "ready": relay.enqueue(db, "t", "ready")}
    with db.transaction(force_rollback=True):
        assert relay.cancel(db, id=ids["last"])
    for name in ("backing off", "behind", "delayed", "ready"):
        assert [relay.cancel(db, id=ids[name]) for _ in "12"] == [True, False], name
        assert brief(db, ids[name])[0] == "cancelled"
    box.run_due()
    assert ran == ["backing off", "running", "last"]
    assert [name for name, id in ids.items() if brief(db, id)[0] != "cancelled"] == ["last"]
    assert not relay.cancel(db, id=ids["last"]) and not box.dead_letters()


def test_a_cancelled_attempt_that_fails_makes_no_dead_letter_and_frees_its_key(app, outbox, db):
    @app.handler("t")
    def work(message: relay.Message):
        if message.payload == "unwanted":
            assert relay.cancel(db, id=message.id)
            raise relay.Reject("its document is gone")

    box = outbox()
    ids = [relay.enqueue(db, "t", name, key="k") for name in ("unwanted", "next")]
    ids.append(relay.enqueue(db, "t", "unwanted"))
    assert len(box.run_due()) == 3
    assert [brief(db, id)[0] for id in ids] == ["cancelled", "succeeded", "cancelled"]


def test_an_open_transaction_that_cancels_holds_up_no_other_message(app, outbox, db, database_url):
    @app.handler("t")
    def work(message: relay.Message):
        if message.payload == 1 and message.attempt == 1:
            raise relay.Retry(after="1m")

    box = outbox()
    _, second = (relay.enqueue(db, "t", number, key="k") for number in (1, 2))
    box.run_due()
    with psycopg.connect(database_url) as other:
        assert relay.cancel(other, id=second)
        relay.enqueue(db, "t", 3, key="k")
        box.advance("2m")
        assert [attempt.message.payload for attempt in box.run_due()] == [1, 2, 3]
    assert brief(db, second)[0] == "succeeded"


def test_the_command_cancels_and_says_when_it_is_too_late(db, database_url):
    def cancel(*arguments):
        return CliRunner().invoke(main, ["cancel", *arguments], env={"RELAY_DATABASE_URL": database_url})

    id = str(relay.enqueue(db, "t", 1))
    assert json.loads(cancel(f"{id[:8]}…{id[-4:]}", "--json").output) == {
        "id": id,
        "cancelled": True,
        "running": False,
    }
    late, unknown = cancel(id), cancel(str(uuid4()))
    assert (late.exit_code, unknown.exit_code, cancel("7").exit_code) == (1, 1, 1)
    twins = [relay.enqueue(db, "t", 1, id=UUID(int=number)) for number in (1, 2)]
    assert "Several ids" in cancel("00000000").output
    assert [relay.result(db, twin).state for twin in twins] == ["waiting", "waiting"]
    assert "already ended: cancelled" in late.output and "No message" in unknown.output


def test_records_go_with_their_retention_or_their_key_but_not_while_needed(app, outbox, db, database_url):
    @app.handler("t")
    def work(message: relay.Message, job: relay.Job):
        job.save(message.payload)
        if error := {"dead": relay.Reject(), "owed": relay.Retry(after="1h")}.get(message.payload):
            raise error

    box = outbox()
    ids = {name: relay.enqueue(db, "t", name, key=name) for name in ("dead", "owed", "done", "secret")}
    box.run_due()

    def kept(keep_seconds):
        db.execute("SELECT relay.prune_jobs(%s, 100, NULL, NULL)", [keep_seconds])
        return {key for (key,) in db.execute("SELECT key FROM relay.job")}

    Admin(database_url).messages.erase("secret")
    with pytest.raises(relay.UnknownMessage):
        relay.result(db, ids["secret"])
    assert kept(3600) == {"dead", "owed", "done"}
    assert kept(0) == {"dead", "owed"}


def test_the_manuals_examples_run_with_its_privileges(db, database_url):
    declare, ask, *rest = code_blocks("jobs.md", "python")
    group, grants = code_blocks("jobs.md", "sql")
    role, printed = f"producer_{secrets.token_hex(4)}", []
    names = {"conn": db, "write": id, "print": lambda *fields: printed.append(fields)}
    exec(declare, names)
    enqueue, wait = ask.split("\n\n")
    with relay.testing.Outbox(names["app"], database_url) as box:
        exec(enqueue, names)
        box.run_due()
        owed = relay.enqueue(db, "nobody", 1)
        box.run_due()
    with db.transaction(force_rollback=True):
        db.execute((code_blocks("producers.md", "sql")[-1] + grants).replace("producer", role))
        db.execute(f"SET LOCAL ROLE {role}; {group}")
        for block in wait, *rest:
            exec(block, names)
        assert relay.cancel(db, id=owed) and relay.cancel(
            db, id=relay.enqueue_many(db, [("t", 1)], then=("u", 1))[0]
        )
        assert db.execute("SELECT sum(size) FROM relay.message_group").fetchone() == (401,)
    assert printed == [("succeeded", {"pages": 100}, 1, None)]
