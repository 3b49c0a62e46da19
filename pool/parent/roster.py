"""Which children there should be, and what to do when one is missing, outdated or cannot start."""

import os
import time
from collections.abc import Collection
from dataclasses import dataclass

from pool.child.worker import Identity
from pool.errors import StartError
from pool.options import HostOptions
from pool.parent.child import Child, Launch
from pool.parent.log import log
from pool.parent.workers import WorkerExit
from pool.platforms.families import Family
from pool.service import STEADY_SECONDS, backoff

HOST, WORKER, BOTH = ("host",), ("worker",), ("host", "worker")

MOST_FAILED_STARTS = 6
FIRST_WORKERS_WAIT = 0.4
WAIT_AFTER_FAILED_SPARE = 5.0

Place = tuple[tuple[str, ...], int]


@dataclass
class _Record:
    failures: int = 0
    failed_starts: int = 0
    not_before: float = 0.0


class Roster:
    def __init__(
        self, options: HostOptions, placements: Collection[str], spawn: Launch, embed: Launch | None
    ) -> None:
        self.options = self._options_before_reload = options
        self.placements = placements
        self.children: tuple[Child, ...] = ()
        """Replaced and never changed, so that other threads can read it."""
        self.was_complete = False
        self._spawn, self._embed = spawn, embed
        self.family = Family()
        self._records: dict[Place, _Record] = {}
        self._spare_not_before = 0.0

    def places(self) -> list[Place]:
        if self._embed:
            return [(BOTH, 0)]
        workers = self.options.workers if "worker" in self.placements else 0
        places: list[Place] = [(WORKER, index) for index in range(workers)]
        # Workers come first, so that a reload tries new code where it can be undone.
        return [*places, (HOST, 0)] if "host" in self.placements else places

    def at(self, place: Place) -> list[Child]:
        return [child for child in self.children if not child.spare and _place(child) == place]

    def running(self, per: tuple[str, ...]) -> list[Child]:
        return [c for c in self.children if c.identity.per == per and c.state == "running" and not c.spare]

    def complete(self) -> bool:
        """Whether an up-to-date child runs in every place."""
        return all(
            any(child.state == "running" and not child.outdated for child in self.at(place))
            for place in self.places()
        )

    def reconcile(self, now: float) -> None:
        """Start what is missing and drain what is replaced. Raises StartError to give up."""
        places = self.places()
        self._let_linger(now)
        for place in places:
            self._fill(place, now)
        if not self.was_complete:
            self.was_complete = self.complete()
        for child in self.children:
            if not child.leaving and not child.spare and self._superseded(child, places):
                child.drain(now + self.options.shutdown_timeout)
            # Per-host services never run twice: a successor waits, loaded, until the place is empty.
            alone = child.identity.per != HOST or self.at(_place(child)) == [child]
            if child.loaded and not child.allowed_to_start and not child.leaving and alone:
                child.allow_start()

    def _let_linger(self, now: float) -> None:
        room = self.options.most_lingering - sum(child.leaving for child in self._workers())
        for child in self.children:
            if not child.wish_to_linger:
                continue
            if child not in self._workers():
                child.let_linger()
            elif room > 0:
                child.let_linger()
                room -= 1
            elif not self.options.most_lingering:
                child.let_linger()
                child.drain(now + self.options.shutdown_timeout)

    @property
    def _most_workers(self) -> int:
        """A reload that asks for fewer workers still has the old number to replace."""
        reloading = any(child.outdated and not child.leaving for child in self.children)
        return max(self.options.most_workers, self._options_before_reload.most_workers if reloading else 0)

    def _workers(self) -> list[Child]:
        return [child for child in self.children if child.identity.per == WORKER and not child.spare]

    def _fill(self, place: Place, now: float) -> None:
        holders = [child for child in self.at(place) if not child.leaving or child.signalled]
        if not holders:
            wanted = not (self._embed and place in self._records)
        else:
            # A reload replaces one child at a time.
            one_is_starting = any(child.state == "starting" for child in self.children)
            wanted = all(child.outdated for child in holders) and not one_is_starting
        if place[0] == WORKER and len(self._workers()) >= self._most_workers:
            return
        if wanted and now >= self._records.setdefault(place, _Record()).not_before:
            try:
                self._add(place, self._embed or self._spawn)
            except OSError as error:
                self._could_not_start(place, f"A process cannot be started: {error}", certain=True)

    def _superseded(self, child: Child, places: list[Place]) -> bool:
        if _place(child) not in places:
            return self.complete()  # a reload asked for fewer workers, and has succeeded
        neighbours = self.at(_place(child))
        return any(
            later.state == "running" or (later.loaded and later.identity.per == HOST)
            for later in neighbours[neighbours.index(child) + 1 :]
            if not later.leaving
        )

    def add_spare(self) -> None:
        if not any(child.spare for child in self.children) and time.monotonic() >= self._spare_not_before:
            try:
                self._add((WORKER, self.options.workers), self._spawn, spare=True)
            except (OSError, StartError) as error:
                self._spare_failed(str(error))

    def _spare_failed(self, reason: str) -> None:
        log.error("A spare worker cannot start: %s", reason, extra={"event": "worker.start_failed"})
        self._spare_not_before = time.monotonic() + WAIT_AFTER_FAILED_SPARE

    def _add(self, place: Place, launch: Launch, *, spare: bool = False) -> None:
        identity = Identity(os.urandom(6).hex(), place[1], place[0], self.family.branch(), spare)
        self.children += (Child(identity, launch, self.options),)

    def outdate(self, options: HostOptions) -> None:
        self._options_before_reload, self.options = self.options, options
        self._records.clear()
        for child in self.children:
            child.outdated = True

    def remove(self, child: Child) -> None:
        self.children = tuple(other for other in self.children if other is not child)
        self.family.end(child.identity.family)

    def note_exit(self, child: Child, ended: WorkerExit, now: float) -> None:
        """Decide when its place is filled again. Raises StartError when the host should give up."""
        if child.spare:
            if child.failure:
                self._spare_failed(child.failure)
            return
        record = self._records.setdefault(_place(child), _Record())
        if child.started_at is not None:
            record.failed_starts = 0
            if now - child.started_at > STEADY_SECONDS:
                record.failures = 0
        if child.signalled:
            record.not_before = now + 1  # the parent's own SIGTERM is probably on its way
        elif ended.cause == "stopped":
            return
        elif child.started_at is None:
            reason = child.failure or f"The {child.identity} ended while starting: {ended.detail}"
            self._could_not_start(_place(child), reason, certain=bool(child.failure))
        else:
            record.failures += 1
            record.not_before = now + wait_after_crash(_place(child), record.failures)

    def _could_not_start(self, place: Place, reason: str, *, certain: bool) -> None:
        """An error at first start is the app's; a death may be bad luck; later, a fault may pass."""
        record = self._records.setdefault(place, _Record())
        record.failed_starts += 1
        if certain and not self.was_complete:
            raise StartError(reason)
        extra = {"event": "worker.start_failed"}
        if any(child.outdated and child.state == "running" for child in self.at(place)):
            log.error("The reload failed, so the old code keeps running. %s", reason, extra=extra)
            self.options = self._options_before_reload
            for child in self.children:
                child.outdated = False
            return
        helpless = not self.running(place[0]) or not self.was_complete
        if record.failed_starts >= MOST_FAILED_STARTS and helpless and not self.options.reload:
            raise StartError(f"Giving up after {record.failed_starts} failed starts. {reason}")
        if certain:
            log.error("%s", reason, extra=extra)
        record.not_before = time.monotonic() + backoff(record.failed_starts + 1)


def wait_after_crash(place: Place, failures: int) -> float:
    """One worker is always back within a second, so that a run of crashes does not stop all work."""
    return min(backoff(failures), FIRST_WORKERS_WAIT) if place == (WORKER, 0) else backoff(failures)


def _place(child: Child) -> Place:
    return child.identity.per, child.index
