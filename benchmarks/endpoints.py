"""Delivery to customers' endpoints, each of which has a port of its own on loopback.

    python benchmarks/endpoints.py [hanging] [drain] [beside] [slow] [--bytes 250] [--keys 1000] [--https]

hanging  5,000 tenants with an endpoint each get 500 messages a second. 500 of the endpoints hang, and have a
         request stuck before the clock starts. Latency runs from a message's INSERT to its arrival.
drain    500 endpoints get 400 messages each, from the INSERT to the last arrival. They are one tenant's,
         unless --tenants says otherwise.
beside   A small tenant sends ten messages a second during that drain, and none may wait for half of it.
slow     One endpoint with max_in_flight = 32 takes 300 ms to answer.

Exits 1 if a message is missing or a goal is missed.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import resource
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import psycopg
import trustme
import uvloop

from relay.embedded import EmbeddedPostgres
from relay.endpoints.sealing import Keyring, new_secret

RELAY = [sys.executable, "-m", "relay"]
KEY = os.urandom(32).hex()
SETTINGS = f"""
[routes.customers]
topics = ["order.*"]
to = "endpoints:"
encryption_key = "{KEY}"
allow_networks = ["127.0.0.1"]
ca_file = "ca.pem"
"""
SERVER = {"shared_buffers": "512MB", "min_wal_size": "1GB", "fsync": "on", "synchronous_commit": "on"}
SEND = """INSERT INTO relay.outbox (topic, key, headers, payload)
SELECT 'order.placed', key, jsonb_build_object('tenant', %s::text), %s FROM unnest(%s::text[]) key"""
ANSWER = b"HTTP/1.1 204 No Content\r\n\r\n"


class Receiver(asyncio.Protocol):
    """A payload ends with the time of its sending and a brace, which no header has."""

    def __init__(self, arrivals, delay):
        self.arrivals, self.delay, self.tail = arrivals, delay, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.tail = self.tail[-24:] + data[-24:]
        if data.endswith(b"}"):
            self.arrivals.append((float(self.tail[-21:-1]), time.monotonic()))
            if self.delay == 0:
                self.transport.write(ANSWER)
            elif self.delay is not None:
                asyncio.get_running_loop().call_later(self.delay, self.transport.write, ANSWER)


def serve(pipe, delays, certificate):
    """Sends its ports. Answers each "count" with the requests stuck and answered, and then the arrivals."""

    async def run():
        loop, stuck, answered = asyncio.get_running_loop(), [], []
        kinds = [partial(Receiver, stuck if delay is None else answered, delay) for delay in delays]
        servers = [await loop.create_server(kind, "127.0.0.1", 0, ssl=tls) for kind in kinds]
        pipe.send([server.sockets[0].getsockname()[1] for server in servers])
        while await asyncio.to_thread(pipe.recv) == "count":
            pipe.send((len(stuck), len(answered)))
        pipe.send(answered)

    tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if tls:
        with trustme.Blob(certificate).tempfile() as path:
            tls.load_cert_chain(path)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 50_000), hard))
    uvloop.run(run())


class Trial:
    def __init__(self, options, db, pipe, processes):
        self.options, self.db, self.pipe, self._processes = options, db, pipe, processes
        self._filler = os.urandom(options.bytes).hex()[: max(options.bytes - 45, 0)]

    def send(self, tenant, count=1):
        keys = [
            f"order-{random.randrange(self.options.keys)}" if self.options.keys else None
            for _ in range(count)
        ]
        self.db.execute(
            SEND, [tenant, f'{{"filler": "{self._filler}", "sent": {time.monotonic():20.6f}}}', keys]
        )

    def counts(self):
        self.pipe.send("count")
        return self.pipe.recv()

    def wait_for(self, *, stuck=0, answered=0):
        give_up_at = time.monotonic() + 120
        while time.monotonic() < give_up_at:
            counts = self.counts()
            if counts[0] >= stuck and counts[1] >= answered:
                return
            time.sleep(0.05)
        sys.exit("Some messages did not arrive within 120 s.")

    def arrivals(self):
        self.pipe.send("arrivals")
        return self.pipe.recv()

    def cpu_seconds(self):
        return {
            name: sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])
            for name, process in self._processes.items()
        }


@contextmanager
def trial(options, delays, tenants, max_in_flight=None):
    pipe, far_end = multiprocessing.Pipe()
    authority, scheme = trustme.CA(), "https" if options.https else "http"
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    arguments = far_end, delays, certificate if options.https else None
    receiver = multiprocessing.Process(target=serve, args=arguments, daemon=True)
    receiver.start()
    far_end.close()
    ports, keyring = pipe.recv(), Keyring([KEY])
    with tempfile.TemporaryDirectory() as folder, EmbeddedPostgres(settings=SERVER) as server:
        Path(folder, "relay.toml").write_text(SETTINGS)
        authority.cert_pem.write_to_path(Path(folder, "ca.pem"))
        environment = os.environ | {"DATABASE_URL": server.url, "RELAY_LOG__LEVEL": "error"}
        subprocess.run([*RELAY, "migrate"], cwd=folder, env=environment, check=True, capture_output=True)
        with psycopg.connect(server.url, autocommit=True) as db:
            ids = [id for (id,) in db.execute("SELECT gen_random_uuid() FROM unnest(%s::integer[])", [ports])]
            db.execute(
                "INSERT INTO relay.endpoint (route, max_in_flight, id, tenant, sealed_secret, url)"
                " SELECT 'customers', %s, id, tenant, secret, %s || '://127.0.0.1:' || port"
                " FROM unnest(%s::uuid[], %s::text[], %s::bytea[], %s::int[]) e(id, tenant, secret, port)",
                [
                    max_in_flight,
                    scheme,
                    ids,
                    list(map(str, tenants)),
                    [keyring.seal(id, new_secret()) for id in ids],
                    ports,
                ],
            )
            command = [*RELAY, "run", "--workers", str(options.workers)]
            with subprocess.Popen(command, cwd=folder, env=environment) as host:
                try:
                    while db.execute("SELECT count(*) FROM relay.heartbeat").fetchone()[0] < options.workers:
                        assert host.poll() is None, "the host ended"
                        time.sleep(0.05)
                    postmaster = psutil.Process(db.info.backend_pid).ppid()
                    pids = {"relay": host.pid, "PostgreSQL": postmaster, "receiver": receiver.pid}
                    yield Trial(options, db, pipe, {name: psutil.Process(pid) for name, pid in pids.items()})
                finally:
                    receiver.kill()  # or the host would wait for the requests that hang
                    host.terminate()


def hanging(options):
    endpoints, hung, rate = options.endpoints or 5000, (options.endpoints or 5000) // 10, options.rate
    with trial(options, [None] * hung + [0] * (endpoints - hung), range(endpoints)) as run:
        for tenant in range(hung):
            run.send(tenant)
        run.wait_for(stuck=hung)
        began, expected = time.monotonic(), 0
        for nth in range(rate * options.seconds):
            time.sleep(max(began + nth / rate - time.monotonic(), 0))
            run.send(tenant := random.randrange(endpoints))
            expected += tenant >= hung
        offered = rate * options.seconds / (time.monotonic() - began)
        run.wait_for(answered=expected)
        latencies = sorted(arrived - sent for sent, arrived in run.arrivals())
    p50, p99 = (latencies[int(len(latencies) * share)] for share in (0.5, 0.99))
    print(
        f"{endpoints:,} endpoints, {hung:,} hanging, {offered:,.0f} messages/s: the others "
        f"took p50 {p50 * 1000:.0f} ms, p99 {p99 * 1000:.0f} ms, at most {latencies[-1] * 1000:.0f} ms"
    )
    return p99 < 0.1 and offered >= 0.95 * rate


def drain(options):
    endpoints = options.endpoints or 500
    copies = endpoints * options.messages
    tenants = [nth % options.tenants for nth in range(endpoints)]
    with trial(options, [options.reply_ms / 1000] * endpoints, tenants) as run:
        before, began = run.cpu_seconds(), time.monotonic()
        for tenant in range(options.tenants):
            run.send(tenant, options.messages)
        run.wait_for(answered=copies)
        costs = [
            f"{name} {(used - before[name]) / copies * 1e6:.0f}" for name, used in run.cpu_seconds().items()
        ]
        rate = copies / (run.arrivals()[-1][1] - began)
    print(f"{copies:,} copies to {endpoints:,} endpoints: {rate:,.0f} a second; µs each: {', '.join(costs)}")
    return rate >= 20_000


def beside(options):
    endpoints = options.endpoints or 500
    copies = endpoints * options.messages
    with trial(options, [0] * (endpoints + 1), ["large"] * endpoints + ["small"]) as run:
        run.send("large", options.messages)
        began, sent = time.monotonic(), 0
        while run.counts()[1] < copies and time.monotonic() < began + 120:
            run.send("small")
            sent += 1
            time.sleep(0.1)
        run.wait_for(answered=copies + sent)
        waits = sorted(arrived - at for at, arrived in run.arrivals() if at > began)
    p50, most = waits[len(waits) // 2], waits[-1]
    print(f"A small tenant beside the drain waited p50 {p50:.2f} s, at most {most:.2f} s")
    return most < (time.monotonic() - began) / 2


def slow(options, at_once=32, latency=0.3):
    with trial(options, [latency], ["acme"], at_once) as run:
        run.send("acme", 20 * at_once)
        run.wait_for(answered=20 * at_once)
        times = [arrived for _, arrived in run.arrivals()][at_once:-at_once]
    rate = (len(times) - at_once) / (times[-1] - times[at_once - 1])
    print(f"One endpoint that takes {latency * 1000:.0f} ms: {rate:.1f} a second, of {at_once / latency:.1f}")
    return rate >= 0.9 * at_once / latency


def main():
    scenarios = {scenario.__name__: scenario for scenario in (hanging, drain, beside, slow)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", type=scenarios.get, metavar="SCENARIO")
    parser.add_argument("--keys", type=int, default=10**6, help="how many there are to draw from; 0 for none")
    parser.add_argument("--reply-ms", type=float, default=0, help="how long the drain's endpoints take")
    parser.add_argument("--tenants", type=int, default=1, help="among which the drain's endpoints are shared")
    parser.add_argument("--https", action="store_true")
    sizes = {"bytes": 250, "endpoints": None, "messages": 400, "rate": 500, "seconds": 20, "workers": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if None in options.scenarios:
        parser.error(f"the scenarios are {', '.join(scenarios)}")
    random.seed(0)
    results = [scenario(options) for scenario in options.scenarios or scenarios.values()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
