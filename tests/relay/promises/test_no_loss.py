"""Promises 1, 2 and 8: every committed message arrives, exactly as it was stored, or waits."""

import psycopg

import relay

NOTE_ALL = """
@app.handler("*")
async def everything(message):
    note(message, body=message.body.hex(), headers=message.headers)
"""


def test_a_late_commit_arrives_and_a_rollback_never_does(project, database_url):
    project.app(NOTE_ALL)
    project.start()
    with psycopg.connect(database_url) as slow, psycopg.connect(database_url) as doomed:
        relay.enqueue(slow, "test", "late", key="k")
        relay.enqueue(doomed, "test", "never", key="k")
        project.send("prompt", key="k")
        project.wait_for_notes(1)
        doomed.rollback()
    project.wait_for_notes(2)
    project.wait_until_settled()
    assert project.payloads() == ["prompt", "late"]


def test_a_message_reaches_every_matching_route_and_is_stored_once(project):
    project.settings('[routes.out]\nto = "stdout:"\ntopics = ["order.*"]')
    project.app("""
    @app.handler("order.*", "refund")
    async def asynchronous(message):
        note(message, route="async")

    @app.handler("order.placed")
    def plain(message):
        note(message, route="plain")
    """)
    project.send(1, topic="order.placed", key="k")
    project.send(2, topic="order.paid", key="k")
    project.send(3, topic="refund", key="k")
    assert len(project.drain().stdout.splitlines()) == 2
    assert project.payloads(route="async") == [1, 2, 3]
    assert project.payloads(route="plain") == [1]
    assert project.count("message") == 3


def test_the_stored_bytes_are_the_delivered_bytes(project, db):
    project.app(NOTE_ALL)
    texts = ['{ "b":1,\n"a" : 2, "a":3 }', '"\\u0000 \\ud800 é😀"', "1e400", "0." + "1234567890" * 3, "null"]
    for text in texts:
        db.execute("INSERT INTO relay.outbox (topic, key, payload) VALUES ('t', 'k', %s)", [text])
    blobs = [bytes(range(256)), b"", b"x" * 3_000_000]
    for blob in blobs:
        relay.enqueue(db, "t", blob, key="k", headers={"it's": "a\\b\n"})
    project.drain()
    assert [bytes.fromhex(note["body"]) for note in project.notes()] == [t.encode() for t in texts] + blobs
    assert project.notes()[-1]["headers"] == {"it's": "a\\b\n"}


def test_unrouted_messages_wait_and_reach_a_later_route_in_order(project):
    project.send(*range(3000), topic="early", key="k")
    project.drain(retention=0)
    assert project.json("status")["unrouted"] == 3000
    project.send(3000, topic="early", key="k")
    project.app(NOTE_ALL)
    project.drain()
    assert project.payloads() == list(range(3001))
    assert project.json("status")["unrouted"] == 0


def test_a_route_that_this_host_lacks_keeps_its_backlog(project):
    project.settings('[routes.elsewhere]\nto = "stdout:"')
    project.cli("migrate")
    project.settings("")
    project.app(NOTE_ALL)
    project.send(1, 2)
    project.drain(retention=0)
    assert project.json("status")["routes"]["elsewhere"]["pending"] == 2
    project.settings('[routes.elsewhere]\nto = "stdout:"')
    assert len(project.drain().stdout.splitlines()) == 2


def test_a_new_route_gets_history_only_when_it_asks(project):
    project.app(NOTE_ALL)
    project.send(1, 2, key="k")
    project.drain()
    project.send(3, key="k")
    project.app("""
    @app.handler("*", start_from="1h")
    async def with_history(message):
        note(message, route="history")

    @app.handler("*")
    async def without(message):
        note(message, route="new")
    """)
    project.drain()
    project.drain()
    assert project.payloads(route="history") == [1, 2, 3]
    assert project.payloads(route="new") == [3]


def test_retention_deletes_what_was_delivered_and_nothing_that_is_owed_or_dead(project, db):
    project.app("""
    @app.handler("test")
    async def picky(message):
        if message.payload == "bad" and not (HERE / "mended").exists():
            raise relay.Reject("not this one")
        note(message)
    """)
    project.send("bad", "behind it", key="held")
    project.send("bad")
    project.send("waits", topic="unrouted")
    project.send(*range(50), key="free")
    project.start(retention=0)
    project.wait_for_notes(50)
    project.wait_until(lambda: project.count("message") == 3)
    project.write("mended")
    project.cli("dead", "retry", "--all")
    project.wait_for_notes(53)
    assert project.payloads(key="held") == ["bad", "behind it"]
    project.wait_until(lambda: project.count("message") == 1)


def test_history_is_kept_within_its_size(project):
    project.app(NOTE_ALL)
    project.start(retention_size="100kB")
    for batch in range(10):
        project.send(*["x" * 800] * 30)
        project.wait_for_notes(30 * (batch + 1))
    project.wait_until(lambda: 60 <= project.count("message") <= 100)


def test_an_async_handler_behind_a_plain_decorator_really_runs(project):
    project.app("""
    def decorate(function):
        return lambda message: function(message)

    @app.handler("*", name="wrapped")
    @decorate
    async def wrapped(message):
        await asyncio.sleep(0)
        note(message)
    """)
    project.send(1)
    project.drain()
    assert project.payloads() == [1]


def test_a_context_variable_does_not_leak_to_the_next_message(project):
    project.app("""
    import contextvars
    tenant = contextvars.ContextVar("tenant", default=None)

    @app.handler("*")
    def plain(message):
        note(seen=tenant.get())
        tenant.set(message.payload)

    @app.handler("*")
    async def asynchronous(message):
        plain(message)
    """)
    project.send(*range(20), key="k")
    project.drain()
    assert [note["seen"] for note in project.notes()] == [None] * 40
