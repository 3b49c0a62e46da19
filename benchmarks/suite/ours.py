"""The relay as a contender: `relay run`, with default settings."""

import socket
import sys
from typing import Any

from benchmarks.suite.children import Reporter, TrialError, spawn
from benchmarks.suite.contender import Contender, Stage
from benchmarks.suite.scenarios import Scenario

APP = "benchmarks.suite.app:app"
SECRET = "whsec_" + "A" * 43 + "="


class Relay(Contender):
    name = "outbox-relay"
    # One statement is one snapshot, so a message on its way from the outbox to a run is not missed.
    unrecorded = """
        SELECT EXISTS (
            SELECT FROM relay.run JOIN relay.route ON route = id WHERE name ^@ 'bench' AND due < 'infinity'
        ) OR EXISTS (SELECT FROM relay.outbox WHERE deliver_at IS NULL OR deliver_at <= created_at)"""
    stored = "SELECT (SELECT count(*) FROM relay.outbox) + (SELECT count(*) FROM relay.message)"

    def takes(self, scenario: Scenario) -> Scenario | None:
        return scenario

    def command(self, stage: Stage) -> list[Any]:
        return [sys.executable, "-m", "benchmarks.suite.producer"]

    def load(self, stage: Stage) -> None:
        route = f'[routes.bench]\nto = "{stage.webhook_url}"\nsecret = "{SECRET}"\n'
        (stage.folder / "relay.toml").write_text(route if stage.webhook_url else "")
        if self._relay(stage, "migrate").wait():
            raise TrialError("relay migrate failed")
        super().load(stage)

    def workers(self, stage: Stage) -> list[Reporter]:
        scenario = stage.scenario
        gate = stage.stack.enter_context(
            socket.create_server(str(stage.folder / "gate"), family=socket.AF_UNIX)
        )
        gate.settimeout(60)
        stage.parents.append(self._relay(stage, "run", "--workers", str(scenario.workers)).pid)
        try:
            links = [stage.stack.enter_context(gate.accept()[0]) for _ in range(scenario.workers)]
        except TimeoutError:
            raise TrialError("the workers did not start") from None
        return [Reporter(link.makefile("rb"), link.makefile("wb", buffering=0)) for link in links]

    def _relay(self, stage: Stage, command: str, *arguments: str) -> Any:
        log = stage.stack.enter_context((stage.folder / "log").open("ab"))
        return spawn(
            stage.stack,
            [sys.executable, "-m", "relay", command, APP, *arguments],
            cwd=stage.folder,
            env=stage.environment() | {"DATABASE_URL": stage.dsn},
            stdout=log,
            stderr=log,
        )
