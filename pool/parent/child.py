"""One child, as the parent sees it."""

import concurrent.futures
import contextlib
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Literal

from pool.child.worker import Identity
from pool.ipc.channel import Channel, ring
from pool.ipc.shared_state import STAMP_EVERY, SharedState
from pool.options import FLUSH_SECONDS, HostOptions
from pool.parent.log import log
from pool.parent.spawning import Process
from pool.parent.stuck import StuckWatch
from pool.parent.workers import WorkerExit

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
        self._answers: dict[str, concurrent.futures.Future[dict[str, bool]]] = {}
        self._board = SharedState()
        self.counters, self.in_hand = self._board.counters, self._board.in_hand
        connection, far_connection = socket.socketpair()
        self._bell, far_bell = socket.socketpair()
        self._bell.setblocking(False)
        self._bell_lock = threading.Lock()
        self.channel = Channel(connection, send_timeout=0)
        self._process = launch(identity, self._board, far_connection, far_bell)
        self.pid = self._process.pid

    @property
    def lease(self) -> float:
        return self._board.lease

    @lease.setter
    def lease(self, value: float) -> None:
        self._board.lease = value

    @property
    def leaving(self) -> bool:
        return self.state in ("draining", "stuck")

    def wake(self) -> None:
        with self._bell_lock:  # or its descriptor could be closed and reused under us
            ring(self._bell)

    def check(self, tag: str) -> "concurrent.futures.Future[dict[str, bool]]":
        """Have it run its health checks. Probes share one question, so a blocked child gets no pile."""
        if (answer := self._answers.get(tag)) is None:
            answer = self._answers[tag] = concurrent.futures.Future()
            answer.set_running_or_notify_cancel()
            self.channel.send("check", tag)
        return answer

    def answer(self, tag: str, results: dict[str, bool]) -> None:
        self._answers.pop(tag).set_result(results)

    def allow_start(self) -> None:
        self.allowed_to_start = True
        self.channel.send("start")

    def drain(self, deadline: float) -> None:
        self.mark_draining(deadline)
        self.channel.send("drain", deadline)
        if not self._board.stamp:  # still importing, with nothing to finish
            self._process.terminate()

    def mark_draining(self, deadline: float, stuck: bool = False) -> None:
        if not self.leaving:  # the first reason to leave is the cause of its exit
            self.state = "stuck" if stuck else "draining"
        self.kill_at = min(self.kill_at, deadline + KILL_AFTER_DEADLINE)

    def kill_if_overdue(self, now: float) -> None:
        self._watch.look(now, self._board.stamp)
        if self._killed:
            return
        reason = self._why_stuck()
        if self.pid == os.getpid():
            if reason and not self.blocked:
                log.error("The %s is stuck: %s", self.identity, reason, extra={"event": "worker.stuck"})
            self.blocked = bool(reason)
        elif reason and not self._stuck_reason:
            self._stuck_reason = reason
            self.state = "draining" if self.state == "draining" else "stuck"
            self.kill_at = now + _TIME_TO_WRITE_STACKS
            if sys.platform != "win32" and self._process.exitcode is None:
                os.kill(self.pid, signal.SIGUSR2)
        if now >= self.kill_at:
            self.kill()

    def _why_stuck(self) -> str | None:
        if self._board.stamp:
            if self._watch.silent < 2 * STAMP_EVERY:
                return None
            return self._watch.verdict(self._board.last_deadline(), self._board.patience)
        if self._watch.silent > self._options.start_timeout:
            return f"it has not imported the app after {self._options.start_timeout:g} s (start_timeout)"
        return None

    def kill(self) -> None:
        self._killed, self.kill_at = True, math.inf
        self.problems.append(f"the {self.identity} had to be killed")
        self._process.kill()

    def has_ended(self) -> bool:
        return self._process.exitcode is not None

    def bury(self) -> WorkerExit:
        """Log how it ended, and free what it held."""
        code = self._process.exitcode or 0
        detail = f"exit code {code}"
        with contextlib.suppress(ValueError):
            detail = f"signal {signal.Signals(-code).name}"
        if self.state == "starting" and code == -signal.SIGTERM and not self.loaded:
            self.state, self.signalled = "draining", True
        cause: Literal["stopped", "crashed", "stuck"]
        cause = "stuck" if self.state == "stuck" else "stopped" if self.state == "draining" else "crashed"
        stacks = f"\n{self._board.stacks()}".rstrip()
        if self._stuck_reason:
            message = "The %s was stuck, and was killed: %s%s"
            log.error(message, self.identity, self._stuck_reason, stacks, extra={"event": "worker.stuck"})
        elif cause == "crashed" and not self.failure:
            log.error(
                "The %s crashed: %s%s", self.identity, detail, stacks, extra={"event": "worker.crashed"}
            )
        elif code and self.loaded and not self._killed and not self.failure:
            self.problems.append(f"the {self.identity} ended with {detail}")
        for tag in list(self._answers):
            self.answer(tag, {})
        self._process.close()
        self.channel.close()
        with self._bell_lock:
            self._bell.close()
        marks, overdue = self._board.marks(), self._board.marks(due_by=time.monotonic())
        return WorkerExit(self.id, self.pid, self.spare, cause, detail, marks, self.counters, overdue)
