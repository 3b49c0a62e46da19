import contextlib
import http.server
import socket
import sqlite3
import sys
import threading

import httpx
import pytest

from tests.support.pages import ROOT, code_blocks

EXAMPLES = ROOT / "examples"


def test_the_rates_poller_backs_off_until_its_api_answers(run):
    statuses = [503, 503, 503, 200]

    class Api(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b'{"rates": {"NOK": 11.5}}')

    with http.server.HTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{api.server_port}/latest"
        env = {"RATES_API__URL": url, "RATES_API__FIRST_RETRY": "10ms", "no_proxy": "127.0.0.1"}
        app = run(sys.executable, EXAMPLES / "rates_poller.py", env=env)
        assert app.wait_for("rates.fetched")[0]["rates"] == {"NOK": 11.5}
        api.shutdown()
    assert [record["retry_in"] for record in app.events("rates.failed")] == [0.01, 0.02, 0.04]
    assert app.stop() == 0


def test_the_timer_flushes_every_sample_on_stop(run, tmp_path):
    app = run(sys.executable, EXAMPLES / "flushing_timer.py", env={"SAMPLER_LOG__LEVEL": "debug"})
    app.wait_for("disk.sampled", 2)
    assert not (tmp_path / "samples.txt").exists()
    assert app.stop() == 0
    assert len((tmp_path / "samples.txt").read_text().split()) == len(app.events("disk.sampled"))


def test_the_consumer_commits_each_message_once_and_keeps_a_bad_one(run, tmp_path):
    app = run(sys.executable, EXAMPLES / "queue_consumer.py", env={"SHOP_WORKERS": "2"})
    app.wait_for("host.ready")
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db", timeout=30)) as shop:
        with shop:
            shop.executemany("INSERT INTO queue (amount) VALUES (?)", [(n,) for n in range(11)])
        app.until(lambda: shop.execute("SELECT amount FROM queue").fetchall() == [(0,)])
        assert app.stop() == 0
        assert sorted(shop.execute("SELECT amount FROM invoice")) == [(n,) for n in range(1, 11)]


def test_the_web_worker_is_ready_for_the_first_request_and_finishes_what_it_accepted(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        command = ["-m", "uvicorn", "--app-dir", EXAMPLES, "--fd", fd, "web_worker:app"]
        app = run(sys.executable, *command, pass_fds=[fd])
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:
        assert client.get("/health/ready").json() == {"host": True}
        assert [client.post(f"/reports/{name}").status_code for name in "abc"] == [202] * 3
    assert app.children() == []
    app.stop()
    assert [record["report"] for record in app.events("report.built")] == list("abc")
    assert app.events("host.stopped")[0]["message"] == "Stopped cleanly"


def test_the_manuals_examples_run_as_one_app(run, tmp_path):
    first, *rest = code_blocks("pool.md", "python")
    app_code, main = first.split("if __name__")
    (tmp_path / "orders.py").write_text("\n".join([app_code, *rest, "if __name__" + main]))
    app = run(sys.executable, "orders.py", env={"ORDERS_WORKERS": "1"})
    app.wait_for("host.ready")
    assert app.stop() == 0
    assert app.records[-1]["message"] == "Stopped cleanly"


@pytest.mark.parametrize("snippet", code_blocks("hosting.md", "python"), ids=lambda code: code.split("\n")[0])
def test_the_hosting_examples_run(run, tmp_path, snippet):
    (tmp_path / "orders.py").write_text(code_blocks("pool.md", "python")[0])
    (tmp_path / "snippet.py").write_text(snippet)
    app = run(sys.executable, "snippet.py")
    assert app.exit_code() == 0, app.output
