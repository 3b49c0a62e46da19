"""A child process, as its own services see it."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from pool.ipc.channel import Channel
from pool.ipc.shared_state import SharedState, Slots
from pool.lifetime import Event
from pool.options import RecycleOptions
from pool.platforms.families import Family
from pool.platforms.resources import resident_memory
from pool.redaction import redact

# A memory limit below a new worker's own size must not become a loop of restarts.
_YOUNGEST_TO_WEIGH = 2.0


@dataclass(frozen=True)
class Identity:
    id: str
    index: int
    per: tuple[str, ...]
    """The placements whose services it runs: both of them inside another app's process."""
    family: Family
    """It, and all that it starts."""
    spare: bool = False

    @property
    def replaceable(self) -> bool:
        return len(self.per) == 1

    def __str__(self) -> str:
        kind = "host process" if self.per == ("host",) else "spare worker" if self.spare else "worker"
        return f"{kind} {self.id}"


class Worker:
    def __init__(
        self,
        identity: Identity,
        shared: SharedState,
        recycle: RecycleOptions,
        retire: Callable[[str, bool], None],
        channel: Channel,
    ) -> None:
        self.id = identity.id
        self.index = identity.index
        self.spare = identity.spare
        self.counters = shared.counters
        """Numbers in shared memory, for a supervisor service to read."""
        self.retiring = Event()
        """Take on no more work, and finish what is in hand. `Stopping` follows when that is done."""
        self._shared = shared
        self._retire = retire
        self._channel = channel
        self._trouble: str | None = None
        self._wake_callbacks: list[Callable[[], object]] = []
        self._born = time.monotonic()
        self._messages = 0
        # Workers that started together must not all leave together.
        jitter = random.SystemRandom().uniform(0.9, 1.0)
        self._max_age = (recycle.age or math.inf) * jitter
        self._max_messages = (recycle.messages or math.inf) * jitter
        self._max_memory = recycle.memory and recycle.memory * jitter

    @property
    def lease(self) -> float:
        """What a supervisor service last set on this worker's handle; 0.0 until then."""
        return self._shared.lease

    @property
    def trouble(self) -> str | None:
        """Why this worker cannot work, for a supervisor service to read on its handle."""
        return self._trouble

    @trouble.setter
    def trouble(self, reason: str | None) -> None:
        if reason != self._trouble:
            self._trouble = reason
            self._channel.send("trouble", reason and redact(reason)[:300])

    def reserve(self, count: int, label: int) -> Slots:
        """Slots in shared memory, which tell the parent what is in hand even after a crash."""
        return self._shared.reserve(count, label)

    def on_wake(self, callback: Callable[[], object]) -> None:
        """Call `callback` on this worker's loop whenever a supervisor service wakes it."""
        self._wake_callbacks.append(callback)

    def count(self, messages: int) -> None:
        """Count finished messages towards `recycle.messages`."""
        self._messages += messages
        if self._messages >= self._max_messages:
            self._max_messages = math.inf
            self.retire(f"it has handled {self._messages:,} messages (recycle.messages)")

    def retire(self, reason: str, *, stuck: bool = False) -> None:
        """Have this worker replaced. It lingers, then drains. With `stuck`, every stack is logged."""
        self._retire(reason, stuck)

    def _woken(self) -> None:
        for callback in self._wake_callbacks:
            callback()

    def _recycle_if_due(self) -> None:
        age = time.monotonic() - self._born
        if age >= self._max_age:
            self.retire(f"it is {age:.0f} s old (recycle.age)")
        elif self._max_memory and age > _YOUNGEST_TO_WEIGH and (held := resident_memory()) > self._max_memory:
            self.retire(f"it holds {held >> 20} MB (recycle.memory)")
