"""The benchmarks run, and their checks can fail. Nothing here judges speed."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.suite import arrivals, ceiling, report
from benchmarks.suite.children import TrialError
from benchmarks.suite.scenarios import Scenario
from tests.support.validators import validator

TWO_KEYS = Scenario("test", "Test", messages=4, keys=2)


def test_repeats_and_overtaking_by_another_key_pass_the_check():
    assert arrivals.check(TWO_KEYS, [1, 3, 0, 2, 0]) == 1


@pytest.mark.parametrize(
    ("arrived", "complaint"),
    [([0, 1, 2, 2], "did not arrive"), ([2, 1, 0, 3, 2], "same key"), ([0, 1, 2, 3, -1], "should not have")],
)
def test_a_loss_a_wrong_order_or_a_stray_fails_the_trial(arrived, complaint):
    with pytest.raises(TrialError, match=complaint):
        arrivals.check(TWO_KEYS, arrived)


def test_latency_runs_from_a_messages_own_commit_to_its_first_arrival():
    stream = Scenario("test", "Test", "stream", messages=4, burst=2)
    handled = [(10.5, 0), (12.0, 1), (12.0, 2), (15.0, 3), (99.0, 0)]
    figures = arrivals.latencies(stream, handled, commits=[10.0, 11.0])
    assert figures == {"p50_ms": 1000, "p99_ms": 4000, "late_p99_ms": 4000, "peak_backlog": 1}


@pytest.mark.parametrize("most", [700, 4000, 23_000])
def test_the_ceiling_is_a_rate_that_held_and_is_within_a_tenth_of_the_true_one(most):
    def stream(step):
        return {"messages": step.messages, "offered": step.rate, "p99_ms": 20 if step.rate <= most else 900}

    found = ceiling.search(Scenario("test", "Test", "ceiling", messages=8000, rate=4000), stream)
    assert most / 1.1 <= found["per_second"] <= most


def test_a_ratio_is_of_medians_and_the_fastest_peer_comes_first():
    def rates(*values):
        return [{"per_second": value} for value in values]

    trials = {
        "drain": {"slow": rates(10), "fast": rates(1, 20, 90)},
        "unique": {"outbox-relay": rates(60, 5, 70)},
    }
    ratios = report.summarize(trials)["unique"]["ratios"]
    assert [(ratio["to"], ratio["ratio"]) for ratio in ratios] == [("fast", 3), ("slow", 6)]


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
@pytest.mark.parametrize("scenario", ["managed-keyed", "webhook-keyed"])
def test_the_command_measures_checks_and_draws(scenario, server_url, tmp_path):
    if "webhook" in scenario:
        validator("nginx")
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "--peers",
        "none",
        "--scenarios",
        scenario,
        "--repeats",
        "1",
    ]
    command += ["--messages", "2000", "--database-url", server_url]
    command += ["--json", tmp_path / "figures.json", "--chart", tmp_path / "chart.svg"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=100)

    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "figures.json").read_text())["scenarios"][scenario]
    ours = result["medians"]["outbox-relay"]
    assert ours["duplicates"] == 0 and report.number(ours["per_second"]) in done.stdout
    drawn = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    if "managed" in scenario:
        assert ours["trip_ms"] >= 2
        assert report.number(ours["per_second"]) in drawn
