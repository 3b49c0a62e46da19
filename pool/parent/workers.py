"""The workers, as a supervisor service sees them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

log = logging.getLogger("pool")


@dataclass(frozen=True)
class WorkerExit:
    id: str
    pid: int
    spare: bool
    cause: Literal["stopped", "crashed", "stuck"]
    """Any exit during a drain that was asked for is "stopped", even a kill."""
    detail: str
    marks: list[tuple[int, int]]
    """The label and tag of each slot that was in use."""
    counters: Sequence[float] = ()
    overdue: Sequence[tuple[int, int]] = ()
    """The marks that were past their deadlines."""


class WorkerHandle(Protocol):
    id: str
    index: int
    pid: int
    spare: bool
    state: Literal["starting", "running", "draining", "stuck"]
    lingering: bool
    """It has been replaced, and is finishing the work that it has in hand."""
    trouble: str | None
    """What the worker last set as its `trouble`."""
    lease: float
    counters: "memoryview[float]"

    @property
    def blocked_seconds(self) -> float:
        """How long its event loop has been seen to stand still."""

    def in_hand(self) -> list[tuple[int, int, float]]:
        """The label, tag and deadline of each slot that is in use."""

    def wake(self) -> None:
        """Run the worker's `on_wake` callbacks. Never blocks; wakes that pile up become one."""


class Workers:
    def __init__(self, live: Callable[[], Sequence[WorkerHandle]], start_spare: Callable[[], None]) -> None:
        self._live = live
        self._start_spare = start_spare
        self._exit_callbacks: list[Callable[[WorkerExit], object]] = []

    def live(self) -> Sequence[WorkerHandle]:
        """Every process that runs per-worker services, spares and draining ones too."""
        return self._live()

    def on_exit(self, callback: Callable[[WorkerExit], object]) -> None:
        """Call `callback` on the supervisor services' loop once a worker is really dead."""
        self._exit_callbacks.append(callback)

    def start_spare(self) -> None:
        """Start one extra worker, unless one is alive or the host is stopping. It is never replaced."""
        self._start_spare()

    def _exited(self, ended: WorkerExit) -> None:
        for callback in self._exit_callbacks:
            try:
                callback(ended)
            except Exception:
                log.exception("An on_exit callback failed", extra={"event": "worker.callback_failed"})
