import json
import os
import subprocess
import sys
from collections import Counter

from relay.destinations.envelope import envelope
from relay.testing.conformance import message

PRELUDE = """
import asyncio, os, sys
from relay.destinations.stdout import Stdout
from relay.options import RouteOptions
from relay.testing.conformance import attempt, message

def send(messages, timeout=60):
    return asyncio.run(attempt(Stdout("out", RouteOptions(timeout=timeout), None), messages))
"""


def writer(code, output):
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=subprocess.PIPE)


def test_line_breaks_between_tokens_do_not_split_the_line():
    line = envelope(message(b'{\r\n  "a": "x\\ny",\n  "n": 1.50\n}', "k\n", id_text="1"))
    assert line == (
        b'{"id":"1","topic":"conformance.event","key":"k\\n","headers":{},'
        b'"payload":{    "a": "x\\ny",   "n": 1.50 }}'
    )


def test_long_lines_stay_whole_when_workers_share_a_non_blocking_pipe():
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    code = """
print(file=sys.stderr, flush=True)
sys.stdin.read()
assert not any(send([message(b'"%b"' % (b"{}" * size)) for size in [10, 100_000] * 30]))
"""
    writers = [writer(code.replace("{}", letter), write_end) for letter in "abc"]
    os.close(write_end)
    for process in writers:
        process.stderr.readline()
    for process in writers:
        process.stdin.close()
    with os.fdopen(read_end, "rb") as pipe:
        payloads = Counter(json.loads(line)["payload"] for line in pipe)
    assert payloads == {letter * size: 30 for letter in "abc" for size in (10, 100_000)}
    assert [process.wait() for process in writers] == [0, 0, 0]


def test_a_full_pipe_is_not_acknowledged_and_blocks_neither_the_loop_nor_the_exit():
    code = "assert all(isinstance(r, TimeoutError) for r in send([message(b'1' * 2000)] * 1000, 0.2))"
    with writer(code, subprocess.PIPE) as process:
        assert process.wait(60) == 0, process.stderr.read()


def test_what_timed_out_unwritten_is_never_written():
    code = """
send([message(b'1' * 3000)] * 1000, 0.2)
print(file=sys.stderr, flush=True)
assert send([message(b'"last"')]) == [None]
"""
    with writer(code, subprocess.PIPE) as process:
        process.stderr.readline()
        payloads = [json.loads(line)["payload"] for line in process.stdout]
    assert payloads[-1] == "last" and len(payloads) < 200


def test_a_closed_pipe_is_unreachable():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with writer("print(repr(send([message()])), file=sys.stderr)", write_end) as process:
        os.close(write_end)
        assert b"Unreachable('cannot write to standard output: Broken pipe')" in process.stderr.read()


def test_an_output_that_was_closed_from_the_start_acknowledges_nothing(project):
    project.settings('routes.out.to = "stdout:"')
    project.send(1)
    host = project.start(prefix=["sh", "-c", 'exec "$@" >&-', "sh"])
    assert "standard output" in host.wait_for_event("route.unreachable")["message"]
    assert (host.stop(), project.count("run")) == (0, 1)


def test_a_line_that_a_full_disk_cut_short_does_not_spoil_its_repeat(tmp_path):
    code = """
from resource import RLIMIT_FSIZE, getrlimit, setrlimit
before = getrlimit(RLIMIT_FSIZE)
setrlimit(RLIMIT_FSIZE, (20, before[1]))
assert send([message(b"7")]) != [None]
setrlimit(RLIMIT_FSIZE, before)
assert send([message(b"7")]) == [None]
"""
    with (tmp_path / "out").open("wb") as output, writer(code, output) as process:
        assert process.wait(60) == 0, process.stderr.read()
    cut, whole = (tmp_path / "out").read_bytes().splitlines()
    assert (len(cut), json.loads(whole)["payload"]) == (20, 7)
