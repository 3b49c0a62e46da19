"""Each row of docs/limits.md, at its edge and just past it."""

import asyncio
import io
import json
import re
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

import psycopg
import pytest
from psycopg.types.json import Jsonb

import pool
import relay
from pool.parent.health import _LONGEST_REQUEST, HealthServer
from relay.cli.send import _batches
from relay.destinations.http.connection import Connection
from relay.destinations.webhook.replies import retry_after
from relay.errors import InvalidMessage
from relay.options import RouteOptions
from relay.producer.batch import Batch
from relay.worker.verdict import describe, judge
from tests.support.brokers import need_module
from tests.support.caps import capped
from tests.support.pages import ROOT
from tests.support.stage import Stage

MB, DAY = 2**20, 86_400


def text(size):
    """Of that many bytes, and fewer characters."""
    return "é" + "x" * (size - 2)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def routes(count, **options):
    return "".join(route(f"r{n}", **options) for n in range(count))


def route(name="r", **options):
    return f'[routes.{name}]\nto = "stdout:"\n' + "".join(
        f"{k} = {json.dumps(v)}\n" for k, v in options.items()
    )


def source(setting):
    need_module("pika")
    return f'[sources.s]\nfrom = "amqp://broker.invalid"\n{setting}'


def reply_is_read_on(size):
    async def receive():
        link = Connection()
        link.connection_made(mock.Mock(is_closing=lambda: False))
        link.request(b"", status := asyncio.Future())
        link.data_received(b"HTTP/1.1 200 OK\r\nx: ".ljust(size, b"x"))
        return not (status.done() and status.exception())

    return asyncio.run(receive())


def health_request_is_read(size):
    async def ask():
        reader = asyncio.StreamReader(limit=_LONGEST_REQUEST)
        reader.feed_data(b"GET /none HTTP/1.1\r\nx: ".ljust(size, b"x") + b"\r\n\r\n")
        return await HealthServer(pool.Health(None, []), SimpleNamespace(health=None))._reply(reader)

    return {b"404": True, b"400": False}[asyncio.run(ask()).split()[1]]


def delay_is_kept(seconds):
    return judge(relay.Retry(after=seconds), 1, RouteOptions(), draining=False, chance=0).delay == seconds


# Each table maps a row of the page to its figure there, that figure's value, and what tries it.
COLUMNS = {
    "Payload": ("16 MB", 16 * MB, "payload", lambda n: text(n - 2)),
    "Topic": ("255 bytes", 255, "topic", text),
    "Key": ("1,024 bytes", 1024, "key", text),
    "Dedupe key": ("1,024 bytes", 1024, "dedupe_key", text),
    "Headers, as JSON": ("16 kB", 16_384, "headers", lambda n: {"a": text(n - len('{"a": ""}'))}),
    "Year of `deliver_at`": ("8999", 8999, "deliver_at", lambda n: datetime(n, 1, 1, tzinfo=UTC)),
}
PRODUCING = {
    "Nesting of a Python value": ("250 levels", 250, 256, lambda n: Batch([("t", nested(n))])),
    "Nesting of JSON text": ("1,024 levels", 1024, 1026, lambda n: relay.RawJSON("[" * n + "]" * n)),
    "One `enqueue_many`": (
        "400 MB",
        399,
        401,
        lambda n: Batch([("t", relay.RawJSON(b'"%b"' % (b"x" * MB)))] * n),
    ),
    "Line of `relay send --file`": (
        "16 MB",
        16 * MB,
        16 * MB + 1,
        lambda n: list(_batches(io.StringIO(f'"{"x" * (n - 2)}"\n'))),
    ),
}
SETTINGS = {
    "Routes on a host": ("1,000", 1000, lambda n: routes(n, concurrency=1)),
    "Route name": ("100 characters", 100, lambda n: route("r" * n)),
    "Topic pattern": ("1,000 characters", 1000, lambda n: route(topics=["[a]".ljust(n, "?")])),
    "`concurrency`": ("10,000", 10_000, lambda n: route(concurrency=n)),
    "`concurrency` of all routes": (
        "65,536",
        65_536,
        lambda n: routes(6, concurrency=10_000) + route(concurrency=n - 60_000),
    ),
    "`max_in_flight`": ("2,147,483,647", 2**31 - 1, lambda n: route(max_in_flight=n)),
    "`rate_limit`": ("10,000,000/s", 10**7, lambda n: route(rate_limit=f"{n}/s")),
    "`workers`": ("1,024", 1024, lambda n: f"workers = {n}"),
    "`schema`": ("63 bytes", 63, lambda n: f'schema = "{text(n)}"'),
    "`retention_size`": ("8,388,607 TB", 2**23 - 1, lambda n: f'retention_size = "{n}TB"'),
    "A duration": ("100 years", 100 * 366 * DAY, lambda n: f"retention = {n}"),
    "Shortest schedule": ("100 ms", -100, lambda n: f'schedules.s = {{ every = "{-n}ms", topic = "t" }}'),
    "Settings file": ("1 MB", MB, lambda n: "#" * n),
    "Source's `max_backlog`": ("1,000,000,000", 10**9, lambda n: source(f"max_backlog = {n}")),
    "Source's `prefetch`": ("65,535", 65_535, lambda n: source(f"prefetch = {n}")),
}
ENDPOINTS = {
    "Endpoint's URL": ("2,048 bytes", 2048, "url", lambda n: "https://example.invalid/".ljust(n, "x")),
    "Endpoint's tenant": ("255 bytes", 255, "tenant", text),
    "Endpoint's description": ("1,024 bytes", 1024, "description", text),
    "Endpoint's patterns": ("100", 100, "topics", lambda n: [f"t{each}" for each in range(n)]),
    "Endpoint's patterns together": ("8 kB", 8192, "topics", lambda n: [text(n)]),
}
KEPT_WHOLE = {
    "Digits of an `int`": ("10,000", 10_000, lambda n: type(relay.Message("t", b"1" * n).payload) is int),
    "Webhook's reply": ("64 kB", 65_536, reply_is_read_on),
    "`Retry-After`": ("1 day", DAY, lambda n: retry_after(str(n)) == n),
    "`Retry(after=...)`": ("10 years", 3650 * DAY, delay_is_kept),
    "Stored error": ("2,000 characters", 2000, lambda n: len(describe(relay.Reject("é" * n))) == n),
    "Health request": ("16 kB", 16_384, health_request_is_read),
}


@pytest.fixture(autouse=True)
def under_caps(server_url):  # which starts first, so that the server is not capped
    with capped():
        yield


def test_the_page_lists_exactly_the_limits_that_are_tried():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8").partition("## Other bounds")[0]
    listed = dict(re.findall(r"^\| (.+?) \| (\d.*?) \|", page, re.MULTILINE))
    tried = COLUMNS | PRODUCING | SETTINGS | ENDPOINTS | KEPT_WHOLE
    assert listed == {name: figure for name, (figure, *_) in tried.items()}


def test_the_largest_message_arrives_whole_and_a_byte_more_is_refused_in_sql_and_python(project, db):
    largest = {column: make(edge) for _, edge, column, make in COLUMNS.values()}
    as_sql = {"payload": lambda value: json.dumps(value, ensure_ascii=False), "headers": Jsonb}
    for _, edge, column, make in COLUMNS.values():
        row = {"topic": "t", "payload": 1, column: make(edge + 1)}
        with pytest.raises(InvalidMessage, match=r"limit|must be"):
            relay.enqueue(db, **row)
        insert = f"INSERT INTO relay.outbox ({', '.join(row)}) VALUES ({', '.join(['%s'] * len(row))})"
        with pytest.raises(psycopg.errors.CheckViolation):
            db.execute(insert, [as_sql.get(name, lambda same: same)(value) for name, value in row.items()])
    relay.enqueue(db, "t", 1, deliver_at=largest.pop("deliver_at"))
    relay.enqueue(db, **largest)
    project.settings(route())
    [line] = project.drain().stdout.splitlines()
    del largest["dedupe_key"]
    assert largest.items() <= json.loads(line).items()


@pytest.mark.parametrize("name", PRODUCING)
def test_a_producer_is_refused_only_past_the_limit(name):
    _, edge, past, produce = PRODUCING[name]
    assert produce(edge)
    with pytest.raises(InvalidMessage, match=r"limit|more than"):
        produce(past)


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_are_refused_only_past_the_limit(name, tmp_path):
    def check(size):
        (tmp_path / "relay.toml").write_text(write(size), encoding="utf-8")
        relay.App(root=tmp_path).check()

    _, edge, write = SETTINGS[name]
    check(edge)
    with pytest.raises(pool.SettingsError, match=r"limit|must be|at most|up to|too large"):
        check(edge + 1)


def test_a_host_delivers_on_as_many_routes_and_slots_as_it_may_have(project):
    extreme = {"max_in_flight": 2**31 - 1, "rate_limit": "10000000/s", "topics": ["[t]".ljust(1000, "*")]}
    project.settings(routes(999, concurrency=64) + route("r" * 100, concurrency=1600, **extreme))
    project.send(1)
    done = project.drain(retention="36600d", dedupe_window="36600d", retention_size="8388607TB")
    assert len(done.stdout.splitlines()) == 1000 and "database.lost" not in done.stderr


def test_an_endpoint_is_refused_only_past_the_limits(db, database_url):
    def add(column, value):
        row = {"route": "r", "url": "https://example.invalid/", "sealed_secret": b"\1", column: value}
        insert = f"INSERT INTO relay.endpoint ({', '.join(row)}) VALUES ({', '.join(['%s'] * len(row))})"
        db.execute(insert, list(row.values()))

    stage = Stage(db, database_url)
    stage.route("r")
    stage.route("r-delivery")
    for _, edge, column, make in ENDPOINTS.values():
        add(column, make(edge))
        with pytest.raises(psycopg.errors.CheckViolation, match=f'constraint "{column}'):
            add(column, make(edge + 1))


@pytest.mark.parametrize("name", KEPT_WHOLE)
def test_a_value_is_cut_or_changed_only_past_the_limit(name):
    _, edge, is_whole = KEPT_WHOLE[name]
    assert is_whole(edge) and not is_whole(edge + 1)
