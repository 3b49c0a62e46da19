"""What the parts of one worker share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pool import Stopping, Worker
from relay.store.problems import Problems
from relay.telemetry.meter import Sheet


@dataclass
class WorkerContext:
    worker: Worker
    stopping: Stopping
    nudge: Callable[[], object]
    """Tells the claim loop that there is something to settle, or room to claim."""
    sheet: Sheet
    problems: Problems = field(default_factory=Problems)
    own_lease: float = 0.0
    out_of_time: bool = False
    """The drain has expired. The clock cannot tell, since the timer that ends it may fire early."""

    def lease(self) -> float:
        """Until then no other host can have freed this worker's runs. After it, nothing may start."""
        return max(self.own_lease, self.worker.lease)
