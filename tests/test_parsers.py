"""Every parser of ours gives a value or its own clear error, and takes no more than linear time.

Each is called as a plain function, and no address that it returns is connected to. Topic patterns are
compared with fnmatch in `sql/test_intake.py`.
"""

import asyncio
import io
import opcode
import os
import tempfile
from datetime import UTC
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pool
import relay
from pool import redaction
from pool.parent.health import HealthServer
from relay import payloads
from relay.cli import send
from relay.destinations import addresses, headers, network
from relay.destinations.http import HttpError, Origin, Url
from relay.destinations.http.connection import Connection
from relay.destinations.template import template
from relay.destinations.webhook import replies, requests
from relay.errors import InvalidMessage, Reject, RelayError
from relay.options import RouteOptions, moment_or_age, per_second
from relay.schedules import timing
from relay.sources import rows
from relay.sources.capture import mapping, tables
from relay.store import connection
from tests.support.brokers import need_module
from tests.support.caps import capped

LONG = 150_000  # characters; quadratic work on so many is far past the cap
ODD = ["\0", "\n", " ", "é", "٣", "²", "ß", "\udc80", "\ufeff", "%", "\\", "-", ".", "0", "9" * 30, "a"]


def raw(text):
    return text.encode(errors="surrogateescape")


def variables(text):
    name, _, value = text.replace("\0", "").partition("=")
    with mock.patch.dict(os.environ, {f"FUZZED_{name[:2000]}": value}):
        bind(pool.Settings.load("fuzzed"))


def settings_file(name):
    def parse(text):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(raw(text))
            bind(pool.Settings.load("fuzzed", root=Path(folder)))

    return parse


def bind(loaded):
    loaded.bind(pool.HostOptions)
    loaded.bind(RouteOptions, "r")
    loaded.check_unknown(quiet=True)


def health_request(text):
    async def ask():
        reader = asyncio.StreamReader(limit=16_384)
        reader.feed_data(raw(text) + b"\r\n\r\n")
        health = pool.Health(None, [])
        health._probes.clear()
        return await HealthServer(health, SimpleNamespace(health=None))._reply(reader)

    assert asyncio.run(ask()).startswith(b"HTTP/1.1 4")


def http_reply(text):
    async def receive():
        link = Connection()
        link.connection_made(mock.Mock(get_write_buffer_size=lambda: 0, is_closing=lambda: False))
        status, data = asyncio.Future(), raw(text)
        link.request(b"", status)
        for start in range(0, len(data), 7):
            if link.open:
                link.data_received(data[start : start + 7])
        link.connection_lost(None)
        return await status, link.received

    status, received = asyncio.run(receive())
    assert 200 <= status <= 999
    assert str(replies.failure(Origin("http", "example.invalid", 80), status, received)).isprintable()


def retry_after(text):
    seconds = replies.retry_after(text)
    assert seconds is None or 0 < seconds <= replies.MAX_RETRY_AFTER


def broker_address(module, parse):
    return lambda text: parse(need_module(f"relay.destinations.{module}"), text)


def broker_template(text):
    template("stream", text)(relay.Message("topic", b"1", "key", {"a": "b"}))


def source_text(text):
    assert "\0" not in rows.text(raw(text)) + rows.text([text]).encode().decode()


URL = "://", ":", "@", "/", "?", "#", "[", "]", "::1", ",", "=", "&", "host", "xn--", "80", "%ff"
JSON = *'[]{}":,', '{"a":', "1e400", "e", "null", "NaN", "\\ud800", "\\u0000", "0.1", "1e-400"
SETTINGS = (
    *("r", "topics", "timeout", "workers", "health", "port", "rate_limit", "start_from", "environment"),
    *("=", '"', "'", "[", "]", "{", "}", ",", '{"a":', "${", "5m", "1e999"),
)
DATE = "Wed, ", "21 ", "Oct ", "2099 ", "07:28:00 ", "GMT", "+0100", ",", ":", "nan", "inf", "1e9"
TEMPLATE = "{", "}", "topic", "key", "headers.", "!r", ":", "[0]"
REPLY = "\r\n", "retry-after: ", "location: http://", "content-length: ", "transfer-encoding: chunked", *DATE

# The parser, its own errors, how its input starts, and the words that it knows.
PARSERS = {
    "duration": (pool.parse_duration, ValueError, [], ["ms", "m", "M", "h", "days", "5", "e"]),
    "size": (pool.parse_size, ValueError, [], ["k", "i", "B", "TB", "5"]),
    "rate": (per_second, ValueError, [], ["/", "s", "10m", "5", "inf", "nan", "e"]),
    "time": (moment_or_age, ValueError, ["2027-01-03", "0001-01-01"], ["T", "09:00", "Z", "+14", "W", "h"]),
    "cron": (
        lambda text: timing.Cron(text, UTC),
        ValueError,
        ["* * * * ", "0 0 31 ", "0 0 * * "],
        ["*", "/", ",", "L", "W", "#", "2", " *", "feb", "@daily"],
    ),
    "time zone": (timing.time_zone, ValueError, ["Europe/"], ["Oslo", "/", "..", "utc"]),
    "topics": (lambda text: RouteOptions(topics=(text,)), ValueError, [], ["[", "]", "!", "*", "z-a"]),
    "variables": (
        variables,
        pool.SettingsError,
        ["R__TOPICS=", "R=", "R__TIMEOUT=", "HEALTH=", "WORKERS="],
        [*SETTINGS, "__"],
    ),
    "TOML": (settings_file("fuzzed.toml"), pool.SettingsError, ["[r]\ntopics = ", "workers = "], SETTINGS),
    ".env": (settings_file(".env"), pool.SettingsError, ["FUZZED_R__TOPICS=", "FUZZED_R="], SETTINGS),
    "database URL": (connection.parameters, RelayError, ["postgresql://", "host="], URL),
    "webhook URL": (Url.parse, ValueError, ["https://", "http://host/", "http://a:"], URL),
    "cluster URL": (lambda text: addresses.split_cluster_url(text, "a://b"), ValueError, ["kafka://"], URL),
    "AMQP URL": (
        broker_address("rabbitmq", lambda module, text: module.parameters(text, network.TlsOptions())),
        ValueError,
        ["amqp://", "amqp://host/?"],
        [*URL, "heartbeat=", "tcp_options=", "client_properties=", "ssl_options=", "{}"],
    ),
    "Redis URL": (
        broker_address("redis", lambda module, text: module.connection_pool(text, network.TlsOptions())),
        ValueError,
        ["redis://", "redis://host/", "redis://host?"],
        [*URL, "db=", "protocol=", "retry="],
    ),
    "SQS address": (
        broker_address("sqs", lambda module, text: module.parse_queue(text)),
        ValueError,
        ["sqs://"],
        ["sqs.", ".amazonaws.com/", "123456789012/", ".fifo"],
    ),
    "table source": (
        lambda text: tables.TableName.parse(text, "table"),
        ValueError,
        ["table:"],
        ['"', "/"],
    ),
    "column template": (mapping._parts, ValueError, [], TEMPLATE),
    "broker template": (broker_template, (ValueError, Reject), [], TEMPLATE),
    "signing secret": (requests.signing_key, ValueError, ["whsec_"], ["AAAA", "=", "+"]),
    "header": (lambda text: headers.ascii_headers({text: text}, bool), (), [], ["relay-", ":", "\r"]),
    "Retry-After": (retry_after, (), ["Wed, 21 Oct "], DATE),
    "HTTP reply": (
        http_reply,
        HttpError,
        ["HTTP/1.1 503 No\r\n", "HTTP/1.1 301 No\r\n", "HTTP/1.1 100 Go\r\n\r\n", "HTTP/1.1 "],
        [*REPLY, "\r\n\r\n"],
    ),
    "health request": (health_request, (), ["GET /", "HEAD "], ["health/", "?", " HTTP/1.1", "\r\n"]),
    "JSON Lines": (lambda text: list(send._batches(io.StringIO(text))), InvalidMessage, [], JSON),
    "--header": (lambda text: send.headers_from((text,)), click.UsageError, [], ["=", ": "]),
    "raw JSON": (relay.RawJSON, InvalidMessage, [], JSON),
    "payload": (
        lambda text: payloads.holds_decimal(raw(text)) or payloads.decode(raw(text)),
        Reject,
        [],
        JSON,
    ),
    "sender's text": (source_text, (), [], JSON),
    "redaction": (
        lambda text: redaction.redact(text) + redaction.mask(text),
        (),
        ["a://"],
        [*URL, "password='"],
    ),
}
FROM_POSTGRES = {"header"}  # whose text is valid Unicode


def check(name, text):
    parse, errors, _, _ = PARSERS[name]
    if name in FROM_POSTGRES:
        text = text.replace("\udc80", "")
    with capped(seconds=5):
        try:
            parse(text)
        except errors as error:
            if errors is ValueError:  # the standard library raises those too, in words of its own
                last = error.__traceback__
                while last.tb_next:
                    last = last.tb_next
                assert type(error) is ValueError
                assert last.tb_frame.f_globals["__name__"].startswith(("pool.", "relay."))
                assert last.tb_frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]


@pytest.mark.parametrize("name", PARSERS)
def test_any_text_gives_a_value_or_our_own_error_in_linear_time(name):
    _, _, starts, words = PARSERS[name]
    start = st.sampled_from([*starts, ""])
    word = st.sampled_from(words) | st.sampled_from(ODD)
    phrase = st.lists(word, max_size=8).map("".join)

    @settings(max_examples=int(os.environ.get("RELAY_TEST_EXAMPLES", 60)))
    @given(start, phrase)
    def short(start, text):
        check(name, start + text)

    @settings(max_examples=int(os.environ.get("RELAY_TEST_EXAMPLES", 60)) // 12)
    @given(start, st.lists(word, min_size=1, max_size=2).map("".join), phrase)
    def long(start, unit, end):
        check(name, start + unit * (LONG // len(unit)) + end)

    short()
    long()
