"""One child, as the parent sees it."""

import concurrent.futures
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from pool.child.worker import Identity
from pool.ipc.channel import Channel, ring
from pool.ipc.shared_state import TICK, SharedState
from pool.options import FLUSH_SECONDS, HostOptions
from pool.parent.log import log
from pool.parent.stuck import OVERDUE, StuckWatch
from pool.parent.workers import WorkerExit
from pool.platforms.spawning import Process, describe_exit

Launch = Callable[[Identity, SharedState, socket.socket, socket.socket], Process]

KILL_AFTER_DEADLINE = FLUSH_SECONDS + 0.5
_TIME_TO_WRITE_STACKS = 0.2


class Child:
    def __init__(self, identity: Identity, launch: Launch, options: HostOptions) -> None:
        self.identity = identity
        self.id, self.index, self.spare = identity.id, identity.index, identity.spare
        self.state: Literal["starting", "running", "draining", "stuck"] = "starting"
        self.loaded = False
        self.allowed_to_start = False
        self.started_at: float | None = None
        self.outdated = False
        self.lingering = False
        self.wish_to_linger: tuple[str, bool] | None = None
        """The reason, and whether it is stuck, while it waits for room."""
        self.trouble: str | None = None
        self.signalled = False
        """Someone else sent it SIGTERM."""
        self.failure: str | None = None
        """Why it could not start."""
        self.problems: list[str] = []
        self.blocked = False
        """It runs in this process, so cannot be killed, and its loop is stuck."""
        self.kill_at = math.inf
        self._killed = False
        self._stuck_reason: str | None = None
        self._options = options
        self._watch = StuckWatch(time.monotonic())
        self._answers: dict[str, concurrent.futures.Future[Any]] = {}
        self._shared = SharedState()
        self.counters, self.in_hand = self._shared.counters, self._shared.in_hand
        connection, far_connection = socket.socketpair()
        self._bell, far_bell = socket.socketpair()
        self._bell.setblocking(False)
        self._bell_lock = threading.Lock()
        self.channel = Channel(connection, send_timeout=0)
        self._process = launch(identity, self._shared, far_connection, far_bell)
        self.pid = self._process.pid

    @property
    def lease(self) -> float:
        return self._shared.lease

    @lease.setter
    def lease(self, value: float) -> None:
        self._shared.lease = value

    @property
    def leaving(self) -> bool:
        return self.state in ("draining", "stuck")

    @property
    def blocked_seconds(self) -> float:
        return self._watch.silent

    def wake(self) -> None:
        with self._bell_lock:  # or its descriptor could be closed and reused under us
            ring(self._bell)

    def ask(self, question: str) -> "concurrent.futures.Future[Any]":
        """Callers share one question, so a blocked child gets no pile of them."""
        if (answer := self._answers.get(question)) is None:
            answer = self._answers[question] = concurrent.futures.Future()
            answer.set_running_or_notify_cancel()
            self.channel.send("ask", question)
        return answer

    def answer(self, question: str, result: object) -> None:
        if waiting := self._answers.pop(question, None):
            waiting.set_result(result)

    def allow_start(self) -> None:
        self.allowed_to_start = True
        self.channel.send("start")

    def drain(self, deadline: float) -> None:
        self.mark_draining(deadline)
        self.channel.send("drain", deadline)
        if not self._shared.turned_at:  # still importing, with nothing to finish
            self._process.terminate()

    def let_linger(self) -> None:
        assert self.wish_to_linger
        self.mark_lingering(*self.wish_to_linger)
        self.channel.send("linger")

    def mark_lingering(self, reason: str | None, stuck: bool) -> None:
        if not self.leaving:
            self.lingering = True
            if not stuck:
                log.info("The %s is retiring: %s", self.identity, reason, extra={"event": "worker.retiring"})
        self._mark_leaving(stuck)

    def mark_draining(self, deadline: float, stuck: bool = False) -> None:
        self._mark_leaving(stuck)
        self.lingering = False
        self.kill_at = min(self.kill_at, deadline + KILL_AFTER_DEADLINE)

    def _mark_leaving(self, stuck: bool) -> None:
        # Once a drain has begun, the cause of the exit is settled.
        if not self.leaving or (self.lingering and stuck):
            self.state = "stuck" if stuck else "draining"
        self.wish_to_linger = None

    def kill_if_overdue(self, now: float) -> None:
        self._watch.look(now, self._shared.turned_at)
        if self._killed:
            return
        reason = self._why_stuck()
        if self.pid == os.getpid():
            if reason and not self.blocked:
                log.error("The %s is stuck: %s", self.identity, reason, extra={"event": "worker.stuck"})
            self.blocked = bool(reason)
        elif reason and not self._stuck_reason:
            self._stuck_reason = reason
            self._mark_leaving(stuck=True)
            self.kill_at = now + _TIME_TO_WRITE_STACKS
            if sys.platform != "win32" and self._process.exitcode is None:
                os.kill(self.pid, signal.SIGUSR2)
        elif not self.leaving and not self.wish_to_linger and self._is_blocked_by_overdue_work():
            self.wish_to_linger = "its loop is blocked", True
            message = "The %s is blocked past a timeout. It is replaced, and killed when its other work ends"
            log.error(message, self.identity, extra={"event": "worker.stuck"})
        if now >= self.kill_at:
            self.kill()

    def _is_blocked_by_overdue_work(self) -> bool:
        return self._watch.silent > OVERDUE and any(
            self._watch.is_blocked_past(deadline) for *_, deadline in self.in_hand()
        )

    def _why_stuck(self) -> str | None:
        if self._shared.turned_at:
            if self._watch.silent < 2 * TICK:
                return None
            return self._watch.verdict(self._shared.last_deadline(), self._shared.patience)
        if self._watch.silent > self._options.start_timeout:
            return f"it has not imported the app after {self._options.start_timeout:g} s (start_timeout)"
        return None

    def kill(self) -> None:
        self._killed, self.kill_at = True, math.inf
        self.problems.append(f"the {self.identity} had to be killed")
        self._process.kill()

    def has_ended(self) -> bool:
        return self._process.exitcode is not None

    def close(self) -> WorkerExit:
        """Log how it ended, and free what it held."""
        code = self._process.exitcode or 0
        detail = describe_exit(code)
        if self.state == "starting" and code == -signal.SIGTERM and not self.loaded:
            self.state, self.signalled = "draining", True
        cause: Literal["stopped", "crashed", "stuck"]
        cause = "stuck" if self.state == "stuck" else "stopped" if self.state == "draining" else "crashed"
        if cause == "stopped" and self.lingering:
            cause = "crashed"
        stacks = f"\n{self._shared.stacks()}".rstrip()
        if self._stuck_reason:
            message = "The %s was stuck, and was killed: %s%s"
            log.error(message, self.identity, self._stuck_reason, stacks, extra={"event": "worker.stuck"})
        elif cause == "crashed" and not self.failure:
            log.error(
                "The %s crashed: %s%s", self.identity, detail, stacks, extra={"event": "worker.crashed"}
            )
        elif code and self.loaded and not self._killed and not self.failure:
            self.problems.append(f"the {self.identity} ended with {detail}")
        for question in list(self._answers):
            self.answer(question, {})
        self._process.close()
        self.channel.close()
        with self._bell_lock:
            self._bell.close()
        marks, overdue = self._shared.marks(), self._shared.marks(due_by=time.monotonic())
        return WorkerExit(self.id, self.pid, self.spare, cause, detail, marks, self.counters, overdue)
