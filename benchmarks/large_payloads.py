"""A worker's peak memory on a backlog of 10 MB payloads: python -m benchmarks.large_payloads

Each case runs one worker on a short backlog and on a long one. The exit code is 1 if a peak is over 200 MB.
"""

import argparse
import asyncio
import os
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import psycopg

import relay
from benchmarks.suite.children import peak_megabytes, spawn
from relay.embedded import EmbeddedPostgres
from relay.store.schema import migrate_sync

PAYLOAD_BYTES = 10 * 2**20
TARGET_MB = 200
SECRET = "whsec_" + "A" * 43 + "="
OWED = "SELECT sum(pending) FROM relay.backlog"


class Case(NamedTuple):
    destination: str
    seconds: float
    """How long the destination takes over each message."""
    routes: int
    compressible: bool = True
    failures: int = 0
    """How many attempts at each message fail."""


CASES = {
    "handler": Case("handler", 0, 1),
    "handler-random": Case("handler", 0, 1, compressible=False),
    "handler-slow": Case("handler", 0.5, 1),
    "handler-slow-4": Case("handler", 0.5, 4),
    "handler-failing": Case("handler", 0, 1, failures=1),
    "plain-slow": Case("plain", 0.5, 1),
    "batch-failing": Case("batch", 0, 1, failures=1),
    "webhook-random": Case("webhook", 0, 1, compressible=False),
    "webhook-slow": Case("webhook", 0.5, 1),
    "webhook-4": Case("webhook", 0, 4),
    "webhook-slow-6": Case("webhook", 0.5, 6),
    "webhook-failing": Case("webhook", 0, 1, failures=1),
    "stdout": Case("stdout", 0, 1),
}

app = relay.App()
served = CASES[os.environ.get("BENCHMARK_CASE", "stdout")]


def parse(message: relay.Message) -> None:
    assert len(message.payload) == PAYLOAD_BYTES - 2
    if message.attempt <= served.failures:
        raise RuntimeError("this attempt was meant to fail")


async def handler(message: relay.Message) -> None:
    parse(message)
    await asyncio.sleep(served.seconds)


def plain(message: relay.Message) -> None:
    parse(message)
    time.sleep(served.seconds)


async def batch(messages: list[relay.Message]) -> None:
    for message in messages:
        await handler(message)


if function := {"handler": handler, "plain": plain, "batch": batch}.get(served.destination):
    for number in range(served.routes):
        app.handler(name=f"route{number}", **({"batch": 10} if function is batch else {}))(function)


class Webhook(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    attempts: Counter[str] = Counter()  # noqa: RUF012

    def do_POST(self) -> None:
        case = CASES[self.path[1:]]
        time.sleep(case.seconds)  # before reading, so that the request waits in the worker
        self.rfile.read(int(self.headers["content-length"]))
        self.attempts[id := self.headers["webhook-id"]] += 1
        self.wfile.write(b"HTTP/1.1 204 -\r\n\r\n" if self.attempts[id] > case.failures else b"nonsense")


def peak(name: str, messages: int, url: str, port: int) -> float:
    case = CASES[name]
    with ExitStack() as stack:
        db = stack.enter_context(psycopg.connect(url, autocommit=True))
        db.execute("DROP SCHEMA IF EXISTS relay CASCADE")
        migrate_sync(url)
        text = "x" * PAYLOAD_BYTES if case.compressible else os.urandom(PAYLOAD_BYTES // 2).hex()
        db.execute(
            "INSERT INTO relay.outbox (topic, payload) SELECT 'large', %s::json FROM generate_series(1, %s)",
            [f'"{text[2:]}"', messages],
        )
        webhook = f'{{ to = "http://127.0.0.1:{port}/{name}", secret = "{SECRET}" }}'
        table = {"webhook": webhook, "stdout": '{ to = "stdout:" }'}.get(case.destination, "{}")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "relay.toml").write_text(
            "".join(f"routes.route{n} = {table}\n" for n in range(case.routes))
        )
        root = str(Path(__file__).parents[1])
        host = spawn(
            stack,
            [sys.executable, "-m", "relay", "run", "benchmarks.large_payloads:app", "--workers", "1"],
            cwd=folder,
            env=os.environ | {"DATABASE_URL": url, "BENCHMARK_CASE": name, "PYTHONPATH": root},
            stdout=stack.enter_context(Path(os.devnull).open("wb")),
            stderr=stack.enter_context((folder / "log").open("wb")),
        )
        while db.execute(OWED).fetchone() != (0,):
            failing = db.execute("SELECT FROM relay.run WHERE attempts > %s", [case.failures + 2]).rowcount
            if failing or host.poll() is not None:
                sys.exit((folder / "log").read_text())
            time.sleep(0.1)
        return peak_megabytes([pid for (pid,) in db.execute("SELECT pid FROM relay.heartbeat")])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--backlogs", type=int, nargs="+", default=[10, 40], help="in messages")
    arguments = parser.parse_args()
    ThreadingHTTPServer.request_queue_size = socket.SOMAXCONN
    highest = 0.0
    with (
        EmbeddedPostgres(settings={"fsync": "off"}) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as receiver,
    ):
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        print(f"{'peak MB, for a backlog of':26}", *(f"{count:6}" for count in arguments.backlogs))
        for name in arguments.cases:
            peaks = [peak(name, count, server.url, receiver.server_port) for count in arguments.backlogs]
            print(f"{name:26}", *(f"{megabytes:6.0f}" for megabytes in peaks), flush=True)
            highest = max(highest, *peaks)
    return int(highest > TARGET_MB)


if __name__ == "__main__":
    sys.exit(main())
