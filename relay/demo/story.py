"""What happens in the demo, and the check at its end."""

import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import psycopg

from relay.demo.host import WORKERS, RunningHost
from relay.demo.receiver import Warehouse, warehouse
from relay.demo.screen import Screen
from relay.demo.shop import ORDERS, STEPS, Event, Shop, audit
from relay.embedded import EmbeddedPostgres
from relay.store.schema import migrate_sync

TRADING_SECONDS = 9.0
KILL_AT, HANG_AT = 0.2, 0.45
"""As shares of the orders."""
GIVE_UP_AFTER = 26.0
"""With the clean-up, that ends the demo within 30 s whatever happens."""


def tell() -> bool:
    """Runs the demo. True if every promise held."""
    screen = Screen()
    screen.say("outbox-relay demo", bold=True)
    screen.say("A shop's orders go through a PostgreSQL outbox to a handler and a webhook.", dim=True)
    screen.say()
    try:
        with ExitStack() as stack:
            server = stack.enter_context(EmbeddedPostgres())
            migrate_sync(server.url)
            conn = stack.enter_context(psycopg.connect(server.url, autocommit=True))
            version = conn.info.parameter_status("server_version")
            screen.event("good", f"Started a private PostgreSQL {version}, and created the outbox.")
            receiver = stack.enter_context(warehouse())
            host = RunningHost(server.directory / "shop", server.url, receiver.url, receiver.secret)
            story = Story(screen, conn, receiver, stack.enter_context(host))
            story.play()
            host.drain()
            held = story.check()
    except SystemExit:
        screen.freeze()
        screen.say("Stopped. Nothing is left running, and the database is gone.")
        raise
    screen.say()
    if held:
        screen.say("Everything arrived, in order.", bold=True)
        screen.say("The database is gone again. To start a project of your own: relay new shop", dim=True)
    else:
        screen.say("The demo failed.", bold=True)
    return held


class Story:
    def __init__(
        self, screen: Screen, conn: psycopg.Connection, receiver: Warehouse, host: RunningHost
    ) -> None:
        self._screen, self._conn, self._receiver, self._host = screen, conn, receiver, host
        self._shop = Shop(conn)
        self._workers: list[int] = []
        self._troubled: dict[int, str] = {}
        self._stack_line = ""
        self._opened: float | None = None
        self._finished = self._told_of_retries = False
        self._quarters_told = 0
        self._limit = 0.6
        """The share of the orders that may be placed. On a slow machine, some are kept for the hang."""

    def play(self) -> None:
        scenes = self._scenes()
        while not self._finished and self._screen.elapsed < GIVE_UP_AFTER:
            if self._opened is not None:
                self._shop.trade(min((time.monotonic() - self._opened) / TRADING_SECONDS, self._limit))
            beating = "SELECT pid FROM relay.heartbeat ORDER BY started_at"
            self._workers = [pid for (pid,) in self._conn.execute(beating)]
            for record in self._host.news():
                self._notice(record)
            next(scenes, None)
            self._show_progress()
            time.sleep(0.04)
        self._screen.freeze()

    def _scenes(self) -> Iterator[None]:
        """Yields whenever it has to wait."""
        screen, shop = self._screen, self._shop
        while len(self._workers) < WORKERS:
            yield
        screen.event("good", f"relay run is up, with {WORKERS} workers and two routes.")
        screen.event("note", f"Placing {ORDERS} orders. Each is {', '.join(STEPS[:-1])} and {STEPS[-1]}.")
        screen.detail("Each step commits together with its message, keyed by the order.")
        self._opened = time.monotonic()

        while len(shop.committed) < KILL_AT * shop.total or (victim := self._busiest_worker()) is None:
            yield
        os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._troubled[victim] = "killed"
        screen.event("bad", f"Killed worker {victim} with SIGKILL, in the middle of its work.")
        yield from self._replacement(victim, "The host saw it die and")

        while len(shop.committed) < HANG_AT * shop.total:
            yield
        self._host.hang_a_worker()
        self._limit = 0.9
        while (victim := self._host.hung_worker()) is None:
            yield
        self._troubled[victim], self._limit = "hung", 1.0
        screen.event("bad", f"Worker {victim} hangs in the handler. Only the orders it holds wait.")
        yield from self._replacement(victim, "The host found it stuck, killed it and")

        while not (shop.done and self._is_settled()):
            yield
        self._finished = True

    def _replacement(self, victim: int, how: str) -> Iterator[None]:
        began, others = time.monotonic(), set(self._workers)
        while victim in self._workers:  # its heartbeat goes in the transaction that frees its messages
            yield
        self._screen.event("good", f"{how} freed its work in {time.monotonic() - began:.1f} s.")
        while not (new := set(self._workers) - others):
            yield
        if self._troubled[victim] == "hung" and self._stack_line:
            self._screen.detail(f"Its log names the place: {self._stack_line}")
        self._screen.event("good", f"Worker {min(new)} took its place.")

    def _busiest_worker(self) -> int | None:
        found = self._conn.execute(
            "SELECT pid FROM relay.run JOIN relay.heartbeat USING (worker) GROUP BY 1 ORDER BY count(*) DESC"
        ).fetchone()
        return found[0] if found else None

    def _is_settled(self) -> bool:
        owed = "SELECT EXISTS (SELECT FROM relay.outbox) OR EXISTS (SELECT FROM relay.run)"
        return self._conn.execute(owed).fetchone() == (False,)

    def _notice(self, record: dict[str, Any]) -> None:
        event = record.get("event")
        if event == "worker.stuck":
            if frame := re.search(r'app\.py", line (\d+),? in (\w+)', record["message"]):
                self._stack_line = f"app.py, line {frame[1]}, in {frame[2]}"
        elif event == "message.failed" and self._receiver.turned_away and not self._told_of_retries:
            self._told_of_retries = True
            self._screen.event("note", "The webhook fails now and then. Those messages are retried.")

    def _arrivals(self) -> dict[str, list[Event]]:
        return {"handler": self._shop.ledger(), "webhook": self._receiver.arrivals.copy()}

    def _show_progress(self) -> None:
        screen, committed, total = self._screen, len(self._shop.committed), self._shop.total
        arrived = {route: len(set(events)) for route, events in self._arrivals().items()}
        if not screen.live and min(arrived.values()) * 4 // total > self._quarters_told:
            self._quarters_told = min(arrived.values()) * 4 // total
            counts = ", ".join(f"{count:,} at the {route}" for route, count in arrived.items())
            screen.event("note", f"Messages so far: {committed:,} committed, {counts}.")
        panel = ["", screen.bar("Committed", committed, total, f"{len(self._shop.rolled_back)} rolled back")]
        for route, count in arrived.items():
            waiting = f"{committed - count} on the way" if count < committed else ""
            panel.append(screen.bar(f"At the {route}", count, total, waiting))
        workers = "   ".join(screen.worker(pid, self._troubled.get(pid)) for pid in self._workers)
        screen.show([*panel, screen.row("Workers", workers)])

    def check(self) -> bool:
        """Compares what was committed with what the ledger and the receiver recorded."""
        committed, rolled_back = self._shop.committed, len(self._shop.rolled_back)
        audits = {route: audit(committed, events) for route, events in self._arrivals().items()}
        disordered = sum(found.out_of_order for found in audits.values())
        phantoms = sum(found.never_committed for found in audits.values())
        checks = [
            (not found.missing, f"{found.arrived:,} of {len(committed):,} messages reached the {route}.")
            for route, found in audits.items()
        ]
        checks += [
            (not disordered, f"{disordered or 'No'} orders had their steps arrive out of order."),
            (not phantoms, f"{phantoms or 'None'} of {rolled_back} rolled-back messages arrived."),
        ]
        if not self._finished:
            checks.append((False, f"The demo had not finished after {GIVE_UP_AFTER:g} s."))
        self._screen.say()
        for holds, text in checks:
            self._screen.verdict(holds, text)
        if repeats := sum(found.repeats for found in audits.values()):
            self._screen.say()
            times = "delivery was" if repeats == 1 else "deliveries were"
            text = f"{repeats} {times} repeated: a worker died before it could record its work."
            self._screen.say(f"{text} A repeat has the same message id.", dim=True)
        return all(holds for holds, _ in checks)
