"""Supervisor services: in the parent, but on a thread of their own, so that they cannot stall its loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from pool.errors import describe
from pool.group import ServiceGroup
from pool.lifetime import Lifetime
from pool.parent.health import HealthServer
from pool.plan import Plan
from pool.service import Declaration

STOP_SECONDS = 1.5


class SupervisorServices:
    def __init__(
        self, plan: Plan, lifetime: Lifetime, instances: Mapping[type, Any], failed: Callable[[str], None]
    ) -> None:
        self.lifetime = lifetime
        self._failed = failed
        declarations = plan.declared(("supervisor",))
        if plan.options.health.port is not None:
            declarations.insert(0, Declaration(HealthServer, "HealthServer", "supervisor"))
        self._group = ServiceGroup(declarations, lifetime)
        self._scopes = plan.scopes(lifetime, instances)
        self.loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run, name="supervisor services", daemon=True)
        self.turned_at = time.monotonic()

    def start(self) -> None:
        self._thread.start()

    def call_soon(self, callback: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(callback, *arguments)

    def stop(self) -> list[str]:
        """Returns what overran or failed."""
        self.call_soon(self.lifetime.stopping.set, time.monotonic() + STOP_SECONDS)
        self._thread.join(STOP_SECONDS + 0.3)
        hung = not self.lifetime.stopped.is_set()
        return self._group.problems or (["a supervisor service overran"] if hung else [])

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            self.loop.call_soon(self._tick)
            try:
                runner.run(self._group.run(self._scopes))
            except BaseException as error:
                self._failed(describe(error))

    def _tick(self) -> None:
        self.turned_at = time.monotonic()
        self.loop.call_later(0.5, self._tick)
