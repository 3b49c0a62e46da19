"""The relay as a contender: `relay run`, with default settings."""

import os
import socket
import subprocess
import sys
import time
from typing import Any

from benchmarks.suite.children import Reporter, TrialError, spawn
from benchmarks.suite.contender import Contender, Stage
from benchmarks.suite.scenarios import Scenario
from tests.upgrades import released

APP = "benchmarks.suite.app:app"
SECRET = "whsec_" + "A" * 43 + "="
BALLAST_AT_ONCE = 100_000
BALLAST = """
    INSERT INTO relay.outbox (topic, key, deliver_at, payload)
    SELECT CASE %(kind)s WHEN 'down' THEN 'down' ELSE 'order.created' END,
        CASE %(kind)s WHEN 'held' THEN 'held' END,
        CASE %(kind)s WHEN 'future' THEN now() + interval '7 days' END,
        json_build_object('n', -1, 'note', repeat('x', 225))
    FROM generate_series(1, %(count)s)"""
NOTIFYING = """
    CREATE FUNCTION notify() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NOTIFY plain; RETURN NULL; END';
    CREATE TRIGGER notify AFTER INSERT ON plain EXECUTE FUNCTION notify()"""


class Relay(Contender):
    name = "outbox-relay"
    # One statement is one snapshot, so a message on its way from the outbox to a run is not missed.
    unrecorded = """
        SELECT EXISTS (
            SELECT FROM relay.run JOIN relay.route ON route = id WHERE name ^@ 'bench' AND due < 'infinity'
        ) OR (
            SELECT position FROM relay.outbox WHERE deliver_at IS NULL OR deliver_at <= created_at
            ORDER BY position LIMIT 1
        ) IS NOT NULL"""
    stored = """SELECT (SELECT count(*) FROM relay.outbox) + (SELECT count(*) FROM relay.message)
        + (SELECT count(*) FROM plain)"""

    def takes(self, scenario: Scenario) -> Scenario | None:
        return scenario

    def command(self, stage: Stage) -> list[Any]:
        return [sys.executable, "-m", "benchmarks.suite.producer"]

    def load(self, stage: Stage) -> None:
        settings = [stage.scenario.settings]
        if stage.webhook_url:
            settings += [f'routes.bench.to = "{stage.webhook_url}"', f'routes.bench.secret = "{SECRET}"']
        if stage.scenario.ballast == "down":
            refusing = stage.stack.enter_context(socket.socket())  # bound, and never listening
            refusing.bind(("127.0.0.1", 0))
            url = f"http://127.0.0.1:{refusing.getsockname()[1]}"
            settings += [f'routes.down.to = "{url}"', 'routes.down.topics = ["down"]']
        (stage.folder / "relay.toml").write_text("\n".join(settings))
        stage.db.execute("CREATE TABLE plain (id bigserial PRIMARY KEY, topic text, key text, payload json)")
        if stage.scenario.notifies:
            stage.db.execute(NOTIFYING)
        if self._relay(stage, "migrate", APP).wait():
            raise TrialError("relay migrate failed")
        if stage.scenario.ballast:
            self._load_ballast(stage)
        super().load(stage)

    def workers(self, stage: Stage) -> list[Reporter]:
        scenario = stage.scenario
        gate = socket.create_server(str(stage.folder / "gate"), family=socket.AF_UNIX)
        stage.stack.enter_context(gate).settimeout(0.5)
        each = str(scenario.workers // scenario.hosts)
        hosts = [self._relay(stage, "run", APP, "--workers", each) for _ in range(scenario.hosts)]
        stage.parents += [host.pid for host in hosts]
        links: list[socket.socket] = []
        while len(links) < scenario.workers:
            try:
                links.append(stage.stack.enter_context(gate.accept()[0]))
            except TimeoutError:
                if any(host.poll() is not None for host in hosts):
                    raise TrialError("relay run did not start") from None
        return [Reporter(link.makefile("rb"), link.makefile("wb")) for link in links]

    def help_seconds(self, stage: Stage) -> float:
        began = time.monotonic()
        if self._relay(stage, "--help").wait():
            raise TrialError("relay --help failed")
        return time.monotonic() - began

    def _load_ballast(self, stage: Stage) -> None:
        """Through a real host, so that it lies in the tables as it would in life."""
        scenario = stage.scenario
        host = self._relay(stage, "run", APP, "--workers", "2", role="ballast")
        for loaded in range(0, scenario.ballast_messages, BALLAST_AT_ONCE):
            count = min(BALLAST_AT_ONCE, scenario.ballast_messages - loaded)
            stage.db.execute(BALLAST, {"kind": scenario.ballast, "count": count})
            while stage.db.execute(self.unrecorded).fetchone() != (False,):
                if host.poll() is not None:
                    raise TrialError("the host ended while it took in the ballast")
                time.sleep(0.1)
            stage.db.execute("VACUUM relay.outbox")
        host.terminate()
        host.wait()
        table = "outbox" if scenario.ballast == "future" else "message"
        [(kept,)] = stage.db.execute(f"SELECT count(*) FROM relay.{table}")
        if kept != scenario.ballast_messages:
            raise TrialError(f"{kept:,} of {scenario.ballast_messages:,} messages of ballast were kept")

    def _environment(self, stage: Stage, role: str) -> dict[str, str]:
        return stage.environment(role)

    def _relay(self, stage: Stage, *arguments: str, role: str = "work") -> subprocess.Popen[bytes]:
        with (stage.folder / "log").open("ab") as log:
            return spawn(
                stage.stack,
                [sys.executable, "-m", "relay", *arguments],
                cwd=stage.folder,
                env=self._environment(stage, role) | {"DATABASE_URL": stage.workers_dsn},
                stdout=log,
                stderr=log,
            )


class Released(Relay):
    """An earlier release's hosts and schema, as a peer."""

    def __init__(self, version: int) -> None:
        self.name, self._version = f"schema-{version}", version

    def takes(self, scenario: Scenario) -> Scenario | None:
        return scenario if scenario.peers else None

    def _environment(self, stage: Stage, role: str) -> dict[str, str]:
        code, environment = stage.folder / "release", stage.environment(role)
        if not code.exists():
            released.install(self._version, code)
        return environment | {"PYTHONPATH": os.pathsep.join([str(code), environment["PYTHONPATH"]])}
