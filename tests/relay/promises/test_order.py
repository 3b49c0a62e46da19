"""Promise 3: order per key, and what dead letters do to it."""

import pytest

from tests.support.hosts import first_arrivals


@pytest.mark.parametrize("kind", ["async def", "def"])
def test_keys_stay_in_order_across_hosts_and_retries(project, db, kind):
    project.app(f"""
    @app.handler("*", backoff=0.01)
    {kind} flaky(message):
        if message.attempt == 1 and message.payload % 37 == 0:
            raise ValueError("once")
        note(message)
    """)
    for _ in range(2):
        project.start(workers=2)
    for start in range(0, 4000, 200):
        db.execute(
            "INSERT INTO relay.outbox (topic, key, payload)"
            " SELECT 't', n %% 30, to_json(n) FROM generate_series(%s::int, %s + 199) n",
            [start, start],
        )
    project.wait_until_settled()
    assert first_arrivals(project.notes()) == {str(key): list(range(key, 4000, 30)) for key in range(30)}
    assert len(project.notes()) == 4000


def test_keys_that_seldom_repeat_stay_in_order_through_failures_and_crashes(project, db):
    project.app("""
    @app.handler("*", backoff=0.05)
    async def troubled(message):
        if message.payload % 2003 == 1 and not (crashed := HERE / f"crashed-{message.payload}").exists():
            crashed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if message.payload % 53 == 0:
            await asyncio.sleep(0.1)
        if message.attempt == 1 and message.payload % 37 == 0:
            raise ValueError("once")
        note(message)
    """)
    project.start(workers=3)
    for start in range(0, 6000, 100):
        db.execute(
            "INSERT INTO relay.outbox (topic, key, payload)"
            " SELECT 't', n / 300 * 100 + n %% 100, to_json(n) FROM generate_series(%s::int, %s + 99) n",
            [start, start],
        )
        project.wait_until(lambda: not project.count("outbox"))
    project.wait_until_settled()
    firsts = {str(key): key // 100 * 300 + key % 100 for key in range(2000)}
    assert first_arrivals(project.notes()) == {key: [n, n + 100, n + 200] for key, n in firsts.items()}
    assert project.count("message WHERE 0 < ALL(routes)") > 1000  # they were lone


def test_a_key_waits_for_a_first_message_that_fails_and_then_kills_its_worker(project):
    project.app("""
    @app.handler("*", backoff=0.01)
    async def troubled(message):
        if message.payload == 0 and message.attempt < 3:
            await asyncio.sleep(0.2)
            if message.attempt == 1:
                raise ValueError
            os.kill(os.getpid(), signal.SIGKILL)
        note(message)
    """)
    project.send(*range(50), key="k")
    project.drain(workers=3)
    assert project.payloads() == list(range(50))


REJECTS_ONE = """
@app.handler("*", max_attempts=2, backoff=0.01, on_dead=%r)
async def picky(message):
    if message.payload == 1 and not (HERE / "mended").exists():
        raise ValueError("no ones")
    note(message)
"""


@pytest.mark.parametrize(("verb", "expected"), [("retry", [0, 1, 2]), ("discard", [0, 2])])
def test_a_dead_letter_holds_its_key_until_someone_decides(project, verb, expected):
    project.app(REJECTS_ONE % "hold")
    _, dead, _ = project.send(0, 1, 2, key="k")
    project.drain()
    assert project.payloads() == [0]
    assert project.db.execute("SELECT id::text, attempts, error FROM relay.dead_letter").fetchall() == [
        (dead, 2, "ValueError: no ones")
    ]
    project.write("mended")
    project.cli("dead", verb, dead)
    project.drain()
    assert project.payloads() == expected


def test_a_skipped_dead_letter_lets_its_key_go_on_and_keeps_its_id_when_retried(project):
    project.app(REJECTS_ONE % "skip")
    ids = project.send(0, 1, 2, key="k")
    project.drain()
    project.write("mended")
    project.cli("dead", "retry", "--all")
    project.drain()
    assert [note["id"] for note in project.notes()] == [ids[0], ids[2], ids[1]]


def test_an_unordered_route_runs_a_keys_messages_side_by_side(project):
    project.app("""
    @app.handler("*", ordered=False)
    async def together(message):
        note(message)
        await gate("never")
    """)
    project.send(1, 2, 3, key="k")
    project.start()
    assert len(project.wait_for_notes(3)) == 3


def test_a_plain_handler_past_its_timeout_keeps_its_key_until_it_returns(project):
    project.app("""
    @app.handler("*", timeout=0.1)
    def slow(message):
        if message.payload == 1:
            time.sleep(0.6)
        note(message)
    """)
    project.send(1, 2, key="k")
    project.drain(workers=2)
    assert project.payloads() == [1, 2]


def test_a_delayed_message_joins_its_key_when_it_comes_due(project, db):
    project.app('@app.handler("*")\nasync def everything(message): note(message)')
    project.start()
    db.execute(
        "INSERT INTO relay.outbox (topic, key, payload, deliver_at) VALUES"
        " ('t', 'k', '\"next week\"', now() + interval '7 days'),"
        " ('t', 'k', '\"soon\"', now() + interval '0.5 s'), ('t', 'k', '\"now\"', NULL)"
    )
    project.wait_for_notes(2)
    assert project.payloads() == ["now", "soon"]
    assert project.count("outbox") == 1
