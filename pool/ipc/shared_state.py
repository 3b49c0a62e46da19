"""The memory that a worker shares with its parent, readable however the worker is blocked or dies."""

import faulthandler
import math
import os
import signal
import sys
from dataclasses import dataclass
from typing import Any

from pool.errors import StartError

MOST_SLOTS = 65_536
TICK = 0.25
"""How often a child shows that its loop turns, and how often the parent looks."""

_TURNED_AT, _LEASE, _PATIENCE, _RESERVED = range(4)
_HEADER = 64
_COLUMN = MOST_SLOTS * 8
_STACK_AT = _HEADER + 4 * _COLUMN
_STACK_SIZE = 65_536


@dataclass(frozen=True)
class Slots:
    """Marks for work in hand: a `time.monotonic()` deadline, or 0.0 when free, and a number."""

    deadlines: "memoryview[float]"
    tags: "memoryview[int]"


class _Field:
    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, shared: "SharedState", owner: type) -> float:
        return shared._header[self._index]

    def __set__(self, shared: "SharedState", value: float) -> None:
        shared._header[self._index] = value


class SharedState:
    turned_at = _Field(_TURNED_AT)
    """When the worker's loop last turned; 0.0 while it imports the app."""
    lease = _Field(_LEASE)
    patience = _Field(_PATIENCE)
    """How long the loop may stand still while no slot is in use."""
    _reserved = _Field(_RESERVED)

    def __init__(self, arena: Any = None) -> None:
        if arena is None:
            from multiprocess.heap import Arena

            # Unlike RawArray, an arena is not zeroed by hand, so unused slots cost no memory.
            arena = Arena(_STACK_AT + _STACK_SIZE)
        self.arena = arena
        memory = memoryview(arena.buffer)
        columns = [memory[_HEADER + n * _COLUMN :][:_COLUMN] for n in range(4)]
        self._header: memoryview[float] = memory[:_HEADER].cast("d")
        self._deadlines = columns[0].cast("d")
        self._tags = columns[1].cast("q")
        self._labels = columns[2].cast("q")
        self.counters: memoryview[float] = columns[3].cast("d")
        self._stack = memory[_STACK_AT:]

    def reserve(self, count: int, label: int) -> Slots:
        first = int(self._reserved)
        end = first + count
        if not first <= end <= MOST_SLOTS:
            raise StartError(
                f"A worker can have {MOST_SLOTS:,} messages in flight, but {end:,} were asked for. "
                "Lower the concurrency."
            )
        for slot in range(first, end):
            self._labels[slot] = label
        self._reserved = end
        return Slots(self._deadlines[first:end], self._tags[first:end])

    def last_deadline(self) -> float:
        """The latest deadline of any slot, or 0.0 when none is in use."""
        return max(self._deadlines[: int(self._reserved)], default=0.0)

    def marks(self, due_by: float = math.inf) -> list[tuple[int, int]]:
        used = (slot for slot in range(int(self._reserved)) if 0 < self._deadlines[slot] <= due_by)
        return [(self._labels[slot], self._tags[slot]) for slot in used]

    def in_hand(self) -> list[tuple[int, int, float]]:
        deadlines = self._deadlines[: int(self._reserved)].tolist()
        return [(self._labels[slot], self._tags[slot], due) for slot, due in enumerate(deadlines) if due]

    def record_stacks(self) -> None:
        """In the worker: on SIGUSR2 or a fatal fault, write every thread's stack here. Needs no GIL."""
        if sys.platform == "win32":
            faulthandler.enable()
            return
        os.set_inheritable(self.arena.fd, False)
        os.lseek(self.arena.fd, _STACK_AT, os.SEEK_SET)
        faulthandler.enable(self.arena.fd)
        faulthandler.register(signal.SIGUSR2, self.arena.fd)

    def stacks(self) -> str:
        return bytes(self._stack).rstrip(b"\0").decode(errors="replace").strip()
