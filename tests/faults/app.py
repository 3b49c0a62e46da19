"""What the hosts of a fault run run. Each handler appends what it accepts to a file of its route's."""

import asyncio
import json
import logging
import os
import signal
import time
import zlib
from functools import cache
from pathlib import Path

import relay

FOLDER = Path(os.environ["FAULTS_FOLDER"])
HOST = os.environ["FAULTS_HOST"]
JOB_SECONDS = 0.4
IS_NEW_RELEASE = (FOLDER / f"{HOST}.release").read_text() == "new"

app = relay.App()


@cache
def appending(name):
    return os.open(FOLDER / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(name, message):
    """One write to a file in append mode, so the file's order is the order of arrival."""
    fields = message.id_text, message.key or "-", zlib.crc32(message.body), HOST, os.getpid()
    os.write(appending(name), f"{' '.join(map(str, fields))} {time.monotonic():.4f}\n".encode())


def note_event(event, text, **more):
    record = {"event": event, "host": HOST, "pid": os.getpid(), "at": time.monotonic(), "text": text} | more
    os.write(appending("events"), json.dumps(record).encode() + b"\n")


class Events(logging.Handler):
    """The log's own times come from a skewed clock."""

    def emit(self, record):
        if getattr(record, "event", "").startswith(("worker.", "host.")):
            note_event(record.event, record.getMessage()[:300])
        elif getattr(record, "event", "") == "relay.started":
            note_event(record.event, record.getMessage()[:300], budget=record.connections)
        elif getattr(record, "event", "") == "health.listening":
            note_event(record.event, "", port=record.port)


for logger in ("pool", "relay"):
    logging.getLogger(logger).addHandler(Events())


def fail_a_few_once(message):
    if message.attempt == 1 and message.id_text.endswith("7ff"):
        raise relay.Retry("this one fails once")


@app.handler("order.*", "refund", timeout=5, backoff=0.05)
async def coroutine(message):
    fail_a_few_once(message)
    note("arrived.coroutine", message)


@app.handler("refund", timeout=5, backoff=0.05)
def thread(message):
    if (FOLDER / "unreachable").exists():
        raise relay.Unreachable("this handler's server is down")
    fail_a_few_once(message)
    note("arrived.thread", message)


@app.handler("job", timeout=5, backoff=0.05)
async def job(message):
    """Slow enough to be in flight when a fault strikes, so that its next start times the recovery."""
    note("started", message)
    await asyncio.sleep(JOB_SECONDS)
    note("arrived.job", message)


@app.handler("refund", timeout=10, backoff=0.05, backoff_max=1, max_attempts=1000)
async def once(message, transaction: relay.AsyncTransaction):
    await transaction.execute("INSERT INTO effect VALUES (%s)", [message.id_text])


@app.handler("offer", "offers.ended", timeout=5, backoff=0.05)
async def offers(message):
    if message.topic == "offers.ended":
        counts = "{group-succeeded} {group-failed}".format_map(message.headers)
        os.write(appending("groups"), f"{message.id_text} {counts}\n".encode())
    note("arrived.offers", message)


async def deployed(message):
    note("arrived.deployed", message)


if IS_NEW_RELEASE:
    app.handler("order.paid", "refund", name="renamed", formerly="deployed")(deployed)
else:
    app.handler("order.paid")(deployed)


@app.handler("poison")
async def poison(message):
    note_event("poisoned", message.id_text)
    os.kill(os.getpid(), signal.SIGKILL)


if os.environ.get("FAULTS_LATE_ROUTE"):

    @app.handler("unrouted")
    async def late(message):
        note("arrived.late", message)
