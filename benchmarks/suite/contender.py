"""What a trial needs of whoever it measures."""

import json
import os
import subprocess
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.suite.children import Reporter, TrialError, spawn
from benchmarks.suite.scenarios import Scenario

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Stage:
    """One trial's database and folder. What is put on `stack` ends with the trial."""

    scenario: Scenario
    stack: ExitStack
    folder: Path
    db: psycopg.Connection[Any]
    dsn: str
    workers_dsn: str
    webhook_url: str | None = None
    parents: list[int] = field(default_factory=list)

    def environment(self, role: str, **more: object) -> dict[str, str]:
        backlog = self.scenario.messages if self.scenario.kind in ("drain", "start") else 0
        run = asdict(self.scenario) | {"role": role, "url": self.webhook_url, "preload": backlog}
        run["dsn"] = self.workers_dsn if role == "work" else self.dsn
        run["report_every"] = 0.01 if backlog else 0.25
        settings = ("RELAY_", "WEB_CONCURRENCY", "DATABASE_URL")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        return inherited | {"BENCHMARK_RUN": json.dumps(run | more), "PYTHONPATH": path}


class Contender:
    name: str
    unrecorded: str
    """A query: is any message not yet recorded as done?"""
    stored: str
    """A query: how many messages were enqueued?"""

    def takes(self, scenario: Scenario) -> Scenario | None:
        """The scenario as this contender runs it, if it does."""
        raise NotImplementedError

    def command(self, stage: Stage) -> list[Any]:
        """Its driver."""
        raise NotImplementedError

    def settings(self, scenario: Scenario) -> dict[str, Any]:
        return {}

    def load(self, stage: Stage) -> None:
        environment = stage.environment("load", settings=self.settings(stage.scenario))
        if spawn(stage.stack, self.command(stage), env=environment).wait():
            raise TrialError("loading failed")

    def workers(self, stage: Stage) -> list[Reporter]:
        return [self.child(stage, "work", index) for index in range(stage.scenario.workers)]

    def child(self, stage: Stage, role: str, index: int = 0) -> Reporter:
        environment = stage.environment(role, index=index, settings=self.settings(stage.scenario))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = spawn(stage.stack, self.command(stage), env=environment, **pipes)
        assert process.stdout and process.stdin
        return Reporter(process.stdout, process.stdin)
