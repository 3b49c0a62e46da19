import json
import logging
import os
import subprocess
import sys

import pytest

from pool import logs
from pool.errors import StartError
from pool.redaction import Secret, mask, printable, redact, register

log = logging.getLogger("shop.orders")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes and terminals")

PRELUDE = (
    "import logging, sys; from pool import logs; log = logging.getLogger('shop');"
    "logs.configure(logs.LogOptions(), worker='w');"
)


@pytest.fixture
def configure(capsys):
    root = logging.getLogger()
    handlers, level = root.handlers, root.level

    def configure(**options):
        root.handlers = [handler for handler in root.handlers if "pytest" not in type(handler).__module__]
        logs.configure(logs.LogOptions(**options), worker="w1")
        return lambda: capsys.readouterr().err.splitlines()

    yield configure
    logs.configure()
    logging.captureWarnings(False)
    root.handlers = handlers
    root.setLevel(level)


def test_a_record_is_one_json_line_with_its_worker_context_and_fields(configure):
    read = configure()
    token = logs.log_context.set(lambda: {"route": "billing", "attempt": 1})
    log.warning("took %d\nms \ud800", 5, extra={"event": "a.b", "attempt": 2, "level": float("nan")})
    logs.log_context.reset(token)
    (entry,) = map(json.loads, read())
    assert entry.pop("time").endswith("Z")
    assert entry == {
        "level": "warning",
        "logger": "shop.orders",
        "message": "took 5\nms \ud800",
        "worker": "w1",
        "route": "billing",
        "attempt": 2,
        "event": "a.b",
        "level_": "nan",
    }


def test_levels_are_set_for_each_logger_and_configuring_again_replaces_them(configure):
    configure(levels={"other": "debug"})
    read = configure(level="error", levels={"shop": "debug"})
    log.debug("shown")
    logging.getLogger("other").warning("hidden")
    assert [json.loads(line)["message"] for line in read()] == ["shown"]


@pytest.mark.parametrize("form", ["json", "text"])
def test_secrets_reach_no_part_of_a_record(configure, form):
    secret = 'Vw1"back\\slash'
    register(secret)
    read = configure(format=form)
    logging.getLogger().addHandler(logging.StreamHandler())  # as basicConfig does
    configure(format=form)
    try:
        raise KeyError(secret)
    except KeyError:
        log.exception("%s", secret, extra={"a": {"b": [secret]}, "c": Secret("Vw2"), "d": "amqp://u:Vw3@h"})
    log.error("%d", secret)
    output = "\n".join(read())
    assert "KeyError" in output
    assert "Cannot format the record" in output
    assert "Vw" not in output


def test_text_cannot_steer_a_terminal_or_forge_a_record(configure):
    read = configure(format="text")
    log.info("a\x1b[2J\rb\n12:00:00.000 error forged", extra={"key": "x\ny\x9b"})
    first, second = read()
    assert first.endswith(r"info    shop.orders: a\x1b[2J\rb worker=w1 key=x\ny\x9b")
    assert second.startswith("    ")
    assert printable("blåbær 日本") == "blåbær 日本"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at postgres://u:p@ss/w@db/x now", "at postgres://u:***@db/x now"),
        ("redis://:pw@cache", "redis://:***@cache"),
        ("host=db password='a b' user=u", "host=db password=*** user=u"),
        ("http://site:8080/users/a@b", "http://site:8080/users/a@b"),
    ],
)
def test_passwords_are_removed_without_being_registered(text, expected):
    assert redact(text) == expected


def test_a_start_error_hides_secrets_wherever_it_is_shown():
    assert str(StartError("cannot reach amqp://u:pw@broker")) == "cannot reach amqp://u:***@broker"


def test_a_development_password_does_not_blank_out_ordinary_words():
    register("postgres://postgres:postgres@localhost/dev")
    register("stdout:")
    assert redact("postgres is down; try stdout:") == "postgres is down; try stdout:"


@pytest.mark.parametrize(
    "url", ["nats://Zx@h", "amqp://u:a/Zx@h", "amqp://u:a#Zx@h", "https://h/a@Zx", "https://h?t=Zx", "a b:Zx"]
)
def test_a_masked_url_shows_no_credential(url):
    assert "Zx" not in mask(url)


@posix
def test_a_terminal_gets_text():
    ours, theirs = os.openpty()
    subprocess.run([sys.executable, "-c", PRELUDE + "log.info('hello')"], stderr=theirs, check=True)
    output = os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)
    assert b"shop: hello" in output


@posix
@pytest.mark.parametrize("is_journal", [True, False])
def test_priorities_are_written_only_when_stderr_is_the_journal(tmp_path, is_journal):
    with (tmp_path / "stream").open("w+") as stream:
        status = os.fstat(stream.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino + (not is_journal)}"}
        code = PRELUDE + "log.info('a'); log.warning('b'); log.error('c')"
        subprocess.run([sys.executable, "-c", code], stderr=stream, env=env, check=True)
        stream.seek(0)
        assert [line.partition("{")[0] for line in stream] == (
            ["<6>", "<4>", "<3>"] if is_journal else [""] * 3
        )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lock a pipe")
@pytest.mark.parametrize("blocking", [True, False])
def test_long_records_from_several_processes_stay_whole_in_one_pipe(blocking):
    code = PRELUDE + "print(flush=True); input(); [log.info(sys.argv[1] * n) for n in (200_000, 10) * 10]"
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    children = [subprocess.Popen([sys.executable, "-c", code, letter], **pipes) for letter in "abc"]
    os.close(writer)
    for child in children:
        child.stdout.readline()
    for child in children:
        os.write(child.stdin.fileno(), b"\n")
    with os.fdopen(reader) as pipe:
        messages = [json.loads(line)["message"] for line in pipe.readlines()]
    for child in children:
        child.communicate()
    assert sorted(messages) == sorted(letter * n for letter in "abc" for n in (200_000, 10) * 10)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lock a pipe")
def test_a_frozen_writer_does_not_freeze_the_others():
    import fcntl

    reader, writer = os.pipe()
    fcntl.lockf(writer, fcntl.LOCK_EX)
    code = PRELUDE + "[log.info('on') for _ in range(200)]"
    subprocess.run([sys.executable, "-c", code], stderr=writer, check=True, timeout=60)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert len(pipe.readlines()) == 200
