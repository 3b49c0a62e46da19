import json
import logging
import os
import subprocess
import sys
import textwrap

import pytest

from pool import logs
from pool.errors import StartError
from pool.redaction import Secret, mask, printable, redact, register_secret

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
    register_secret(secret)
    read = configure(format=form)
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
    register_secret("postgres://postgres:postgres@localhost/dev")
    register_secret("stdout:")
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


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", textwrap.dedent(code)], text=True, timeout=60, **options)


@posix
@pytest.mark.parametrize("setup", ["", "logging.basicConfig(level='INFO')"])
def test_lines_are_dropped_and_counted_sooner_than_block_on_a_stderr_that_nobody_reads(setup):
    code = f"""
        import logging
        from pool import logs
        from pool.logs import lines
        lines.MOST_WAITING_BYTES = 50_000
        {setup}
        logs.configure()
        for _ in range(1000):
            logging.info("x" * 1000)
        print("not blocked", flush=True)
        input()
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], text=True, **pipes) as child:
        assert child.stdout.readline() == "not blocked\n"
        written, notice = next((n, line) for n, line in enumerate(child.stderr) if "xxx" not in line)
        child.communicate("\n")
    assert f"{1000 - written} log lines were dropped" in notice


@pytest.mark.parametrize("when", ["import", "start"])
def test_a_host_is_heard_once_through_the_apps_own_dict_config(launch, when):
    app = launch(f"""
    import logging.config

    def set_up():
        logging.config.dictConfig({{
            "version": 1,
            "formatters": {{"own": {{"format": "OWN %(message)s"}}}},
            "handlers": {{"console": {{"class": "logging.StreamHandler", "formatter": "own"}}}},
            "root": {{"handlers": ["console"], "level": "INFO"}},
        }})

    if "{when}" == "import":
        set_up()

    @host.service(per="worker")
    class Fails(pool.BackgroundService):
        async def run(self, stopping):
            if "{when}" == "start":
                set_up()
            raise RuntimeError("on fire")
    """)
    assert app.exit_code() == 1
    assert app.output.count("Fails failed") == app.output.count("OWN Fails failed") == 1


def test_structlog_keeps_its_records_and_gets_no_secret():
    code = """
        import logging, structlog
        from structlog.stdlib import LoggerFactory, ProcessorFormatter
        from pool import logs

        structlog.configure([ProcessorFormatter.wrap_for_formatter], logger_factory=LoggerFactory())
        steps = [
            structlog.stdlib.ExtraAdder(["route"]),
            ProcessorFormatter.remove_processors_meta,
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
        logging.basicConfig()
        logging.root.handlers[0].setFormatter(ProcessorFormatter(processors=steps))
        logs.configure()
        logs.log_context.set(lambda: {"route": "billing"})
        structlog.get_logger().warning("sent", total=12, url="amqp://u:Vw1@h")
        try:
            raise KeyError("amqp://u:" + "vw2".title() + "@h")
        except KeyError:
            logging.exception("ours")
    """
    theirs, ours = map(json.loads, run_python(code, capture_output=True).stderr.splitlines())
    assert theirs == {"event": "sent", "total": 12, "url": "amqp://u:***@h", "route": "billing"}
    assert "Traceback" in ours["exception"] and "KeyError: 'amqp://u:***@h'" in ours["exception"]


def test_masking_leaves_json_whole():
    line = json.dumps({"url": "/a?change_password=1", "b": ["password=x"]})
    assert json.loads(redact(line)) == {"url": "/a?change_password=***", "b": ["password=***"]}


def test_a_line_in_a_span_carries_its_trace_id(configure):
    from opentelemetry.sdk.trace import TracerProvider

    read = configure()
    with TracerProvider().get_tracer("test").start_as_current_span("work") as span:
        log.info("inside")
    log.info("outside")
    inside, outside = map(json.loads, read())
    assert int(inside["trace_id"], 16) == span.get_span_context().trace_id
    assert "trace_id" not in outside
