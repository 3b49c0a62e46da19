"""A minute of the fault run, and proof that its checker can fail: each test spoils that run's evidence."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

import pytest

from tests.faults.checker import Checker
from tests.faults.faults import KINDS
from tests.faults.run import plan
from tests.support.clocks import can_fake_clocks
from tests.support.pages import ROOT

pytestmark = pytest.mark.timeout(600)

SLACK = 20
"""The bounds on time are for `python -m tests.faults` to judge, on a machine with nothing else to do."""
OPTIONS = f"--messages 10000 --faults {len(KINDS)} --duration 20 --slack {SLACK}"


@pytest.fixture(scope="module")
def minute(tmp_path_factory):
    """Made once, however many processes share the tests."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "fault-run"
    with folder.with_suffix(".log").open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not folder.exists():
            command = [sys.executable, "-m", "tests.faults", *OPTIONS.split(), "--keep", folder]
            with subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log) as run:
                try:
                    log.write(f"Exit code {run.wait()}")
                finally:
                    run.terminate()
    output = folder.with_suffix(".log").read_text()
    assert (folder / "run.json").exists(), output
    return folder, output


@pytest.fixture
def evidence(minute, tmp_path):
    for path in filter(os.path.isfile, minute[0].iterdir()):
        shutil.copy(path, tmp_path)
    return tmp_path


def rows(path):
    return [line.split(" ") for line in path.read_text().splitlines()]


def rewrite(path, rows):
    path.write_text("".join(" ".join(row) + "\n" for row in rows))


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def append(path, *records):
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def add_to_run(folder, **items):
    run = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(
        json.dumps(run | {name: [*run[name], item] for name, item in items.items()})
    )


def broken(folder):
    return [promise for promise, breaches in Checker(folder, SLACK).broken.items() if breaches]


def test_every_promise_is_kept_through_every_kind_of_fault(minute):
    folder, output = minute
    assert output.endswith("Exit code 0"), output
    checker = Checker(folder, SLACK)
    assert {fault["kind"] for fault in checker.faults} == KINDS.keys() - checker.run["left_out"].keys()
    assert ("Left out: step_clock" in output) != can_fake_clocks()
    assert checker.counts["connection counts"] and checker.run["effects"]
    assert checker.counts["offered"] and checker.counts["cancelled"]
    assert checker.counts["deliveries"] > checker.counts["committed"] >= 10_000
    assert checker.counts["rolled back"] and checker.counts["in doubt"] and checker.counts["dead"]


@pytest.mark.parametrize(
    ("route", "promise"), [("webhook", "No loss"), ("thread", "No loss"), ("late", "No silent drop")]
)
def test_a_planted_loss_is_caught(evidence, route, promise):
    arrived = rows(evidence / f"arrived.{route}")
    lost = arrived[len(arrived) // 2][0]
    rewrite(evidence / f"arrived.{route}", [row for row in arrived if row[0] != lost])
    assert broken(evidence) == [promise]


@pytest.mark.parametrize("within_a_transaction", [True, False])
def test_a_planted_reordering_is_caught(evidence, within_a_transaction):
    tried = {
        message[0]: record for record in records(evidence / "produced") for message in record["messages"]
    }
    arrived, places = rows(evidence / "arrived.coroutine"), defaultdict(list)
    for place, row in enumerate(arrived):
        places[row[0]].append(place)
    once = [found[0] for found in places.values() if len(found) == 1 and arrived[found[0]][1] == "k10"]

    def must_be_in_order(a, b):
        a, b = tried[arrived[a][0]], tried[arrived[b][0]]
        return a is b if within_a_transaction else a["outcome"] == "committed" and a["ended"] < b["began"]

    a, b = next((a, b) for a, b in pairwise(once) if must_be_in_order(a, b))
    arrived[a], arrived[b] = arrived[b], arrived[a]
    rewrite(evidence / "arrived.coroutine", arrived)
    assert broken(evidence) == ["Order per key"]


def test_a_planted_delivery_of_a_rolled_back_message_is_caught(evidence):
    undone = next(record for record in records(evidence / "produced") if record["outcome"] == "rolled back")
    its_job, _, key, checksum, _ = undone["messages"][-1]
    arrival = [its_job, key, str(checksum), "host-0", "1", str(undone["ended"])]
    rewrite(evidence / "arrived.job", [*rows(evidence / "arrived.job"), arrival])
    assert broken(evidence) == ["No loss"]


def test_a_planted_change_of_bytes_is_caught(evidence):
    arrived = rows(evidence / "arrived.webhook")
    arrived[7][2] = str(int(arrived[7][2]) ^ 1)
    rewrite(evidence / "arrived.webhook", arrived)
    assert broken(evidence) == ["Exact bytes"]


def test_a_planted_repeat_far_from_any_fault_is_caught(evidence):
    arrived = rows(evidence / "arrived.thread")
    repeats = [[*arrived[0][:-1], str(float(arrived[-1][-1]) + later)] for later in (100, 200)]
    rewrite(evidence / "arrived.thread", arrived + repeats)
    assert broken(evidence) == ["Few duplicates"]


@pytest.mark.parametrize("flaw", [{"code": 1}, {"survivors": 1}, {"seconds": 60}])
def test_a_planted_bad_drain_is_caught(evidence, flaw):
    run = json.loads((evidence / "run.json").read_text())
    run["endings"][0] |= flaw
    (evidence / "run.json").write_text(json.dumps(run))
    assert broken(evidence) == ["Drain"]


@pytest.mark.parametrize("kind", ["kill_worker", "kill_host"])
def test_a_planted_slow_recovery_is_caught(evidence, kind):
    starts = [["job", "-", "0", "host-0", "1", "-100"], ["job", "-", "0", "host-1", "2", "-50"]]
    rewrite(evidence / "started", starts + rows(evidence / "started"))
    times = {"began": -99, "ended": -98}
    append(evidence / "faults", {"kind": kind, "scope": "host-0", "alone": True, "pids": [1]} | times)
    assert broken(evidence) == ["Recovery"]


def test_a_planted_killing_of_a_healthy_worker_is_caught(evidence):
    append(evidence / "events", {"event": "worker.stuck", "host": "host-0", "at": -100, "text": "killed"})
    assert broken(evidence) == ["Recovery"]


def test_a_planted_stall_of_other_routes_is_caught(evidence):
    delayed = [[*row[:-1], str(float(row[-1]) + 60)] for row in rows(evidence / "arrived.coroutine")]
    rewrite(evidence / "arrived.coroutine", delayed)
    assert "Isolation" in broken(evidence)


def test_a_planted_loss_during_a_deploy_is_caught(evidence):
    tried = {"number": -1, "began": -99, "ended": -98, "outcome": "committed"}
    append(evidence / "produced", tried | {"messages": [["planted", "refund", "-", 0, 0]]})
    for route in ("coroutine", "thread", "webhook"):
        arrival = ["planted", "-", "0", "host-0", "1", "-97"]
        rewrite(evidence / f"arrived.{route}", [arrival, *rows(evidence / f"arrived.{route}")])
    add_to_run(evidence, committed=-1, effects="planted")
    assert broken(evidence) == []
    times = {"began": -101, "deployed": -100, "rolled_back": -90, "ended": -89}
    append(
        evidence / "faults", {"kind": "deploy_and_roll_back", "scope": "every host", "alone": False} | times
    )
    assert broken(evidence) == ["No loss"]


def test_a_planted_cancellation_that_was_not_recorded_is_caught(evidence):
    run = json.loads((evidence / "run.json").read_text())
    (evidence / "run.json").write_text(json.dumps(run | {"dropped": {}}))
    assert broken(evidence) == ["No silent drop"]


def test_a_planted_group_that_nothing_follows_is_caught(evidence):
    lost = rows(evidence / "groups")[0][0]
    rewrite(evidence / "arrived.offers", [row for row in rows(evidence / "arrived.offers") if row[0] != lost])
    assert "No loss" in broken(evidence)


def test_a_planted_second_effect_is_caught(evidence):
    add_to_run(evidence, effects=json.loads((evidence / "run.json").read_text())["effects"][0])
    assert broken(evidence) == ["Few duplicates"]


@pytest.mark.parametrize("seconds", [None, 60])
def test_a_planted_silent_stop_is_caught(evidence, seconds):
    stop = {"kind": "full_disk", "scope": "database", "alone": True, "began": -99, "ended": -98}
    append(evidence / "faults", stop | {"reported": {"relay doctor": seconds}})
    assert broken(evidence) == ["Never silently stopped"]


@pytest.mark.parametrize(
    ("file", "record"),
    [("connections", {"at": -99, "counts": {"host-0": 60}}), ("harm", {"text": "deadlock"})],
)
def test_a_planted_bad_guest_is_caught(evidence, file, record):
    append(evidence / file, record)
    assert broken(evidence) == ["A good guest"]


def test_the_checker_needs_only_the_standard_library():
    bare = [sys.executable, "-I", "-S", ROOT / "tests/faults/checker.py"]
    assert subprocess.run(bare).returncode == 0


def test_the_seed_fixes_the_plan():
    assert plan(1, 100, 3) == plan(1, 100, 3) != plan(2, 100, 3)
