"""Medians and ratios."""

from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

from benchmarks.suite.ours import Relay
from benchmarks.suite.scenarios import SCENARIOS
from benchmarks.suite.trial import Figures

Summary = dict[str, dict[str, Any]]

COLUMNS = {
    "messages": "messages",
    "ballast": "beside",
    "per_second": "per second",
    "seconds": "seconds",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "late_p99_ms": "last tenth",
    "peak_backlog": "backlog",
    "offered": "offered/s",
    "first_delivery_s": "first delivery s",
    "help_s": "--help s",
    "host_percent": "host % of a core",
    "postgres_percent": "postgres %",
    "trip_ms": "trip ms",
    "commit_ms": "commit ms",
    "workers_cpu_us": "workers µs",
    "parent_cpu_us": "parent µs",
    "postgres_cpu_us": "postgres µs",
    "wal_bytes": "WAL B",
    "worker_mb": "worker MB",
    "parent_mb": "parent MB",
    "duplicates": "duplicates",
}
COMPARED = {"per_second": max, "p50_ms": min, "p99_ms": min}
LEGEND = """Medians. Rates count deliveries. µs and WAL B are CPU time and log bytes for each delivery.
MB and backlog are peaks. "Last tenth" is the p99 of a stream's end. Each ratio is ours over theirs."""


def summarize(trials: Mapping[str, Mapping[str, list[Figures]]]) -> Summary:
    """From each scenario's trials, by contender."""
    medians = {
        scenario: {
            name: {figure: median(run[figure] for run in runs) for figure in runs[0]}
            for name, runs in contenders.items()
        }
        for scenario, contenders in trials.items()
    }
    return {
        scenario: {
            "title": SCENARIOS[scenario].title,
            "medians": medians[scenario],
            "ratios": list(_ratios(scenario, medians)),
            "trials": trials[scenario],
        }
        for scenario in trials
    }


def _ratios(name: str, medians: Mapping[str, Mapping[str, Figures]]) -> Iterator[dict[str, Any]]:
    """Our figure over each other one, the best of them first."""
    scenario, ours = SCENARIOS[name], medians[name].get(Relay.name, {})
    others = {who: of for who, of in medians.get(scenario.against or name, {}).items() if who != Relay.name}
    for figure, best in COMPARED.items():
        theirs = [(who, of[figure]) for who, of in others.items() if figure in of]
        theirs.sort(key=lambda pair: pair[1], reverse=best is max)
        for plain in scenario.plain:
            if value := medians.get(plain, {}).get(Relay.name, {}).get(figure):
                theirs.append((f"our {plain}", value))
        if figure == "per_second" and scenario.ideal_per_second:
            theirs.append(("the ideal", scenario.ideal_per_second))
        if figure in ours:
            for who, value in theirs:
                yield {"figure": figure, "to": who, "theirs": value, "ratio": ours[figure] / value}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == 0 else f"{value:.3g}"


def text(summary: Summary) -> str:
    lines = []
    for name, result in summary.items():
        medians = result["medians"]
        shown = [figure for figure in COLUMNS if any(figure in figures for figures in medians.values())]
        rows = [["", *(COLUMNS[figure] for figure in shown)]]
        rows += [[who, *(number(of[f]) if f in of else "-" for f in shown)] for who, of in medians.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines.append(f"{result['title']} ({name})")
        for who, *cells in rows:
            lines.append(f"  {who:<16}" + "  ".join(map(str.rjust, cells, widths[1:])))
        for figure in COMPARED:
            if ratios := [f"{r['ratio']:.2f}x {r['to']}" for r in result["ratios"] if r["figure"] == figure]:
                lines.append(f"  Our {COLUMNS[figure]}: {', '.join(ratios)}")
        lines.append("")
    return "\n".join([*lines, LEGEND])
