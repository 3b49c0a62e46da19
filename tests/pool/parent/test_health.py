import json
import os
import signal
import socket

import pytest

SLOW = """
@host.service(per="worker")
class Slow(pool.BackgroundService):
    async def start(self):
        await appears("start")

    async def stop(self):
        await appears("finish")
"""


def statuses(app):
    return [app.get(f"/health/{tag}")[0] for tag in ("live", "ready")]


def test_ready_fails_during_start_up_and_drain_while_live_holds(launch):
    app = launch(SLOW, health=True)
    assert statuses(app) == [200, 503]
    app.touch("start")
    app.wait_for("host.ready")
    assert statuses(app) == [200, 200]
    app.signal(signal.SIGTERM)
    app.wait_for("host.draining")
    assert statuses(app) == [200, 503]
    app.touch("finish")
    assert app.exit_code() == 0


def test_tagged_checks_run_in_children_and_supervisor_services_add_their_own(launch):
    source = """
        @host.health_check("ready", "deep")
        async def broker(options: pool.HostOptions):
            say("checked")
            if os.path.exists("down"):
                raise OSError("private detail")

        @host.health_check("ready", per="worker")
        def second_worker(worker: pool.Worker):
            return worker.index == 0 or not os.path.exists("down")

        @host.health_check("hangs")
        def hangs():
            say("hanging")
            time.sleep(600)

        @host.service(per="supervisor")
        class Framework(pool.BackgroundService):
            def __init__(self, health: pool.Health):
                health.add_check("ready", "database", self.database)
                health.add_page("/metrics", self.metrics)

            async def database(self):
                return not os.path.exists("down")

            async def metrics(self):
                return "up 1\\n"
    """
    app = launch(source, health=True, workers=2, health__timeout=0.3)
    app.wait_for("host.ready")
    app.until(lambda: statuses(app) == [200, 200])
    assert app.events("checked")[0]["pid"] in app.children()
    assert app.get("/metrics?x=1") == (200, "up 1\n")
    app.touch("down")
    status, body = app.get("/health/ready")
    assert status == 503 and "private" not in body
    assert json.loads(body)["checks"] == {
        "host": True,
        "broker": False,
        "second_worker": False,
        "database": False,
    }
    paths = ("live", "deep", "hangs", "hangs", "other")
    assert [app.get(f"/health/{path}")[0] for path in paths] == [200, 503, 503, 503, 404]
    assert len(app.wait_for("hanging")) == 1


def test_live_fails_from_a_stall_until_a_successor_runs(launch):
    stalls = """
    async def run(self, stopping):
        if first_time("stall"):
            os.unlink("start")
            self.worker.retire("a test", stuck=True)

    def __init__(self, worker: pool.Worker):
        self.worker = worker
"""
    app = launch(SLOW + stalls, health=True)
    app.touch("start")
    app.until(lambda: statuses(app) == [503, 503])
    app.touch("start")
    app.until(lambda: statuses(app) == [200, 200])


def test_bad_requests_and_idle_connections_do_not_block_a_probe(launch):
    app = launch("", health=True)
    address = ("127.0.0.1", app.wait_for("health.listening")[0]["port"])
    for request, status in [
        (b"\xff\x00\r\n\r\n", b"400"),
        (b"GET /" + b"x" * 20_000, b"400"),
        (b"POST /health/live HTTP/1.1\r\n\r\n", b"405"),
        (b"HEAD /health/live HTTP/1.0\r\n\r\n", b"200"),
    ]:
        with socket.create_connection(address) as client:
            client.sendall(request)
            assert client.recv(1000).split()[1] == status
    idle = [socket.create_connection(address) for _ in range(140)]
    assert app.get("/health/live")[0] == 200
    assert app.stop() == 0
    assert all(record["level"] == "info" for record in app.records) and "Traceback" not in app.output
    for client in idle:
        client.close()


@pytest.mark.skipif(os.name == "nt", reason="the message is the system's")
def test_a_port_in_use_is_one_clear_line(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        app = launch(SLOW, health__address="127.0.0.1", health__port=taken.getsockname()[1])
        assert app.exit_code() == 1
    (record,) = app.records
    assert "health.port" in record["message"] and "already in use" in record["message"]
