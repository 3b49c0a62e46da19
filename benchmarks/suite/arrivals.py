"""Judges what arrived: all of it, in order, and how late."""

from collections.abc import Sequence

from benchmarks.suite.children import TrialError
from benchmarks.suite.scenarios import Scenario


def check(scenario: Scenario, arrived: Sequence[int]) -> int:
    """Takes the messages' numbers in the order of their arrival, and returns how many were duplicates."""
    firsts = dict.fromkeys(arrived)
    if missing := sum(n not in firsts for n in range(scenario.messages)):
        raise TrialError(f"{missing:,} of {scenario.messages:,} messages did not arrive")
    if scenario.keys:
        latest: dict[int, int] = {}
        for n in firsts:
            key = n % scenario.keys
            if n < latest.get(key, -1):
                raise TrialError(f"message {n} arrived after {latest[key]}, which has the same key")
            latest[key] = n
    return len(arrived) - len(firsts)


def percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[-(-len(values) * percent // 100) - 1]


def latencies(scenario: Scenario, handled: list[tuple[float, int]], commits: list[float]) -> dict[str, float]:
    delays = [(at - commits[n // scenario.burst]) * 1000 for at, n in handled]
    return {"p50_ms": percentile(delays, 50), "p99_ms": percentile(delays, 99)}
