"""Judges what arrived: all of it, in order, and how late.

A delivery is known by a number: the message's own, times the fan-out, plus which of its routes it is.
"""

from bisect import bisect_right
from collections.abc import Sequence

from benchmarks.peers.harness import key_of
from benchmarks.suite.children import TrialError
from benchmarks.suite.scenarios import Scenario


def check(scenario: Scenario, arrived: Sequence[int]) -> int:
    """Takes the deliveries in the order of their arrival, and returns how many were duplicates."""
    firsts = dict.fromkeys(arrived)
    if missing := sum(n not in firsts for n in range(scenario.deliveries)):
        raise TrialError(f"{missing:,} of {scenario.deliveries:,} deliveries did not arrive")
    if strays := len(firsts) - scenario.deliveries:
        raise TrialError(f"{strays:,} deliveries arrived that should not have")
    if scenario.keys:
        latest: dict[tuple[str, int], int] = {}
        for n in firsts:
            message, nth_route = divmod(n, scenario.fan_out)
            key = key_of(scenario, message), (message + nth_route) % scenario.routes
            if n < latest.get(key, -1):
                raise TrialError(f"delivery {n} arrived after {latest[key]}, which has the same key")
            latest[key] = n
    return len(arrived) - len(firsts)


def percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[-(-len(values) * percent // 100) - 1]


def latencies(scenario: Scenario, handled: list[tuple[float, int]], commits: list[float]) -> dict[str, float]:
    """`handled` is sorted by time. `commits` has one time for each transaction."""
    firsts = {n: at for at, n in reversed(handled)}
    delays = [
        (firsts[n] - commits[n // scenario.fan_out // scenario.burst]) * 1000
        for n in range(scenario.deliveries)
        if not scenario.fail_every or (n + 1) % scenario.fail_every  # a retry is no fresh message
    ]
    figures = {"p50_ms": percentile(delays, 50), "p99_ms": percentile(delays, 99)}
    if scenario.burst > 1:
        times = sorted(firsts.values())
        backlogs = [nth * scenario.burst - bisect_right(times, at) for nth, at in enumerate(sorted(commits))]
        figures["late_p99_ms"] = percentile(delays[len(delays) * 9 // 10 :], 99)
        figures["peak_backlog"] = max(backlogs)
    return figures
