"""A light, steady load on one host, to show that nothing grows: python -m benchmarks.soak --minutes 60

Each figure's peak in the last quarter of the run is compared with its peak in the second quarter. The
first quarter lets caches, history and autovacuum reach their level, which takes about ten minutes.
"""

import argparse
import json
import os
import socket
import sys
import tempfile
import threading
import time
import zlib
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import psycopg

import relay
from benchmarks.suite.children import cpu_seconds, family, spawn
from relay.embedded import EmbeddedPostgres
from relay.store.schema import migrate_sync

SAMPLE_EVERY = 10
# How far a peak may rise: a share of the earlier peak, or a fixed amount if that is more.
SLACK = {"MB": (0.03, 1.0), "descriptors": (0, 2), "threads": (0, 1), "kB": (0.15, 256)}
# It keeps a day of counts, so it is meant to grow for that long.
GROWS_FOR_A_DAY = "table traffic kB"

SETTINGS = """
app = "benchmarks.soak:app"
workers = 2
retention = "1m"
dedupe_window = "1m"
routes.webhook = {{ to = "http://127.0.0.1:{port}/", topics = ["webhook"], concurrency = 4, backoff = 0.2 }}
"""
# Half are keyless. A quarter share 50 keys, and a quarter have a key that is never seen again.
PRODUCE = """
    INSERT INTO relay.outbox (topic, key, dedupe_key, deliver_at, payload)
    SELECT (ARRAY['async', 'plain', 'webhook'])[n %% 3 + 1],
        CASE n %% 4 WHEN 0 THEN 'often-' || n %% 200 WHEN 1 THEN 'once-' || n END,
        CASE WHEN n %% 10 = 0 THEN gen_random_uuid()::text END,
        CASE WHEN n %% 25 = 0 THEN now() + interval '3 s' END,
        json_build_object('n', n, 'note', repeat('x', CASE n %% 7 WHEN 0 THEN 1500 ELSE 225 END))
    FROM generate_series(%s::bigint, %s) n"""
TABLES = """
    SELECT relname, pg_total_relation_size(oid) / 1024 FROM pg_class
    WHERE relnamespace = 'relay'::regnamespace AND relkind = 'r'"""
OWED = "SELECT (SELECT sum(pending) FROM relay.backlog) + (SELECT count(*) FROM relay.dead_letter)"

app = relay.App()


def is_unlucky(id: str) -> bool:
    return zlib.crc32(id.encode()) % 100 == 0


@app.handler("plain", backoff=0.2)
def plain(message: relay.Message) -> None:
    if message.payload and message.attempt == 1 and is_unlucky(message.id_text):
        raise RuntimeError("this attempt was meant to fail")


@app.handler("async", backoff=0.2)
async def coroutine(message: relay.Message) -> None:
    plain(message)


class Webhook(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    failed: set[str] = set()  # noqa: RUF012

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        if is_unlucky(id := self.headers["webhook-id"]):
            self.failed ^= {id}
        self.wfile.write(b"HTTP/1.1 %d -\r\ncontent-length: 0\r\n\r\n" % (500 if id in self.failed else 200))


def sample(db: psycopg.Connection, parent: int) -> dict[str, float]:
    figures = {f"table {name} kB": size for name, size in db.execute(TABLES)}
    workers = [pid for (pid,) in db.execute("SELECT pid FROM relay.heartbeat")]
    for role, pid in [("parent", parent), *(("worker", pid) for pid in workers)]:
        process = psutil.Process(pid)
        figures[f"{role} {pid} MB"] = round(process.memory_info().rss / 2**20, 1)
        figures[f"{role} {pid} descriptors"] = process.num_fds()
        figures[f"{role} {pid} threads"] = process.num_threads()
    return figures


def judge(samples: list[dict[str, float]]) -> bool:
    quarter = len(samples) // 4
    flat = True
    print(f"{'':36}{'2nd quarter':>12}{'4th quarter':>12}")
    for name in sorted({name for figures in samples[quarter:] for name in figures}):
        early, late = (
            max(figures.get(name, 0) for figures in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        share, amount = SLACK[name.rpartition(" ")[2]]
        grew = late > early + max(share * early, amount)
        verdict = "grows for a day" if name == GROWS_FOR_A_DAY else "GREW" if grew else "flat"
        flat &= verdict != "GREW"
        print(f"{name:36}{early:12g}{late:12g}  {verdict}")
    return flat


def soak(minutes: float, rate: int, output: Path, stack: ExitStack) -> bool:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    url = stack.enter_context(EmbeddedPostgres()).url
    migrate_sync(url)
    db = stack.enter_context(psycopg.connect(url, autocommit=True))
    ThreadingHTTPServer.request_queue_size = socket.SOMAXCONN
    receiver = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Webhook))
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    (folder / "relay.toml").write_text(SETTINGS.format(port=receiver.server_port))
    log = stack.enter_context(output.with_suffix(".log").open("wb"))
    environment = os.environ | {"DATABASE_URL": url, "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "relay", "run"]
    host = spawn(stack, command, cwd=folder, env=environment, stdout=log, stderr=log)

    samples, seconds, began = [], round(minutes * 60), time.monotonic()
    for second in range(1, seconds + 1):
        db.execute(PRODUCE, [(second - 1) * rate + 1, second * rate])
        time.sleep(max(0, began + second - time.monotonic()))
        if host.poll() is not None:
            sys.exit(f"The host ended. See {log.name}")
        if second % SAMPLE_EVERY == 0:
            samples.append(sample(db, host.pid))
            output.write_text(json.dumps({"every_seconds": SAMPLE_EVERY, "samples": samples}))
    cores = cpu_seconds(family(host.pid)) / seconds
    time.sleep(10)  # for the delayed messages and the retries
    [(owed,)] = db.execute(OWED)
    [(delivered, failed)] = db.execute("SELECT sum(delivered), sum(failed) FROM relay.traffic")
    print(f"{minutes:g} minutes: {seconds * rate:,} sent, {delivered:,} delivered, {failed:,} failed", end="")
    print(f" attempts, {owed} owed or dead. The host used {cores:.1%} of a core.")
    return judge(samples) and not owed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--rate", type=int, default=100, help="messages a second")
    parser.add_argument("--json", type=Path, default=Path("soak.json"), help="the host's log goes beside it")
    arguments = parser.parse_args()
    if arguments.minutes < 1:
        parser.error("--minutes must be at least 1")
    with ExitStack() as stack:
        return 0 if soak(arguments.minutes, arguments.rate, arguments.json, stack) else 1


if __name__ == "__main__":
    sys.exit(main())
