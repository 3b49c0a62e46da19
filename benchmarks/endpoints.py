"""Latency to customers' endpoints while some of them hang.

    python benchmarks/endpoints.py [--endpoints 5000] [--hanging 500] [--rate 500] [--seconds 20]

Each endpoint is a tenant with a port of its own on loopback. Every hanging one has a request stuck before
the clock starts, and goes on getting its share of the messages. Latency runs from just before a message's
INSERT to its arrival. Exits 1 if one is missing, the rate falls short or p99 is 250 ms or more.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psycopg
import uvloop

from relay.embedded import EmbeddedPostgres

TARGET = 0.25
RELAY = [sys.executable, "-m", "relay"]
SETTINGS = f"""
[routes.customers]
to = "endpoints:"
encryption_key = "{os.urandom(32).hex()}"
allow_networks = ["127.0.0.1"]
"""
SEND = """INSERT INTO relay.outbox (topic, key, headers, payload)
VALUES ('order.placed', %s, jsonb_build_object('tenant', %s::text), %s)"""
SENT_AT = re.compile(rb'"sent": ([\d.]+)}$')


class Receiver(asyncio.Protocol):
    def __init__(self, arrivals, hangs):
        self.arrivals, self.hangs, self.received = arrivals, hangs, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data
        if found := SENT_AT.search(self.received[-64:]):
            self.received = b""
            self.arrivals.setdefault(float(found[1]), time.monotonic())
            if not self.hangs:
                self.transport.write(b"HTTP/1.1 204 No Content\r\n\r\n")


def serve(pipe, endpoints, hanging):
    """Sends its ports. Then answers each "count" or "latencies" with those of the hanging and the others."""

    async def run():
        loop, stuck, answered = asyncio.get_running_loop(), {}, {}
        kinds = [partial(Receiver, stuck, True)] * hanging
        kinds += [partial(Receiver, answered, False)] * (endpoints - hanging)
        servers = [await loop.create_server(kind, "127.0.0.1", 0) for kind in kinds]
        pipe.send([server.sockets[0].getsockname()[1] for server in servers])
        while await asyncio.to_thread(pipe.recv) == "count":
            pipe.send((len(stuck), len(answered)))
        pipe.send(sorted(arrived - sent for sent, arrived in answered.items()))

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * endpoints + 256), hard))
    uvloop.run(run())


def send(db, tenant):
    payload = f'{{"filler": "{"x" * 200}", "sent": {time.monotonic():.9f}}}'
    db.execute(SEND, [f"order-{random.randrange(10**6)}", tenant, payload])


def wait_for(pipe, enough):
    give_up_at = time.monotonic() + 30
    while time.monotonic() < give_up_at:
        pipe.send("count")
        if enough(*pipe.recv()):
            return
        time.sleep(0.05)
    sys.exit("Some messages did not arrive within 30 s.")


def measure(db, pipe, options):
    for tenant in range(options.hanging):
        send(db, tenant)
    wait_for(pipe, lambda stuck, _: stuck >= options.hanging)
    began, expected = time.monotonic(), 0
    for nth in range(options.rate * options.seconds):
        time.sleep(max(began + nth / options.rate - time.monotonic(), 0))
        send(db, tenant := random.randrange(options.endpoints))
        expected += tenant >= options.hanging
    rate = options.rate * options.seconds / (time.monotonic() - began)
    wait_for(pipe, lambda _, answered: answered >= expected)
    pipe.send("latencies")
    return rate, pipe.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {
        "endpoints": 5000,
        "hanging": 500,
        "rate": 500,
        "seconds": 20,
        "workers": 2,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    random.seed(0)
    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.Process(
        target=serve, args=(far_end, options.endpoints, options.hanging), daemon=True
    ).start()
    far_end.close()
    ports = pipe.recv()

    with tempfile.TemporaryDirectory() as folder, EmbeddedPostgres(tcp=True) as server:
        Path(folder, "relay.toml").write_text(SETTINGS)
        environment = os.environ | {"DATABASE_URL": server.url, "RELAY_LOG__LEVEL": "error"}
        subprocess.run([*RELAY, "migrate"], cwd=folder, env=environment, check=True, capture_output=True)
        with psycopg.connect(server.url, autocommit=True) as db:
            db.execute(
                "INSERT INTO relay.endpoint (route, tenant, url) SELECT 'customers', nth - 1,"
                " 'http://127.0.0.1:' || port FROM unnest(%s::integer[]) WITH ORDINALITY ports(port, nth)",
                [ports],
            )
            command = [*RELAY, "run", "--workers", str(options.workers)]
            with subprocess.Popen(command, cwd=folder, env=environment) as host:
                try:
                    rate, latencies = measure(db, pipe, options)
                finally:
                    host.terminate()

    p50, p99 = (latencies[int(len(latencies) * share)] for share in (0.5, 0.99))
    print(
        f"{options.endpoints:,} endpoints, {options.hanging:,} hanging, {rate:,.0f} messages/s: the others' "
        f"{len(latencies):,} took p50 {p50 * 1000:.0f} ms, p99 {p99 * 1000:.0f} ms, "
        f"at most {latencies[-1] * 1000:.0f} ms"
    )
    sys.exit(p99 >= TARGET or rate < 0.95 * options.rate)


if __name__ == "__main__":
    main()
