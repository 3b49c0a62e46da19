"""How a worker leaves when it is recycled or stuck: it is replaced, lingers, and then drains."""

import asyncio
import logging
import time
from collections.abc import Callable

from pool.child.stacks import all_stacks
from pool.child.worker import Identity
from pool.ipc.channel import Channel
from pool.ipc.shared_state import SharedState
from pool.lifetime import Event

log = logging.getLogger("pool")

LOOK_EVERY = 0.02


class Retirement:
    """Work is healthy while its slot's deadline has not passed. A worker that has some needs the parent's
    leave to linger, and goes on serving until it gets that.
    """

    def __init__(
        self,
        identity: Identity,
        shared: SharedState,
        channel: Channel,
        retiring: Event,
        drain: Callable[[], None],
    ) -> None:
        self.stuck = False
        self.draining = False
        self._identity, self._shared, self._channel = identity, shared, channel
        self._retiring, self._drain = retiring, drain
        self._reason: str | None = None
        self._last_deadline: float | None = None

    def ask(self, reason: str, stuck: bool) -> None:
        if self.stuck or (self._reason and not stuck):
            return
        is_first, self._reason, self.stuck = self._reason is None, reason, stuck
        if stuck:
            extra = {"event": "worker.stuck"}
            log.error("The %s is stuck: %s\n%s", self._identity, reason, all_stacks(), extra=extra)
        if self.draining or not self._identity.replaceable:
            if stuck:
                self._channel.send("draining", reason, stuck)
        elif self._retiring.is_set():
            self._channel.send("lingering", reason, stuck)
        else:
            self._channel.send("may_linger", reason, stuck)
            if is_first:
                self._wait_for_leave()

    def linger(self) -> None:
        if not self._retiring.is_set():
            self._channel.send("lingering", self._reason, self.stuck)
            self._retiring.set()
            # Not at once: a thread may be just starting on something.
            asyncio.get_running_loop().call_later(LOOK_EVERY, self._drain_when_done)

    def _wait_for_leave(self) -> None:
        if self._shared.last_deadline() <= time.monotonic():
            self.linger()
        elif not self._retiring.is_set():
            asyncio.get_running_loop().call_later(LOOK_EVERY, self._wait_for_leave)

    def _drain_when_done(self) -> None:
        if self.draining:
            return
        latest = self._shared.last_deadline()
        # Kept from the first look, so that a service that goes on taking work cannot stay for ever.
        self._last_deadline = latest if self._last_deadline is None else self._last_deadline
        if min(latest, self._last_deadline) > time.monotonic():
            asyncio.get_running_loop().call_later(LOOK_EVERY, self._drain_when_done)
        else:
            self._channel.send("draining", self._reason or "it was replaced", self.stuck)
            self._drain()
