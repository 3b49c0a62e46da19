"""The parent's one loop. No user code runs in it, so nothing can stall it."""

import asyncio
import contextlib
import math
import os
import queue
import selectors
import socket
import time
from collections.abc import Callable

from pool.child.main import child_main
from pool.child.worker import Identity
from pool.errors import StartError
from pool.ipc.channel import hush, ring
from pool.ipc.shared_state import TICK, SharedState
from pool.lifetime import Event, Lifetime
from pool.loading import Recipe
from pool.options import HostOptions
from pool.parent.app_metrics import AppMetrics
from pool.parent.child import KILL_AFTER_DEADLINE, Child, Launch
from pool.parent.health import Health
from pool.parent.log import flush, log
from pool.parent.roster import Roster
from pool.parent.services import STOP_SECONDS, SupervisorServices
from pool.parent.workers import Workers
from pool.plan import Plan
from pool.platforms import processes
from pool.platforms.spawning import Process, spawn
from pool.platforms.systemd import Notifier


class Supervisor:
    def __init__(self, plan: Plan, *, embed: Launch | None = None, owns_process: bool = False) -> None:
        self.roster = Roster(plan.options, plan.placements(), self._spawn, embed)
        self.ready, self.stopping = Event(), Event()
        self.exit_code = 0
        self.failure: str | None = None
        self.turned_at = time.monotonic()
        self.health = Health(self, plan.checks)
        self._app_metrics = AppMetrics()
        self._plan, self._embedded = plan, embed is not None
        self._reaps = owns_process and processes.adopts_orphans()
        self._systemd = Notifier(enabled=not self._embedded)
        self._reloading = False
        self._problems: list[str] = []
        self._requests: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._bell, self._doorbell = socket.socketpair()
        self._bell.setblocking(False)
        self._workers = Workers(self._live_workers, lambda: self._request(self._start_spare))
        lifetime = Lifetime(self.stop)
        lifetime.started.on_set(lambda: ring(self._bell))
        instances = {Workers: self._workers, Health: self.health}
        self.services = SupervisorServices(plan, lifetime, instances, self._fail_soon)
        self.services_loop: asyncio.AbstractEventLoop = self.services.loop

    def run(self) -> int:
        # Inside another app's process, there is no worker whose programs could be told from the app's.
        with contextlib.nullcontext() if self._embedded else self.roster.family.guard():
            return self._supervise()

    async def app_metrics(self) -> str:
        return await self._app_metrics.render(self.roster.children)

    def _spawn(
        self, identity: Identity, shared: SharedState, connection: socket.socket, bell: socket.socket
    ) -> Process:
        with connection, bell:
            recipe = Recipe.of(self._plan)
            return spawn(str(identity), child_main, recipe, identity, shared.arena, connection, bell)

    def _supervise(self) -> int:
        self._plan.health = self.health.report
        self.services.start()
        try:
            while self.roster.children or not self.stopping.is_set():
                self._wait()
                now = self.turned_at = time.monotonic()
                while not self._requests.empty():
                    self._requests.get()()
                try:
                    self._collect_exits(now)
                    for child in self.roster.children:
                        child.kill_if_overdue(now)
                    if self.services.lifetime.started.is_set() and not self.stopping.is_set():
                        self.roster.reconcile(now)
                except StartError as error:
                    self._fail(str(error))
                self._report(now)
        finally:
            self._kill_all()  # there are none left, unless the loop itself failed
            self._plan.health = None
            self._problems += self.services.stop()
            self._bell.close()
            self._doorbell.close()
        self._log_the_end()
        flush()
        return self.exit_code

    # Requests, which are safe from signal handlers and from other threads.

    def stop(self, exit_code: int = 0) -> None:
        self._request(lambda: self._drain(exit_code))

    def stop_now(self, exit_code: int) -> None:
        self.stop(exit_code)
        self._request(self._kill_all)

    def reload(self) -> None:
        self._request(self._reload)

    def _fail_soon(self, reason: str) -> None:
        self._request(lambda: self._fail(reason))

    def _request(self, action: Callable[[], object]) -> None:
        self._requests.put(action)
        ring(self._bell)

    # The steps of the loop.

    def _wait(self) -> None:
        """Sleep until a request, a child's message, a kill that is due or the next look at the children."""
        children = self.roster.children
        # A closed channel means that an exit status is moments away.
        timeout = 0.002 if any(child.channel.closed for child in children) else TICK
        next_kill = min((child.kill_at for child in children), default=math.inf)
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self._doorbell, selectors.EVENT_READ)
            for child in children:
                if not child.channel.closed:
                    selector.register(child.channel.socket, selectors.EVENT_READ, child)
            for key, _ in selector.select(min(timeout, next_kill - time.monotonic())):
                if key.data:
                    self._hear(key.data)
                else:
                    hush(self._doorbell)

    def _hear(self, child: Child) -> None:
        for message in child.channel.receive():
            match message:
                case ["loaded", placements]:
                    child.loaded = True
                    self.roster.placements = placements  # its code may be newer than ours
                case ["started"]:
                    child.started_at = time.monotonic()
                    child.state = "running" if child.state == "starting" else child.state
                case ["failed", reason]:
                    child.failure = reason
                case ["may_linger", reason, stuck] if not child.leaving:
                    child.wish_to_linger = reason, stuck
                case ["may_linger" | "lingering", reason, stuck]:
                    child.mark_lingering(reason, stuck)
                case ["draining", reason, stuck]:
                    child.signalled = reason is None and not child.leaving
                    timeout = math.inf if child.pid == os.getpid() else self.roster.options.shutdown_timeout
                    child.mark_draining(time.monotonic() + timeout, stuck)
                case ["trouble", reason]:
                    child.trouble = reason
                case ["problems", problems]:
                    child.problems += problems
                case ["answer", question, result]:
                    if question == "metrics":
                        self._app_metrics.heard(child, result)
                    child.answer(question, result)
                case ["stop", exit_code]:
                    self._drain(exit_code)

    def _collect_exits(self, now: float) -> None:
        for child in self.roster.children:
            if not child.has_ended():
                continue
            self._hear(child)
            self.roster.remove(child)
            ended = child.close()
            self._app_metrics.ended(child)
            if "worker" in child.identity.per:
                self.services.call_soon(self._workers._exited, ended)
            if self.stopping.is_set():
                self._problems += child.problems
                continue
            if child.problems and ended.cause == "stopped":
                problems, extra = "; ".join(child.problems), {"event": "worker.unclean"}
                log.warning("The %s did not stop cleanly: %s", child.identity, problems, extra=extra)
            if child.pid == os.getpid():
                raise StartError(child.failure or "The host's services were cancelled.")
            self.roster.note_exit(child, ended, now)
        if self._reaps:
            processes.reap_strangers({child.pid for child in self.roster.children})

    def _report(self, now: float) -> None:
        if now - self.services.turned_at < self.roster.options.longest_pause:
            self._systemd.alive()
        if self.stopping.is_set() or not self.services.lifetime.started.is_set():
            return
        running = sum(child.state == "running" for child in self._live_workers())
        if (self._reloading or not self.ready.is_set()) and self.roster.complete():
            self._reloading = False
            extra = {"event": "host.ready", "workers": running, "pid": os.getpid()}
            log.info("%s is ready", self._plan.name, extra=extra)
            self._systemd.ready()
            self.ready.set()
        self._systemd.status(f"Workers running: {running}")

    def _drain(self, exit_code: int) -> None:
        self.exit_code = self.exit_code or exit_code
        if self.stopping.is_set():
            return
        self.stopping.set()
        timeout = self.roster.options.shutdown_timeout
        deadline = time.monotonic() + timeout
        for child in self.roster.children:
            child.drain(deadline)
        self._systemd.stopping(timeout + KILL_AFTER_DEADLINE + STOP_SECONDS + 1)
        self._systemd.status("Draining")
        if not self.failure:
            log.info("Draining, for up to %g s", timeout, extra={"event": "host.draining"})

    def _kill_all(self) -> None:
        for child in self.roster.children:
            child.kill()

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._drain(1)

    def _reload(self) -> None:
        if self.stopping.is_set():
            return
        try:
            options = self._plan.load_settings().bind(HostOptions)
        except StartError as error:
            message = "The reload failed, so the old settings stay. %s"
            log.error(message, error, extra={"event": "host.reload_failed"})
            return
        log.info("Reloading", extra={"event": "host.reloading"})
        self._reloading = True
        self._systemd.reloading()
        self.roster.outdate(options)

    def _start_spare(self) -> None:
        if not self.stopping.is_set():
            self.roster.add_spare()

    def _live_workers(self) -> list[Child]:
        return [child for child in self.roster.children if "worker" in child.identity.per]

    def _log_the_end(self) -> None:
        extra = {"event": "host.stopped", "exit_code": self.exit_code}
        if self.failure:
            if not self._embedded or self.ready.is_set():  # otherwise the caller gets it as an exception
                log.error("%s", self.failure, extra={"event": "host.failed"})
        elif self._problems:
            log.warning("Stopped, but not cleanly: %s", "; ".join(dict.fromkeys(self._problems)), extra=extra)
        else:
            log.info("Stopped after a failure" if self.exit_code else "Stopped cleanly", extra=extra)
