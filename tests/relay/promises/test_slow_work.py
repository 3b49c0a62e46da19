"""Slow work is not taken from its worker, and holds up nothing else."""

import threading
from contextlib import suppress

from tests.support.receiver import Receiver, reply


def test_short_jobs_that_together_outlast_the_lease_run_once_each(project):
    project.app("""
    @app.handler("*", concurrency=1)
    async def waits(message):
        if message.payload != "quick":
            note(message, route="waits")
            await asyncio.sleep(0.07)

    @app.handler("*", concurrency=1)
    def blocks(message):
        if message.payload != "quick":
            note(message, route="blocks")
            time.sleep(0.07)
    """)
    project.start(heartbeat_timeout=1, wait=False)
    project.start(heartbeat_timeout=1)
    project.wait_until(lambda: project.count("heartbeat") == 2)
    with project.db.transaction():
        project.send(*["quick"] * 2000, *range(30), key="k")  # the quick ones make the batches large
        project.send(*["quick"] * 2000, *range(30, 60))
    project.wait_until_settled()
    for route in ("waits", "blocks"):
        assert sorted(project.payloads(route=route)) == list(range(60))
        assert project.payloads(route=route, key="k") == list(range(30))


def test_a_webhook_that_hangs_or_trickles_on_some_keys_times_out_while_the_others_flow(project):
    mended = threading.Event()

    def answer(request):
        if mended.is_set() or request.body != b'"stalls"':
            return reply(200)
        with suppress(OSError):
            request.connection.sendall(b"HTTP/1.1 200 OK\r\nx-endless: ")
            while not mended.wait(0.05):
                request.connection.sendall(b"." if request.headers["relay-key"] == "trickles" else b"")
        return None

    def bodies(key):
        return [request.body for request in receiver.requests if request.headers["relay-key"] == key]

    with Receiver(answer) as receiver:
        project.settings(
            f'[routes.hook]\nto = "{receiver.url}"\ntimeout = 1\nbackoff = 0.01\nconcurrency = 8'
        )
        for key in ("hangs", "trickles"):
            project.send("stalls", "behind", key=key)
        for key in range(100):
            project.send(*range(10), key=str(key))
        host = project.start()
        try:
            project.wait_until(lambda: all(b"9" in bodies(str(key)) for key in range(100)))
            project.wait_until(lambda: len(bodies("hangs")) >= 2 <= len(bodies("trickles")))
            assert b'"behind"' not in bodies("hangs") + bodies("trickles")
        finally:
            mended.set()
        project.wait_until_settled()
        assert bodies("hangs")[-1] == bodies("trickles")[-1] == b'"behind"'
    assert "timeout of 1 s" in host.log
