"""The other queues, each at the best of the settings that were tried. Their drivers are in ../peers."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from benchmarks.suite.contender import ROOT, Contender, Stage
from benchmarks.suite.scenarios import Scenario

DRIVERS = ROOT / "benchmarks" / "peers"
EVERY_PEER_RUNS = ("drain", "webhook", "latency", "enqueue", "end-to-end")


@dataclass
class Peer(Contender):
    name: str
    driver: str
    waiting: str
    """Rows, of which there is one while any message is not recorded as done."""
    tuning: dict[str, dict[str, Any]]
    """By scenario, over those of "drain". Beyond EVERY_PEER_RUNS, it runs only what it lists."""
    most_messages: int = sys.maxsize
    """A slow peer gets a shorter backlog, or a run would take an hour."""
    table: str | None = None
    folder: Path = Path()

    def __post_init__(self) -> None:
        self.unrecorded = f"SELECT EXISTS (SELECT FROM {self.waiting})"
        self.stored = f"SELECT count(*) FROM {self.table or self.waiting}"

    def takes(self, scenario: Scenario) -> Scenario | None:
        if scenario.peers not in (*EVERY_PEER_RUNS, *self.tuning):
            return None
        if scenario.kind == "ceiling":
            copies = scenario.fan_out
            more = {name: getattr(scenario, name) * copies for name in ("messages", "rate", "burst")}
            return replace(scenario, routes=1, copies=copies, keys=0, zipf=False, **more)
        return replace(scenario, messages=min(scenario.messages, self.most_messages))

    def settings(self, scenario: Scenario) -> dict[str, Any]:
        return self.tuning["drain"] | self.tuning.get(scenario.peers or "", {})

    def command(self, stage: Stage) -> list[Any]:
        if self.driver.endswith(".py"):
            return [self.folder / "venv/bin/python", DRIVERS / self.driver]
        # Node looks for packages above the script.
        drivers = stage.folder / "peers"
        if not drivers.exists():
            shutil.copytree(DRIVERS, drivers)
            (drivers / "node_modules").symlink_to(self.folder / "node_modules")
        return [self.folder / "node_modules/.bin/node", drivers / self.driver]


def install(folder: Path) -> None:
    if not (folder / "node_modules/.bin/node").exists():  # the last thing that the script installs
        click.echo(f"Installing the peers into {folder}", err=True)
        if subprocess.call(["bash", DRIVERS / "setup.sh", folder], stdout=sys.stderr):
            raise click.ClickException(
                "The peers did not install. They need uv, npm and Python 3.12 or later, which PYTHON may "
                "name. --peers none runs without them."
            )


# With its default poll of 2 s, named queues stall after every short fetch.
_GRAPHILE_ORDERED = {"concurrentJobs": 24, "localQueue": 500, "pollInterval": 10}

PEERS = [
    Peer(
        "graphile-worker",
        "bench_graphile.mjs",
        "graphile_worker._private_jobs",
        {
            "drain": {
                "concurrentJobs": 100,
                "maxPoolSize": 25,
                "localQueue": 1000,
                "completeJobBatchDelay": 0,
            },
            "ordered": _GRAPHILE_ORDERED,
            "latency": {"concurrentJobs": 24, "localQueue": 500},
            "busy": {},
            "end-to-end": {"pollInterval": 100},
            "busy-keyed": _GRAPHILE_ORDERED,
            "payload": {},
        },
    ),
    Peer(
        "pg-boss",
        "bench_pgboss.mjs",
        "pgboss.job WHERE state <> 'completed'",
        {
            "drain": {
                "batchSize": 1000,
                "localConcurrency": 2,
                "pollingIntervalSeconds": 0.5,
                "notify": True,
            },
            # A short batch ends burst mode, so batches must stay well under the number of keys.
            "ordered": {"batchSize": 250, "localConcurrency": 1},
            "webhook": {"batchSize": 500, "localConcurrency": 4},
            "payload": {},
        },
    ),
    Peer(
        "pgqueuer",
        "bench_pgqueuer.py",
        "pgqueuer",
        {
            "drain": {"batch_size": 1000, "max_concurrent_tasks": None, "pool": 0},  # 0: one connection
            "webhook": {"batch_size": 100},
            "payload": {},
        },
    ),
    Peer(
        "awa-pg",
        "bench_awa.py",
        # Claims without a closure. The awa.jobs view can run for minutes after a drain.
        """(SELECT) one WHERE (SELECT count(*) FROM awa.lease_claims) >
            (SELECT coalesce(sum(closed_count), 0) FROM awa.lease_claim_closure_batches)
            + (SELECT count(*) FROM awa.lease_claim_closures) OR EXISTS (SELECT FROM awa.leases)""",
        {
            "drain": {
                "max_workers": 1000,
                "claimers": 1,
                "claim_batch_size": 512,
                "partitions": 2,
                "pool": 10,
            },
            "webhook": {"max_workers": 256},
            "latency": {"partitions": 1},
            "enqueue": {"partitions": 1},
        },
        most_messages=50_000,
        table="awa.ready_entries",
    ),
    Peer(
        "oban",
        "bench_oban.py",
        "oban_jobs WHERE state <> 'completed'",
        {"drain": {"limit": 500, "pool": 10, "stager_interval": 1.0}},
        most_messages=20_000,
    ),
    Peer(
        "procrastinate",
        "bench_procrastinate.py",
        "procrastinate_jobs WHERE status <> 'succeeded'",
        {"drain": {"concurrency": 10, "pool": 4, "delete_jobs": "never"}, "ordered": {}},
        most_messages=5_000,
    ),
]
