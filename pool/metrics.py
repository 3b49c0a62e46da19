"""Gathers the app's own `prometheus_client` metrics from many processes into one page.

A snapshot is plain JSON, so that it can cross a channel: a [name, type, help, samples] for each family,
with a [name, labels, value] for each sample.
"""

import logging
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

log = logging.getLogger("pool")

Snapshot = list[list[Any]]

_CUMULATIVE = ("counter", "histogram", "summary")
_BUILT_IN = ("python_gc_", "python_info", "process_")


def snapshot() -> Snapshot:
    """This process's metrics. Nothing is imported for an app that keeps none."""
    registry = getattr(sys.modules.get("prometheus_client"), "REGISTRY", None)
    try:
        return [
            [family.name, family.type, family.documentation, samples]
            for family in (registry.collect() if registry else ())
            if not family.name.startswith(_BUILT_IN)
            if (
                samples := [
                    [each.name, each.labels, float(each.value)]
                    for each in family.samples
                    if each.name != f"{family.name}_created"
                ]
            )
        ]
    except Exception:
        log.exception("A metrics collector failed", extra={"event": "metrics.failed"})
        return []


class Totals:
    """Adds up snapshots. Counts are summed, and a gauge gets the label `worker`."""

    def __init__(self) -> None:
        self._families: dict[str, tuple[str, str, dict[tuple[str, tuple[Any, ...]], float]]] = {}

    def add(self, families: Snapshot, labels: Mapping[str, str] | None = None) -> None:
        """Without `labels`, the process has ended: its counts stay, and its gauges go."""
        for name, kind, text, samples in families:
            if labels is None and kind not in _CUMULATIVE:
                continue
            values = self._families.setdefault(name, (kind, text, {}))[2]
            for sample, own, value in samples:
                key = (
                    sample,
                    tuple(sorted((own if kind in _CUMULATIVE else {**(labels or {}), **own}).items())),
                )
                values[key] = values.get(key, 0.0) + value

    def snapshot(self) -> Snapshot:
        return [
            [name, kind, text, [[sample, dict(labels), value] for (sample, labels), value in values.items()]]
            for name, (kind, text, values) in self._families.items()
        ]

    def render(self) -> str:
        if not self._families:
            return ""
        from prometheus_client import Metric, generate_latest

        families = []
        for name, kind, text, samples in self.snapshot():
            families.append(family := Metric(name, text, kind))
            for sample in samples:
                family.add_sample(*sample)
        collector: Any = SimpleNamespace(collect=lambda: families)
        return generate_latest(collector).decode()
