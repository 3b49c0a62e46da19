"""Finds the highest rate that a contender carries without falling behind."""

from collections.abc import Callable
from dataclasses import replace

from benchmarks.suite.children import TrialError
from benchmarks.suite.scenarios import CEILING_P99_MS, Scenario

LOWEST_RATE = 100
PRECISION = 1.1


def search(scenario: Scenario, stream: Callable[[Scenario], dict[str, float]]) -> dict[str, float]:
    """The figures of the fastest stream that held, for each message with all its deliveries or jobs."""
    seconds, rate = scenario.messages / scenario.rate, float(scenario.rate)
    held, failed, best = 0.0, 0.0, None
    while not (held and failed and failed / held <= PRECISION) and rate >= LOWEST_RATE:
        figures = stream(replace(scenario, kind="stream", rate=round(rate), messages=round(rate * seconds)))
        if figures["p99_ms"] <= CEILING_P99_MS and figures["offered"] >= 0.97 * rate:
            held, best = rate, figures
        else:
            failed = rate
        rate = (held * failed) ** 0.5 or held * 2 or min(failed / 2, figures["offered"])
    if best is None:
        raise TrialError(f"its p99 is over {CEILING_P99_MS} ms at every rate down to {LOWEST_RATE} a second")
    each = scenario.fan_out * scenario.copies
    costs = {name: value * each for name, value in best.items() if name.endswith(("_cpu_us", "wal_bytes"))}
    messages, per_second = best["messages"] / scenario.copies, best["offered"] / scenario.copies
    return {"messages": messages, "per_second": per_second, "p99_ms": best["p99_ms"], **costs}
