"""One contender, one scenario, one fresh database."""

import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psycopg

from benchmarks.suite import arrivals, ceiling, hardships
from benchmarks.suite.children import TrialError, cpu_seconds, family, peak_megabytes
from benchmarks.suite.contender import Contender, Stage
from benchmarks.suite.nginx import Nginx
from benchmarks.suite.ours import Relay
from benchmarks.suite.scenarios import Scenario

Figures = dict[str, float]
SETTLING_SECONDS = 1.5
IDLE_SECONDS = 10.0


@dataclass(frozen=True)
class Servers:
    database_url: str
    postmaster: int | None
    webhook_url: str | None
    patience: float


def run(servers: Servers, contender: Contender, scenario: Scenario) -> Figures:
    if scenario.kind == "ceiling":
        return ceiling.search(scenario, lambda step: run(servers, contender, step))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="relay-bench-")))
        dsn = _new_database(stack, servers.database_url)
        db = stack.enter_context(psycopg.connect(dsn, autocommit=True))
        db.execute("SET jit = off")
        try:
            return Trial(servers, contender, Stage(scenario, stack, folder, db, dsn, dsn)).measure()
        except TrialError:
            if (folder / "log").exists():
                print((folder / "log").read_text()[-3000:], file=sys.stderr)
            raise


def _new_database(stack: ExitStack, server_url: str) -> str:
    name = f"relay_bench_{secrets.token_hex(4)}"
    server = stack.enter_context(psycopg.connect(server_url, autocommit=True))
    server.execute(f"CREATE DATABASE {name}")
    stack.callback(server.execute, f"DROP DATABASE {name} WITH (FORCE)")
    return urlsplit(server_url)._replace(path=f"/{name}").geturl()


class Trial:
    def __init__(self, servers: Servers, contender: Contender, stage: Stage) -> None:
        self._servers, self._contender, self._stage = servers, contender, stage
        self._scenario, self._db = stage.scenario, stage.db
        self._nginx: Nginx | None = None
        self._pids: list[int] = []
        self._numbers: dict[str, int] = {}

    def measure(self) -> Figures:
        if self._scenario.destination == "webhook":
            if not self._servers.webhook_url:
                self._nginx = Nginx(self._stage.stack, self._stage.folder)
            self._stage.webhook_url = self._nginx.url if self._nginx else self._servers.webhook_url
        self._contender.load(self._stage)
        if self._without_handler:
            self._numbers = dict(
                self._db.execute("SELECT id::text, (payload ->> 'n')::int FROM relay.outbox")
            )
        self._analyze()
        kind: Callable[[], Figures] = getattr(self, f"_{self._scenario.kind}")
        slowness = hardships.slow_down(self._stage)
        ballast = {"ballast": self._scenario.ballast_messages} if self._scenario.ballast else {}
        return {"messages": self._scenario.messages, **kind(), **slowness, **ballast}

    def _drain(self) -> Figures:
        self._get_ready()
        before, wal = self._cpu(), self._wal()
        began = self._go()
        seconds = self._wait_until_recorded() - began
        count = self._scenario.deliveries
        figures = {"per_second": count / seconds, "seconds": seconds, **self._costs(before, count)}
        figures["wal_bytes"] = (self._wal() - wal) / count
        return figures | self._finish()[0]

    def _stream(self) -> Figures:
        scenario = self._scenario
        self._come_to_rest()
        before, wal = self._cpu(), self._wal()
        # The snapshot ends with the stream, so that a contender that has sunk can still be checked.
        with hardships.old_snapshot(self._stage.dsn) if scenario.old_snapshot else nullcontext():
            lasts = scenario.messages / scenario.rate
            produced = self._contender.child(self._stage, "produce").read(2 * lasts + self._servers.patience)
        self._wait_until_recorded()
        costs = self._costs(before, scenario.deliveries)
        costs["wal_bytes"] = (self._wal() - wal) / scenario.deliveries
        figures, handled = self._finish()
        if scenario.burst > 1:
            figures["offered"] = scenario.messages / produced["seconds"]
        return arrivals.latencies(scenario, handled, produced["commits"]) | costs | figures

    def _enqueue(self) -> Figures:
        count = self._scenario.messages
        if self._scenario.workers:
            self._come_to_rest()
        before = self._cpu()
        seconds = self._contender.child(self._stage, "produce").read(self._servers.patience)["seconds"]
        [(stored,)] = self._db.execute(self._contender.stored)
        if stored != count:
            raise TrialError(f"{stored:,} of {count:,} messages were stored")
        figures = {"per_second": count / seconds, "seconds": seconds}
        if not self._scenario.workers:
            return figures | self._costs(before, count)
        self._wait_until_recorded()
        return figures | self._costs(before, count) | self._finish()[0]

    def _idle(self) -> Figures:
        self._come_to_rest()
        before = self._cpu()
        time.sleep(IDLE_SECONDS)
        percent = {who: (used - before[who]) / IDLE_SECONDS * 100 for who, used in self._cpu().items()}
        figures = {"host_percent": percent["workers"] + percent.get("parent", 0.0)}
        figures["worker_mb"] = peak_megabytes(self._pids)
        if self._stage.parents:
            figures["parent_mb"] = peak_megabytes(self._stage.parents)
        return figures | ({"postgres_percent": percent["postgres"]} if "postgres" in percent else {})

    def _start(self) -> Figures:
        assert isinstance(self._contender, Relay)
        help_seconds = median(self._contender.help_seconds(self._stage) for _ in range(5))
        began = time.monotonic()
        self._get_ready()  # in this scenario the gate stands open
        self._wait_until_recorded()
        return {"first_delivery_s": self._finish()[1][0][0] - began, "help_s": help_seconds}

    def _come_to_rest(self) -> None:
        self._get_ready()
        self._go()
        time.sleep(SETTLING_SECONDS)

    @property
    def _without_handler(self) -> bool:
        return self._scenario.destination == "webhook" and isinstance(self._contender, Relay)

    def _analyze(self) -> None:
        # Empty tables stay unanalyzed: statistics that say "no rows" would give them bad plans.
        loaded = "SELECT relid::regclass::text FROM pg_stat_user_tables WHERE pg_relation_size(relid) > 16384"
        for (table,) in self._db.execute(loaded).fetchall():
            self._db.execute(f"VACUUM ANALYZE {table}")
        self._db.execute("CHECKPOINT")

    def _get_ready(self) -> None:
        self._workers = self._contender.workers(self._stage)
        self._pids = [worker.read()["ready"] for worker in self._workers]

    def _go(self) -> float:
        began = time.monotonic()
        for worker in self._workers:
            worker.tell("go")
        return began

    def _arrived(self) -> int:
        if self._without_handler:
            return self._nginx.count() if self._nginx else self._scenario.messages
        return sum(worker.count for worker in self._workers)

    def _wait_until_recorded(self) -> float:
        """The database is left alone until everything has arrived."""
        give_up, complete = time.monotonic() + self._servers.patience, False
        while time.monotonic() < give_up:
            time.sleep(0.005)
            if complete := complete or self._arrived() >= self._scenario.deliveries:
                asked = time.monotonic()
                if self._db.execute(self._contender.unrecorded).fetchone() == (False,):
                    return asked
            if not all(worker.alive for worker in self._workers):
                raise TrialError("a worker died")
        raise TrialError(f"unfinished after {self._servers.patience:g} s, with {self._arrived():,} arrived")

    def _finish(self) -> tuple[Figures, list[tuple[float, int]]]:
        """Checks the arrivals. Also returns each with its time, if a handler saw it."""
        figures = {"worker_mb": peak_megabytes(self._pids)}
        for worker in self._workers:
            worker.tell("stop")
        reports = [worker.read() for worker in self._workers]
        handled = sorted(pair for r in reports for pair in zip(r["times"], r["seen"], strict=True))
        if not self._without_handler:
            figures["duplicates"] = arrivals.check(self._scenario, [n for _, n in handled])
        elif self._nginx:
            arrived = [self._numbers[id] for id in self._nginx.stop()]
            figures["duplicates"] = arrivals.check(self._scenario, arrived)
        return figures, handled

    def _cpu(self) -> Figures:
        parents = [pid for parent in self._stage.parents for pid in family(parent) if pid not in self._pids]
        used = {"workers": cpu_seconds(self._pids)} if self._pids else {}
        if parents:
            used["parent"] = cpu_seconds(parents)
        if self._servers.postmaster:
            used["postgres"] = cpu_seconds(family(self._servers.postmaster))
        return used

    def _costs(self, before: Figures, count: int) -> Figures:
        return {f"{who}_cpu_us": (used - before[who]) / count * 1e6 for who, used in self._cpu().items()}

    def _wal(self) -> float:
        [(written,)] = self._db.execute("SELECT pg_current_wal_insert_lsn() - '0/0'")
        return float(written)
