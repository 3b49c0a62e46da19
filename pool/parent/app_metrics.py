"""The parent's part in serving the app's own metrics."""

import asyncio
import threading
from collections.abc import Sequence

from pool import metrics
from pool.parent.child import Child

PATIENCE = 1.0
"""A child whose loop is busy for longer is shown as it last answered."""


class AppMetrics:
    def __init__(self) -> None:
        self._ended = metrics.Totals()
        self._latest: dict[str, metrics.Snapshot] = {}
        self._lock = threading.Lock()  # so that no count is seen twice, or missed, as its process ends

    def heard(self, child: Child, snapshot: metrics.Snapshot) -> None:
        with self._lock:
            self._latest[child.id] = snapshot

    def ended(self, child: Child) -> None:
        with self._lock:
            self._ended.add(self._latest.pop(child.id, []))

    async def render(self, children: Sequence[Child]) -> str:
        if asked := [asyncio.wrap_future(child.ask("metrics")) for child in children if child.loaded]:
            await asyncio.wait(asked, timeout=PATIENCE)
        totals = metrics.Totals()
        with self._lock:
            totals.add(self._ended.snapshot())
            for worker, snapshot in self._latest.items():
                totals.add(snapshot, {"worker": worker})
        return totals.render()
