"""Promise 4: trouble delays only its own key, or its own route."""

import pytest

WAITS = {"async def": 'await gate("go")', "def": 'asyncio.run(gate("go"))'}


@pytest.mark.parametrize("key", ["slow", None])
@pytest.mark.parametrize("kind", WAITS)
def test_a_slow_message_delays_no_other_key(project, kind, key):
    project.app(f"""
    @app.handler("*", timeout=100)
    {kind} mostly_quick(message):
        if message.payload == "slow":
            {WAITS[kind]}
        note(message)
    """)
    project.send("slow", key=key)
    project.send(*range(500), key="slow")
    project.send(*range(500), key="other")
    project.send(*range(500))
    project.start()
    project.wait_until(lambda: len(project.notes(key="other")) == 500 == len(project.notes(key=None)))
    # What has finished is recorded while the slow one still runs.
    owed = "SELECT sum(size) FROM relay.run"
    project.wait_until(lambda: project.db.execute(owed).fetchone()[0] == (501 if key else 1))
    project.write("go")
    project.wait_until_settled()
    assert len(project.notes()) == 1501


def test_a_slow_plain_route_cannot_take_every_thread(project):
    project.app("""
    @app.handler("export", timeout=100)
    def export(message):
        note(message)
        asyncio.run(gate("never"))

    @app.handler("mail")
    def mail(message):
        note(message)
    """)
    project.start()
    project.send(*range(10), topic="export")
    project.wait_for_notes(4)
    project.send(*range(10), topic="mail")
    project.wait_for_notes(10, topic="mail")
    assert len(project.notes(topic="export")) == 4


def test_slow_jobs_spread_over_the_workers(project):
    project.app("""
    @app.handler("*", concurrency=1)
    async def job(message):
        if message.payload == "slow":
            note(message)
            await gate("never")
    """)
    project.start(workers=3)
    project.send(*range(2000))  # quick ones first, so that a worker expects to get through many
    project.wait_until_settled()
    project.send(*["slow"] * 6)
    assert len({note["pid"] for note in project.wait_for_notes(3)}) == 3


def test_an_attempt_is_cancelled_at_its_timeout_and_tried_again(project):
    project.app("""
    @app.handler("*", timeout=0.1, backoff=0.01)
    async def hangs_once(message):
        if message.attempt == 1:
            await gate("never")
        note(message)
    """)
    project.send(1)
    assert "timeout of 0.1 s" in project.drain().stderr
    assert [note["attempt"] for note in project.notes()] == [2]


UNREACHABLE = """
@app.handler("*", max_attempts=1)
async def down(message):
    if not (HERE / "up").exists():
        note(probe=True)
        raise relay.Unreachable("connection refused")
    note(message, route="down")

@app.handler("*")
async def up(message):
    note(message, route="up")
"""


def test_an_unreachable_destination_uses_no_attempts_and_delays_no_other_route(project):
    project.app(UNREACHABLE)
    project.send(*range(200), key="k")
    project.send(*range(200))
    project.start()
    project.wait_for_notes(400, route="up")
    project.wait_for_notes(3, probe=True)
    project.wait_until(lambda: project.count("route WHERE unreachable_since IS NOT NULL"))
    assert len(project.notes(probe=True)) < 100
    project.write("up")
    assert {note["attempt"] for note in project.wait_for_notes(400, route="down")} == {1}
    assert project.payloads(route="down", key="k") == list(range(200))
    project.wait_until(lambda: not project.count("route WHERE unreachable_since IS NOT NULL"))


def test_until_empty_gives_up_on_a_destination_that_stays_unreachable(project):
    project.app(UNREACHABLE)
    project.send(1)
    done = project.cli("run", "--until-empty", check=False)
    assert done.returncode == 1
    assert "Giving up on down" in done.stderr
    assert project.count("run WHERE attempts = 0 AND worker IS NULL") == 1


def test_a_handler_chooses_when_to_retry_or_to_give_up(project):
    project.app("""
    @app.handler("*")
    async def chooser(message):
        raise relay.Retry(after="1h") if message.payload == "later" else relay.Reject("no such customer")
    """)
    project.send("later", "never")
    project.start()
    project.wait_until(
        lambda: project.count("run WHERE due > now() + interval '59 minutes' AND attempts = 1")
    )
    project.wait_until(lambda: project.count("dead_letter WHERE error = 'no such customer' AND attempts = 1"))


def test_an_error_that_postgres_could_not_store_fails_only_its_message(project):
    project.settings(
        '[routes.other]\nto = "https://127.0.0.1:9/hook"\ntopics = ["none"]\nsecret = "whsec_'
        + "A" * 32
        + '"'
    )
    project.app("""
    @app.handler("*", max_attempts=1)
    async def rude(message):
        raise ValueError("\\0 \\ud800 whsec_" + "A" * 32 + " " + "x" * 100_000)
    """)
    project.send(1)
    log = project.drain().stderr
    [(error,)] = project.db.execute("SELECT error FROM relay.dead_letter")
    assert error.startswith("ValueError: \\x00 \\ud800")
    assert len(error) < 2100
    assert "A" * 32 not in error + log
